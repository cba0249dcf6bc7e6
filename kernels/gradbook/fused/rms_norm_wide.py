"""RMSNorm for rows that do not fit in a program's registers. The equations are those in `rms_norm`.

Forward walks each row twice, COLS at a time: once for its sum, and once to write. The second walk usually
finds the row in the L2 cache. Backward shares the columns among programs, so that dw stays in registers.

Column-major inputs come here too: their loads need a tile of many rows, which cannot be whole.
"""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import sigmoid
from gradbook.fused.glu import silu
from gradbook.fused.matrix import block, count_blocks, load, matrices, pointers, rounded, store
from gradbook.runtime.launch import Card, Tile, card, launch
from gradbook_reference.pieces import ceil_div

HALF = tl.constexpr(16384)  # the most columns of 16 bits that a program of backward can hold


@triton.jit
def load_total(X, RESIDUAL, TOTAL, rows, cols, mask):
    x = load(X, rows, cols, mask)
    if RESIDUAL is not None:
        x = rounded(x + load(RESIDUAL, rows, cols, mask), TOTAL)
    return x


@triton.jit
def load_gate(GATE, rows, cols, mask, RSTD, ACTIVATION: tl.constexpr):
    """a(gate) and its slope, in the dtype in which the norm is computed."""
    g = load(GATE, rows, cols, mask).to(RSTD[0].dtype.element_ty)
    if ACTIVATION == "silu":
        a, slope = silu(g)
    else:
        a = sigmoid(g)
        slope = a * (1 - a)
    return a, slope


@triton.jit
def times_weight(value, W, cols, n_cols, weight_offset):
    if W is not None:
        value *= tl.load(W + cols, cols < n_cols, other=0.0).to(value.dtype) + weight_offset
    return value


@triton.jit(do_not_specialize=["n_rows"])
def wide_forward_kernel(
    X, RESIDUAL, TOTAL, Y, RSTD, W, n_rows, n_cols, eps, weight_offset,
    ROUND_BEFORE_WEIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    GATE=None, ACTIVATION: tl.constexpr = None,
):  # fmt: skip
    rows = block(tl.program_id(0), ROWS)[:, None]
    squares = tl.zeros((ROWS, COLS), RSTD[0].dtype.element_ty)
    for part in range(count_blocks(n_cols, COLS)):
        cols = block(part, COLS)[None, :]
        x = load_total(X, RESIDUAL, TOTAL, rows, cols, (rows < n_rows) & (cols < n_cols))
        squares += x * x
    rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / n_cols + eps)
    store(RSTD, rows, 0, rstd, rows < n_rows)
    for part in range(count_blocks(n_cols, COLS)):
        cols = block(part, COLS)[None, :]
        mask = (rows < n_rows) & (cols < n_cols)
        x = load_total(X, RESIDUAL, TOTAL, rows, cols, mask)
        if RESIDUAL is not None:
            store(TOTAL, rows, cols, x, mask)
        x_hat = rounded(x * rstd, Y) if ROUND_BEFORE_WEIGHT else x * rstd
        y = times_weight(x_hat, W, cols, n_cols, weight_offset)
        if GATE is not None:
            y *= load_gate(GATE, rows, cols, mask, RSTD, ACTIVATION)[0]
        store(Y, rows, cols, y, mask)


@triton.jit
def sum_products(
    X, RSTD, DY, GATE, W, rows, n_rows, start, stop, weight_offset, ACTIVATION: tl.constexpr,
    COLS: tl.constexpr,
):  # fmt: skip
    """Σ dy · w · x over those columns of each row. With a gate, dy · a(gate) takes the place of dy."""
    products = tl.zeros((rows.shape[0], COLS), RSTD[0].dtype.element_ty)
    for first in range(start, stop, COLS):
        cols = first + tl.arange(0, COLS)[None, :]
        mask = (rows < n_rows) & (cols < stop)
        dy = load(DY, rows, cols, mask).to(products.dtype)
        if GATE is not None:
            dy *= load_gate(GATE, rows, cols, mask, RSTD, ACTIVATION)[0]
        products += times_weight(dy, W, cols, stop, weight_offset) * load(X, rows, cols, mask)
    return tl.sum(products, 1, keep_dims=True)


@triton.jit(do_not_specialize=["n_rows"])
def along_kernel(
    X, RSTD, DY, GATE, W, ALONG, n_rows, n_cols, weight_offset, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Each row's `along`, for a backward with more than two parts."""
    rows, n_cols = block(tl.program_id(0), ROWS)[:, None], tl.cast(n_cols, tl.int64)
    rstd = load(RSTD, rows, 0, rows < n_rows)
    total = sum_products(X, RSTD, DY, GATE, W, rows, n_rows, 0, n_cols, weight_offset, ACTIVATION, COLS)
    tl.store(ALONG + rows, total * rstd / n_cols, rows < n_rows)


@triton.jit(do_not_specialize=["n_rows"])
def wide_backward_kernel(
    X, RSTD, DY, DTOTAL, DX, GATE, DGATE, W, PARTIAL_DW, n_rows, n_cols, weight_offset,
    ROUND_BEFORE_WEIGHT: tl.constexpr, ACTIVATION: tl.constexpr, ALONG, ROWS: tl.constexpr,
    COLS: tl.constexpr,
):  # fmt: skip
    """The grid is (parts, programs). Without ALONG there are two parts, and each reads the other's too.

    The two are at the same row at about the same time, so the second read finds it in the L2 cache.
    """
    part, program = tl.program_id(0), tl.program_id(1)
    if COLS < HALF:  # a row may be so wide that its last columns pass 2³¹
        n_cols = tl.cast(n_cols, tl.int64)
    span = tl.cdiv(n_cols, tl.num_programs(0) * 16) * 16
    cols, stop = part * span + tl.arange(0, COLS)[None, :], tl.minimum(part * span + span, n_cols)
    dw = tl.zeros((ROWS, COLS), RSTD[0].dtype.element_ty)
    for tile in range(program, count_blocks(n_rows, ROWS), tl.num_programs(1)):
        rows = block(tile, ROWS)[:, None]
        mask = (rows < n_rows) & (cols < stop)
        rstd = load(RSTD, rows, 0, rows < n_rows)
        # Not yet upcast, or they would take twice the registers while the other part is read.
        x, dy = tl.load(pointers(X, rows, cols), mask, 0.0), tl.load(pointers(DY, rows, cols), mask, 0.0)
        if DX is not None and ALONG is None:
            start = (1 - part) * span
            end = tl.minimum(start + span, n_cols)
            others = sum_products(
                X, RSTD, DY, GATE, W, rows, n_rows, start, end, weight_offset, ACTIVATION, COLS // 2
            )
            others *= rstd
        x_hat, dy = x.to(rstd.dtype) * rstd, dy.to(rstd.dtype)
        if GATE is not None:
            a, slope = load_gate(GATE, rows, cols, mask, RSTD, ACTIVATION)
            if DGATE is not None:
                store(DGATE, rows, cols, dy * times_weight(x_hat, W, cols, stop, weight_offset) * slope, mask)
            dy *= a
        dw += dy * (rounded(x_hat, DY) if ROUND_BEFORE_WEIGHT else x_hat)
        if DX is not None:
            dx_hat = times_weight(dy, W, cols, stop, weight_offset)
            if ALONG is None:
                along = (others + tl.sum(dx_hat * x_hat, 1, keep_dims=True)) / n_cols
            else:
                along = tl.load(ALONG + rows, rows < n_rows)
            # Left to choose, the compiler may fuse dx_hat's own product, and keep both of its factors.
            dx = rstd * tl.fma(-along, x_hat, dx_hat)
            if DTOTAL is not None:
                dx += load(DTOTAL, rows, cols, mask)
            store(DX, rows, cols, dx, mask)
    if PARTIAL_DW is not None:
        tl.store(
            PARTIAL_DW + program.to(tl.int64) * n_cols + cols, tl.sum(dw, 0, keep_dims=True), cols < stop
        )


def is_column_major(x: Tensor) -> bool:
    """Whether x has its rows side by side, and is large enough to gain from tiles of many rows."""
    if x.stride(-1) < 16 or 1 not in x.squeeze().stride():
        return False
    return x.shape[-1] > 128 and x.shape[:-1].numel() >= 1024


def column_major_tile(gpu: Card) -> Tile:
    return Tile(64, 64, 256 // gpu.warp)


def backward(
    x: Tensor, rstd: Tensor, dy: Tensor, dtotal: Tensor | None, dx: Tensor | None, gate: Tensor | None,
    dgate: Tensor | None, w: Tensor | None, need_dw: bool, weight_offset: float, round_before_weight: bool,
    activation: str | None,
) -> Tensor | None:  # fmt: skip
    """Fills dx and dgate. Returns the programs' shares of dw."""
    n_rows, n_cols, gpu = rstd.numel(), x.shape[-1], card(x)
    in_halves = n_cols <= 2 * HALF.value and n_cols % 16 == 0 and x.itemsize == 2 and gate is None
    along_tile = Tile(1, 4096, 256 // gpu.warp)
    if is_column_major(x):
        along_tile = column_major_tile(gpu)
        (rows, cols, warps), resident = along_tile, 4
    elif in_halves:
        rows, cols, warps, resident = 1, HALF.value, 512 // gpu.warp, 1
    else:
        rows, cols, warps, resident = 1, 2048, 256 // gpu.warp, 4
    parts, operands, along = ceil_div(n_cols, cols), matrices(x, rstd, dy, dtotal, dx, gate, dgate), None
    programs = min(ceil_div(n_rows, rows), max(resident * gpu.processors // parts, 1))
    if parts > 2 and dx is not None:
        along = rstd.new_empty(n_rows)
        launch(along_kernel, (ceil_div(n_rows, along_tile.rows),), rstd)(
            *operands[:3], operands[5], w, along, n_rows, n_cols, weight_offset, activation,
            along_tile.rows, along_tile.cols, num_warps=along_tile.warps,
        )  # fmt: skip
    partial_dw = rstd.new_empty((programs, n_cols)) if need_dw else None
    launch(wide_backward_kernel, (parts, programs), rstd)(
        *operands, w, partial_dw, n_rows, n_cols, weight_offset, round_before_weight, activation, along, rows,
        cols, num_warps=warps,
    )  # fmt: skip
    return partial_dw
