"""The twin of `gradbook_reference.fp8_glu`. A row's scale needs the whole row, so a program holds it."""

import triton
import triton.language as tl
from torch import Size, Tensor

from gradbook.fused.fp8 import matrix, tile_grid, whole_rows
from gradbook.fused.fp8_kernels import my_corner, read, row_largest, store_scales, store_values
from gradbook.fused.glu import branches
from gradbook.fused.matrix import block, count_blocks, rounded
from gradbook.runtime.launch import PIPELINED, Tile, card, launch
from gradbook_reference.fp8 import Scaled
from gradbook_reference.fp8_glu import Halves
from gradbook_reference.glu import Unit
from gradbook_reference.pieces import ceil_div

# A program with a wider row has its SM to itself, so it stays there and fetches its next rows early.
ALONE = 8192
STAGES = 3
TRANSPOSED = Tile(128, 64, 4)


@triton.jit
def store_cast(VALUES, SCALES, rows, cols, n_rows, x, mask):
    store_values(VALUES, rows, cols, x * store_scales(SCALES, rows, n_rows, row_largest(x)), mask)


@triton.jit
def read_cast(VALUES, SCALES, rows, cols, n_rows, mask):
    return read(VALUES, rows, cols, mask) * tl.load(SCALES + rows, rows < n_rows, other=0.0)


@triton.jit(do_not_specialize=["n_rows"])
def forward_kernel(
    PACKED, H, H_SCALES, GATE, GATE_SCALES, UP, UP_SCALES, n_rows, n_cols, gate_cap, up_cap, alpha, up_offset,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    for tile in tl.range(tl.program_id(0), count_blocks(n_rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = block(tile, ROWS)[:, None]
        cols = tl.arange(0, COLS)[None, :]
        mask = (rows < n_rows) & (cols < n_cols)
        g = read(PACKED, rows, cols, mask)
        u = read(PACKED, rows, n_cols + cols, mask)
        if GATE is not None:
            store_cast(GATE, GATE_SCALES, rows, cols, n_rows, g, mask)
            store_cast(UP, UP_SCALES, rows, cols, n_rows, u, mask)
        a, _, b, _ = branches(g, u, ACTIVATION, gate_cap, up_cap, alpha, up_offset)
        store_cast(H, H_SCALES, rows, cols, n_rows, rounded(a * b, PACKED), mask)


@triton.jit(do_not_specialize=["n_rows"])
def backward_kernel(
    DH, GATE, GATE_SCALES, UP, UP_SCALES, DPACKED, SCALES, n_rows, n_cols, gate_cap, up_cap, alpha, up_offset,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    rows = block(tl.program_id(0), ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    mask = (rows < n_rows) & (cols < n_cols)
    g = read_cast(GATE, GATE_SCALES, rows, cols, n_rows, mask)
    u = read_cast(UP, UP_SCALES, rows, cols, n_rows, mask)
    dh = read(DH, rows, cols, mask)
    a, a_slope, b, b_slope = branches(g, u, ACTIVATION, gate_cap, up_cap, alpha, up_offset)
    dgate = dh * (a_slope * b)
    dup = dh * (a * b_slope)
    factors = store_scales(SCALES, rows, n_rows, row_largest(tl.maximum(tl.abs(dgate), tl.abs(dup))))
    store_values(DPACKED, rows, cols, dgate * factors, mask)
    store_values(DPACKED, rows, n_cols + cols, dup * factors, mask)


@triton.jit(do_not_specialize=["n_rows"])
def transpose_kernel(
    OUT, GATE, GATE_SCALES, UP, UP_SCALES, n_rows, n_cols, gate_cap, up_cap, alpha, up_offset,
    ACTIVATION: tl.constexpr, SCALES, FACTORS, room, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    down, across = my_corner(n_cols, COLS)
    rows = block(down, ROWS)[:, None]
    cols = block(across, COLS)[None, :]
    mask = (rows < n_rows) & (cols < n_cols)
    g = read_cast(GATE, GATE_SCALES, rows, cols, n_rows, mask)
    u = read_cast(UP, UP_SCALES, rows, cols, n_rows, mask)
    a, _, b, _ = branches(g, u, ACTIVATION, gate_cap, up_cap, alpha, up_offset)
    factors = tl.load(FACTORS + rows, rows < n_rows, other=0.0)
    factors /= tl.load(SCALES + rows, rows < n_rows, other=1.0)
    store_values(OUT, cols, rows, a * b * factors, (rows < room) & (cols < n_cols))


def _arguments(source: Tensor, scaled: tuple[Scaled | None, ...], shape: Size, unit: Unit) -> list[object]:
    arguments: list[object] = [matrix(source)]
    for each in scaled:
        arguments += (None, None) if each is None else (matrix(each.values), each.scales)
    return [*arguments, *shape, unit.gate_cap, unit.up_cap, unit.alpha, unit.up_offset, unit.activation]


def forward(packed: Tensor, unit: Unit, h: Scaled, kept: Halves | None) -> None:
    n_cols = h.values.shape[1]
    gpu = card(packed)
    rows, cols, warps = whole_rows(packed, n_cols, per_thread=16)
    programs = ceil_div(len(packed), rows)
    stages = 1
    if cols > ALONE and packed.itemsize == 2 and gpu.arch in PIPELINED:
        programs = min(programs, gpu.processors)
        stages = STAGES
    launch(forward_kernel, (programs,), packed)(
        *_arguments(packed, (h, *(kept or (None, None))), h.values.shape, unit),
        rows,
        cols,
        stages,
        num_warps=warps,
    )


def transpose(kept: Halves, unit: Unit, scales: Tensor, factors: Tensor, out: Tensor) -> None:
    shape = kept.gate.values.shape
    rows, cols, warps = TRANSPOSED
    launch(transpose_kernel, tile_grid(shape, rows, cols), scales)(
        *_arguments(out, kept, shape, unit), scales, factors, out.shape[1], rows, cols, num_warps=warps
    )


def backward(dh: Tensor, kept: Halves, unit: Unit, dpacked: Scaled) -> None:
    n_rows, n_cols = dh.shape
    rows, cols, warps = whole_rows(dh, n_cols, per_thread=16)
    launch(backward_kernel, (ceil_div(n_rows, rows),), dh)(
        *_arguments(dh, (*kept, dpacked), dh.shape, unit), rows, cols, num_warps=warps
    )
