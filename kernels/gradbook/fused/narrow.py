"""Device functions for AdamW's narrow state. The twins of those in `gradbook_reference.narrow`."""

import triton
import triton.language as tl

from gradbook_reference import narrow

NAN = tl.constexpr(narrow.NAN)
TINY = tl.constexpr(narrow.TINY)
LARGEST_ROOT = tl.constexpr(narrow.LARGEST_ROOT)
WIDEST_RANGE = tl.constexpr(narrow.WIDEST_RANGE)
LEAST_PEAK = tl.constexpr(narrow.LEAST_PEAK)


@triton.jit
def as_int(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def reciprocal(x):
    """1 / x for a positive x, in two instructions. Division spends five more on the ends of the range."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def bits_of(x):
    return tl.minimum(as_int(x), NAN)


@triton.jit
def join_weight(weight, remainder):
    rounded, extra = weight.to(tl.float32), remainder.to(tl.int32)
    extra = tl.where(rounded == 0, tl.maximum(extra, 0), extra)
    if weight.dtype == tl.bfloat16:
        master = as_float(as_int(rounded) + (extra << 8))  # (eq: join)
    else:
        master = as_float(as_int(rounded * 2.0**-112) + (extra << 5)) * 2.0**112
    return master


@triton.jit
def split_weight(master, dtype: tl.constexpr, noise):
    if dtype == tl.bfloat16:
        kept = (bits_of(master) + (noise & 0xFF)) >> 8  # (eq: stochastic)
        weight = ((kept + 128) >> 8).to(tl.int16).to(dtype, bitcast=True)  # (eq: split)
    else:
        kept = (bits_of(master * 2.0**-112) + (noise & 0x1F)) >> 5
        weight = (as_float((kept + 128) >> 8 << 13) * 2.0**112).to(dtype)
    return weight, kept.to(tl.int8)  # (eq: split)


@triton.jit
def to_bfloat16(x, noise):
    return ((bits_of(x) + (noise & 0xFFFF)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)  # (eq: coin)


@triton.jit
def spacing(low, high):
    return ((high - low).to(tl.uint32) // 254).to(tl.int32) + 1


@triton.jit
def dequantise_moments(first, second, SCALES, exists):
    peak = tl.load(SCALES, exists, other=0.0)
    low, high = as_int(tl.load(SCALES + 1, exists, other=0.0)), as_int(tl.load(SCALES + 2, exists, other=0.0))
    code, gap = second.to(tl.int32), spacing(low, high)
    root = as_float(tl.where(code == 0, 0, (low - gap) + code * gap))
    return first.to(tl.float32) * (peak * (1 / 127)) * root, root * root


@triton.jit
def quantise_moments(m, v, noise, SCALES, exists):
    """Returns the codes, and stores the scales."""
    ratio = m * tl.rsqrt(v + TINY)  # (eq: ratio)
    peak = tl.maximum(tl.max(tl.abs(ratio), 1, keep_dims=True), LEAST_PEAK)  # it passes over NaN  (eq: ratio)
    first = ((ratio * (127 * 2**16 / peak)).to(tl.int32) + (noise >> 8 & 0xFFFF)) >> 16  # (eq: ratio)

    root = tl.minimum(tl.sqrt(v).to(tl.uint32, bitcast=True), LARGEST_ROOT).to(tl.int32)  # (eq: logarithm)
    high = tl.max(root, 1, keep_dims=True)
    low = tl.min((root - 1).to(tl.uint32), 1, keep_dims=True).to(tl.int32) + 1  # a zero wraps to the top
    low = tl.maximum(low, high - WIDEST_RANGE)
    place = tl.maximum(root - low, 0).to(tl.float32) * (2**15 / spacing(low, high).to(tl.float32))
    second = ((place.to(tl.int32) + (noise >> 17 & 0x7FFF)) >> 15) + 1  # (eq: logarithm)
    second = tl.minimum(tl.minimum(second, 255), root)  # any root but 0 has more bits than a code

    tl.store(SCALES, peak, exists)
    tl.store(SCALES + 1, as_float(low), exists)
    tl.store(SCALES + 2, as_float(high), exists)
    return tl.minimum(first, 127).to(tl.int8), second.to(tl.uint8)
