"""The twin of `gradbook_reference.fp8_glu`. A row's scale needs the whole row, so a program holds it."""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.fp8 import matrix, whole_rows
from gradbook.fused.fp8_kernels import read, row_largest, store_scales, store_values
from gradbook.fused.glu import branches
from gradbook.fused.matrix import block, rounded
from gradbook.runtime.launch import launch
from gradbook_reference.fp8 import Scaled
from gradbook_reference.fp8_glu import Halves
from gradbook_reference.glu import Unit
from gradbook_reference.pieces import ceil_div


@triton.jit
def store_cast(VALUES, SCALES, rows, cols, n_rows, x, mask):
    store_values(VALUES, rows, cols, x * store_scales(SCALES, rows, n_rows, row_largest(x)), mask)


@triton.jit(do_not_specialize=["n_rows"])
def forward_kernel(
    PACKED, H, H_SCALES, GATE, GATE_SCALES, UP, UP_SCALES, n_rows, n_cols, gate_cap, up_cap, alpha, up_offset,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    rows = block(tl.program_id(0), ROWS)[:, None]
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
    g = read(GATE, rows, cols, mask) * tl.load(GATE_SCALES + rows, rows < n_rows, other=0.0)
    u = read(UP, rows, cols, mask) * tl.load(UP_SCALES + rows, rows < n_rows, other=0.0)
    dh = read(DH, rows, cols, mask)
    a, a_slope, b, b_slope = branches(g, u, ACTIVATION, gate_cap, up_cap, alpha, up_offset)
    dgate = dh * (a_slope * b)
    dup = dh * (a * b_slope)
    factors = store_scales(SCALES, rows, n_rows, row_largest(tl.maximum(tl.abs(dgate), tl.abs(dup))))
    store_values(DPACKED, rows, cols, dgate * factors, mask)
    store_values(DPACKED, rows, n_cols + cols, dup * factors, mask)


def _run(
    kernel: triton.JITFunction, source: Tensor, scaled: tuple[Scaled | None, ...], n_cols: int, unit: Unit
) -> None:
    rows, cols, warps = whole_rows(source, n_cols, per_thread=16)
    arguments: list[object] = []
    for each in scaled:
        arguments += (None, None) if each is None else (matrix(each.values), each.scales)
    launch(kernel, (ceil_div(len(source), rows),), source)(
        matrix(source), *arguments, len(source), n_cols, unit.gate_cap, unit.up_cap, unit.alpha,
        unit.up_offset, unit.activation, rows, cols, num_warps=warps,
    )  # fmt: skip


def forward(packed: Tensor, unit: Unit, h: Scaled, kept: Halves | None) -> None:
    _run(forward_kernel, packed, (h, *(kept or (None, None))), h.values.shape[1], unit)


def backward(dh: Tensor, kept: Halves, unit: Unit, dpacked: Scaled) -> None:
    _run(backward_kernel, dh, (*kept, dpacked), dh.shape[1], unit)
