"""log Σ exp(u) over each row, in one pass. x is [rows, width], and u = scale_and_cap(x)."""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import exp, upcast
from gradbook.fused.matrix import at
from gradbook.fused.softcap import scale_and_cap, slope
from gradbook.fused.tiling import along_rows, over_tiles, these_rows, this_tile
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
    top = tl.full((ROWS,), -INF, TOP.dtype.element_ty)
    total = tl.zeros_like(top)
    for start in range(0, width, BLOCK):
        col = start + tl.arange(0, BLOCK)[None, :]
        x = tl.load(at(X, row[:, None], col, strides), (row[:, None] < n_rows) & (col < width), 0)
        u = tl.where(col < width, scale_and_cap(upcast(x), scale, cap), -INF)  # (eq: softcap)
        new_top = tl.maximum(top, tl.max(u, 1))  # (eq: merge)
        shift = finite(new_top)  # (eq: guard)
        total = total * exp(top - shift) + tl.sum(exp(u - shift[:, None]), 1)  # (eq: merge)
        top = new_top
    tl.store(LSE + row, finite(top) + tl.log(total), row < n_rows)  # (eq: lse)
    tl.store(TOP + row, top, row < n_rows)
    tl.store(TOTAL + row, total, row < n_rows)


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
    lse, top, total = (x.new_empty(len(x), dtype=compute_dtype(x.dtype)) for _ in range(3))
    grid, settings = along_rows(x)
    launch(forward_kernel, grid, x)(x, lse, top, total, *x.shape, x.stride(), scale, cap, **settings)
    return lse, top, total


def backward(dy: Tensor, x: Tensor, top: Tensor, total: Tensor, scale: float, cap: float | None) -> Tensor:
    dx = x.new_empty(x.shape)
    grid, settings = over_tiles(x)
    launch(backward_kernel, grid, x)(
        dy.contiguous(), x, top, total, dx, *x.shape, x.stride(), scale, cap, **settings
    )
    return dx
