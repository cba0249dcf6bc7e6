"""The node between a Gated DeltaNet layer's projections gives what its three ops give, one after another."""

import importlib.util
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gradbook as gb
import gradbook_reference.delta_rule
from gradbook.measure.memory import MemoryMeter
from gradbook.ops.mixers.delta_layer import Filter, Heads, Norm, delta_layer, without_norm

HEADS = Heads(key_heads=2, key_dim=4, value_heads=4, value_dim=3)
WIDTHS = {"apart": (8, 8, 12, 12), "qkv and z": (28, 12), "by key head": (40,)}


def draw(widths, device="cpu"):
    """The filters, their bias, the norm's weight, g and beta, and then the projections' outputs."""
    shapes = [(28, 4), (28,), (3,), (1, 9, 4), (1, 9, 4), *((1, 9, width) for width in widths)]
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]


def layer(is_one_node, weight, bias, gain, g, beta, *projected):
    cu_seqlens = torch.tensor([0, 2, 2, 9], dtype=torch.int32, device=g.device)
    arguments = projected, -g.exp(), beta.sigmoid(), HEADS, Filter(weight, bias, "silu", cu_seqlens)
    if is_one_node:
        return delta_layer(*arguments, Norm(gain, 0.1, "sigmoid"), cu_seqlens)
    o, z = without_norm(*arguments, cu_seqlens)
    return gb.gated_rms_norm(o, z, gain, 0.1, activation="sigmoid").view(1, 9, 12)


def results(is_one_node, inputs, run=layer):
    y = run(is_one_node, *inputs)
    return [y, *torch.autograd.grad(y.sin().sum(), [x for x in inputs if x.requires_grad])]


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("layout", WIDTHS)
def test_each_layout(device, layout):
    inputs = draw(WIDTHS[layout], device)
    with gb.backend("reference"):
        want = results(False, inputs)
    assert_close(results(True, inputs), want)


def test_each_gradient_alone():
    inputs = draw(WIDTHS["apart"])
    _, *every = results(False, inputs)
    for leaf, want in zip(inputs, every, strict=True):
        assert_close(results(True, [x if x is leaf else x.detach() for x in inputs])[1], want)


def test_a_saved_tensor_hook_may_return_other_strides(kernel_device):
    inputs = draw(WIDTHS["by key head"], kernel_device)

    def hooked(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(
            torch.Tensor.detach, lambda x: torch.stack([x, x], -1)[..., 0]
        ):
            return layer(*arguments)

    assert_close(results(True, inputs, hooked), results(True, inputs))


def test_the_compiler_traces_both_passes():
    inputs = draw(WIDTHS["qkv and z"])
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(results(True, inputs, compiled), results(True, inputs))


@pytest.fixture
def solves(monkeypatch):
    """Gains an entry for each solve, by the reference or by its twin."""
    calls = []

    def count(owner):
        prepare = owner.prepare
        monkeypatch.setattr(owner, "prepare", lambda *a, **k: calls.append(1) or prepare(*a, **k))

    count(gradbook_reference.delta_rule)
    if importlib.util.find_spec("triton"):
        count(importlib.import_module("gradbook.fused.delta_rule").Call)
    return calls


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_takes_the_solve_from_a_checkpoints_recomputation(device, solves, reentrant):
    inputs = draw(WIDTHS["qkv and z"], device)
    _, *want = results(True, inputs)
    solves.clear()
    checkpoint(layer, True, *inputs, use_reentrant=reentrant).sin().sum().backward()
    assert len(solves) == 2
    assert all(torch.equal(x.grad, dx) for x, dx in zip(inputs, want, strict=True))


def two_layers(is_one_node, weight, bias, gain, g, beta, qkv, z):
    y = layer(is_one_node, weight, bias, gain, g, beta, qkv, z)
    return layer(is_one_node, weight, bias, gain, beta, g, qkv, y)


def test_a_checkpoint_of_two_layers_keeps_one_solve_in_each_backward(solves):
    inputs = draw(WIDTHS["qkv and z"])
    _, *want = results(False, inputs, two_layers)
    loss = checkpoint(two_layers, True, *inputs, use_reentrant=False).sin().sum()
    for _ in range(2):
        solves.clear()
        assert_close(list(torch.autograd.grad(loss, inputs, retain_graph=True)), want)
        assert len(solves) == 3


def test_a_solve_that_no_backward_takes_is_freed():
    *_, z = inputs = draw(WIDTHS["qkv and z"])
    later = z.detach().requires_grad_()
    with MemoryMeter() as meter:
        y = checkpoint(lambda: layer(True, *inputs) * later, use_reentrant=False)
        torch.autograd.grad(y.sum(), later)
        del y
    assert meter.live == 0


def test_a_recomputation_on_another_backend(kernel_device):
    inputs = draw(WIDTHS["qkv and z"], kernel_device)
    with gb.backend("reference"):
        _, *want = results(False, inputs)
        y = checkpoint(layer, True, *inputs, use_reentrant=False)
    assert_close(list(torch.autograd.grad(y.sin().sum(), inputs)), want)


def test_a_selective_checkpoint_that_saves_the_matmuls():
    inputs = draw(WIDTHS["qkv and z"])
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    selective = partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)
    assert_close(results(True, inputs, selective), results(False, inputs))
