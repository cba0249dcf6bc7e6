"""The format of an ordinary float weight."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradbook.ops.linear.format import Format
from gradbook.runtime.matmul import matmul, torch_serves


@dataclass(frozen=True)
class Dense(Format[Tensor, Tensor]):
    """The matmuls of `F.linear`."""

    is_dense = True
    has_matrix = True
    casts_weight = True
    shape = staticmethod(Tensor.size)  # type: ignore[assignment]  # asked often, and this runs no Python

    def matmul_dtype(self, weight: Tensor, x: Tensor, autocast: torch.dtype | None) -> torch.dtype | None:
        if weight.device != x.device:
            return None
        if autocast is not None and weight.dtype != torch.float64:
            return autocast
        return x.dtype if weight.dtype == x.dtype else None

    def float_matrix(self, weight: Tensor, dtype: torch.dtype, fused: bool) -> Tensor:
        return weight

    def prepare(self, x: Tensor, fused: bool) -> Tensor:
        return x

    def output(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None, add: bool, fused: bool
    ) -> Tensor:
        if add and out is not None:
            return out.addmm_(x, weight.t())
        if bias is None:
            return torch.mm(x, weight.t(), out=out)
        return torch.addmm(bias, x, weight.t(), out=out)

    def input_gradient(
        self, dy: Tensor, weight: Tensor, out: Tensor | None, add: bool, fused: bool
    ) -> Tensor:
        if add and out is not None:
            return out.addmm_(dy, weight)
        return torch.mm(dy, weight, out=out)

    def weight_gradient(
        self, dy: Tensor, x: Tensor, total: Tensor | None, dtype: torch.dtype, fused: bool
    ) -> Tensor:
        if total is not None:
            return matmul(dy.t(), x, total, add=True)
        if dtype == torch.float32 and dy.dtype != dtype and torch_serves(dy, x):
            # Under autocast a GPU writes float32 at once, which spares a pass and a rounding.
            return matmul(dy.t(), x, dy.new_empty((dy.shape[1], x.shape[1]), dtype=dtype))
        return dy.t().mm(x)


DENSE = Dense()
