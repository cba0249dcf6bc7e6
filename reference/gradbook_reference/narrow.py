"""The narrow forms in which AdamW stores float32 values. Each is rounded at random, to keep its mean.

A float's bits, read as an integer, grow with its size. So adding random low bits and then dropping the low
bits is stochastic rounding. Every function takes blocks: matrices with `BLOCK` columns.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook_reference.dropout import key

BLOCK = 128  # values that share their scales
NAN = 0x7FC00000  # a GPU's own NaN has all its low bits set, and a carry would make a zero of it
TINY = 2.0**-126  # the least normal float32
LARGEST_ROOT = 0x5F000000  # the bits of 2⁶³, whose square is finite
WIDEST_RANGE = 32 << 23  # the roots of a block span at most 32 powers of two
LEAST_PEAK = 1e-30  # so that its reciprocal is finite

# The low bits of a float32 that a dtype lacks, and the factor that gives float32 that dtype's subnormals.
SIXTEEN_BITS = {torch.bfloat16: (16, 1.0), torch.float16: (13, 2.0**-112)}


def as_blocks(flat: Tensor) -> Tensor:
    """A vector as rows of `BLOCK`: a view, or a copy if the last row must be filled with zeros."""
    missing = -len(flat) % BLOCK
    return (F.pad(flat, (0, missing)) if missing else flat).view(-1, BLOCK)


def noise_keys(n_blocks: int, seed: int, step: Tensor) -> tuple[Tensor, Tensor]:
    """32 random bits for each row and each column. `row ^ column` is independent for any two elements."""
    count = step.long()
    start = key(count, key(torch.full_like(count, seed), torch.zeros_like(count)))
    rows = key(torch.arange(n_blocks, device=step.device), start)
    columns = key(torch.arange(BLOCK, device=step.device) + 2**31, start)
    return rows.int()[:, None], columns.int()


def bits_of(x: Tensor) -> Tensor:
    """The bits of a float32, with room for a carry in those of a NaN."""
    return x.view(torch.int32).clamp(max=NAN)


def join_weight(weight: Tensor, remainder: Tensor) -> Tensor:
    """The float32 master weight. The remainder counts 256ths of the gap between two 16-bit values."""
    dropped, scale = SIXTEEN_BITS[weight.dtype]
    rounded, extra = weight.float(), remainder.int()
    extra = torch.where(rounded == 0, extra.clamp(min=0), extra)  # someone has zeroed the weight
    bits = (rounded * scale).view(torch.int32) + (extra << (dropped - 8))  # (eq: join)
    return bits.view(torch.float32) * (1 / scale)


def split_weight(master: Tensor, dtype: torch.dtype, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest 16-bit weight, and the next 8 bits as a signed remainder."""
    dropped, scale = SIXTEEN_BITS[dtype]
    lost = dropped - 8
    kept = (bits_of(master * scale) + (noise & (2**lost - 1))) >> lost  # (eq: stochastic)
    nearest = (kept + 128) >> 8  # (eq: split)
    weight = (nearest << dropped).view(torch.float32) * (1 / scale)
    return weight.to(dtype), (kept - (nearest << 8)).to(torch.int8)  # (eq: split)


def to_bfloat16(x: Tensor, noise: Tensor) -> Tensor:
    """One of the two bfloat16 values around x: the nearer one is the more likely."""
    return ((bits_of(x) + (noise & 0xFFFF)) & -0x10000).view(torch.float32).bfloat16()  # (eq: coin)


def spacing(low: Tensor, high: Tensor) -> Tensor:
    """The distance, in a float's bits, between the codes 1 to 255 that cover `low` to `high`."""
    return (high - low) // 254 + 1


def dequantise_moments(first: Tensor, second: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The moments m and v, from 8 bits each and three scales for each block."""
    peak, low, high = scales[:, 0:1], scales[:, 1:2].view(torch.int32), scales[:, 2:3].view(torch.int32)
    code = second.int()
    root = torch.where(code == 0, 0, low + (code - 1) * spacing(low, high)).view(torch.float32)
    return first.float() * (peak * (1 / 127)) * root, root * root


def quantise_moments(m: Tensor, v: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """m / √v on an even scale, and √v on a logarithmic one. A zero stays exactly zero in both.

    The gradients in a block may differ by orders of magnitude, but m / √v is of the order of 1 for them all.
    The logarithm is a float's bits, which bend at each power of two. Between the two codes around one, the
    mean is too high by up to an eighth of their distance.
    """
    ratio = m * torch.rsqrt(v + TINY)  # (eq: ratio)
    ratio = torch.where(ratio == ratio, ratio, 0)  # a NaN does not spread to its block
    peak = ratio.abs().amax(1, keepdim=True).clamp(min=LEAST_PEAK)  # (eq: ratio)
    first = ((ratio * (127 * 2**16 / peak)).int() + (noise >> 8 & 0xFFFF)) >> 16  # (eq: ratio)

    root = (v.sqrt().view(torch.int32) & 0x7FFFFFFF).clamp(max=LARGEST_ROOT)  # (eq: logarithm)
    high = root.amax(1, keepdim=True)
    low = torch.where(root == 0, high, root).amin(1, keepdim=True).maximum(high - WIDEST_RANGE)
    place = (root - low).clamp(min=0).float() * (2**15 / spacing(low, high).float())  # (eq: logarithm)
    second = ((place.int() + (noise >> 17 & 0x7FFF)) >> 15).clamp(max=254) + 1  # (eq: logarithm)
    second = torch.where(root == 0, 0, second)

    scales = torch.cat([peak, low.view(torch.float32), high.view(torch.float32)], 1)
    return first.clamp(max=127).to(torch.int8), second.to(torch.uint8), scales
