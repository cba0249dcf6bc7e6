"""The references that have no twin of their own, against autograd on their definitions."""

import pytest
import torch
from torch.testing import assert_close

from gradbook_reference import glu, glu_linear, linear_cross_entropy, projections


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
        got = glu_linear.forward(*inputs, activation), *glu_linear.backward(dy, *inputs[:3], activation)
    assert_close(got, (want, *torch.autograd.grad(want, inputs, dy)))


def test_projections():
    (x, *parameters), dys = leaves((2, 3, 4), (5, 4), (5,), (2, 4), (2,)), leaves((2, 3, 5), (2, 3, 2))
    want = torch.autograd.grad(projections.definition(x, parameters), (x, *parameters), dys)
    assert_close(projections.backward(dys, x, parameters[::2], [True] * 5), want)
