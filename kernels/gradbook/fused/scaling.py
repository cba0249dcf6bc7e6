"""Multiplying the head's small operands and its gradients by float32 factors, with one rounding."""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import upcast
from gradbook.fused.matrix import at, count_blocks
from gradbook.fused.tiling import over_tiles, this_tile
from gradbook.runtime.launch import card, launch
from gradbook_reference.pieces import ceil_div


@triton.jit(do_not_specialize=["n_rows"])
def scale_rows_kernel(
    X, SCALE, OUT, n_rows, width, strides, out_strides, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row, col = this_tile(width, ROWS, BLOCK)
    inside = (row < n_rows) & (col < width)
    x = upcast(tl.load(at(X, row, col, strides), inside))
    tl.store(at(OUT, row, col, out_strides), x * tl.load(SCALE + row, row < n_rows), inside)


@triton.jit
def scale_in_place_kernel(X, FACTOR, size, BLOCK: tl.constexpr):
    factor = tl.load(FACTOR)
    if factor != 1:  # the usual factor costs no traffic, and the host never has to know
        for block in range(tl.program_id(0), count_blocks(size, BLOCK), tl.num_programs(0)):
            i = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            x = upcast(tl.load(X + i, i < size))
            tl.store(X + i, tl.where(x == 0, 0, x * factor), i < size)  # (eq: late)


def scale_rows(x: Tensor, scale: Tensor, out: Tensor) -> Tensor:
    grid, settings = over_tiles(x)
    launch(scale_rows_kernel, grid, x)(x, scale, out, *x.shape, x.stride(), out.stride(), **settings)
    return out


def scale_in_place(x: Tensor, factor: Tensor) -> Tensor:
    block, gpu = 8192, card(x)
    grid = (min(ceil_div(x.numel(), block), 16 * gpu.processors),)
    launch(scale_in_place_kernel, grid, x)(x, factor, x.numel(), BLOCK=block, num_warps=256 // gpu.warp)
    return x
