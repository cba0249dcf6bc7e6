"""Leaves ignored tokens out of the head, when the host knows how many tokens count at most."""

import torch
from torch import Tensor

_FEW_IGNORED = 0.02  # of the tokens: leaving out fewer would cost more than it saves


def counted_first(rows: Tensor, target: Tensor, ignore_index: int, most: int) -> tuple[Tensor, Tensor]:
    """Selects `most` rows and their targets, including all that count. It does not wait for the GPU."""
    if most >= (1 - _FEW_IGNORED) * len(target):
        return rows, target
    ignored, order = (target == ignore_index).byte().sort(stable=True)
    torch._assert_async(ignored[most], "gradbook.hf.patch: a label is negative, and is not the ignore_index")
    kept = order[:most]
    return rows.index_select(0, kept), target[kept]
