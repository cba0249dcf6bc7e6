"""A linear layer whose three matmuls are in FP8. x is a matrix here.

    y  = x · Wᵀ     sums over the inputs:   x and W each keep a scale for every row
    dx = dy · W     sums over the outputs:  dy keeps a scale for every row, and W's rows share one
    dW = dyᵀ · x    sums over the tokens:   the rows of dy share a scale, and so do those of x

Rounding has no useful slope, so backward treats it as the identity, and then rounds its own operands.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from gradbook_reference import fp8
from gradbook_reference.fp8 import E4M3, Scaled, Shared, padded


def cast(x: Tensor) -> Scaled:
    """x in FP8, with a scale for each row."""
    out = fp8.empty(x, x.shape[0], padded(x.shape[1]))
    fp8.cast([x], out)
    return out


def transposed(x: Tensor, shared: Shared) -> Scaled:
    """xᵀ in FP8, with one scale. Each row of x is multiplied by its factor on the way."""
    values = x.new_empty((x.shape[1], padded(x.shape[0])), dtype=E4M3)
    fp8.transpose(x, shared.factors, values)
    return Scaled(values, shared.scale)


def rounded(x: Tensor) -> Tensor:
    """What FP8 keeps of x. Autograd sees the identity."""
    values, scales = cast(x.detach().reshape(-1, x.shape[-1]))
    kept = values[:, : x.shape[-1]].to(x.dtype) * scales[:, None]
    return kept.to(x.dtype).view(x.shape) + (x - x.detach())  # (eq: straight-through)


def definition(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """y, for autograd to differentiate. Its gradients lack only the rounding of backward's own operands."""
    return F.linear(rounded(x), rounded(weight), bias)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Scaled, Tensor]:
    """y; and for backward, the cast of x and the scales of the weight's rows."""
    x_cast = cast(x)
    w_cast = cast(weight)
    y = x.new_empty(x.shape[0], weight.shape[0])
    fp8.product(x_cast, w_cast, y, bias)  # (eq: y)
    return y, x_cast, w_cast.scales


def backward(
    dy: Tensor, x_cast: Scaled, weight: Tensor, w_scales: Tensor, needs: Sequence[bool] = (True,) * 3
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dx, dW and the bias's gradient, each None unless `needs` asks for it."""
    need_dx, need_dw, need_dbias = needs
    n_out, n_in = weight.shape
    dy_cast = cast(dy)
    dx = dw = None
    if need_dx:
        common = w_scales.amax(0, keepdim=True)  # (eq: w-scale)
        dx = dy.new_empty(dy.shape[0], n_in)
        fp8.product(dy_cast, transposed(weight, Shared(1 / common, common)), dx)  # (eq: dx)
    if need_dw:
        x_shared, dy_shared = fp8.share(x_cast.scales, dy_cast.scales)  # (eq: share)
        dy_t = transposed(dy_cast.values[:, :n_out], dy_shared)
        x_t = transposed(x_cast.values[:, :n_in], x_shared)
        dw = weight.new_empty(n_out, n_in)
        fp8.product(dy_t, x_t, dw)  # (eq: dw)
    return dx, dw, dy.sum(0) if need_dbias else None
