"""log Σ exp(u) over each row, in one pass. x is [rows, width], and u = scale_and_cap(x)."""

import math

import torch
from torch import Tensor

from gradbook_reference.pieces import slabs, spans
from gradbook_reference.precision import compute_dtype, upcast
from gradbook_reference.softcap import scale_and_cap, slope

BLOCK = 4096


def definition(x: Tensor, *, logit_scale: float = 1.0, softcap: float | None = None) -> Tensor:
    """The formula, for autograd to differentiate."""
    return torch.logsumexp(scale_and_cap(upcast(x), logit_scale, softcap), dim=-1)


def finite(top: Tensor) -> Tensor:
    """What to subtract before exp: the maximum, or 0 where that is infinite, since ∞ − ∞ is NaN."""
    return torch.where(top.abs() == math.inf, 0, top)  # (eq: guard)


def forward(x: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's logsumexp, and the two numbers it is made of: top = max u and total = Σ exp(u − top)."""
    top = x.new_full((len(x),), -math.inf, dtype=compute_dtype(x.dtype))
    total = torch.zeros_like(top)
    for cols in spans(x.shape[1], BLOCK):
        u = scale_and_cap(upcast(x[:, cols]), scale, cap)  # (eq: softcap)
        new_top = torch.maximum(top, u.amax(1))  # (eq: merge)
        shift = finite(new_top)  # (eq: guard)
        total = total * torch.exp(top - shift) + torch.exp(u - shift[:, None]).sum(1)  # (eq: merge)
        top = new_top
    return finite(top) + torch.log(total), top, total  # (eq: lse)


def backward(dy: Tensor, x: Tensor, top: Tensor, total: Tensor, scale: float, cap: float | None) -> Tensor:
    """dx = dy · softmax(u) · du/dx. A row that is all −∞ gets 0."""
    dx = x.new_empty(x.shape)
    weight = torch.where(total == 0, 0, dy / total)  # (eq: softmax)
    for rows in slabs(x):
        u = scale_and_cap(upcast(x[rows]), scale, cap)  # (eq: softcap)
        du = weight[rows, None] * torch.exp(u - finite(top[rows, None]))  # (eq: softmax)
        dx[rows] = du * slope(u, scale, cap)  # (eq: slope)
    return dx
