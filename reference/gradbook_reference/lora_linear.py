"""A linear layer with a low-rank adapter: y = x · weightᵀ + bias + scale · dropout(x) · aᵀ · bᵀ.

The adapter's term is written first, and the wide matmul adds to it, so the sum costs no pass of its own.
Backward does the same for dx. x is a matrix here.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from gradbook_reference import lora
from gradbook_reference.lora import Masks, operand_dtype


def definition(
    x: Tensor, weight: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, scale: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """y, for autograd to differentiate. `mask` is dropout's: 0 or 1 / (1 − p) for each element of x."""
    return F.linear(x, weight, bias) + scale * F.linear(F.linear(x if mask is None else x * mask, a), b)


def forward(
    x: Tensor, weight: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, scale: float = 1.0,
    masks: Masks | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """y, and s for backward."""
    s = shrink(x, a, masks)
    y = x.new_empty(x.shape[0], weight.shape[0])
    return add_up(x, s, weight, b, bias, scale, y), s


def shrink(x: Tensor, a: Tensor, masks: Masks | None) -> Tensor:
    """s, rounded to be an operand."""
    dtype = operand_dtype(x.dtype, a.dtype)
    return lora.shrink(x, a.to(dtype), masks).to(dtype)


def add_up(
    x: Tensor, s: Tensor, weight: Tensor, b: Tensor, bias: Tensor | None, scale: float, y: Tensor
) -> Tensor:
    """Fill y."""
    lora.expand(s, [b], [scale], [bias], [y])
    return y.addmm_(x, weight.t())  # (eq: y)


def backward(
    dy: Tensor, x: Tensor, s: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float = 1.0,
    masks: Masks | None = None, needs: Sequence[bool] = (True,) * 5,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """dx, dW, da, db and the bias's gradient, each None unless `needs` asks for it."""
    need_dx, need_dw, need_da, need_db, need_dbias = needs
    ds, (db,) = lora.expand_backward([dy], s, [b], [scale], need_dx or need_da, need_db)
    dx = x.new_empty(x.shape) if need_dx else None
    da = None
    if ds is not None:
        da = lora.shrink_backward(ds, x if need_da else None, a.to(s.dtype), masks, dx)
    return (
        None if dx is None else dx.addmm_(dy, weight),  # (eq: dx)
        dy.t() @ x if need_dw else None,
        None if da is None else da.to(a.dtype),
        None if db is None else db.to(b.dtype),
        dy.sum(0) if need_dbias else None,
    )
