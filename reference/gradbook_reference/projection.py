"""The projection: linear layers that share an input, each with a bias and an adapter if it has them.

    h = x, or glu(x, up) if there is a gated unit
    y[i] = h · weight[i]ᵀ + bias[i] + scale[i] · h · a[i]ᵀ · b[i]ᵀ

This joins the derivations of `shared_input`, `glu_linear` and `lora_linear`. Backward keeps x, up and each
thin s, and computes h again. In `forward` and `backward`, x is a matrix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook_reference import glu
from gradbook_reference.glu import Unit


class Layer(NamedTuple):
    """One linear layer. It has an adapter if it has `a` and `b`."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None  # [out]
    a: Tensor | None = None  # [rank, in]
    b: Tensor | None = None  # [out, rank]
    scale: float = 1.0


class Gradients(NamedTuple):
    """Those of one layer's tensors. A tensor that the layer lacks has None."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None


def definition(
    layers: Sequence[Layer], x: Tensor, up: Tensor | None = None, unit: Unit | None = None
) -> list[Tensor]:
    """Each layer's output, for autograd to differentiate. With a `unit`, x is its gate."""
    h = x if unit is None else glu.definition(x, up, *unit)
    ys = []
    for weight, bias, a, b, scale in layers:
        y = F.linear(h, weight, bias)
        ys.append(y if a is None or b is None else y + scale * F.linear(F.linear(h, a), b))
    return ys


def forward(
    layers: Sequence[Layer], x: Tensor, up: Tensor | None = None, unit: Unit | None = None
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Each layer's output, and each layer's s for backward."""
    h = x if unit is None else glu.forward(x, up, unit)
    ys, shrunk = [], []
    for weight, bias, a, b, scale in layers:
        s = None if a is None else h @ a.T  # (eq: s)
        y = h.new_zeros(len(h), len(weight)) if s is None or b is None else (scale * s) @ b.T
        if bias is not None:
            y += bias
        ys.append(y.addmm_(h, weight.T))  # (eq: y)
        shrunk.append(s)
    return ys, shrunk


def backward(
    dys: Sequence[Tensor], shrunk: Sequence[Tensor | None], layers: Sequence[Layer], x: Tensor,
    up: Tensor | None = None, unit: Unit | None = None,
) -> tuple[Tensor | None, Tensor | None, list[Gradients]]:  # fmt: skip
    """dx, dup, and each layer's gradients."""
    h = x if unit is None else glu.forward(x, up, unit)
    dh = torch.zeros_like(h)
    gradients = []
    for dy, s, (weight, bias, a, b, scale) in zip(dys, shrunk, layers, strict=True):
        da = db = None
        if s is not None and a is not None and b is not None:
            ds = scale * (dy @ b)  # (eq: ds)
            db = scale * (dy.T @ s)  # (eq: db)
            da = ds.T @ h  # (eq: da)
            dh.addmm_(ds, a)  # (eq: dx)
        dh.addmm_(dy, weight)  # (eq: dx)
        gradients.append(Gradients(dy.T @ h, None if bias is None else dy.sum(0), da, db))
    dx, dup = (dh, None) if unit is None else glu.backward(dh, x, up, unit)
    return dx, dup, gradients
