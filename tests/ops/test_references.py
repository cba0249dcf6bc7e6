"""The references that have no twin of their own, against autograd on their definitions."""

import pytest
import torch
from torch.testing import assert_close

from gradbook_reference import (
    glu,
    glu_linear,
    linear_cross_entropy,
    lora_linear,
    projection,
    shared_input,
    tiled_mlp,
)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("chunk", [2, 100])
@pytest.mark.parametrize("labels", [[3, -100, 6, 0, 0, -100, 2], [-100] * 7], ids=["some", "none"])
def test_the_plain_head(chunk, labels):
    (x, weight, bias), target = leaves((7, 4), (9, 4), (9,)), torch.tensor(labels)
    want, dloss = linear_cross_entropy.definition(x, weight, target, bias=bias), torch.tensor(0.5).double()
    with torch.no_grad():
        loss, early = linear_cross_entropy.forward(x, weight, target, bias=bias, chunk=chunk)
    assert_close(loss, want)
    assert_close(
        linear_cross_entropy.backward(dloss, early), torch.autograd.grad(want, (x, weight, bias), dloss)
    )


@pytest.mark.parametrize("activation", glu.ACTIVATIONS)
def test_glu_linear(activation):
    *inputs, dy = leaves((2, 3, 4), (2, 3, 4), (5, 4), (5,), (2, 3, 5))
    want = glu_linear.definition(*inputs, activation)
    with torch.no_grad():
        unit = glu.Unit(activation)
        got = glu_linear.forward(*inputs, unit), *glu_linear.backward(dy, *inputs[:3], unit)
    assert_close(got, (want, *torch.autograd.grad(want, inputs, dy)))


def test_shared_input():
    x, *weights = leaves((3, 4), (5, 4), (2, 4))
    dys = leaves((3, 5), (3, 2))
    dx, *dws = torch.autograd.grad(shared_input.definition(x, weights), (x, *weights), dys)
    assert_close(shared_input.backward(dys, x, weights), (dx, dws))


def test_lora_linear():
    *inputs, dy = leaves((3, 4), (5, 4), (2, 4), (5, 2), (5,), (3, 5))
    want = lora_linear.definition(*inputs, 1.5)
    x, weight, a, b, _ = inputs
    with torch.no_grad():
        y, s = lora_linear.forward(*inputs, 1.5)
        got = y, *lora_linear.backward(dy, x, s, weight, a, b, 1.5)
    assert_close(got, (want, *torch.autograd.grad(want, inputs, dy)))


def test_tiled_mlp():
    *inputs, dy = leaves((2, 4, 4), (6, 4), (6, 4), (5, 6), (2, 4, 5))
    want = tiled_mlp.definition(*inputs)
    with torch.no_grad():
        got = tiled_mlp.forward(*inputs, tile=3), *tiled_mlp.backward(dy, *inputs, tile=3)
    assert_close(got, (want, *torch.autograd.grad(want, inputs, dy)))


@pytest.mark.parametrize("unit", [None, glu.Unit("situ_glu", 0.7, 1.3)], ids=str)
def test_projection(unit):
    x, up, *tensors = leaves((3, 4), (3, 4), (5, 4), (5,), (2, 4), (5, 2), (6, 4))
    layers = [projection.Layer(*tensors[:4], scale=1.5), projection.Layer(tensors[4])]
    dys = leaves((3, 5), (3, 6))
    want = projection.definition(layers, x, up, unit)
    with torch.no_grad():
        ys, shrunk = projection.forward(layers, x, up, unit)
        dx, dup, (first, second) = projection.backward(dys, shrunk, layers, x, up, unit)
    assert_close(ys, want)
    gradients = torch.autograd.grad(want, (x, up, *tensors), dys, allow_unused=True)
    assert_close((dx, dup, *first, second.weight), gradients)
