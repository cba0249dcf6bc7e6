"""A whole gated MLP, a tile of tokens at a time: y = glu(x · Wgᵀ, x · Wuᵀ) · Wdᵀ.

Each token goes through the MLP alone, so nothing of shape [tokens, intermediate] need exist whole. Backward
keeps only x, and makes each tile's gate and up again. A weight's gradient is a sum over the tiles, which is
held in the compute dtype and rounded once.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook_reference import glu
from gradbook_reference.glu import SWIGLU, Unit
from gradbook_reference.pieces import as_rows, spans
from gradbook_reference.precision import compute_dtype, upcast

# The tokens in a tile: enough arithmetic to hide the time of reading and writing dW.
TILE = 8192
CPU_TILE = 1024


def definition(x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, kind: Unit = SWIGLU) -> Tensor:
    """y, for autograd to differentiate. With no `w_up`, `w_gate` is the two stacked."""
    up = None if w_up is None else F.linear(x, w_up)
    return F.linear(glu.definition(F.linear(x, w_gate), up, *kind), w_down)


def forward(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, unit: Unit = SWIGLU, tile: int = TILE
) -> Tensor:
    """y."""
    y = x.new_empty(*x.shape[:-1], len(w_down))
    xs, ys = as_rows(x), as_rows(y)
    for rows in spans(len(xs), tile):
        h = glu.forward(xs[rows] @ w_gate.T, xs[rows] @ w_up.T, unit)
        torch.mm(h, w_down.T, out=ys[rows])
    return y


def backward(
    dy: Tensor, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, unit: Unit = SWIGLU, tile: int = TILE
) -> list[Tensor]:
    """dx and the three weights' gradients."""
    dx = x.new_empty(x.shape)
    xs, dys, dxs = as_rows(x), as_rows(dy), as_rows(dx)
    sums = [torch.zeros_like(w, dtype=compute_dtype(w.dtype)) for w in (w_gate, w_up, w_down)]
    dw_gate, dw_up, dw_down = sums
    for rows in spans(len(xs), tile):
        gate = xs[rows] @ w_gate.T  # (eq: again)
        up = xs[rows] @ w_up.T  # (eq: again)
        h = dh = dys[rows] @ w_down  # the unit's backward overwrites dh with h
        dgate, dup = glu.backward(dh, gate, up, unit, h_out=h)
        assert dgate is not None and dup is not None
        dw_gate.addmm_(upcast(dgate).T, upcast(xs[rows]))  # (eq: dw)
        dw_up.addmm_(upcast(dup).T, upcast(xs[rows]))  # (eq: dw)
        dw_down.addmm_(upcast(dys[rows]).T, upcast(h))  # (eq: dw)
        torch.mm(dgate, w_gate, out=dxs[rows]).addmm_(dup, w_up)  # (eq: dx)
    return [dx, *(total.to(x.dtype) for total in sums)]
