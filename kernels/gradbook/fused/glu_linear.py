"""The gated unit's backward in the epilogue of dh = dy @ weight, so that dh never goes to memory.

The twin of `gradbook_reference.glu_linear`. Where this matmul would lose to cuBLAS, it runs the reference's
steps around the unit's own kernel.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused import glu, tiled_product
from gradbook.fused.elementary import upcast
from gradbook.fused.glu import branches
from gradbook.fused.tiled_product import describe, halves, pair_corner, pair_count
from gradbook.runtime.launch import card, launch
from gradbook.runtime.matmul import is_aligned
from gradbook_reference import glu_linear as reference
from gradbook_reference.glu import empty_gradients, unpack
from gradbook_reference.linear_cross_entropy import TILE
from gradbook_reference.pieces import as_rows
from gradbook_reference.protocols import GLU

_TURNS = 7  # of each program's loop. With fewer, those that idle in the last turn would waste the gain.


@triton.jit
def offsets(m, n, row_stride, tile):
    """Of a tile whose corner is at [m, n]. Only the corner has 64 bits, which saves registers."""
    rows, cols = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    return m.to(tl.int64) * row_stride + n + (rows * row_stride + cols)


@triton.jit(do_not_specialize=["n_rows"])
def backward_tiles_kernel(
    DY, W, GATE, UP, DGATE, DUP, H_OUT, n_rows, n_cols, n_outputs, row_stride, gate_cap, up_cap,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    pairs = pair_count(n_rows, n_cols, ROWS, TILE)
    for p in tl.range(tl.program_id(0), pairs, tl.num_programs(0), flatten=True):
        m, n = pair_corner(p, n_rows, n_cols, ROWS, TILE)
        # A pair that would overhang moves back and writes some values again, so nothing needs a mask.
        m, n = tl.minimum(m, n_rows - ROWS), tl.minimum(n, n_cols - 2 * TILE)
        pair = tl.zeros((ROWS, 2 * TILE), tl.float32)
        for k in range(0, n_outputs, DEPTH):
            pair = tl.dot(DY.load([m, k]), W.load([k, n]), pair)  # (eq: dh)
        left, right = halves(pair)
        quarters = halves(left) + halves(right)  # the registers have no room for a whole tile of g and u
        for i in tl.static_range(4):
            dh, first = upcast(quarters[i].to(DY.dtype)), n + i * (TILE // 2)  # rounded, as cuBLAS gives it
            here = offsets(m, first, row_stride, dh)
            g, u = upcast(tl.load(GATE + here)), upcast(tl.load(UP + here))
            a, a_slope, b, b_slope = branches(g, u, ACTIVATION, gate_cap, up_cap)
            if DGATE is not None:
                tl.store(DGATE + here, dh * (a_slope * b))
            if DUP is not None:
                tl.store(DUP + here, dh * (a * b_slope))
            if H_OUT is not None:
                tl.store(H_OUT + offsets(m, first, n_cols, dh), a * b)


def backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, weight: Tensor,
    activation: str = "swiglu", gate_cap: float = 4.0, up_cap: float | None = 25.0,
    needs: Sequence[bool] = (True, True, True, True), unit: GLU | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    if unit is not None or not any(needs[:2]) or not _pays(dy, gate, up, weight):
        return reference.backward(dy, gate, up, weight, activation, gate_cap, up_cap, needs, unit or glu)
    dy, (n_outputs, n_cols) = as_rows(dy), weight.shape
    gradients, (dgate, dup) = empty_gradients(gate, up, needs)
    h = dy.new_empty(len(dy), n_cols) if needs[2] else None
    grid, settings = tiled_product.plan(dy, n_cols)
    rows, depth = settings["ROWS"], settings["DEPTH"]
    launch(backward_tiles_kernel, grid, dy)(
        describe(dy, rows, depth), describe(weight, depth, 2 * TILE), *unpack(gate, up), dgate, dup, h,
        len(dy), n_cols, n_outputs, gate.shape[-1], gate_cap, up_cap, activation, **settings,
    )  # fmt: skip
    return *gradients, *reference.parameter_gradients(dy, h, needs[3])


def _pays(dy: Tensor, gate: Tensor, up: Tensor | None, weight: Tensor) -> bool:
    """Whether the product is large, on a card that it is tuned for, and of operands that the kernel takes."""
    pairs = (dy.shape[:-1].numel() // tiled_product.ROWS) * (weight.shape[1] // (2 * TILE))
    if pairs < _TURNS * card(dy).processors or not tiled_product.is_tuned(dy) or weight.shape[1] % 16:
        return False
    operands = [x for x in (dy, gate, up, weight) if x is not None]
    return all(x.dtype == dy.dtype and x.is_contiguous() and is_aligned(as_rows(x)) for x in operands)
