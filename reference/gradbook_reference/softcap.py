"""From a raw logit z to the logit u that softmax sees: a scale, then an optional soft cap."""

import torch
from torch import Tensor


def scale_and_cap(z: Tensor, scale: float, cap: float | None) -> Tensor:
    """u = cap · tanh(scale · z / cap), or scale · z without a cap."""
    if cap is None:
        return z * scale
    return cap * torch.tanh(z * (scale / cap))


def slope(u: Tensor, scale: float, cap: float | None) -> Tensor | float:
    """du/dz = scale · (1 − (u / cap)²), factored so that it is exactly 0 where the cap saturates."""
    if cap is None:
        return scale
    return (cap - u) * (cap + u) * (scale / cap / cap)
