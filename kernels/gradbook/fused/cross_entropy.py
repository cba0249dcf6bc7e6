"""Cross-entropy as two passes over the logits: forward makes each row's statistics, backward applies terms.

No kernel here has a flag. A statistic or a term that is not used is None, and Triton compiles it out.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import exp, upcast
from gradbook.fused.logsumexp import INF, finite
from gradbook.fused.matrix import at
from gradbook.fused.softcap import scale_and_cap, slope
from gradbook.fused.tiling import along_rows, count_parts, over_tiles, these_rows, this_tile
from gradbook.runtime.launch import launch
from gradbook_reference import statistics
from gradbook_reference.pieces import ceil_div, each, take
from gradbook_reference.statistics import Classes, Statistics, Terms, Wanted

IGNORED = tl.constexpr(statistics.IGNORED)


@triton.jit
def times(e, gap):
    """e · gap, taking 0 · ∞ as 0: a class with probability 0 adds nothing."""
    return tl.where(e == 0, 0, e * gap)


@triton.jit
def column_of(class_, classes):
    """Where a class is in this block of columns. It may lie outside."""
    return (class_ - classes.first).to(tl.int32)


@triton.jit
def weighted(value, classes, col, width):
    """value · w[col]."""
    if classes.weights is not None:
        value = value * tl.load(classes.weights + col, col < width, 0)
    return value


@triton.jit(do_not_specialize=["n_rows"])
def statistics_kernel(
    Z, TARGET, out, classes, n_rows, width, strides, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = these_rows(ROWS)
    inside = row < n_rows
    target = tl.load(TARGET + row, inside, IGNORED)
    read = inside if out.best is not None else target != IGNORED
    y = column_of(target, classes)
    here = (y >= 0) & (y < width)
    z_y = upcast(tl.load(at(Z, row, y, strides), here, 0))
    u_target = tl.where(here, scale_and_cap(z_y, classes.scale, classes.cap), -INF)  # (eq: u-target)
    zero = tl.zeros_like(u_target)
    top, other_sum = u_target, zero
    total, moment, best, z_excluded, argmax = zero, zero, zero - INF, zero - INF, tl.zeros_like(y)
    gaps, mass = zero, zero
    lane = tl.arange(0, BLOCK)[None, :]
    part, parts = tl.program_id(1), tl.num_programs(1)  # programs that share a row take its tiles in turn
    for start in range(part * BLOCK, width, parts * BLOCK):
        col, allowed = start + lane, lane < width - start
        z = upcast(tl.load(at(Z, row[:, None], col, strides), read[:, None] & allowed, 0))
        if classes.excluded is not None:
            allowed &= lane != classes.excluded - classes.first - start
        u = scale_and_cap(z, classes.scale, classes.cap)  # (eq: softcap)
        others = tl.where(allowed & (lane != y[:, None] - start), u, -INF)  # (eq: other-sum)
        new_top = tl.maximum(top, tl.max(others, 1))  # (eq: top)
        drop, gap = top - finite(new_top), others - finite(new_top)[:, None]
        e = exp(gap)  # (eq: other-sum)
        if out.moment is not None:
            moment = times(exp(drop), moment + other_sum * drop) + tl.sum(times(e, gap), 1)  # (eq: online)
        if out.gaps is not None:
            w = tl.where(allowed, weighted(tl.full((1, BLOCK), 1, u.dtype), classes, col, width), 0)
            below = tl.where(allowed, u - finite(new_top)[:, None], 0)
            gaps += mass * (finite(top) - finite(new_top)) + tl.sum(w * below, 1)  # (eq: total)
            mass += tl.sum(w, 1)
        top, other_sum = new_top, other_sum * exp(drop) + tl.sum(e, 1)  # (eq: other-sum)
        if out.total is not None:
            total += tl.sum(tl.where(allowed, weighted(u, classes, col, width), 0), 1)  # (eq: total)
        if out.best is not None:
            high = tl.max(tl.where(allowed, z, -INF), 1)
            index = tl.min(tl.where(allowed & (z == high[:, None]), col, width), 1)
            best, argmax = tl.maximum(best, high), tl.where(high > best, index, argmax)
        if out.z_excluded is not None:
            z_excluded = tl.maximum(z_excluded, tl.max(tl.where((col < width) & ~allowed, z, -INF), 1))
    results = top, other_sum, u_target, total, moment, best, classes.first + argmax, z_excluded, gaps, mass
    for i in tl.static_range(len(results)):
        if out[i] is not None:
            tl.store(out[i] + part * n_rows + row, results[i], inside)


@triton.jit
def gradient(z, target, classes, terms, row, start, lane, n_rows, width):
    """dL/dz for a tile of raw logits. `row` and `target` are [rows, 1]; its columns are `start + lane`."""
    col = start + lane
    inside = row < n_rows
    u = scale_and_cap(z, classes.scale, classes.cap)  # (eq: softcap)
    gap = u - tl.load(terms.top + row, inside)
    e = exp(gap)
    du = tl.load(terms.softmax + row, inside) * e  # (eq: gradient)
    if terms.entropy is not None:
        du += tl.load(terms.entropy + row, inside) * times(e, gap)  # (eq: d-entropy)
    y = column_of(target, classes)
    du = tl.where(lane == y - start, tl.load(terms.target + row, inside), du)  # (eq: at-target)
    if terms.uniform is not None:
        du += weighted(tl.load(terms.uniform + row, inside), classes, col, width)  # (eq: d-total)
    dz = tl.where(target != IGNORED, du * slope(u, classes.scale, classes.cap), 0)  # (eq: slope)
    if classes.excluded is not None:
        dz = tl.where(col != classes.excluded - classes.first, dz, 0)
    if terms.max_grad is not None:
        max_class = column_of(tl.load(terms.max_class + row, inside), classes)
        dz += tl.where(col == max_class, tl.load(terms.max_grad + row, inside), 0)  # (eq: d-max)
    return dz


@triton.jit(do_not_specialize=["n_rows"])
def gradient_kernel(
    Z, TARGET, DZ, classes, terms, n_rows, width, strides, dz_strides, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row, col = this_tile(width, ROWS, BLOCK)
    inside = (row < n_rows) & (col < width)
    z = upcast(tl.load(at(Z, row, col, strides), inside, 0))
    target = tl.load(TARGET + row, row < n_rows, IGNORED)
    dz = gradient(z, target, classes, terms, row, 0, col, n_rows, width)
    tl.store(at(DZ, row, col, dz_strides), dz, inside)


@triton.jit
def both(A, B, row, inside):
    return tl.load(A + row, inside), tl.load(B + row, inside)


@triton.jit(do_not_specialize=["n_rows"])
def merge_kernel(a, b, out, n_rows, ROWS: tl.constexpr):
    row = these_rows(ROWS)
    inside = row < n_rows
    top_a, top_b = both(a.top, b.top, row, inside)
    sum_a, sum_b = both(a.other_sum, b.other_sum, row, inside)
    top = tl.maximum(top_a, top_b, tl.PropagateNan.ALL)
    drop_a, drop_b = top_a - finite(top), top_b - finite(top)
    tl.store(out.top + row, top, inside)
    tl.store(out.other_sum + row, sum_a * exp(drop_a) + sum_b * exp(drop_b), inside)
    x, y = both(a.u_target, b.u_target, row, inside)
    tl.store(out.u_target + row, tl.maximum(x, y, tl.PropagateNan.ALL), inside)
    if out.total is not None:
        x, y = both(a.total, b.total, row, inside)
        tl.store(out.total + row, x + y, inside)
    if out.gaps is not None:
        x, y = both(a.gaps, b.gaps, row, inside)
        mass_a, mass_b = both(a.mass, b.mass, row, inside)
        gaps = x + mass_a * (finite(top_a) - finite(top)) + y + mass_b * (finite(top_b) - finite(top))
        tl.store(out.gaps + row, gaps, inside)
        tl.store(out.mass + row, mass_a + mass_b, inside)
    if out.moment is not None:
        x, y = both(a.moment, b.moment, row, inside)
        moment = times(exp(drop_a), x + sum_a * drop_a) + times(exp(drop_b), y + sum_b * drop_b)
        tl.store(out.moment + row, moment, inside)
    if out.best is not None:
        x, y = both(a.best, b.best, row, inside)
        first, second = both(a.argmax, b.argmax, row, inside)
        tl.store(out.best + row, tl.maximum(x, y, tl.PropagateNan.ALL), inside)
        tl.store(out.argmax + row, tl.where((y > x) | ((y == x) & (second < first)), second, first), inside)
    if out.z_excluded is not None:
        x, y = both(a.z_excluded, b.z_excluded, row, inside)
        tl.store(out.z_excluded + row, tl.maximum(x, y, tl.PropagateNan.ALL), inside)


def merge(a: Statistics, b: Statistics) -> Statistics:
    """One launch. The reference takes up to thirty, and a narrow head would wait for the host."""
    out, rows = each(torch.empty_like, a), 256
    launch(merge_kernel, (ceil_div(len(a.top), rows),), a.top)(a, b, out, len(a.top), ROWS=rows)
    return out


def forward(z: Tensor, target: Tensor, classes: Classes, wanted: Wanted) -> Statistics:
    (grid, settings), parts = along_rows(z), count_parts(z)
    stats = Statistics.empty(z if parts == 1 else z[:1].expand(parts * len(z), -1), wanted)
    if stats.gaps is not None and classes.weights is not None and z.shape[1] % 16:
        settings["BLOCK"] //= 2  # on a ragged row, each logit and each weight needs an address of its own
    launch(statistics_kernel, (*grid, parts), z)(z, target, stats, classes, *z.shape, z.stride(), **settings)
    while (parts := parts // 2) > 0:
        half = parts * len(z)
        stats = merge(take(stats, slice(half)), take(stats, slice(half, None)))
    return stats


def backward(z: Tensor, target: Tensor, classes: Classes, terms: Terms, out: Tensor) -> None:
    grid, settings = over_tiles(z)
    launch(gradient_kernel, grid, z)(
        z, target, out, classes, terms, *z.shape, z.stride(), out.stride(), **settings
    )
