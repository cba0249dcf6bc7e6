"""Leaves ignored tokens out of the head, when the host knows how many tokens count at most."""

import torch
from torch import Tensor

_FEW_IGNORED = 0.02  # of the tokens: leaving out fewer would cost more than it saves


def counted_first(target: Tensor, ignore_index: int, most: int) -> Tensor | None:
    """The positions of `most` tokens, with all that count; None for all. It does not wait for the GPU."""
    if most >= (1 - _FEW_IGNORED) * len(target):
        return None
    ignored, order = (target == ignore_index).byte().sort(stable=True)
    torch._assert_async(ignored[most], "gradbook.hf.patch: a label is negative, and is not the ignore_index")
    return order[:most]
