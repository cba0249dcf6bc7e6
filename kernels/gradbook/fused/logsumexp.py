"""log Σ exp(u) over each row, in one pass. x is [rows, width], and u = scale_and_cap(x)."""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import exp, upcast
from gradbook.fused.matrix import at
from gradbook.fused.softcap import scale_and_cap, slope
from gradbook.fused.tiling import along_rows, count_parts, over_tiles, these_rows, this_tile
from gradbook.runtime.launch import launch
from gradbook_reference.precision import compute_dtype

INF = tl.constexpr(float("inf"))


@triton.jit
def finite(top):
    """What to subtract before exp: the maximum, or 0 where that is infinite, since ∞ − ∞ is NaN."""
    return tl.where(tl.abs(top) == INF, 0, top)  # (eq: guard)


@triton.jit(do_not_specialize=["n_rows"])
def forward_kernel(
    X, LSE, TOP, TOTAL, n_rows, width, strides, scale, cap, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = these_rows(ROWS)
    part, parts = tl.program_id(1), tl.num_programs(1)  # programs that share a row take its tiles in turn
    top = tl.full((ROWS,), -INF, TOP.dtype.element_ty)
    total = tl.zeros_like(top)
    for start in range(part * BLOCK, width, parts * BLOCK):
        col = start + tl.arange(0, BLOCK)[None, :]
        x = tl.load(at(X, row[:, None], col, strides), (row[:, None] < n_rows) & (col < width), 0)
        u = tl.where(col < width, scale_and_cap(upcast(x), scale, cap), -INF)  # (eq: softcap)
        new_top = tl.maximum(top, tl.max(u, 1))  # (eq: merge)
        shift = finite(new_top)  # (eq: guard)
        total = total * exp(top - shift) + tl.sum(exp(u - shift[:, None]), 1)  # (eq: merge)
        top = new_top
    slot = row * parts + part
    tl.store(LSE + slot, finite(top) + tl.log(total), row < n_rows)  # (eq: lse)
    tl.store(TOP + slot, top, row < n_rows)
    tl.store(TOTAL + slot, total, row < n_rows)


@triton.jit
def merge_kernel(TOPS, TOTALS, LSE, TOP, TOTAL, PARTS: tl.constexpr):
    """One row's results, from those of its parts."""
    row = tl.program_id(0)
    slot = row * PARTS + tl.arange(0, PARTS)
    tops = tl.load(TOPS + slot)
    top = tl.max(tops)
    total = tl.sum(tl.load(TOTALS + slot) * exp(tops - finite(top)))  # (eq: merge)
    tl.store(LSE + row, finite(top) + tl.log(total))  # (eq: lse)
    tl.store(TOP + row, top)
    tl.store(TOTAL + row, total)


@triton.jit(do_not_specialize=["n_rows"])
def backward_kernel(
    DY, X, TOP, TOTAL, DX, n_rows, width, strides, scale, cap, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row, col = this_tile(width, ROWS, BLOCK)
    inside = (row < n_rows) & (col < width)
    x = tl.load(at(X, row, col, strides), inside, 0)
    top, total = tl.load(TOP + row, row < n_rows), tl.load(TOTAL + row, row < n_rows)
    weight = tl.where(total == 0, 0, tl.load(DY + row, row < n_rows) / total)  # (eq: softmax)
    u = scale_and_cap(upcast(x), scale, cap)  # (eq: softcap)
    du = weight * exp(u - finite(top))  # (eq: softmax)
    tl.store(at(DX, row, col, (width, 1)), du * slope(u, scale, cap), inside)  # (eq: slope)


def forward(x: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
    (grid, settings), parts = along_rows(x), count_parts(x)
    lse, top, total = (x.new_empty(len(x) * parts, dtype=compute_dtype(x.dtype)) for _ in range(3))
    launch(forward_kernel, (*grid, parts), x)(
        x, lse, top, total, *x.shape, x.stride(), scale, cap, **settings
    )
    if parts > 1:
        tops, totals = top, total
        lse, top, total = (tops.new_empty(len(x)) for _ in range(3))
        launch(merge_kernel, (len(x),), x)(tops, totals, lse, top, total, parts, num_warps=1)
    return lse, top, total


def backward(dy: Tensor, x: Tensor, top: Tensor, total: Tensor, scale: float, cap: float | None) -> Tensor:
    dx = x.new_empty(x.shape)
    grid, settings = over_tiles(x)
    launch(backward_kernel, grid, x)(
        dy.contiguous(), x, top, total, dx, *x.shape, x.stride(), scale, cap, **settings
    )
    return dx
