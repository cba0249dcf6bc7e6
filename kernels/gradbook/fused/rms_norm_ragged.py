"""RMSNorm for 16-bit rows whose width is no multiple of 16, so that they do not start on aligned addresses.

A thread moves 16 bytes in one instruction only from an aligned address. So a program reads the aligned window
around its row, and drops what belongs to the neighbours. The equations are those in `rms_norm`.
"""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.matrix import pointers, rounded
from gradbook.runtime.launch import PIPELINED, Card, Tile, next_power_of_2

VECTOR = tl.constexpr(8)  # elements in 16 bytes. Rows this far apart lie alike in their windows.


def serves(n_cols: int, *tensors: Tensor | None) -> bool:
    """Narrower rows go several to a program, and wider ones would not fit in its registers."""
    if n_cols % 16 == 0 or not 256 < n_cols < 4090:
        return False
    return all(x is None or (x.itemsize == 2 and x.is_contiguous()) for x in tensors)


def _window(n_cols: int, each: int, gpu: Card) -> Tile:
    """A row's window, with `each` elements for a thread."""
    cols = next_power_of_2(n_cols + VECTOR.value - 1)
    return Tile(1, cols, max(cols // (each * gpu.warp), 1))


def forward_tile(n_cols: int, gpu: Card) -> Tile:
    return _window(n_cols, 16, gpu)


def backward_tile(n_cols: int, gpu: Card) -> tuple[Tile, int, int]:
    """As `rms_norm.backward_tile`. The programs are a multiple of `VECTOR`, so each has one shift."""
    tile = _window(n_cols, 8, gpu)
    programs = max(4096 // tile.cols * gpu.processors // VECTOR.value, 1) * VECTOR.value
    return tile, 4 if gpu.arch in PIPELINED else 1, programs


@triton.jit
def shift_of(row, n_cols):
    """Where a row starts in its window."""
    return row % VECTOR * n_cols % VECTOR


@triton.jit
def window(X, row, n_cols, lane):
    return X[0] + tl.cast(row, tl.int64) * n_cols // VECTOR * VECTOR + lane


@triton.jit
def load(X, row, n_rows, n_cols, shift, lane):
    """A row's window in float32, with 0 for the neighbours' elements."""
    at, end = window(X, row, n_cols, lane), shift + n_cols
    mine = (lane >= shift) & (lane < end)
    x = tl.load(at, (lane < tl.cdiv(end, VECTOR) * VECTOR) & (row < n_rows - 1), other=0.0)
    if row == n_rows - 1:  # its window may pass the tensor's end
        x = tl.load(at, mine, other=0.0)
    return tl.where(mine, x.to(tl.float32), 0)


@triton.jit
def store(X, row, n_cols, shift, lane, value):
    """Whole vectors, and then the elements before and after them one by one."""
    at, end = window(X, row, n_cols, lane), shift + n_cols
    whole = (lane >= tl.cdiv(shift, VECTOR) * VECTOR) & (lane < end // VECTOR * VECTOR)
    tl.store(at, value, whole)
    tl.store(at, value, (lane >= shift) & (lane < end) & ~whole)


@triton.jit
def load_weight(W, cols, n_cols, weight_offset):
    w = 1.0
    if W is not None:
        w = tl.load(W + cols, (cols >= 0) & (cols < n_cols), other=0.0).to(tl.float32) + weight_offset
    return w


@triton.jit(do_not_specialize=["n_rows"])
def ragged_forward_kernel(
    X, RESIDUAL, TOTAL, Y, RSTD, W, n_rows, n_cols, eps, weight_offset,
    ROUND_BEFORE_WEIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row, lane = tl.program_id(0), tl.arange(0, COLS)
    shift = shift_of(row, n_cols)
    w = load_weight(W, lane - shift, n_cols, weight_offset)
    x = load(X, row, n_rows, n_cols, shift, lane)
    if RESIDUAL is not None:
        x = rounded(x + load(RESIDUAL, row, n_rows, n_cols, shift, lane), TOTAL)
        store(TOTAL, row, n_cols, shift, lane, x)
    rstd = tl.rsqrt(tl.sum(x * x) / n_cols + eps)
    x_hat = rounded(x * rstd, Y) if ROUND_BEFORE_WEIGHT else x * rstd
    store(Y, row, n_cols, shift, lane, x_hat * w)
    tl.store(pointers(RSTD, row, 0), rstd)


@triton.jit(do_not_specialize=["n_rows"])
def ragged_backward_kernel(
    X, RSTD, DY, DTOTAL, DX, W, PARTIAL_DW, n_rows, n_cols, weight_offset,
    ROUND_BEFORE_WEIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    program, lane = tl.program_id(0), tl.arange(0, COLS)
    shift = shift_of(program, n_cols)
    cols, dw = lane - shift, tl.zeros((COLS,), tl.float32)
    w = load_weight(W, cols, n_cols, weight_offset)
    for row in tl.range(program, n_rows, tl.num_programs(0), num_stages=STAGES):
        rstd = tl.load(pointers(RSTD, row, 0))
        x_hat = load(X, row, n_rows, n_cols, shift, lane) * rstd
        dy = load(DY, row, n_rows, n_cols, shift, lane)
        if DX is not None:
            dx = rstd * (dy * w - tl.sum(dy * w * x_hat) / n_cols * x_hat)
            if DTOTAL is not None:
                dx += load(DTOTAL, row, n_rows, n_cols, shift, lane)
            store(DX, row, n_cols, shift, lane, dx)
        dw += dy * (rounded(x_hat, DY) if ROUND_BEFORE_WEIGHT else x_hat)
    if PARTIAL_DW is not None:
        tl.store(PARTIAL_DW + program * n_cols + cols, dw, (cols >= 0) & (cols < n_cols))
