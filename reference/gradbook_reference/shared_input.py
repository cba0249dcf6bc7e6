"""Several projections of one input, such as q, k and v: y[i] = x · weight[i]ᵀ.

dx = Σ dy[i] · weight[i]. Autograd writes each term and adds them in passes of their own; here each matmul
adds its term to dx. x is a matrix here.
"""

from collections.abc import Sequence

from torch import Tensor


def definition(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Each projection, for autograd to differentiate."""
    return [x @ weight.T for weight in weights]


forward = definition  # only backward differs


def backward(dys: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """dx, and each weight's gradient."""
    dx = dys[0] @ weights[0]
    for dy, weight in zip(dys[1:], weights[1:], strict=True):
        dx.addmm_(dy, weight)  # dx += dy @ weight, inside the matmul
    return dx, [dy.T @ x for dy in dys]
