"""Leaving ignored tokens out of the head, when the host knows a bound on how many count."""

import torch
from torch import Tensor

_FEW_IGNORED = 0.02  # of the tokens: leaving out fewer would cost more than it saves


def counted_first(rows: Tensor, target: Tensor, ignore_index: int, most: int) -> tuple[Tensor, Tensor]:
    """`most` of the rows and their targets, among them all that count. It does not wait for the GPU."""
    if most >= (1 - _FEW_IGNORED) * len(target):
        return rows, target
    ignored, order = (target == ignore_index).byte().sort(stable=True)
    torch._assert_async(ignored[most], "gradbook.hf.patch: a label is negative, and is not the ignore_index")
    return rows.index_select(0, order[:most]), target[order[:most]]
