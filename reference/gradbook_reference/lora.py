"""LoRA's thin products, on matrices: s = dropout(x) · aᵀ shrinks x to the rank, and s · bᵀ expands it again.

Each function makes one pass over a wide tensor, and computes everything that needs that tensor. Thin results
(s, ds, da, db) are in the compute dtype, and are rounded when they become operands.

Several adapters of one input are stacked along the rank of `a`. Each has a mask of its own, so `masks` lists
a run of ranks and its dropout for each. With no dropout at all, it is empty.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference import dropout, glu
from gradbook_reference.dropout import Dropout
from gradbook_reference.precision import compute_dtype, upcast

Masks = Sequence[tuple[slice, Dropout | None]]
Pair = tuple[Tensor | None, Tensor | None]
UNMASKED: Masks = ((slice(None), None),)


class Unit(NamedTuple):
    """A gated unit, by the arguments of `glu.forward`."""

    activation: str
    gate_cap: float
    up_cap: float | None


def operand_dtype(wide: torch.dtype, adapter: torch.dtype) -> torch.dtype:
    """The dtype of a thin product's operands. float16 lacks the range for a float32 adapter's gradients."""
    return wide if wide == torch.bfloat16 else torch.promote_types(wide, adapter)


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return upcast(left.to(dtype)) @ upcast(right.to(dtype))


def _drop(x: Tensor, mask: Dropout | None) -> Tensor:
    return x if mask is None else dropout.forward(x, mask)


def _gain(mask: Dropout | None) -> float:
    return 1.0 if mask is None else mask.gain


def shrink(x: Tensor, a: Tensor, masks: Masks = ()) -> Tensor:
    """s. Here and below, `a` already has the operands' dtype."""
    s = x.new_empty(len(x), len(a), dtype=compute_dtype(a.dtype))
    for ranks, mask in masks or UNMASKED:
        s[:, ranks] = _gain(mask) * _product(_drop(x, mask), a[ranks].T, a.dtype)  # (eq: s)
    return s


def expand(s: Tensor, b: Tensor, scale: float, bias: Tensor | None, y: Tensor) -> None:
    """Fill y with the adapter's term and the bias. The wide matmul then adds to it."""
    term = scale * _product(s, b.T, operand_dtype(y.dtype, b.dtype))  # (eq: y)
    y.copy_(term if bias is None else term + bias)


def expand_backward(
    dy: Tensor, s: Tensor, b: Tensor, scale: float, ds: Tensor | None, need_db: bool
) -> Tensor | None:
    """The two products that read dy: fills ds, if it is given, and returns db, if it is needed."""
    dtype = operand_dtype(dy.dtype, b.dtype)
    if ds is not None:
        ds.copy_(scale * _product(dy, b, dtype))  # (eq: ds)
    return scale * _product(dy.T, s, dtype) if need_db else None  # (eq: db)


def shrink_backward(
    ds: Tensor, x: Tensor | None, a: Tensor, masks: Masks, dx: Tensor | None, add: bool = False
) -> Tensor | None:
    """Fills dx with the adapters' term, or adds that to it, if dx is given. Returns da, if x is given."""
    da = None if x is None else ds.new_empty(a.shape)
    for i, (ranks, mask) in enumerate(masks or UNMASKED):
        if dx is not None:
            term = _gain(mask) * _drop(_product(ds[:, ranks], a[ranks], a.dtype), mask)  # (eq: dx)
            dx.copy_(dx + term if add or i > 0 else term)
        if da is not None and x is not None:
            da[ranks] = _gain(mask) * _product(ds[:, ranks].T, _drop(x, mask), a.dtype)  # (eq: da)
    return da


def glu_shrink(gate: Tensor, up: Tensor | None, unit: Unit, a: Tensor, masks: Masks) -> tuple[Tensor, Tensor]:
    """A gated unit's output h, and `shrink` of it."""
    h = glu.forward(gate, up, *unit)
    return h, shrink(h, a, masks)


def glu_shrink_backward(
    dh: Tensor, ds: Tensor, gate: Tensor, up: Tensor | None, unit: Unit, a: Tensor, masks: Masks
) -> tuple[Pair, Tensor | None]:
    """The unit's gradients, and da. `dh` lacks the adapters' term, and may be overwritten. h is rebuilt."""
    da = shrink_backward(ds, glu.forward(gate, up, *unit), a, masks, dh, add=True)
    return glu.backward(dh, gate, up, *unit), da
