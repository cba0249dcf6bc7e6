"""bitsandbytes' 4-bit weights: each is one of 16 levels, times the scale of its block.

NF4 and FP4 differ only in their levels. With double quantisation the scales are stored the same way, as one
of 256 levels times the scale of a group of blocks, plus an offset.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Nested(NamedTuple):
    """How to turn a block's byte into its scale."""

    levels: Tensor  # [256]
    scales: Tensor  # one for each group
    offset: Tensor  # a scalar: the mean of the blocks' scales
    group: int  # blocks in a group


class FourBit(NamedTuple):
    """A quantised matrix. Its tensors are contiguous, and blocks run on from one row into the next."""

    packed: Tensor  # uint8: two weights in a byte, the first in the high bits
    levels: Tensor  # [16], from −1 to 1
    scales: Tensor  # one for each block: float32, or uint8 if `nested`
    block: int  # weights in a block, a power of two
    shape: tuple[int, int]
    nested: Nested | None = None


def dequantise(w: FourBit, dtype: torch.dtype) -> Tensor:
    """The matrix, computed in float32 and rounded once."""
    scales, count = w.scales, w.shape[0] * w.shape[1]
    if w.nested is not None:
        of_groups = w.nested.scales.repeat_interleave(w.nested.group)[: len(scales)]
        scales = w.nested.levels[scales.int()] * of_groups + w.nested.offset  # (eq: nested)
    pairs = torch.cartesian_prod(w.levels, w.levels)  # a byte's two levels, at the row with its number
    packed = F.pad(w.packed.flatten(), (0, len(scales) * w.block // 2 - w.packed.numel()))  # whole blocks
    values = F.embedding(packed.int(), pairs).view(-1, w.block) * scales[:, None]  # (eq: dequantise)
    return values.flatten()[:count].to(dtype).view(w.shape)
