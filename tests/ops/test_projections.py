"""Projections that share their input's gradient are `F.linear` in every other way."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils import checkpoint

from gradbook.ops.core import rebuilt
from gradbook.ops.linear.call import Call
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Adapter, Projection
from gradbook.ops.linear.projection import matmul_dtype, project
from gradbook_reference.glu import Unit
from layer_checks import assert_only_needed_gradients, random, saved_by


def shared(x, *parameters):
    layers = [Projection(DENSE, *parameters[i : i + 2]) for i in range(0, len(parameters), 2)]
    return project(layers, matmul_dtype(layers, x), x)


def apart(x, *parameters):
    return tuple(F.linear(x, *parameters[i : i + 2]) for i in range(0, len(parameters), 2))


def operands(device, leading=(2, 3), dtype=torch.float64, layout="contiguous"):
    shapes = (*leading, 4), (5, 4), (5,), (2, 4), None, (3, 4), (3,)
    return [shape and random(shape, dtype, device, layout).requires_grad_() for shape in shapes]


def results(op, inputs, used=(0, 1, 2)):
    outputs = op(*inputs)
    outputs[0].mul_(2)  # a caller may change an output in place
    loss = sum(outputs[i].square().sum() for i in used)
    return outputs, torch.autograd.grad(loss, [x for x in inputs if x is not None], allow_unused=True)


@pytest.mark.parametrize("leading", [(), (0,), (2, 3)])
@pytest.mark.parametrize("layout", ["contiguous", "stepped"])
@pytest.mark.parametrize("used", [(0, 1, 2), (1,)])
def test_values_and_gradients(kernel_device, leading, layout, used):
    inputs = operands(kernel_device, leading, layout=layout)
    assert_close(results(shared, inputs, used), results(apart, inputs, used))


def test_only_needed_gradients():
    x, weight, bias, other, *_ = operands("cpu")
    assert_only_needed_gradients(lambda *inputs: shared(*inputs, None), x, weight, bias, other)


def test_frozen_weights_keep_no_input():
    x, weight, *_ = operands("cpu")
    frozen = weight.detach()
    assert [t.shape for t in saved_by(shared, x, frozen, None, frozen, None)] == [weight.shape] * 2


def test_autocast_rounds_and_keeps_the_input_once(kernel_device):
    inputs = operands(kernel_device, dtype=torch.float32)
    with torch.autocast(kernel_device.type, torch.bfloat16):
        (ours, our_grads), (theirs, their_grads) = results(shared, inputs), results(apart, inputs)
        assert [t.dtype for t in saved_by(shared, *inputs) if t.shape == inputs[0].shape] == [torch.bfloat16]
    assert_close(ours, theirs)
    for got, want in zip(our_grads, their_grads, strict=True):
        assert_close(got, want, rtol=0, atol=2**-7 * want.abs().max().item())


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_float32_weight_under_autocast_gets_an_unrounded_gradient(kernel_device, monkeypatch, create_graph):
    if kernel_device.type == "cpu":
        monkeypatch.setattr("gradbook.ops.linear.dense.torch_serves", lambda a, b: True)
    x, trained, frozen, dy = (torch.randn(n, 64, device=kernel_device) for n in (32, 64, 64, 32))
    with torch.autocast(kernel_device.type, torch.bfloat16):
        y, other = shared(x.requires_grad_(), trained.requires_grad_(), None, frozen, None)
    (dw,) = torch.autograd.grad(y + other, trained, dy.bfloat16(), create_graph=create_graph)
    exact = dy.bfloat16().float().T @ x.bfloat16().float()
    assert_close(dw, exact)
    assert dw.requires_grad == create_graph


def test_a_lone_plain_layer_has_no_node_of_ours():
    x, weight, bias, *_ = operands("cpu")
    (y,) = shared(x, weight, bias)
    expected = F.linear(x, weight, bias)
    assert y.grad_fn.name() == expected.grad_fn.name()
    assert torch.equal(y, expected)


def test_a_lone_layer_keeps_the_source_of_its_input():
    source, weight, *_ = operands("cpu")
    x = source.exp()
    rebuilt.remember(x, rebuilt.Source((source,), torch.exp))
    assert [t.data_ptr() for t in saved_by(shared, x, weight, None)] == [source.data_ptr(), weight.data_ptr()]


def test_a_source_lives_as_long_as_its_output():
    source = torch.ones(4)
    x = torch.ones(4, requires_grad=True)
    rebuilt.remember(x, rebuilt.Source((source,), torch.clone))
    alive = weakref.ref(source)
    del source
    assert alive() is not None
    del x
    assert alive() is None


@pytest.mark.parametrize("backwards", [1, 2])
def test_a_checkpoint_is_given_no_parameter(device, monkeypatch, backwards):
    shapes = (2, 3, 4), (5, 4), (2, 4), (5, 2)
    inputs = [nn.Parameter(random(shape, torch.float64, device)) for shape in shapes]
    x, weight, a, b = inputs
    layers = [Projection(DENSE, weight, None, (Adapter(a, b),))]
    given = []

    def layer(x):
        return project(layers, x.dtype, x.exp())[0]

    monkeypatch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", given.append)
    y = checkpoint.checkpoint(layer, x, use_reentrant=False)
    assert [t.shape for t in given] == [x.shape, x.shape, (6, 2)]  # for exp, then the layer's input and s
    expected = torch.autograd.grad(layer(x).sum(), inputs)
    for _ in range(backwards):
        assert_close(torch.autograd.grad(y.sum(), inputs, retain_graph=True), expected, rtol=0, atol=0)


def test_a_selective_checkpoint_notices_a_changed_output():
    inputs = operands("cpu")

    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    def layer(*inputs):
        return shared(*inputs)[1].mul_(2).exp()

    y = checkpoint.checkpoint(layer, *inputs, use_reentrant=False, context_fn=contexts)
    with pytest.raises(RuntimeError, match="has been mutated"):
        y.sum().backward()


@pytest.mark.parametrize("backwards", [1, 2])
@pytest.mark.parametrize(("rank", "passes"), [(2, 1), (3, 2)])
def test_a_checkpoint_does_not_repeat_the_unit_for_a_thin_adapter(
    device, monkeypatch, rank, passes, backwards
):
    shapes = (2, 3, 8), (128, 4), (128,), (rank, 4), (128, rank)
    inputs = [nn.Parameter(random(shape, torch.float64, device)) for shape in shapes]
    x, weight, bias, a, b = inputs
    layers = [Projection(DENSE, weight, bias, (Adapter(a, b, 2.0, 0.3),))]
    shrunk = []
    shrink = Call.shrink

    def watched(call, operands):
        h, s = shrink(call, operands)
        shrunk.append(weakref.ref(s))
        return h, s

    def layer(x):
        return project(layers, x.dtype, x.exp(), None, Unit("swiglu"))[0]

    torch.manual_seed(0)
    expected = torch.autograd.grad(layer(x).square().sum(), inputs)
    monkeypatch.setattr(Call, "shrink", watched)
    torch.manual_seed(0)
    loss = checkpoint.checkpoint(layer, x, use_reentrant=False).square().sum()
    for left in reversed(range(backwards)):
        assert_close(torch.autograd.grad(loss, inputs, retain_graph=left > 0), expected, rtol=0, atol=0)
    assert len(shrunk) == 1 + (passes - 1) * backwards
    assert all(s() is None for s in shrunk)
