"""A small Llama learns a task with the kernels as it does without them, and a wrong gradient would show."""

import copy
import functools
import math

import pytest
import torch

import gradbook as gb
import gradbook.hf
from gradbook.hf.linear import run as projections
from tiny_models import counting, error, tiny

STEPS, TOKENS = 20, 8


def train(model, device, autocast=False):
    """The loss curve, and how far each weight has moved. A text counts up by 1 or 2, so ln 2 is the best."""
    generator = torch.Generator().manual_seed(0)
    texts = torch.randint(1, 3, (STEPS, 2, 32), generator=generator)
    texts[..., 0] = torch.randint(TOKENS, (STEPS, 2), generator=generator)
    trained, losses = copy.deepcopy(model).to(device), []
    # Not Adam, which would hide a gradient that is wrong by a factor.
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.1, momentum=0.5)
    for text in (texts.cumsum(-1) % TOKENS).to(device):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = trained(input_ids=text, labels=text).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    before = model.state_dict()
    return torch.stack(losses).cpu(), {
        name: x.cpu() - before[name] for name, x in trained.state_dict().items()
    }


@functools.cache
def stock(device, autocast):
    return train(tiny("llama", num_hidden_layers=1), device, autocast)


def patched():
    model = tiny("llama", num_hidden_layers=1)
    gradbook.hf.patch(model)
    return model


def distances(run, exact):
    return (run[0] - exact[0]).abs().max().item(), error(run[1], exact[1])


def assert_converges_alike(model, device, autocast):
    """In float32 the runs agree closely. Under autocast, ours is about as near to float32 as stock's is."""
    run, exact = train(model, device, autocast), stock(device, False)
    limits = [2 * x for x in distances(stock(device, True), exact)] if autocast else [1e-4, 1e-4]
    for name, distance, limit in zip(["losses", "weights"], distances(run, exact), limits, strict=True):
        assert distance < limit, f"the {name} drifted"
    assert run[0][0] > math.log(TOKENS) and run[0][-5:].mean() < 1.5 * math.log(2), "it did not learn"


precisions = pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])


@precisions
def test_the_kernels_train_like_the_stock_model(device, autocast):
    model = patched()
    with counting() as calls:
        assert_converges_alike(model, device, autocast)
    assert calls == {"norm": 3 * STEPS, "rope": STEPS, "mlp": STEPS, "head": STEPS}


@precisions
@pytest.mark.parametrize("name", ["rms_norm", "rope", "project", "linear_cross_entropy"])
def test_a_gradient_that_is_a_quarter_too_small_fails(name, autocast, monkeypatch):
    model, owner = patched(), projections if name == "project" else gb
    op = getattr(owner, name)

    def faulty(*args, **kwargs):
        at = 2 if name == "project" else 0  # its layers and dtype come first
        x = args[at]
        return op(*args[:at], x.detach() + 0.75 * (x - x.detach()), *args[at + 1 :], **kwargs)

    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(AssertionError, match="drifted"):
        assert_converges_alike(model, torch.device("cpu"), autocast)
