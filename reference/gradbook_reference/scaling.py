"""Multiplying the head's small operands and its gradients by float32 factors, with one rounding."""

import torch
from torch import Tensor

from gradbook_reference.pieces import slabs
from gradbook_reference.precision import upcast


def scale_rows(x: Tensor, scale: Tensor, out: Tensor) -> Tensor:
    """out = diag(scale) · x. Returns `out`."""
    return out.copy_(upcast(x) * scale[:, None])


def scaled(x: Tensor, factor: Tensor) -> Tensor:
    """x · factor in the compute dtype. A 0 stays 0: a loss divided by a count of 0 has the factor ∞."""
    return torch.where(x == 0, 0, upcast(x) * factor)


def scale_in_place(x: Tensor, factor: Tensor) -> Tensor:
    """x *= factor, for a contiguous x. `x.mul_(factor)` might round the factor to x's dtype first."""
    matrix = x if x.dim() == 2 else x[None]
    for rows in slabs(matrix):
        matrix[rows] = scaled(matrix[rows], factor)
    return x
