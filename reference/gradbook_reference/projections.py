"""Several projections of one input, such as q, k and v: y[i] = x · weight[i]ᵀ + bias[i].

dx = Σ dy[i] · weight[i]. Autograd writes each term and adds them in passes of their own; here each matmul
adds its term to dx. Weights and biases alternate in `parameters`, and a bias may be None.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def definition(x: Tensor, parameters: Sequence[Any]) -> list[Tensor]:
    """Each projection, for autograd to differentiate."""
    return [F.linear(x, weight, bias) for weight, bias in zip(parameters[::2], parameters[1::2], strict=True)]


forward = definition  # only backward differs


def backward(
    dys: Sequence[Tensor | None], x: Tensor | None, weights: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor | None]:
    """dx, then each weight's and bias's gradient; None unless `needs` asks for it and its dy is there.

    x is read for the weights' gradients alone. Every step is differentiable, so second derivatives work.
    """
    rows = None if x is None else x.reshape(-1, x.shape[-1])
    dx: Tensor | None = None
    gradients: list[Tensor | None] = []
    for dy, weight, need_dw, need_db in zip(dys, weights, needs[1::2], needs[2::2], strict=True):
        if dy is None:
            gradients += None, None
            continue
        leading, dy = dy.shape[:-1], dy.reshape(-1, dy.shape[-1])
        if needs[0]:
            dx = dy.mm(weight) if dx is None else dx.addmm_(dy, weight)
        gradients += dy.t().mm(rows) if need_dw and rows is not None else None, dy.sum(0) if need_db else None
    return [None if dx is None else dx.view(*leading, dx.shape[1]), *gradients]
