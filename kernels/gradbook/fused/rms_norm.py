"""RMSNorm in Triton: one pass over memory each way. The twin of `gradbook_reference.rms_norm`.

A program holds whole rows: several if they are narrow. Rows too wide to hold go to `rms_norm_wide`.
With a GATE, the same kernels serve `gated_rms_norm`. Without one, its lines are compiled out.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused import rms_norm_wide
from gradbook.fused.matrix import block, count_blocks, load, matrices, rounded, store
from gradbook.fused.rms_norm_wide import load_gate
from gradbook.runtime.launch import PIPELINED, Card, Tile, card, launch, next_power_of_2
from gradbook_reference.pieces import ceil_div
from gradbook_reference.precision import compute_dtype

ROOMY = tl.constexpr(8192)  # the widest row beside which backward can keep the weight in registers


@triton.jit
def load_weight(W, cols, n_cols, like):
    """The weight, loaded for each row of the tile `like`: broadcasting one row would cost a shuffle."""
    return tl.load(tl.broadcast_to(W + cols, like.shape), cols < n_cols, other=0.0).to(like.dtype)


@triton.jit(do_not_specialize=["n_rows"])
def forward_kernel(
    X, RESIDUAL, TOTAL, Y, RSTD, W, n_rows, n_cols, eps, weight_offset,
    ROUND_BEFORE_WEIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    GATE=None, ACTIVATION: tl.constexpr = None,
):  # fmt: skip
    rows = block(tl.program_id(0), ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    mask = (rows < n_rows) & (cols < n_cols)
    x = load(X, rows, cols, mask)
    if GATE is not None:  # loaded before the sum, so that both loads are in flight together
        a, _ = load_gate(GATE, rows, cols, mask, RSTD, ACTIVATION)
    if RESIDUAL is not None:
        x = rounded(x + load(RESIDUAL, rows, cols, mask), TOTAL)  # (eq: add)
        store(TOTAL, rows, cols, x, mask)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / n_cols + eps)  # (eq: rstd)
    y = x * rstd  # (eq: x-hat)
    if W is not None:
        w = load_weight(W, cols, n_cols, x) + weight_offset
        x_hat = rounded(y, Y) if ROUND_BEFORE_WEIGHT else y
        y = x_hat * w  # (eq: y)
    if GATE is not None:
        y *= a  # (eq: gated)
    store(Y, rows, cols, y, mask)
    store(RSTD, rows, 0, rstd, rows < n_rows)


@triton.jit(do_not_specialize=["n_rows"])
def backward_kernel(
    X, RSTD, DY, DTOTAL, DX, W, PARTIAL_DW, n_rows, n_cols, weight_offset,
    ROUND_BEFORE_WEIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
    GATE=None, DGATE=None, ACTIVATION: tl.constexpr = None,
):  # fmt: skip
    """Programs take the tiles of rows in turn, and each keeps its partial sum of dw in registers."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    cols = tl.arange(0, COLS)[None, :]
    dw = tl.zeros((ROWS, COLS), RSTD[0].dtype.element_ty)
    w = 1.0
    if W is not None and COLS <= ROOMY:
        w = load_weight(W, cols, n_cols, dw) + weight_offset
    for tile in tl.range(program, count_blocks(n_rows, ROWS), programs, num_stages=STAGES):
        rows = block(tile, ROWS)[:, None]
        mask = (rows < n_rows) & (cols < n_cols)
        rstd = load(RSTD, rows, 0, rows < n_rows)
        x_hat = load(X, rows, cols, mask) * rstd  # (eq: x-hat)
        dy = load(DY, rows, cols, mask)
        if GATE is not None:
            a, slope = load_gate(GATE, rows, cols, mask, RSTD, ACTIVATION)
            if DGATE is not None:
                store(DGATE, rows, cols, dy * (x_hat * w) * slope, mask)  # (eq: dgate)
            dy *= a  # (eq: dnormalised)
        x_met = rounded(x_hat, DY) if ROUND_BEFORE_WEIGHT else x_hat  # what forward multiplied by w
        if PARTIAL_DW is not None and COLS > ROOMY:  # first, which frees the registers of dy
            dw += dy * x_met  # (eq: dw)
        if DX is not None:
            dx_hat = dy * w  # (eq: dx-hat)
            if W is not None and COLS > ROOMY:  # no registers to keep it in, so it comes from the cache
                dx_hat *= load_weight(W, cols, n_cols, dw) + weight_offset
            along = tl.sum(dx_hat * x_hat, 1, keep_dims=True) / n_cols  # (eq: along)
            dx = rstd * (dx_hat - along * x_hat)  # (eq: dx)
            if DTOTAL is not None:
                dx += load(DTOTAL, rows, cols, mask)  # (eq: dtotal)
            store(DX, rows, cols, dx, mask)
        if PARTIAL_DW is not None and COLS <= ROOMY:
            dw += dy * x_met  # (eq: dw)
    if PARTIAL_DW is not None:
        share = PARTIAL_DW + program.to(tl.int64) * n_cols + cols
        tl.store(share, tl.sum(dw, 0, keep_dims=True), cols < n_cols)


@triton.jit(do_not_specialize=["programs"])
def sum_partials_kernel(
    PARTIAL_DW, DW, programs, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr, EARLY: tl.constexpr = False
):
    """The second stage of dw: the programs' shares, added in a fixed order and rounded once."""
    if EARLY:  # it has started while the first stage was still ending
        tl.extra.cuda.gdc_wait()
    cols = block(tl.program_id(0), COLS)
    dw = tl.zeros((ROWS, COLS), PARTIAL_DW.dtype.element_ty)
    for tile in range(count_blocks(programs, ROWS)):
        rows = block(tile, ROWS)[:, None]
        mask = (rows < programs) & (cols < n_cols)
        dw += tl.load(PARTIAL_DW + rows * n_cols + cols, mask, other=0.0)  # (eq: dw)
    tl.store(DW + cols, tl.sum(dw, 0), cols < n_cols)


@functools.cache
def forward_tile(n_cols: int, itemsize: int, gpu: Card) -> Tile:
    """Whole rows if they fit in a program's registers; otherwise part of one."""
    cols = next_power_of_2(n_cols)
    if cols > (8192 if itemsize == 8 else 16384):
        return Tile(1, 8192, 1024 // gpu.warp)
    rows = max(1024 // cols, 1)
    threads = 512 if cols * itemsize > 16384 else min(rows * cols // 8, 256)
    if n_cols % 16 and itemsize == 2 and cols <= 2048:  # loads are narrow, so a thread starts more of them
        threads = max(rows * cols // 32, gpu.warp)
    return Tile(rows, cols, threads // gpu.warp)


@functools.cache
def backward_tile(n_cols: int, itemsize: int, inputs: int, gpu: Card) -> tuple[Tile, int, int]:
    """The tile; the stages of the loop's pipeline; and the most programs to start.

    Memory is busiest with about 52 KiB of loads in flight on each SM. Given aligned rows and enough
    shared memory, one program does that by fetching the tiles of its next `stages - 1` turns.
    """
    aligned = n_cols % 16 == 0 and itemsize < 8
    size = 4096 if aligned else 2048  # the elements of a tile for 256 threads
    cols = next_power_of_2(n_cols)
    if aligned and cols > ROOMY.value:  # such a row is enough loads by itself
        return Tile(1, 2 * ROOMY.value, 1024 // gpu.warp), 1, gpu.processors
    cols = min(cols, size if itemsize == 8 else 2 * size)
    rows = max(size // cols, 1)
    threads = 256 * rows * cols // size
    if (aligned or inputs == 2) and itemsize == 2 and cols <= size and gpu.arch == "sm90":
        rows *= 2  # the registers allow it, and half as many turns wait for their sums
    tile, column_bytes = Tile(rows, cols, threads // gpu.warp), rows * itemsize * inputs
    room = 128 * 1024 // (cols * column_bytes)
    if aligned and 0 < n_cols <= cols and room >= 2 and gpu.arch in PIPELINED:
        ahead = round(52 * 1024 / (n_cols * column_bytes))
        return tile, 1 + min(max(ahead, 2), room), gpu.processors
    return tile, 1, gpu.processors * (512 // threads)


@functools.cache
def gated_backward_tile(n_cols: int, itemsize: int, gpu: Card) -> tuple[Tile, int, int]:
    """`backward_tile` with a gate. Three inputs are enough loads in flight, so nothing is fetched ahead."""
    aligned = n_cols % 16 == 0 and itemsize < 8
    size = 4096 if aligned else 2048  # the elements of a tile for 256 threads
    cols = min(next_power_of_2(n_cols), ROOMY.value if aligned else size)
    rows = max(size // cols, 1)
    threads = 256 * rows * cols // size
    return Tile(rows, cols, threads // gpu.warp), 1, gpu.processors * (512 // threads)


@functools.cache
def second_stage(n_cols: int, gpu: Card) -> tuple[int, dict[str, int]]:
    """The programs and the settings of `sum_partials_kernel`."""
    cols = min(max(next_power_of_2(n_cols // gpu.processors), 8), 4096)
    settings = {"ROWS": 8192 // cols, "COLS": cols, "EARLY": False, "num_warps": 256 // gpu.warp}
    if gpu.arch == "sm90":  # a programmatic dependent launch: it may start before the first stage ends
        settings |= {"EARLY": True, "launch_pdl": True}
    return ceil_div(n_cols, cols), settings


def forward(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    return launch_forward(x, weight, eps, weight_offset, round_before_weight, residual, out_dtype)


def launch_forward(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    gate: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    *leading, n_cols = x.shape
    y, total, normalised = torch.empty_like(x, dtype=out_dtype), None, x
    if residual is not None:
        normalised = total = torch.empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))
    rstd = x.new_empty((*leading, 1), dtype=compute_dtype(normalised.dtype))
    n_rows = rstd.numel()
    w = None if weight is None else weight.contiguous()
    rows, cols, warps = forward_tile(n_cols, normalised.itemsize, card(x))
    if rms_norm_wide.is_column_major(x):
        rows, cols, warps = rms_norm_wide.column_major_tile(card(x))
    kernel = forward_kernel if cols >= n_cols else rms_norm_wide.wide_forward_kernel
    operands = matrices(x, residual, total, y, rstd, gate)
    launch(kernel, (ceil_div(n_rows, rows),), rstd)(
        *operands[:5], w, n_rows, n_cols, eps, weight_offset, round_before_weight, rows, cols,
        operands[5], activation, num_warps=warps,
    )  # fmt: skip
    return y, rstd, total


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    dtotal: Tensor | None = None,
    needs: Sequence[bool] = (True, True),
) -> tuple[Tensor | None, Tensor | None]:
    return launch_backward(dy, x, weight, rstd, needs, weight_offset, round_before_weight, dtotal)


def launch_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    needs: Sequence[bool],
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    dtotal: Tensor | None = None,
    gate: Tensor | None = None,
    dgate: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    n_rows, n_cols = rstd.numel(), x.shape[-1]
    gpu, w = card(x), None if weight is None else weight.contiguous()
    dx = torch.empty_like(x) if needs[0] else None
    dw = torch.empty_like(w) if needs[1] and w is not None else None
    if gate is None:
        (rows, cols, warps), stages, most = backward_tile(n_cols, x.itemsize, 2 if dtotal is None else 3, gpu)
    else:
        (rows, cols, warps), stages, most = gated_backward_tile(n_cols, x.itemsize, gpu)
    alone = 0 < ceil_div(n_rows, rows) <= gpu.processors // 8
    if cols < n_cols or rms_norm_wide.is_column_major(x):
        partial_dw = rms_norm_wide.backward(
            x, rstd, dy, dtotal, dx, gate, dgate, w, dw is not None, weight_offset, round_before_weight,
            activation,
        )  # fmt: skip
    else:
        programs = 1 if alone else min(ceil_div(n_rows, rows), most)  # for a few tiles, one launch beats two
        partial_dw = dw if alone or dw is None else rstd.new_empty((programs, n_cols))
        operands = matrices(x, rstd, dy, dtotal, dx, gate, dgate)
        launch(backward_kernel, (programs,), rstd)(
            *operands[:5], w, partial_dw, n_rows, n_cols, weight_offset, round_before_weight, rows, cols,
            stages, *operands[5:], activation, num_warps=warps,
        )  # fmt: skip
    if dw is not None and partial_dw is not None and partial_dw is not dw:
        sum_partials(partial_dw, dw)
    return dx, dw


def sum_partials(partial_dw: Tensor, dw: Tensor) -> None:
    """Fill dw with the sum of the rows of partial_dw."""
    programs, n_cols = partial_dw.shape
    blocks, settings = second_stage(n_cols, card(dw))
    launch(sum_partials_kernel, (blocks,), dw)(partial_dw, dw, programs, n_cols, **settings)
