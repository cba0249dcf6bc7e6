"""`cross_entropy` reads `logits[:, :-1]` where it lies."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gradbook as gb
from gradbook.measure.memory import measure
from gradbook.ops.losses.sliced import has_gaps

SLICES = {
    "all but the last": lambda z: z[:, :-1],
    "the middle, and fewer classes": lambda z: z[1:, 2:-1, :30],
    "every other": lambda z: z[:, 1:-2:2, ::2],
}


@pytest.mark.parametrize("cut", SLICES.values(), ids=SLICES)
@pytest.mark.parametrize(
    "options",
    [
        {"inplace_backward": True},
        {"reduction": "none", "return_stats": True, "ignore_index": 3, "label_smoothing": 0.1},
        {"l2warp": 0.1, "z_loss": 0.1},
    ],
    ids=["plain", "per token", "l2warp"],
)
def test_it_equals_a_copy_and_neither_uses_nor_changes_the_gaps(device, cut, options):
    whole = torch.full((3, 8, 40), torch.nan, device=device)
    cut(whole).normal_()
    before, shape = whole.clone(), cut(whole.requires_grad_()).shape[:2]
    assert has_gaps(cut(whole))
    target, weights = torch.randint(5, shape, device=device), torch.randn(shape, device=device)

    def run(logits):
        results = tree_leaves(gb.cross_entropy(logits, target, token_weights=weights, **options))
        return *results, *torch.autograd.grad((results[0] * weights).sum(), whole)

    torch.testing.assert_close(run(cut(whole)), run(cut(whole).contiguous()))
    torch.testing.assert_close(whole, before, rtol=0, atol=0, equal_nan=True)


def test_no_copy_is_made(kernel_device):
    logits = torch.randn(2, 16, 4096, device=kernel_device)[:, :-1].requires_grad_()
    target = torch.zeros(2, 15, dtype=torch.long, device=kernel_device)
    assert measure(gb.cross_entropy, logits, target).peak < 1.1 * logits.nbytes


def test_a_change_before_backward_and_a_second_derivative_still_raise(device):
    whole = torch.randn(2, 4, 8, device=device, requires_grad=True) * 1
    target = torch.zeros(2, 3, dtype=torch.long, device=device)
    (first,) = torch.autograd.grad(gb.cross_entropy(whole[:, :-1], target), whole, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.square().sum().backward()
    loss = gb.cross_entropy(whole[:, :-1], target)
    whole.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
