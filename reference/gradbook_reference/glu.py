"""Gated linear units: h = a(gate) · b(up), element by element.

Each unit is a pair of branches, and each branch returns its value and its slope. All other code is shared.
With `up=None`, `gate` is packed as [..., gate | up]. Backward needs the inputs alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook_reference.precision import round_like, upcast

ACTIVATIONS = ("swiglu", "geglu", "geglu_exact", "situ_glu")

Pair = tuple[Tensor | None, Tensor | None]


class Unit(NamedTuple):
    """Which gated unit: one of `ACTIVATIONS`, and the caps that "situ_glu" alone reads."""

    activation: str
    gate_cap: float = 4.0
    up_cap: float | None = 25.0

    def __str__(self) -> str:
        if self.activation != "situ_glu":
            return self.activation
        return f"situ_glu(gate_cap={self.gate_cap}, up_cap={self.up_cap})"


SWIGLU = Unit("swiglu")


def definition(
    gate: Tensor,
    up: Tensor | None = None,
    activation: str = "swiglu",
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
) -> Tensor:
    """h, for autograd to differentiate. The caps belong to "situ_glu" alone."""
    gate, up = unpack(gate, up)
    g = upcast(gate)
    u = up.to(g.dtype)
    if activation == "swiglu":
        h = F.silu(g) * u
    elif activation == "situ_glu":
        h = gate_cap * torch.tanh(g / gate_cap) * torch.sigmoid(g)
        h = h * (u if up_cap is None else up_cap * torch.tanh(u / up_cap))
    else:
        h = F.gelu(g, approximate={"geglu": "tanh", "geglu_exact": "none"}[activation]) * u
    return h.to(gate.dtype)


def silu(g: Tensor) -> tuple[Tensor, Tensor]:
    s = torch.sigmoid(g)  # (eq: silu)
    a = g * s  # (eq: silu)
    return a, s + a * (1 - s)  # (eq: silu-slope)


def gelu_tanh(g: Tensor) -> tuple[Tensor, Tensor]:
    # (1 + tanh z) / 2 = sigmoid(2z), which does not cancel for negative z. 1.5957... is 2·sqrt(2/π).
    s = torch.sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))  # (eq: gelu-tanh)
    a = g * s  # (eq: gelu-tanh)
    bend = 1.5957691216057308 * (a * (1 - s))  # 0 long before g² overflows
    return a, s + bend + bend * g * g * (3 * 0.044715)  # (eq: gelu-tanh-slope)


def gelu_exact(g: Tensor) -> tuple[Tensor, Tensor]:
    cdf = 0.5 + 0.5 * torch.erf(g * 0.7071067811865476)  # 1 / sqrt(2)
    pdf = torch.exp(-0.5 * g * g) * 0.3989422804014327  # 1 / sqrt(2π)
    a = g * cdf  # (eq: gelu-exact)
    return a, cdf + g * pdf  # (eq: gelu-exact-slope)


def soft_cap(x: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    t = torch.tanh(x / cap)
    capped = cap * t  # (eq: cap)
    return capped, 1 - t * t  # (eq: cap-slope)


def situ(g: Tensor, gate_cap: float) -> tuple[Tensor, Tensor]:
    capped, capped_slope = soft_cap(g, gate_cap)
    s = torch.sigmoid(g)  # (eq: silu)
    a = capped * s  # (eq: situ)
    return a, capped_slope * s + a * (1 - s)  # (eq: situ-slope)


def branches(
    g: Tensor, u: Tensor, activation: str, gate_cap: float, up_cap: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
    """a(g) and its slope, then b(u) and its slope."""
    b_slope: Tensor | float
    b, b_slope = u, 1.0
    if activation == "swiglu":
        a, a_slope = silu(g)
    elif activation == "geglu":
        a, a_slope = gelu_tanh(g)
    elif activation == "geglu_exact":
        a, a_slope = gelu_exact(g)
    else:
        assert activation == "situ_glu", f"activation is {activation!r}, but must be one of {ACTIVATIONS}"
        a, a_slope = situ(g, gate_cap)
        if up_cap is not None:
            b, b_slope = soft_cap(u, up_cap)
    return a, a_slope, b, b_slope


def unpack(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    """gate and up as they are, or views of the two halves of a packed gate."""
    if up is None:
        gate, up = gate.chunk(2, -1)
    return gate, up


def forward(gate: Tensor, up: Tensor | None = None, unit: Unit = SWIGLU) -> Tensor:
    """h, in the dtype of gate."""
    gate, up = unpack(gate, up)
    g = upcast(gate)
    a, _, b, _ = branches(g, up.to(g.dtype), *unit)
    return round_like(a * b, gate)  # (eq: h)


def backward(
    dh: Tensor,
    gate: Tensor,
    up: Tensor | None = None,
    unit: Unit = SWIGLU,
    needs: Sequence[bool] = (True, True),
    h_out: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """dgate and dup, each None unless `needs` asks for it. Packed: the packed gradient, and None.

    `h_out`, if given, is filled with the forward value. It may be `dh` itself.
    """
    gradients, (dgate, dup) = empty_gradients(gate, up, needs)
    gate, up = unpack(gate, up)
    g = upcast(gate)
    a, a_slope, b, b_slope = branches(g, up.to(g.dtype), *unit)  # (eq: recompute)
    dh = dh.to(g.dtype)
    if dgate is not None:
        dgate.copy_(dh * (a_slope * b))  # (eq: dgate)
    if dup is not None:
        dup.copy_(dh * (a * b_slope))  # (eq: dup)
    if h_out is not None:
        h_out.copy_((a * b).to(gate.dtype))  # (eq: h)
    return gradients


def empty_gradients(gate: Tensor, up: Tensor | None, needs: Sequence[bool]) -> tuple[Pair, Pair]:
    """Room for the gradients that are needed: as they are returned, and unpacked to be written."""
    dgate = torch.empty_like(gate) if needs[0] else None
    if up is None:
        return (dgate, None), (None, None) if dgate is None else unpack(dgate, None)
    gradients = dgate, torch.empty_like(up) if needs[1] else None
    return gradients, gradients
