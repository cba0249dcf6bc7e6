"""RMSNorm, alone or after a residual add: y = x / sqrt(mean(x²) + eps) · (weight + weight_offset).

x is [..., features], and each row is normalised by itself. Backward needs x and one number for each row.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradbook_reference.precision import round_like, upcast


def definition(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """y, for autograd to differentiate. With a residual, it is `x + residual` that is normalised."""
    dtype = x.dtype
    x = upcast(x if residual is None else x + residual)
    y = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    if weight is not None:
        if round_before_weight:
            y = y.to(dtype)
        y = y * (weight.to(x.dtype) + weight_offset)
    return y.to(dtype)


def forward(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """y; rstd, of shape [..., 1]; and total = x + residual, which is None without a residual."""
    given, total = x, None
    if residual is not None:
        total = torch.empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))
        x = total.copy_(x + residual)  # (eq: add)
    x = upcast(x)
    rstd = torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)  # (eq: rstd)
    y = x_hat = x * rstd  # (eq: x-hat)
    if weight is not None:
        w = weight.to(x.dtype) + weight_offset
        if round_before_weight:
            x_hat = x_hat.to(given.dtype)
        y = x_hat * w  # (eq: y)
    return round_like(y, given, out_dtype), rstd.contiguous(), total


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    dtotal: Tensor | None = None,
    needs: Sequence[bool] = (True, True),
) -> tuple[Tensor | None, Tensor | None]:
    """dx and dw, each None unless `needs` asks for it.

    After a residual add, `x` is the total and `dtotal` its upstream gradient. Both addends then get dx.
    """
    dx = dw = None
    x_hat = upcast(x) * rstd  # (eq: x-hat)
    if needs[0]:
        w = 1.0 if weight is None else weight.to(rstd.dtype) + weight_offset
        dx_hat = dy.to(rstd.dtype) * w  # (eq: dx-hat)
        along = (dx_hat * x_hat).mean(-1, keepdim=True)  # (eq: along)
        dx = rstd * (dx_hat - along * x_hat)  # (eq: dx)
        if dtotal is not None:
            dx = dx + dtotal  # (eq: dtotal)
        dx = round_like(dx, x)
    if needs[1] and weight is not None:
        if round_before_weight:
            x_hat = x_hat.to(dy.dtype)
        dw = (dy.to(rstd.dtype) * x_hat).sum_to_size(weight.shape)  # (eq: dw)
        dw = dw.to(weight.dtype).contiguous()
    return dx, dw
