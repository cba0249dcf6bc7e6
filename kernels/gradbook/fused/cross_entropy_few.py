"""The plain cross-entropy of a few rows, where the host's time is all that counts.

The kernels here have no arithmetic of their own. Each runs several of the usual steps in one launch, with
barriers between. They take bare pointers, since the host pays for each field of a tuple, None included.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.cross_entropy import gradient, statistics_kernel
from gradbook.fused.elementary import upcast
from gradbook.fused.labels import read_kernel
from gradbook.fused.loss import terms_kernel, unsupported, value_kernel
from gradbook.fused.matrix import at
from gradbook.fused.tiling import these_rows
from gradbook.runtime.launch import launch, next_power_of_2
from gradbook_reference.labels import Labels
from gradbook_reference.loss import Options
from gradbook_reference.pieces import ceil_div
from gradbook_reference.statistics import Classes, Statistics, Terms, Wanted

FEW = tl.constexpr(32)  # rows
WIDEST = 2**18  # a longer row would keep its one program busy for longer than the launches take
OPTIONS = ("ignore_index", "reduction")
_PLAIN = Wanted()


@triton.jit(do_not_specialize=["n_rows"])
def rows_kernel(
    Z, LABELS, TOP, OTHER_SUM, U_TARGET, n_rows, width, strides, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """The labels are not yet checked. One that is no class gives statistics that nothing reads."""
    statistics_kernel(
        Z, LABELS, Statistics(TOP, OTHER_SUM, U_TARGET, None, None, None, None, None, None, None),
        Classes(1.0, None, 0, None, None), n_rows, width, strides, ROWS, BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["n_rows", "ignore_index"])
def loss_kernel(
    Z, LABELS, TOP, OTHER_SUM, U_TARGET, n_rows, width, strides, TARGET, COUNTED, VALID, DIVISOR, LOSS,
    ignore_index, REDUCE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program. Without Z, the statistics are there already."""
    if Z is not None:
        rows_kernel(Z, LABELS, TOP, OTHER_SUM, U_TARGET, n_rows, width, strides, FEW, BLOCK)
    read_kernel(LABELS, Labels(TARGET, COUNTED, VALID, None, None), n_rows, 1, width, ignore_index, None, FEW)
    tl.debug_barrier()
    stats = Statistics(TOP, OTHER_SUM, U_TARGET, None, None, None, None, None, None, None)
    value_kernel(LOSS, stats, TARGET, None, None, DIVISOR, None, n_rows, REDUCE, FEW)


@triton.jit(do_not_specialize=["n_rows", "stride"])
def backward_kernel(
    Z, DZ, TARGET, DIVISOR, TOP, OTHER_SUM, U_TARGET, TERMS, UPSTREAM, stride, n_rows, width,
    strides, dz_strides, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    stats = Statistics(TOP, OTHER_SUM, U_TARGET, None, None, None, None, None, None, None)
    terms = Terms(TOP, TERMS, TERMS + n_rows, None, None, None, None)
    terms_kernel(terms, stats, UPSTREAM, stride, None, None, DIVISOR, None, n_rows, ROWS)
    tl.debug_barrier()
    row, lane = these_rows(ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    target = tl.load(TARGET + row, row < n_rows)
    for start in range(0, width, BLOCK):
        inside = (row < n_rows) & (lane < width - start)
        z = upcast(tl.load(at(Z, row, start + lane, strides), inside, 0))
        dz = gradient(z, target, Classes(1.0, None, 0, None, None), terms, row, start, lane, n_rows, width)
        tl.store(at(DZ, row, start + lane, dz_strides), dz, inside)


def serves(z: Tensor, options: Options) -> bool:
    n_rows, width = z.shape
    return 0 < n_rows <= FEW.value and width <= WIDEST and not unsupported(options, OPTIONS)


@functools.cache
def _tile(width: int) -> tuple[int, int]:
    """Rows and columns. One program takes all the rows, if they are narrow."""
    return (FEW.value, min(max(next_power_of_2(width), 16), 256)) if width <= 4096 else (1, 8192)


def forward(z: Tensor, given: Tensor, options: Options) -> tuple[Tensor, Labels, Statistics]:
    """The loss, from the labels as the caller gave them."""
    n_rows, width = z.shape
    (rows, cols), stats = _tile(width), Statistics.empty(z, _PLAIN)
    shared = given.contiguous(), *stats[:3], n_rows, width, z.stride()
    if rows == 1:
        launch(rows_kernel, (n_rows,), z)(z, *shared, rows, cols, num_warps=8)
    labels = Labels(given.new_empty(n_rows), given.new_empty(()), given.new_empty((), dtype=torch.bool))
    reduce, divisor = options.reduction != "none", labels.counted if options.reduction == "mean" else None
    loss = stats.top.new_empty(() if reduce else n_rows)
    launch(loss_kernel, (1,), z)(
        None if rows == 1 else z, *shared, *labels[:3], divisor, loss, options.ignore_index, reduce, cols,
        num_warps=8,
    )  # fmt: skip
    return loss, labels, stats


def backward(
    z: Tensor,
    target: Tensor,
    counted: Tensor,
    stats: Statistics,
    options: Options,
    upstream: Tensor,
    out: Tensor,
) -> None:
    n_rows, width = z.shape
    (rows, cols), terms = _tile(width), stats.top.new_empty(2 * n_rows)
    divisor = counted if options.reduction == "mean" else None
    launch(backward_kernel, (ceil_div(n_rows, rows),), z)(
        z, out, target, divisor, *stats[:3], terms, upstream, upstream.stride(0) if upstream.ndim else 0,
        n_rows, width, z.stride(), out.stride(), rows, cols, num_warps=8,
    )  # fmt: skip
