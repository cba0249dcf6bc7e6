"""From 4 bits straight to FP8. `fused/fp8.py` launches these kernels, for rows that hold whole blocks.

A block has only 16 values. So those are cast, into four registers, and each weight picks its byte from there.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from gradbook.fused.fp8_kernels import my_corner, row_largest, store_scales, store_values
from gradbook.fused.matrix import block


@triton.jit
def blocks_at(W, rows, across, n_rows, n_cols, GROUP: tl.constexpr, BLOCK: tl.constexpr, COLS: tl.constexpr):
    """The blocks in those rows and that run of columns: their numbers, which exist, and their scales."""
    _, _, SCALES, SCALE_LEVELS, GROUP_SCALES, OFFSET = W
    in_row = across * (COLS // BLOCK) + tl.arange(0, COLS // BLOCK)[None, :]
    blocks = rows * (n_cols // BLOCK) + in_row
    exists = (rows < n_rows) & (in_row < n_cols // BLOCK)
    scales = tl.load(SCALES + blocks, exists, other=0)
    if GROUP > 0:
        of_group = tl.load(GROUP_SCALES + blocks // GROUP, exists, other=0.0)
        scales = tl.load(SCALE_LEVELS + scales.to(tl.int32)) * of_group + tl.load(OFFSET)
    return blocks, exists, tl.where(exists, scales, 0.0)


@triton.jit
def four_values(LEVELS, scales, factors):
    """A word for each block, with the casts of four of its levels."""
    word = tl.zeros(scales.shape, tl.int32)
    for i in tl.static_range(4):
        value = (tl.load(LEVELS + i) * scales * factors).to(tl.float8e4nv)
        word |= value.to(tl.uint8, bitcast=True).to(tl.int32) << 8 * i
    return word[:, :, None]


@triton.jit
def pick(low, high, codes):
    """For each of the four lowest nibbles of `codes`, that one of the eight bytes of `low` and `high`."""
    return libdevice.byte_perm(tl.broadcast_to(low, codes.shape), tl.broadcast_to(high, codes.shape), codes)


@triton.jit
def values_of(W, blocks, exists, scales, factors, BLOCK: tl.constexpr):
    """Those blocks' weights times their rows' factors, in FP8."""
    WORDS, LEVELS = W[0].to(tl.pointer_type(tl.int32)), W[1]
    at = blocks[:, :, None] * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[None, None, :]
    codes = tl.load(WORDS + at, exists[:, :, None], other=0)
    codes = (codes & 0x0F0F0F0F) << 4 | (codes >> 4) & 0x0F0F0F0F  # a byte's high half comes first
    codes = tl.interleave(codes, codes >> 16)
    places = codes & 0x7777
    low = pick(four_values(LEVELS, scales, factors), four_values(LEVELS + 4, scales, factors), places)
    high = pick(four_values(LEVELS + 8, scales, factors), four_values(LEVELS + 12, scales, factors), places)
    words = pick(low, high, (codes >> 1) & 0x4444 | 0x3210)
    values = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.uint8)
    return tl.reshape(values, (blocks.shape[0], blocks.shape[1] * BLOCK)).to(tl.float8e4nv, bitcast=True)


@triton.jit
def cast_four_bit_kernel(
    W, VALUES, SCALES, n_rows, n_cols,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """A quantiser gives each block's largest weight the largest level, so the scales tell a row's largest."""
    rows = block(tl.program_id(0), ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    blocks, exists, scales = blocks_at(W, rows, 0, n_rows, n_cols, GROUP, BLOCK, COLS)
    largest_level = tl.max(tl.abs(tl.load(W[1] + tl.arange(0, 16))))
    factors = store_scales(SCALES, rows, n_rows, row_largest(largest_level * scales))
    values = values_of(W, blocks, exists, scales, factors, BLOCK)
    store_values(VALUES, rows, cols, values, (rows < n_rows) & (cols < n_cols))


@triton.jit
def transpose_four_bit_kernel(
    W, FACTORS, factor_stride, OUT, n_rows, n_cols, room,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    down, across = my_corner(n_cols, COLS)
    rows = block(down, ROWS)[:, None]
    cols = block(across, COLS)[None, :]
    blocks, exists, scales = blocks_at(W, rows, across, n_rows, n_cols, GROUP, BLOCK, COLS)
    factors = tl.load(FACTORS + rows * factor_stride, rows < n_rows, other=0.0)
    values = values_of(W, blocks, exists, scales, factors, BLOCK)
    store_values(OUT, cols, rows, values, (rows < room) & (cols < n_cols))
