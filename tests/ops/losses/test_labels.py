"""The kernels that work on one number for each token, at sizes that take more than one block."""

import pytest
import torch
import torch.nn.functional as F

import gradbook as gb
from gradbook.backends import implementation, use_triton
from gradbook_reference.statistics import IGNORED


@pytest.mark.parametrize("tokens", [0, 1, 5000, 2**16 + 1])
def test_counted_tokens_come_first_and_keep_their_order(device, tokens):
    target = torch.randint(-1, 4, (2 * tokens,), device=device)[::2] * 3
    labels = implementation(use_triton(target)).labels.read(target, 10, -3, None, True)
    counted = target != -3
    assert labels.valid
    assert labels.counted == counted.sum()
    assert torch.equal(labels.target, target.where(counted, IGNORED))
    assert torch.equal(labels.order, torch.cat([counted.nonzero(), (~counted).nonzero()])[:, 0])
    assert torch.equal(labels.ordered, labels.target[labels.order])


@pytest.mark.parametrize("label", [-1, 10, 7, 2**32 + 1, -(2**32) - 100])
@pytest.mark.parametrize("at", [0, 4999])
def test_a_bad_label_is_noticed_and_reaches_no_kernel(device, label, at):
    target = torch.ones(5000, dtype=torch.int64, device=device)
    target[at] = label
    labels = implementation(use_triton(target)).labels.read(target, 10, -100, 7, False)
    assert not labels.valid
    assert labels.target[at] == IGNORED


@pytest.mark.parametrize("tokens", [5000, 2**16 + 1])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_many_tokens(device, tokens, reduction):
    z = torch.randn(tokens, 3, device=device, dtype=torch.float64, requires_grad=True)
    target = torch.randint(3, (tokens,), device=device)
    ours, theirs = (
        f(z, target, ignore_index=1, reduction=reduction) for f in (gb.cross_entropy, F.cross_entropy)
    )
    upstream = torch.rand_like(ours)
    gradients = [torch.autograd.grad(loss, z, upstream) for loss in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]), rtol=1e-11, atol=1e-14)


def test_a_small_loss_keeps_its_digits(device):
    z = torch.zeros(60, 2, device=device)
    z[:, 0] = torch.arange(60) - 10
    loss = gb.cross_entropy(z, torch.zeros(60, dtype=torch.int64, device=device), reduction="none")
    torch.testing.assert_close(loss.double(), torch.log1p(torch.exp(-z[:, 0].double())), rtol=5e-6, atol=0)
