"""Rotary position embedding: each pair of features (x1, x2) turns by an angle that depends on the position.

q and k are [batch, heads, seq, dim], or [batch, seq, heads, dim] with `heads_dim=2`. The first `rotary_dim`
features turn. The tables are [seq, w] or [1 or batch, seq, w], with a column for each of those features or
for each pair. The map is linear, so backward needs the tables alone.
"""

import torch
from torch import Tensor

from gradbook_reference.precision import compute_dtype, upcast


def definition(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    heads_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """q and k turned, for autograd to differentiate: x · cos + quarter_turn(x) · sin."""
    n = cos.shape[-1] if rotary_dim is None else rotary_dim

    def for_each_feature(table: Tensor) -> Tensor:
        if table.shape[-1] < n:
            table = table.repeat_interleave(2, -1) if interleaved else torch.cat((table, table), -1)
        return table.unsqueeze(heads_dim - 4)

    def quarter_turn(x: Tensor) -> Tensor:
        if interleaved:
            return torch.stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2)
        return torch.cat((-x[..., n // 2 :], x[..., : n // 2]), -1)

    def turned(given: Tensor) -> Tensor:
        x = upcast(given[..., :n])
        y = x * for_each_feature(cos).to(x.dtype) + quarter_turn(x) * for_each_feature(sin).to(x.dtype)
        return torch.cat((y.to(given.dtype), given[..., n:]), -1)

    return turned(q), turned(k)


def pairs(x: Tensor, rotary_dim: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Views of the first and of the second feature of every pair."""
    if x.shape[-1] < rotary_dim:  # a table with one column for both
        return x, x
    if interleaved:
        return x[..., 0:rotary_dim:2], x[..., 1:rotary_dim:2]
    return x[..., : rotary_dim // 2], x[..., rotary_dim // 2 : rotary_dim]


def turn(
    x: Tensor,
    y: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    heads_dim: int,
    rotary_dim: int | None,
    transpose: bool,
) -> Tensor:
    """Fill y with x, each pair multiplied by [[cos1, -sin1], [sin2, cos2]] or by its transpose."""
    rotary_dim = cos.shape[-1] if rotary_dim is None else rotary_dim
    cos, sin = (table.unsqueeze(heads_dim - 4).to(compute_dtype(x.dtype)) for table in (cos, sin))
    cos1, cos2 = pairs(cos, rotary_dim, interleaved)
    sin1, sin2 = pairs(sin, rotary_dim, interleaved)
    if transpose:
        sin1, sin2 = -sin2, -sin1  # (eq: transpose)
    x1, x2 = pairs(upcast(x), rotary_dim, interleaved)  # (eq: pairs)
    y1, y2 = pairs(y, rotary_dim, interleaved)
    y1.copy_(x1 * cos1 - x2 * sin1)  # (eq: y1)
    y2.copy_(x1 * sin2 + x2 * cos2)  # (eq: y2)
    y[..., rotary_dim:] = x[..., rotary_dim:]  # (eq: pass-through)
    return y


def empty_gradient(dy: Tensor, swapped: bool | None) -> Tensor:
    """Room for a gradient: contiguous, with dimensions 1 and 2 swapped in memory, or (None) ordered as dy."""
    if swapped is None:
        return torch.empty_like(dy)
    _, n1, n2, dim = shape = dy.shape
    inner = (dim, n1 * dim) if swapped else (n2 * dim, dim)
    return dy.new_empty_strided(shape, (n1 * n2 * dim, *inner, 1))


def forward(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    heads_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """q and k turned, in new tensors that keep their order in memory."""
    q_out, k_out = (
        turn(x, torch.empty_like(x), cos, sin, interleaved, heads_dim, rotary_dim, transpose=False)
        for x in (q, k)
    )
    return q_out, k_out


def backward(
    dq_out: Tensor | None,
    dk_out: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    heads_dim: int = 1,
    rotary_dim: int | None = None,
    swapped: bool | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """dq and dk, each None if its upstream gradient is. `swapped` sets their order: see `empty_gradient`."""
    dq, dk = (
        None
        if dy is None
        else turn(
            dy, empty_gradient(dy, swapped), cos, sin, interleaved, heads_dim, rotary_dim, transpose=True
        )
        for dy in (dq_out, dk_out)
    )
    return dq, dk
