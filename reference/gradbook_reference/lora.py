"""LoRA's thin products, on matrices: s = dropout(x) · aᵀ shrinks x to the rank, and s · bᵀ expands it again.

Each function makes one pass over a wide tensor, and computes everything that needs that tensor. Sums are in
the compute dtype, and a thin result is rounded when it becomes an operand.

Adapters of one input, such as those of q, k and v, are stacked along the rank of `a` and `s`.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference import dropout, glu
from gradbook_reference.dropout import Dropout
from gradbook_reference.glu import Pair, Unit
from gradbook_reference.precision import compute_dtype, upcast


class Masks(NamedTuple):
    """The dropout of stacked adapters: for each, its rank, its probability and a row of `seeds`."""

    ranks: tuple[int, ...]
    ps: tuple[float, ...]
    seeds: Tensor


def runs(ranks: Sequence[int]) -> list[slice]:
    """Where each adapter lies in the stack."""
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(ranks)])]


def each_mask(masks: Masks | None) -> list[tuple[slice, Dropout | None]]:
    """The runs of the stack that share a mask. With no dropout, the whole stack is one run."""
    if masks is None:
        return [(slice(None), None)]
    return [(run, Dropout(masks.ps[i], masks.seeds[i])) for i, run in enumerate(runs(masks.ranks))]


def operand_dtype(wide: torch.dtype, adapter: torch.dtype) -> torch.dtype:
    """The dtype of a thin product's operands. float16 lacks the range for a float32 adapter's gradients."""
    return wide if wide == torch.bfloat16 else torch.promote_types(wide, adapter)


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return upcast(left.to(dtype)) @ upcast(right.to(dtype))


def _drop(x: Tensor, mask: Dropout | None) -> Tensor:
    return x if mask is None else dropout.forward(x, mask)


def _gain(mask: Dropout | None) -> float:
    return 1.0 if mask is None else dropout.gain(mask.p)


def shrink(x: Tensor, a: Tensor, masks: Masks | None) -> Tensor:
    """s. Here and below, `a` already has the operands' dtype."""
    s = a.new_empty(x.shape[0], a.shape[0])
    for run, mask in each_mask(masks):
        s[:, run] = _gain(mask) * _product(_drop(x, mask), a[run].T, a.dtype)  # (eq: s)
    return s


def expand(
    s: Tensor, bs: Sequence[Tensor], scales: Sequence[float], biases: Sequence[Tensor | None],
    ys: Sequence[Tensor],
) -> None:  # fmt: skip
    """Fill each contiguous y with its adapter's term and its bias. The wide matmul then adds to it."""
    for run, b, scale, bias, y in zip(runs([b.shape[1] for b in bs]), bs, scales, biases, ys, strict=True):
        term = scale * _product(s[:, run], b.T, operand_dtype(y.dtype, b.dtype))  # (eq: y)
        y.copy_(term if bias is None else term + bias)


def expand_backward(
    dys: Sequence[Tensor], s: Tensor, bs: Sequence[Tensor], scales: Sequence[float], need_ds: bool,
    need_db: bool,
) -> tuple[Tensor | None, Sequence[Tensor | None]]:  # fmt: skip
    """The two products that read dy: ds, stacked, and each db."""
    ds, dbs = s.new_empty(s.shape, dtype=compute_dtype(s.dtype)) if need_ds else None, []
    for run, dy, b, scale in zip(runs([b.shape[1] for b in bs]), dys, bs, scales, strict=True):
        dtype = operand_dtype(dy.dtype, b.dtype)
        if ds is not None:
            ds[:, run] = scale * _product(dy, b, dtype)  # (eq: ds)
        dbs.append(scale * _product(dy.T, s[:, run], dtype) if need_db else None)  # (eq: db)
    return ds, dbs


def shrink_backward(
    ds: Tensor, x: Tensor | None, a: Tensor, masks: Masks | None, dx: Tensor | None
) -> Tensor | None:
    """Fills dx with the adapters' term, if a contiguous dx is given. Returns da, if x is given."""
    da, term = None if x is None else ds.new_empty(a.shape), ds.new_zeros(())
    for run, mask in each_mask(masks):
        scaled = _gain(mask) * ds[:, run]
        if dx is not None:
            term = term + _drop(_product(scaled, a[run], a.dtype), mask)  # (eq: dx)
        if da is not None and x is not None:
            da[run] = _product(scaled.T, _drop(x, mask), a.dtype)  # (eq: da)
    if dx is not None:
        dx.copy_(term)
    return da


def glu_shrink(
    gate: Tensor, up: Tensor | None, unit: Unit, a: Tensor, masks: Masks | None
) -> tuple[Tensor, Tensor]:
    """A gated unit's output h, and `shrink` of it."""
    h = glu.forward(gate, up, unit)
    return h, shrink(h, a, masks)


def glu_shrink_backward(
    dh: Tensor, ds: Tensor, gate: Tensor, up: Tensor | None, unit: Unit, a: Tensor, masks: Masks | None
) -> tuple[Pair, Tensor | None]:
    """The unit's gradients, and da, for which h is rebuilt. `dh` lacks the adapters' term.

    The twin writes over `dh`.
    """
    term = ds.new_empty(dh.shape)
    da = shrink_backward(ds, glu.forward(gate, up, unit), a, masks, term)
    return glu.backward(dh + term, gate, up, unit), da
