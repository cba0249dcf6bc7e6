"""The plain cross-entropy of a few rows, where the host's time is all that counts.

The kernels here have no arithmetic of their own. Each runs two of the usual steps, with a barrier between, in
one launch. They take bare pointers, since the host pays for each field of a tuple, None included.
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


@triton.jit(do_not_specialize=["n_rows", "width", "ignore_index"])
def loss_kernel(
    LOSS, LABELS, TARGET, COUNTED, VALID, DIVISOR, TOP, OTHER_SUM, U_TARGET, n_rows, width, ignore_index,
    REDUCE: tl.constexpr,
):  # fmt: skip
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
    cols = min(max(next_power_of_2(width), 16), 8192)
    return min(8192 // cols, FEW.value), cols


def forward(z: Tensor, given: Tensor, options: Options) -> tuple[Tensor, Labels, Statistics]:
    """The loss, from the labels as the caller gave them."""
    n_rows, width = z.shape
    (rows, cols), stats, given = _tile(width), Statistics.empty(z, _PLAIN), given.contiguous()
    launch(rows_kernel, (ceil_div(n_rows, rows),), z)(
        z, given, *stats[:3], n_rows, width, z.stride(), rows, cols, num_warps=8
    )
    labels = Labels(given.new_empty(n_rows), given.new_empty(()), given.new_empty((), dtype=torch.bool))
    reduce, divisor = options.reduction != "none", labels.counted if options.reduction == "mean" else None
    loss = stats.top.new_empty(() if reduce else n_rows)
    launch(loss_kernel, (1,), z)(
        loss, given, *labels[:3], divisor, *stats[:3], n_rows, width, options.ignore_index, reduce
    )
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
