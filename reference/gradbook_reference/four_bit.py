"""4-bit weights: each is one of 16 levels, times the scale of its block.

bitsandbytes' NF4 and FP4 differ only in their levels. With double quantisation the scales are stored the same
way, as one of 256 levels times the scale of a group of blocks, plus an offset.

A stack of experts is in NF4, or in MXFP4, whose scales are powers of two.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook_reference.pieces import spans

# fmt: off
LEVELS = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
        0.7229568362236023, 1.0,
    ),
    "mxfp4": (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0),
}
# fmt: on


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


class FourBitStack(NamedTuple):
    """A quantised matrix for each expert. A block lies within one row, so no two experts share a scale."""

    packed: Tensor  # uint8 [experts, out, in / 2]. A byte's first weight is high in NF4, and low in MXFP4.
    scales: Tensor  # [experts, out, in / block]: floats in NF4, and exponents plus 127, as uint8, in MXFP4
    kind: str  # "nf4" or "mxfp4"

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, out, pairs = self.packed.shape
        return experts, out, 2 * pairs

    def select(self, experts: slice | Tensor) -> "FourBitStack":
        """The stack of those experts."""
        return FourBitStack(self.packed[experts], self.scales[experts], self.kind)


def mxfp4_stack(blocks: Tensor, scales: Tensor) -> FourBitStack:
    """A view of gpt-oss's published tensors: [experts, out, in / 32, 16] and [experts, out, in / 32]."""
    return FourBitStack(blocks.flatten(2), scales, "mxfp4")


def quantise_stack(weight: Tensor) -> FourBitStack:
    """[experts, out, in] in NF4, with blocks of 64, or of the largest power of two that divides `in`.

    A block's scale is its largest magnitude, which the dtype of `weight` holds exactly.
    """
    if weight.ndim != 3 or weight.shape[2] % 2 != 0:
        raise ValueError(
            f"quantise_stack: weight has shape {tuple(weight.shape)}, but must have shape "
            "[experts, out, in], with an even `in`"
        )
    experts, out, width = weight.shape
    block = math.gcd(width, 64)
    levels = weight.new_tensor(LEVELS["nf4"], dtype=torch.float32)
    midpoints = (levels[1:] + levels[:-1]) / 2
    packed = weight.new_empty(experts, out, width // 2, dtype=torch.uint8)
    scales = weight.new_empty(experts, out, width // block)
    for some in spans(experts, 2**24 // max(out * width, 1)):
        blocks = weight.detach()[some].contiguous().float().unflatten(2, (-1, block))
        largest = blocks.abs().amax(3, keepdim=True)
        fractions = blocks / torch.where(largest == 0, 1, largest)
        codes = torch.bucketize(fractions, midpoints, out_int32=True).flatten(2)
        packed[some] = codes[..., ::2] << 4 | codes[..., 1::2]
        scales[some] = largest[..., 0]
    return FourBitStack(packed, scales, "nf4")


def dequantise_stack(w: FourBitStack, dtype: torch.dtype) -> Tensor:
    """[experts, out, in], computed in float32 and rounded once."""
    levels = w.packed.new_tensor(LEVELS[w.kind], dtype=torch.float32)
    pairs = torch.cartesian_prod(levels, levels)
    scales = w.scales.float()
    if w.kind == "mxfp4":
        pairs = pairs.flip(1)
        scales = torch.exp2(scales - 127)
    values = F.embedding(w.packed.int(), pairs).view(*scales.shape, -1) * scales[..., None]
    return values.to(dtype).view(w.shape)
