"""Runs of an optimizer on made-up gradients, and comparisons between them."""

import io

import pytest
import torch
from torch import nn

each_form = pytest.mark.parametrize("bits", [16, 8])
SHAPES = [(24, 128), (1,), (), (0, 3), (7, 37), (16,)]


def weights(shapes=SHAPES, dtype=torch.bfloat16, device="cpu", size=0.02):
    """The same values in every dtype."""
    generator = torch.Generator().manual_seed(0)
    values = [
        (size * torch.randn(shape, generator=generator)).bfloat16().half().bfloat16() for shape in shapes
    ]
    return [nn.Parameter(x.to(device, dtype)) for x in values]


def give_gradients(params, step, scale=1.0):
    """Noise around a mean, which bfloat16 and float16 both hold exactly."""
    generator = torch.Generator().manual_seed(1000 + step)
    for p in params:
        mean = torch.arange(p.numel()).view(p.shape).sin()
        noisy = ((mean + torch.randn(p.shape, generator=generator)) * 32).round() / 32
        p.grad = (noisy * scale).to(p.device, p.dtype)


def parameters(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def run(optimizer, steps, scale=1.0):
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(parameters(optimizer), step, scale)
        optimizer.step()
    return optimizer


def masters(optimizer):
    """Every weight at its full precision, in one vector."""
    read = getattr(optimizer, "master_weight", torch.detach)
    return torch.cat([read(p).flatten().cpu().double() for p in parameters(optimizer)])


def error(optimizer, wanted, start):
    """How far it has ended from `wanted`, as a share of how far that has come."""
    return float((masters(optimizer) - masters(wanted)).norm() / (masters(wanted) - start).norm())


def everything(optimizer):
    """Copies of the weights and of their state."""
    return [
        {
            name: torch.as_tensor(x).detach().clone()
            for name, x in {"w": p, **optimizer.state.get(p, {})}.items()
        }
        for p in parameters(optimizer)
    ]


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)
