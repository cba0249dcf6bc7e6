"""The fast path of the fused head: softmax inside the first product, with no pass over the logits.

x, weight and bias have unit stride in their last dimension, and rows that start on 16-byte boundaries.
"""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused import tiled_product
from gradbook.fused.cross_entropy import IGNORED, column_of, gradient
from gradbook.fused.elementary import exp, upcast
from gradbook.fused.logsumexp import INF, finite
from gradbook.fused.matrix import at
from gradbook.fused.softcap import scale_and_cap, slope
from gradbook.fused.tiled_product import pair_corner, pair_count, pair_of_logits
from gradbook.fused.tiling import along_rows, these_rows
from gradbook.runtime.launch import card, launch
from gradbook_reference import linear_cross_entropy as reference
from gradbook_reference.pieces import ceil_div
from gradbook_reference.statistics import Classes, Statistics, Terms, Wanted

HEADROOM = tl.constexpr(reference.HEADROOM)
DWARF = tl.constexpr(reference.DWARF)


@triton.jit(do_not_specialize=["n_rows"])
def target_logit_kernel(
    X, W, BIAS, TARGET, U_TARGET, classes, n_rows, width, hidden, x_strides, w_strides,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = these_rows(ROWS)
    y = tl.load(TARGET + row, row < n_rows, IGNORED) - classes.first
    here = (y >= 0) & (y < width)
    z = tl.zeros((ROWS,), U_TARGET.dtype.element_ty)
    for start in range(0, hidden, BLOCK):
        k = start + tl.arange(0, BLOCK)[None, :]
        x = tl.load(at(X, row[:, None], k, x_strides), here[:, None] & (k < hidden), 0)
        w = tl.load(at(W, y[:, None], k, w_strides), here[:, None] & (k < hidden), 0)
        z += tl.sum(upcast(x) * upcast(w), 1)  # (eq: u-target)
    if BIAS is not None:
        z += upcast(tl.load(BIAS + y, here, 0))
    tl.store(U_TARGET + row, tl.where(here, scale_and_cap(z, classes.scale, classes.cap), -INF), row < n_rows)


@triton.jit
def masked_slope(others, cap):
    """The cap's slope, and 0 at −∞. Reading the unmasked logits would keep a second tile in registers."""
    if cap is None:
        return tl.full(others.shape, 1, others.dtype)
    else:
        return tl.clamp(slope(others, 1.0, cap), 0.0, 1.0)  # the clamp is part of the last multiplication


@triton.jit(do_not_specialize=["n_rows"])
def exp_tiles_kernel(
    X, W, E, n_rows, width, hidden, BIAS, TARGET, U_TARGET, SUMS, SHIFTS, LIVE, classes,
    ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    slots = tl.cast(n_rows, tl.int64)  # of each tile, in SUMS and SHIFTS
    n_rows = tl.minimum(n_rows, tl.load(LIVE).to(tl.int32))
    pairs = pair_count(n_rows, width, ROWS, TILE)
    for p in tl.range(tl.program_id(0), pairs, tl.num_programs(0), flatten=True):
        m, n = pair_corner(p, n_rows, width, ROWS, TILE)
        tiles = pair_of_logits(X, W, BIAS, m, n, width, hidden, ROWS, TILE, DEPTH)
        row, lane = m + tl.arange(0, ROWS), tl.arange(0, TILE)[None, :]
        y = column_of(tl.load(TARGET + row, row < n_rows), classes)[:, None]
        u_target = tl.load(U_TARGET + row, row < n_rows)
        for i in tl.static_range(2):
            first = n + i * TILE
            u = scale_and_cap(tiles[i], classes.scale, classes.cap)
            others = tl.where(lane != y - first, u, -INF)  # (eq: other-sum)
            if first + TILE > width:  # padding reads as a logit of 0, which may dwarf the real ones
                others = tl.where(lane < width - first, others, -INF)  # (eq: padding)
            high = tl.max(others, 1)  # (eq: shift)
            shift = tl.where(high > u_target + HEADROOM, high, u_target)  # (eq: shift)
            e = exp(others - finite(shift)[:, None])  # (eq: exp)
            if E is not None:  # first, so that the tile is on its way while its rows are summed
                E.store([m, first], (e * masked_slope(others, classes.cap)).to(E.dtype))  # (eq: exp)
            slot = first // TILE * slots + row
            tl.store(SUMS + slot, tl.sum(e, 1), (row < n_rows) & (first < width))  # (eq: other-sum)
            tl.store(SHIFTS + slot, shift, (row < n_rows) & (first < width))


@triton.jit
def lift(E, SHIFTS, row, chosen, top, n_rows, width, strides, TILE: tl.constexpr):
    """Bring every tile of the chosen rows of E to its row's shift, `top`."""
    row, chosen, top = row[:, None, None], chosen[:, None, None], top[:, None, None]
    for start in range(0, tl.cdiv(width, TILE), 16):
        tile = start + tl.arange(0, 16).to(tl.int64)[None, :, None]
        keep = exp(tl.load(SHIFTS + tile * n_rows + row, chosen & (tile * TILE < width)) - top)  # (eq: lift)
        col = tile * TILE + tl.arange(0, TILE)[None, None, :]
        e = upcast(tl.load(at(E, row, col, strides), chosen & (col < width)))
        tl.store(at(E, row, col, strides), e * keep, chosen & (col < width))  # (eq: lift)


@triton.jit(do_not_specialize=["n_rows"])
def add_tiles_kernel(
    SUMS, SHIFTS, E, LIVE, out, n_rows, width, strides,
    ROWS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, tiles = these_rows(ROWS), tl.cdiv(width, TILE)
    inside = (row < n_rows) & (row < tl.load(LIVE))
    u_target = tl.load(out.u_target + row, inside, 0)
    top, other_sum = u_target, tl.zeros_like(u_target)
    for start in range(0, tiles, BLOCK):  # the online-logsumexp merge, over tiles
        tile = start + tl.arange(0, BLOCK).to(tl.int64)[:, None]
        shifts = tl.load(SHIFTS + tile * n_rows + row, inside & (tile < tiles), -INF)
        sums = tl.load(SUMS + tile * n_rows + row, inside & (tile < tiles), 0)
        new_top = tl.maximum(top, tl.max(shifts, 0))  # (eq: lift)
        shift = finite(new_top)
        other_sum = other_sum * exp(top - shift) + tl.sum(sums * exp(shifts - shift), 0)  # (eq: tile-sums)
        top = new_top
    tl.store(out.top + row, top, inside)
    tl.store(out.other_sum + row, other_sum, inside)
    if E is not None:
        if tl.sum((top > u_target).to(tl.int32)) > 0:  # rare: some tile took a shift of its own
            lift(E, SHIFTS, row, top > u_target, finite(top), n_rows, width, strides, TILE)


@triton.jit(do_not_specialize=["n_rows"])
def fold_target_kernel(E, TARGET, SCALE, classes, stats, terms, n_rows, strides, ROWS: tl.constexpr):
    row = these_rows(ROWS)
    target = tl.load(TARGET + row, row < n_rows, IGNORED)
    counted = target != IGNORED
    u_target, softmax = tl.load(stats.u_target + row, counted), tl.load(terms.softmax + row, counted)
    wanted = tl.load(terms.target + row, counted) * slope(u_target, 1.0, classes.cap)
    S = tl.load(stats.other_sum + row, counted) + exp(u_target - tl.load(stats.top + row, counted))
    least = tl.abs(wanted) * DWARF / S  # z-loss can make the softmax term 0
    a = tl.where(tl.abs(softmax) > least, softmax, least)  # (eq: fold)
    entry = tl.where(a != 0, wanted / a, 0).to(E.dtype.element_ty)  # (eq: fold)
    tl.store(at(E, row, target, strides), entry, counted)
    # The scale absorbs the entry's rounding error, which would otherwise bias every row the same way.
    scale = tl.where(upcast(entry) != 0, wanted / upcast(entry), a)  # (eq: unbias)
    tl.store(SCALE + row, tl.where(counted, scale * classes.scale, 0), row < n_rows)


@triton.jit(do_not_specialize=["n_rows"])
def gradient_tiles_kernel(
    X, W, DZ, n_rows, width, hidden, BIAS, TARGET, classes, terms,
    ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    pairs = pair_count(n_rows, width, ROWS, TILE)
    for p in tl.range(tl.program_id(0), pairs, tl.num_programs(0), flatten=True):
        m, n = pair_corner(p, n_rows, width, ROWS, TILE)
        tiles = pair_of_logits(X, W, BIAS, m, n, width, hidden, ROWS, TILE, DEPTH)
        row, lane = m + tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
        target = tl.load(TARGET + row, row < n_rows, IGNORED)
        for i in tl.static_range(2):
            dz = gradient(tiles[i], target, classes, terms, row, n + i * TILE, lane, n_rows, width)  # (eq: g)
            DZ.store([m, n + i * TILE], dz.to(DZ.dtype))


def exp_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, classes: Classes, E: Tensor | None,
    live: Tensor | None = None,
) -> Statistics:  # fmt: skip
    n_rows, (width, hidden) = len(x), weight.shape
    if live is None:  # one binary serves both, so a CUDA graph's capture needs none that its warm-up did not
        live = target.new_full((), n_rows)
    stats, operand_strides = Statistics.empty(x, Wanted()), (x.stride(), weight.stride())
    grid, settings = along_rows(x)
    launch(target_logit_kernel, grid, x)(
        x, weight, bias, target, stats.u_target, classes, n_rows, width, hidden, *operand_strides, **settings
    )
    sums, shifts = (stats.top.new_empty(ceil_div(width, reference.TILE), n_rows) for _ in range(2))
    grid, operands, settings = tiled_product.arguments(x, weight, E)
    launch(exp_tiles_kernel, grid, x)(
        *operands, bias, target, stats.u_target, sums, shifts, live, classes, **settings
    )
    strides, rows = None if E is None else E.stride(), 8
    threads = 256 if width % 16 == 0 else 512  # `lift` keeps an address for each element of a ragged row
    launch(add_tiles_kernel, (ceil_div(n_rows, rows),), x)(
        sums, shifts, E, live, stats, n_rows, width, strides,
        ROWS=rows, TILE=reference.TILE, BLOCK=512, num_warps=threads // card(x).warp,
    )  # fmt: skip
    return stats


def fold_target(E: Tensor, target: Tensor, classes: Classes, stats: Statistics, terms: Terms) -> Tensor:
    scale, rows = stats.top.new_empty(len(E)), 256
    launch(fold_target_kernel, (ceil_div(len(E), rows),), E)(
        E, target, scale, classes, stats, terms, len(E), E.stride(), ROWS=rows
    )
    return scale


def gradient_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    classes: Classes,
    terms: Terms,
    out: Tensor,
) -> None:
    grid, operands, settings = tiled_product.arguments(x, weight, out)
    launch(gradient_tiles_kernel, grid, x)(*operands, bias, target, classes, terms, **settings)
