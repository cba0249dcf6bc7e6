"""Grouped matmuls: each run of rows is multiplied by its own expert's matrix.

The work goes by tiles of rows, as in the kernel. A tile belongs to one expert.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.four_bit import FourBitStack, dequantise_stack
from gradbook_reference.precision import compute_dtype, round_like, upcast
from gradbook_reference.routing import TILE, Routes


class Rows(NamedTuple):
    """A matrix with a row for each sorted slot: `values[tokens]`, or `values` if there are no tokens."""

    values: Tensor
    tokens: Tensor | None = None

    def take(self, rows: Tensor) -> Tensor:
        return upcast(self.values[rows if self.tokens is None else self.tokens[rows]])


class Extras(NamedTuple):
    """What a product adds before it is rounded: `thin @ thin_weight[e].T + bias_scale * bias[e]`."""

    thin: Tensor | None = None  # [rows, rank]
    thin_weight: Tensor | None = None  # [E, out, rank]
    bias: Tensor | None = None  # [E, out]
    bias_scale: Tensor | None = None  # [rows]. None means 1.


NO_EXTRAS = Extras()


def each_tile(routes: Routes) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each tile's expert, as a tensor of one element, its rows, and which of those are that expert's."""
    n = len(routes.slots)
    experts, first, stop, _ = routes.tiles.long().split(1, 1)
    rows = first + torch.arange(min(TILE, n), device=first.device)
    return zip(experts, rows.clamp(max=n - 1), rows < stop, strict=True)


def matrix(stack: Tensor | FourBitStack, expert: Tensor, dtype: torch.dtype) -> Tensor:
    """That expert's matrix, rounded to `dtype` as a matmul's operand is, and upcast."""
    if isinstance(stack, FourBitStack):
        return upcast(dequantise_stack(stack.select(expert), dtype)[0])
    return upcast(stack[expert][0].to(dtype))


def product(
    x: Rows, weight: Tensor | FourBitStack, routes: Routes, extras: Extras = NO_EXTRAS,
    transposed: bool = False, scale: float | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """`scale * x @ weight[e].T` plus the extras, for each row and its expert e. `transposed` drops the `.T`.

    The result has `dtype`, or else that of x. Its rows that have no expert hold anything.
    """
    n, operands = len(routes.slots), x.values.dtype
    out = x.values.new_zeros(n + 1, weight.shape[2 if transposed else 1], dtype=dtype)  # one spare row
    for expert, rows, inside in each_tile(routes):
        w = matrix(weight, expert, operands)
        y = x.take(rows) @ (w if transposed else w.T)  # (eq: grouped)
        if scale is not None:
            y = y * scale
        if extras.thin is not None and extras.thin_weight is not None:
            b = matrix(extras.thin_weight, expert, operands)
            y = y + upcast(extras.thin[rows]) @ b.T  # (eq: adapter)
        if extras.bias is not None:
            gain = 1 if extras.bias_scale is None else extras.bias_scale[rows, None]
            y = y + gain * extras.bias[expert]
        out[torch.where(inside, rows, n)] = y.to(out.dtype)
    return out[:n]


def weight_gradient(dy: Rows, x: Rows, routes: Routes, like: Tensor) -> Tensor:
    """`dy.T @ x` over each expert's rows, or zeros if it has none. It is laid out as the stack `like`."""
    total = like.new_zeros(like.shape, dtype=compute_dtype(x.values.dtype))
    for expert, rows, inside in each_tile(routes):
        left, right = (torch.where(inside[:, None], side.take(rows), 0) for side in (dy, x))
        total.index_add_(0, expert, (left.T @ right)[None])  # (eq: grouped-dw)
    return round_like(total, like)
