"""RMSNorm with a gate on its output: y = rms_norm(x, weight) · a(gate), where a is SiLU or the sigmoid.

It is a product, so each factor's gradient is dy times the other. The norm's own backward does the rest.
Backward needs x, the gate and one number for each row, and computes both factors again.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook_reference import rms_norm
from gradbook_reference.glu import silu
from gradbook_reference.precision import round_like, upcast

ACTIVATIONS = ("silu", "sigmoid")


def definition(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, activation: str = "silu"
) -> Tensor:
    """y, for autograd to differentiate."""
    normalised = rms_norm.definition(upcast(x), weight, eps)
    g = gate.to(normalised.dtype)
    return (normalised * (F.silu(g) if activation == "silu" else torch.sigmoid(g))).to(x.dtype)


def activate(g: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """a(g) and its slope."""
    if activation == "silu":
        return silu(g)
    s = torch.sigmoid(g)
    return s, s * (1 - s)


def forward(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, activation: str = "silu"
) -> tuple[Tensor, Tensor]:
    """y, and rstd of shape [..., 1]."""
    normalised, rstd, _ = rms_norm.forward(upcast(x), weight, eps)  # (eq: gated)
    a, _ = activate(gate.to(rstd.dtype), activation)
    return round_like(normalised * a, x), rstd  # (eq: gated)


def backward(
    dy: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    activation: str,
    dgate: Tensor | None,
    needs: Sequence[bool] = (True, True),
) -> tuple[Tensor | None, Tensor | None]:
    """Fills `dgate`, if given. Returns dx and dw, each None unless `needs` asks for it."""
    dy = dy.to(rstd.dtype)
    a, slope = activate(gate.to(rstd.dtype), activation)
    if dgate is not None:
        w = 1.0 if weight is None else weight.to(rstd.dtype)
        dgate.copy_(dy * (upcast(x) * rstd * w) * slope)  # (eq: dgate)
    return rms_norm.backward(dy * a, x, weight, rstd, needs=needs)  # (eq: dnormalised)
