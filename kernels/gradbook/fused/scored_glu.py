"""The scored unit in Triton: one pass each way. The twin of `gradbook_reference.scored_glu`.

A program walks along a few rows, so the score's gradient, which is a sum over a row, needs no second pass.
"""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import upcast
from gradbook.fused.glu import branches
from gradbook.fused.matrix import block
from gradbook.runtime.launch import INTERPRETER, Tile, card, launch
from gradbook_reference.glu import Unit
from gradbook_reference.pieces import ceil_div
from gradbook_reference.routing import Routes


@triton.jit
def load_halves(Z, rows, first, width, live, INTERLEAVED: tl.constexpr, COLS: tl.constexpr):
    """COLS columns of gate and of up, from column `first` on."""
    if INTERLEAVED:
        cols = 2 * first + tl.arange(0, 2 * COLS)[None, :]
        both = upcast(tl.load(Z + rows * 2 * width + cols, live & (cols < 2 * width), 0))
        g, u = tl.split(tl.reshape(both, (both.shape[0], COLS, 2)))
    else:
        cols = first + tl.arange(0, COLS)[None, :]
        g = upcast(tl.load(Z + rows * 2 * width + cols, live & (cols < width), 0))
        u = upcast(tl.load(Z + rows * 2 * width + width + cols, live & (cols < width), 0))
    return g, u


@triton.jit
def store_halves(Z, rows, first, width, live, g, u, INTERLEAVED: tl.constexpr, COLS: tl.constexpr):
    if INTERLEAVED:
        cols = 2 * first + tl.arange(0, 2 * COLS)[None, :]
        tl.store(Z + rows * 2 * width + cols, tl.interleave(g, u), live & (cols < 2 * width))
    else:
        cols = first + tl.arange(0, COLS)[None, :]
        tl.store(Z + rows * 2 * width + cols, g, live & (cols < width))
        tl.store(Z + rows * 2 * width + width + cols, u, live & (cols < width))


@triton.jit(do_not_specialize=["n_rows"])
def scored_kernel(
    Z, SCORES, SLOTS, STARTS, DM, FROM_BIAS, DZ, DSCORES, M, n_rows, experts, width,
    gate_cap, up_cap, alpha, up_offset, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Writes those of DZ, DSCORES and M that are not None."""
    # From the last row back, so that the first rows are in the cache when the next matmul starts.
    rows = block(tl.num_programs(0) - 1 - tl.program_id(0), ROWS)[:, None]
    live = rows < tl.load(STARTS + experts)  # the rows that have an expert
    s = tl.load(SCORES + rows, live, 0)
    dots = upcast(tl.zeros((ROWS, COLS), Z.dtype.element_ty))
    for first in range(0, width, COLS):
        cols = first + tl.arange(0, COLS)[None, :]
        mask = live & (cols < width)
        g, u = load_halves(Z, rows, first, width, live, INTERLEAVED, COLS)
        a, a_slope, b, b_slope = branches(g, u, ACTIVATION, gate_cap, up_cap, alpha, up_offset)
        if DM is not None:
            dm = upcast(tl.load(DM + rows * width + cols, mask, 0))
            dots += dm * (a * b)  # (eq: dscore)
        if DZ is not None:
            dgate, dup = dm * s * (a_slope * b), dm * s * (a * b_slope)  # (eq: scored-dz)
            store_halves(DZ, rows, first, width, live, dgate, dup, INTERLEAVED, COLS)
        if M is not None:
            tl.store(M + rows * width + cols, a * b * s, mask)  # (eq: scored)
    if DSCORES is not None:
        ds = tl.sum(dots, 1, keep_dims=True)  # (eq: dscore)
        if FROM_BIAS is not None:
            ds += tl.load(FROM_BIAS + rows, live, 0)  # (eq: dscore-bias)
        tl.store(DSCORES + tl.load(SLOTS + rows, rows < n_rows, 0), ds, rows < n_rows)


def choose_tile(z: Tensor, interleaved: bool) -> Tile:
    """A thread takes one 16-byte load of z: 8 columns, or 4 pairs. With 8 pairs, threads swap values."""
    if card(z) is INTERPRETER:
        return Tile(64, 32, 4)
    warps = 128 // card(z).warp
    return Tile(1, 512, warps) if interleaved else Tile(4, 256, warps)


def _run(z: Tensor, routes: Routes, unit: Unit, interleaved: bool, *tensors: Tensor | None) -> None:
    (rows, cols, warps), (n_rows, both) = choose_tile(z, interleaved), z.shape
    launch(scored_kernel, (ceil_div(n_rows, rows),), z)(
        z, routes.scores, routes.slots, routes.starts, *tensors, n_rows, routes.starts.numel() - 1,
        both // 2, *unit[1:], unit.activation, interleaved, rows, cols, num_warps=warps,
    )  # fmt: skip


def forward(z: Tensor, routes: Routes, unit: Unit, interleaved: bool) -> Tensor:
    m = z.new_empty(z.shape[0], z.shape[1] // 2)
    _run(z, routes, unit, interleaved, None, None, None, None, m)
    return m


def backward(
    dm: Tensor, z: Tensor, routes: Routes, unit: Unit, interleaved: bool, from_bias: Tensor | None,
    dz: Tensor | None, dscores: Tensor | None, m: Tensor | None,
) -> None:  # fmt: skip
    _run(z, routes, unit, interleaved, dm, from_bias, dz, dscores, m)
