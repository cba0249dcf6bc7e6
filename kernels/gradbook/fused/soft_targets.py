"""Cross-entropy against a probability for every class: a pass for the statistics, and one for gradients."""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.cross_entropy import times, weighted
from gradbook.fused.divergence import advance
from gradbook.fused.elementary import exp, upcast
from gradbook.fused.logsumexp import INF, finite
from gradbook.fused.matrix import at
from gradbook.fused.softcap import scale_and_cap, slope
from gradbook.fused.tiling import along_rows, over_tiles, these_rows, this_tile
from gradbook.runtime.launch import launch
from gradbook_reference.precision import compute_dtype
from gradbook_reference.soft_targets import Statistics, Terms
from gradbook_reference.statistics import Classes


@triton.jit
def tiles(Z, TARGET, classes, smoothing, row, col, n_rows, width, strides, target_strides):
    """u and c, which are −∞ and 0 beyond the last class. `smoothing` is (1 − ε, ε/V)."""
    inside = (row < n_rows) & (col < width)
    u = scale_and_cap(upcast(tl.load(at(Z, row, col, strides), inside, 0)), classes.scale, classes.cap)
    target = upcast(tl.load(at(TARGET, row, col, target_strides), inside, 0)).to(u.dtype)
    c = weighted(target * smoothing[0] + smoothing[1], classes, col, width)
    return tl.where(col < width, u, -INF), tl.where(col < width, c, 0)


@triton.jit(do_not_specialize=["n_rows"])
def statistics_kernel(
    Z, TARGET, out, classes, smoothing, n_rows, width, strides, target_strides,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = these_rows(ROWS)
    zero = tl.zeros((ROWS,), out.top.dtype.element_ty)
    top, total, mass, gaps = zero - INF, zero, zero, zero
    for start in range(0, width, BLOCK):
        col = start + tl.arange(0, BLOCK)[None, :]
        u, c = tiles(Z, TARGET, classes, smoothing, row[:, None], col, n_rows, width, strides, target_strides)
        top, gap, drop, keep = advance(top, u)
        gaps += mass * drop + tl.sum(times(c, gap), 1)  # Σ c · (u − top)
        total, mass = keep * total + tl.sum(exp(gap), 1), mass + tl.sum(c, 1)
    results = finite(top), tl.log(total), mass, mass * tl.log(total) - gaps
    for i in tl.static_range(len(results)):
        tl.store(out[i] + row, results[i], row < n_rows)


@triton.jit(do_not_specialize=["n_rows"])
def gradient_kernel(
    Z, TARGET, DZ, DTARGET, classes, smoothing, terms, n_rows, width, strides, target_strides, dz_strides,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, col = this_tile(width, ROWS, BLOCK)
    inside = (row < n_rows) & (col < width)
    u, c = tiles(Z, TARGET, classes, smoothing, row, col, n_rows, width, strides, target_strides)
    log_q = (u - tl.load(terms.top + row, row < n_rows)) - tl.load(terms.log_sum + row, row < n_rows)
    upstream = tl.load(terms.upstream + row, row < n_rows)
    if DZ is not None:
        du = tl.load(terms.softmax + row, row < n_rows) * exp(log_q) - upstream * c
        tl.store(at(DZ, row, col, dz_strides), du * slope(u, classes.scale, classes.cap), inside)
    if DTARGET is not None:
        factor = weighted(-upstream * smoothing[0], classes, col, width)
        tl.store(at(DTARGET, row, col, (width, 1)), times(factor, log_q), inside)


def forward(z: Tensor, target: Tensor, classes: Classes, smoothing: float) -> Statistics:
    stats = Statistics._make(z.new_empty(len(z), dtype=compute_dtype(z.dtype)) for _ in Statistics._fields)
    grid, settings = along_rows(z)
    launch(statistics_kernel, grid, z)(
        z, target, stats, classes, (1 - smoothing, smoothing / z.shape[1]), *z.shape, z.stride(),
        target.stride(), **settings,
    )  # fmt: skip
    return stats


def backward(
    z: Tensor, target: Tensor, classes: Classes, smoothing: float, terms: Terms, dz: Tensor | None,
    dtarget: Tensor | None,
) -> None:  # fmt: skip
    grid, settings = over_tiles(z)
    launch(gradient_kernel, grid, z)(
        z, target, dz, dtarget, classes, (1 - smoothing, smoothing / z.shape[1]), terms, *z.shape, z.stride(),
        target.stride(), None if dz is None else dz.stride(), **settings,
    )  # fmt: skip
