"""SwiGLU's backward in the epilogue of dh = dy @ weight, so that dh never goes to memory.

The twin of `gradbook_reference.glu_linear`. The tensor cores wait for the epilogue, so a longer activation,
a packed gate's second stride or 64-bit offsets would cost most of the gain. Those calls, and any other that
cuBLAS would win, take the reference's steps around the unit's own kernel.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused import glu, tiled_product
from gradbook.fused.elementary import upcast
from gradbook.fused.glu import silu
from gradbook.fused.tiled_product import describe, halves, pair_corner, pair_count
from gradbook.runtime.launch import card, launch
from gradbook.runtime.matmul import is_aligned
from gradbook_reference import glu_linear as reference
from gradbook_reference.linear_cross_entropy import TILE
from gradbook_reference.pieces import as_rows
from gradbook_reference.protocols import GLU

_TURNS = 7  # of each program's loop. With fewer, those that idle in the last turn would waste the gain.


@triton.jit(do_not_specialize=["n_rows"])
def swiglu_tiles_kernel(
    DY, W, GATE, UP, DGATE, DUP, H_OUT, n_rows, n_cols, n_outputs,
    ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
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
            row = (m + tl.arange(0, ROWS))[:, None]
            here = row * n_cols + n + i * (TILE // 2) + tl.arange(0, TILE // 2)[None, :]
            g, u = upcast(tl.load(GATE + here)), upcast(tl.load(UP + here))
            dh = upcast(quarters[i].to(DY.dtype))  # rounded, as cuBLAS gives it
            a, a_slope = silu(g)
            dg, du, h = (dh * (a_slope * u)).to(DY.dtype), (dh * a).to(DY.dtype), (a * u).to(DY.dtype)
            tl.store(DGATE + here, dg)
            tl.store(DUP + here, du)
            if H_OUT is not None:
                tl.store(H_OUT + here, h)


def backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, weight: Tensor,
    activation: str = "swiglu", gate_cap: float = 4.0, up_cap: float | None = 25.0,
    needs: Sequence[bool] = (True, True, True, True), unit: GLU | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    is_swiglu = activation == "swiglu" and unit is None
    if up is None or not (is_swiglu and all(needs[:2]) and _pays(dy, gate, up, weight)):
        return reference.backward(dy, gate, up, weight, activation, gate_cap, up_cap, needs, unit or glu)
    dy, (n_outputs, n_cols) = as_rows(dy), weight.shape
    dgate, dup, h = torch.empty_like(gate), torch.empty_like(up), torch.empty_like(gate) if needs[2] else None
    grid, settings = tiled_product.plan(dy, n_cols)
    rows, depth = settings["ROWS"], settings["DEPTH"]
    launch(swiglu_tiles_kernel, grid, dy)(
        describe(dy, rows, depth), describe(weight, depth, 2 * TILE), gate, up, dgate, dup, h,
        len(dy), n_cols, n_outputs, **settings,
    )  # fmt: skip
    return dgate, dup, *reference.parameter_gradients(dy, h, needs[3])


def _pays(dy: Tensor, gate: Tensor, up: Tensor, weight: Tensor) -> bool:
    """Whether the product is large, on a card that it is tuned for, and of operands that the kernel takes."""
    pairs = (dy.shape[:-1].numel() // tiled_product.ROWS) * (weight.shape[1] // (2 * TILE))
    operands = dy, gate, up, weight
    return (
        pairs >= _TURNS * card(dy).processors
        and tiled_product.is_tuned(dy)
        and weight.shape[1] % 16 == 0
        and gate.numel() < 2**31
        and all(x.dtype == dy.dtype and x.is_contiguous() and is_aligned(as_rows(x)) for x in operands)
    )
