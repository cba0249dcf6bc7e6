"""Gated linear units in Triton: one pass over memory each way. The twin of `gradbook_reference.glu`.

A branch returns its value and its slope. Forward ignores the slopes, and the compiler drops them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import exp, sigmoid, tanh
from gradbook.fused.matrix import Matrix, block, count_blocks, load, matrices, rounded, store
from gradbook.runtime.launch import Tile, card, launch, next_power_of_2
from gradbook_reference.glu import PASSES_AT_LIMIT, SWIGLU, Unit, empty_gradients, unpack
from gradbook_reference.pieces import ceil_div

_PASSES_AT_LIMIT = tl.constexpr(PASSES_AT_LIMIT)


@triton.jit
def silu(g):
    s = sigmoid(g)  # (eq: silu)
    a = g * s  # (eq: silu)
    return a, s + a * (1 - s)  # (eq: silu-slope)


@triton.jit
def gelu_tanh(g):
    # (1 + tanh z) / 2 = sigmoid(2z), which does not cancel for negative z. 1.5957... is 2·sqrt(2/π).
    s = sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))  # (eq: gelu-tanh)
    a = g * s  # (eq: gelu-tanh)
    bend = 1.5957691216057308 * (a * (1 - s))  # 0 long before g² overflows
    return a, s + bend + bend * g * g * (3 * 0.044715)  # (eq: gelu-tanh-slope)


@triton.jit
def gelu_exact(g):
    cdf = 0.5 + 0.5 * tl.erf(g * 0.7071067811865476)  # 1 / sqrt(2)
    pdf = exp(-0.5 * g * g) * 0.3989422804014327  # 1 / sqrt(2π)
    a = g * cdf  # (eq: gelu-exact)
    return a, cdf + g * pdf  # (eq: gelu-exact-slope)


@triton.jit
def soft_cap(x, cap):
    t = tanh(x * (1 / cap))
    capped = cap * t  # (eq: cap)
    return capped, 1 - t * t  # (eq: cap-slope)


@triton.jit
def situ(g, gate_cap):
    capped, capped_slope = soft_cap(g, gate_cap)
    s = sigmoid(g)  # (eq: silu)
    a = capped * s  # (eq: situ)
    return a, capped_slope * s + a * (1 - s)  # (eq: situ-slope)


@triton.jit
def is_unclamped(x, limit):
    return x <= limit if _PASSES_AT_LIMIT else x < limit


@triton.jit
def clamped_silu(g, limit, alpha):
    c = tl.where(g > limit, limit, g)  # NaN stays, which tl.minimum would drop  (eq: clamped-gate)
    s = sigmoid(alpha * c)  # (eq: clamped-gate)
    a = c * s  # (eq: clamped-gate)
    return a, tl.where(is_unclamped(g, limit), s + alpha * (a * (1 - s)), 0)  # (eq: clamped-gate-slope)


@triton.jit
def hard_cap(u, limit, offset):
    b = tl.where(u > limit, limit, tl.where(u < -limit, -limit, u)) + offset  # (eq: clamped-up)
    return b, is_unclamped(tl.abs(u), limit).to(u.dtype)  # (eq: clamped-up-slope)


@triton.jit
def branches(g, u, ACTIVATION: tl.constexpr, gate_cap, up_cap, alpha=None, up_offset=None):
    """a(g) and its slope, then b(u) and its slope. ACTIVATION is settled when the kernel is compiled."""
    b, b_slope = u, 1.0
    if ACTIVATION == "swiglu":
        a, a_slope = silu(g)
    elif ACTIVATION == "geglu":
        a, a_slope = gelu_tanh(g)
    elif ACTIVATION == "geglu_exact":
        a, a_slope = gelu_exact(g)
    elif ACTIVATION == "clamped_swiglu":
        limit = tl.full(g.shape, gate_cap, g.dtype)
        a, a_slope = clamped_silu(g, limit, alpha)
        b, b_slope = hard_cap(u, limit, up_offset)
    else:
        tl.static_assert(ACTIVATION == "situ_glu", "unknown activation")
        a, a_slope = situ(g, gate_cap)
        if up_cap is not None:
            b, b_slope = soft_cap(u, up_cap)
    return a, a_slope, b, b_slope


@triton.jit
def my_tile(n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    """This program's rows and columns of the matrix, and which of those elements exist."""
    tiles_across = count_blocks(n_cols, COLS)
    rows = block(tl.program_id(0) // tiles_across, ROWS)[:, None]
    cols = block(tl.program_id(0) % tiles_across, COLS)[None, :]
    return rows, cols, (rows < n_rows) & (cols < n_cols)


@triton.jit(do_not_specialize=["n_rows"])
def forward_kernel(
    GATE, UP, H_OUT, n_rows, n_cols, gate_cap, up_cap,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, alpha=None, up_offset=None,
):  # fmt: skip
    rows, cols, mask = my_tile(n_rows, n_cols, ROWS, COLS)
    g = load(GATE, rows, cols, mask)
    u = load(UP, rows, cols, mask).to(g.dtype)
    a, _, b, _ = branches(g, u, ACTIVATION, gate_cap, up_cap, alpha, up_offset)
    store(H_OUT, rows, cols, a * b, mask)  # (eq: h)


@triton.jit(do_not_specialize=["n_rows"])
def backward_kernel(
    GATE, UP, DH, DGATE, DUP, H_OUT, n_rows, n_cols, gate_cap, up_cap,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, alpha=None, up_offset=None,
):  # fmt: skip
    rows, cols, mask = my_tile(n_rows, n_cols, ROWS, COLS)
    g = load(GATE, rows, cols, mask)
    u = load(UP, rows, cols, mask).to(g.dtype)
    dh = load(DH, rows, cols, mask).to(g.dtype)
    a, a_slope, b, b_slope = branches(g, u, ACTIVATION, gate_cap, up_cap, alpha, up_offset)  # (eq: recompute)
    if DGATE is not None:
        store(DGATE, rows, cols, dh * (a_slope * b), mask)  # (eq: dgate)
    if DUP is not None:
        store(DUP, rows, cols, dh * (a * b_slope), mask)  # (eq: dup)
    if H_OUT is not None:
        tl.debug_barrier()  # H_OUT may be DH: every thread reads before any writes
        store(H_OUT, rows, cols, rounded(a * b, GATE), mask)  # (eq: h)


@functools.cache
def choose_tile(n_cols: int, warp: int, is_mixed: bool = False) -> Tile:
    """Eight elements, one 16-byte load of bfloat16, for each thread. Narrow rows share a program.

    Where some operands are stored by rows and others by columns, a square tile suits both.
    """
    cols = 32 if is_mixed else min(next_power_of_2(n_cols), 1024)
    return Tile(1024 // cols, cols, 128 // warp)


def _turned(tensors: Sequence[Any]) -> Sequence[Any]:
    """Views whose rows run along the gate's memory. Each element stands alone, so any order will do."""
    gate = tensors[0]
    if gate.stride(-1) <= 1:
        return tensors
    dim = min(range(gate.ndim), key=lambda d: (gate.shape[d] == 1, gate.stride(d) != 1, -d))
    return [x if x is None else x.transpose(dim, -1) for x in tensors]


def _is_mixed(operands: Sequence[Matrix | None]) -> bool:
    """Whether one of the matrices is stored by columns."""
    return any(x is not None and x[1] > x[2] == 1 for x in operands)


def _run(kernel, tensors, unit: Unit) -> None:
    gate, *others = _turned(tensors)
    n_cols = gate.shape[-1]
    n_rows = gate.numel() // max(n_cols, 1)
    operands = matrices(gate, *others)
    rows, cols, warps = choose_tile(n_cols, card(gate).warp, _is_mixed(operands))
    launch(kernel, (ceil_div(n_rows, rows) * ceil_div(n_cols, cols),), gate)(
        *operands, n_rows, n_cols, unit.gate_cap, unit.up_cap, unit.activation, rows, cols,
        unit.alpha, unit.up_offset, num_warps=warps,
    )  # fmt: skip


def forward(gate: Tensor, up: Tensor | None = None, unit: Unit = SWIGLU) -> Tensor:
    gate, up = unpack(gate, up)
    h = torch.empty_like(gate)
    _run(forward_kernel, (gate, up, h), unit)
    return h


def backward(
    dh: Tensor,
    gate: Tensor,
    up: Tensor | None = None,
    unit: Unit = SWIGLU,
    needs: Sequence[bool] = (True, True),
    h_out: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    gradients, (dgate, dup) = empty_gradients(gate, up, needs)
    _run(backward_kernel, (*unpack(gate, up), dh, dgate, dup, h_out), unit)
    return gradients
