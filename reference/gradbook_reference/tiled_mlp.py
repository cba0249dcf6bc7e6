"""A whole gated MLP, a tile of tokens at a time: y = glu(x · Wgᵀ, x · Wuᵀ) · Wdᵀ.

Each token goes through the MLP alone, so nothing of shape [tokens, intermediate] need exist whole. Backward
keeps only x, and makes each tile's gate and up again. A weight's gradient is a sum over the tiles, which is
held in the compute dtype and rounded once. `unit` is the module `glu` or its twin.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook_reference import glu
from gradbook_reference.lora import Unit
from gradbook_reference.pieces import as_rows, spans
from gradbook_reference.precision import compute_dtype
from gradbook_reference.protocols import GLU

SWIGLU: Unit = ("swiglu", 4.0, 25.0)
TILE, CPU_TILE = 8192, 1024  # tokens: enough arithmetic in a tile to hide the time of reading and writing dW


def definition(x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, kind: Unit = SWIGLU) -> Tensor:
    """y, for autograd to differentiate. With no `w_up`, `w_gate` is the two stacked."""
    gate, up = _project(x, w_gate, w_up)
    return F.linear(glu.definition(gate, up, *kind), w_down)


def _project(x: Tensor, w_gate: Tensor, w_up: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return F.linear(x, w_gate), None if w_up is None else F.linear(x, w_up)


def forward(
    x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, kind: Unit = SWIGLU, tile: int = TILE,
    unit: GLU = glu, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """y, in `out` if a contiguous one is given."""
    y = x.new_empty(*x.shape[:-1], len(w_down)) if out is None else out
    xs, ys = as_rows(x), as_rows(y)
    for rows in spans(len(xs), tile):
        gate, up = _project(xs[rows], w_gate, w_up)
        torch.mm(unit.forward(gate, up, *kind), w_down.t(), out=ys[rows])
        del gate, up
    return y


def add_product(a: Tensor, b: Tensor, total: Tensor) -> Tensor:
    """total += a @ b, with no rounding to the dtype of a and b."""
    return total.addmm_(a.to(total.dtype), b.to(total.dtype))


def backward(
    dy: Tensor, x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, kind: Unit = SWIGLU,
    tile: int = TILE, needs: Sequence[bool] = (True, True, True, True), unit: GLU = glu,
    add: Callable[[Tensor, Tensor, Tensor], Tensor] = add_product,
) -> list[Tensor | None]:  # fmt: skip
    """dx and the three weights' gradients, each None unless `needs` asks for it."""
    xs, dys, wide = as_rows(x), as_rows(dy), compute_dtype(x.dtype)
    dx = x.new_empty(x.shape) if needs[0] else None
    sums = [
        w.new_zeros(w.shape, dtype=wide) if need and w is not None else None
        for w, need in zip((w_gate, w_up, w_down), needs[1:], strict=True)
    ]

    def one_tile(rows: slice) -> None:
        gate, up = _project(xs[rows], w_gate, w_up)  # (eq: again)
        dgate = dup = None
        if any(needs[:3]):
            h = dh = dys[rows] @ w_down  # the unit's backward overwrites dh with h
            dgate, dup = unit.backward(dh, gate, up, *kind, (True, True), h if needs[3] else None)
        else:
            h = unit.forward(gate, up, *kind)
        for total, d, operand in zip(sums, (dgate, dup, dys[rows]), (xs[rows], xs[rows], h), strict=True):
            if total is not None and d is not None:
                add(d.t(), operand, total)  # (eq: dw)
        if dx is not None and dgate is not None:
            part = torch.mm(dgate, w_gate, out=as_rows(dx)[rows])  # (eq: dx)
            if dup is not None and w_up is not None:
                part.addmm_(dup, w_up)  # (eq: dx)

    for rows in spans(len(xs), tile):
        one_tile(rows)
    return [dx, *(None if total is None else total.to(x.dtype) for total in sums)]
