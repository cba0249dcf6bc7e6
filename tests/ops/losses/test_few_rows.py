"""The plain `cross_entropy` of a few rows joins its launches, and gives what any other call gives."""

import pytest
import torch

import gradbook as gb
from gradbook_reference.cross_entropy import definition

pytest.importorskip("triton")

from gradbook.runtime import launch, offline


def launches(rows, width, **options):
    names = []
    z = torch.empty(rows, width, device="meta", requires_grad=True)
    target = torch.empty(rows, dtype=torch.long, device="meta")
    with launch.redirect(offline.TARGETS["sm90"].card, lambda kernel, *args, **kwargs: names.append(kernel)):
        gb.cross_entropy(z, target, **options).backward()
    return len(names)


def test_only_a_few_short_rows_with_no_option_join_their_launches(monkeypatch):
    monkeypatch.setattr("gradbook.ops.cross_entropy.use_triton", lambda x: True)
    assert launches(1, 8) == launches(32, 4096, reduction="sum", ignore_index=0) == 2
    assert launches(1, 4097) == launches(32, 2**18) == 3
    assert launches(33, 8) == launches(1, 8, z_loss=0.1) == 5
    assert launches(1, 2**18 + 1) > 5


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(1, 3), (32, 300), (33, 300), (5, 8200)], ids=str)
@pytest.mark.parametrize("ignore_index", [-100, 2, 2**32 + 1])
def test_it_agrees_with_the_definition_whatever_an_ignored_row_holds(
    kernel_device, shape, reduction, ignore_index
):
    z = torch.randn(shape, dtype=torch.float64, device=kernel_device)
    target = torch.randint(shape[1], (shape[0], 2), device=kernel_device)[:, 0]
    target[1::3], z[1::3] = ignore_index, torch.nan
    upstream = torch.randn(shape[:1] if reduction == "none" else (), dtype=z.dtype, device=kernel_device)

    def run(function):
        loss = function(z.requires_grad_(), target, reduction=reduction, ignore_index=ignore_index)
        return loss, *torch.autograd.grad(loss, z, upstream)

    torch.testing.assert_close(run(gb.cross_entropy), run(definition))
