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

ACTIVATIONS = ("swiglu", "geglu", "geglu_exact", "situ_glu")  # those that the projection takes
UNITS = (*ACTIVATIONS, "clamped_swiglu")

Pair = tuple[Tensor | None, Tensor | None]


class Unit(NamedTuple):
    """Which gated unit: one of `UNITS`.

    "situ_glu" reads the two caps. "clamped_swiglu" reads `gate_cap`, as its limit, and the last two fields.
    """

    activation: str
    gate_cap: float = 4.0
    up_cap: float | None = 25.0
    alpha: float = 1.0
    up_offset: float = 0.0

    def __str__(self) -> str:
        if self.activation == "clamped_swiglu":
            return f"clamped_swiglu(limit={self.gate_cap}, alpha={self.alpha}, up_offset={self.up_offset})"
        if self.activation != "situ_glu":
            return self.activation
        return f"situ_glu(gate_cap={self.gate_cap}, up_cap={self.up_cap})"


SWIGLU = Unit("swiglu")


def clamped(limit: float = 7.0, alpha: float = 1.702, up_offset: float = 1.0) -> Unit:
    """The unit of `gb.clamped_swiglu`."""
    return Unit("clamped_swiglu", limit, limit, alpha, up_offset)


def definition(
    gate: Tensor,
    up: Tensor | None = None,
    activation: str = "swiglu",
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """h, for autograd to differentiate. The arguments after `up` are the fields of `Unit`."""
    gate, up = unpack(gate, up)
    g = upcast(gate)
    u = up.to(g.dtype)
    if activation == "swiglu":
        h = F.silu(g) * u
    elif activation == "situ_glu":
        h = gate_cap * torch.tanh(g / gate_cap) * torch.sigmoid(g)
        h = h * (u if up_cap is None else up_cap * torch.tanh(u / up_cap))
    elif activation == "clamped_swiglu":
        g = g.clamp(max=gate_cap)
        h = g * torch.sigmoid(alpha * g) * (u.clamp(-gate_cap, gate_cap) + up_offset)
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


def _clamp_passes_at_its_limit() -> bool:
    """Whether `torch.clamp` has a slope of 1 at the limit itself, as in torch 2.11, or of 0, as in 2.16."""
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu", requires_grad=True)
        return bool(one.clamp(max=1.0).grad_fn(one))  # type: ignore[misc, operator]


PASSES_AT_LIMIT = _clamp_passes_at_its_limit()  # 16-bit values often land on it


def is_unclamped(x: Tensor, limit: float) -> Tensor:
    return x <= limit if PASSES_AT_LIMIT else x < limit


def clamped_silu(g: Tensor, limit: float, alpha: float) -> tuple[Tensor, Tensor]:
    c = g.clamp(max=limit)  # (eq: clamped-gate)
    s = torch.sigmoid(alpha * c)  # (eq: clamped-gate)
    a = c * s  # (eq: clamped-gate)
    return a, torch.where(is_unclamped(g, limit), s + alpha * (a * (1 - s)), 0)  # (eq: clamped-gate-slope)


def hard_cap(u: Tensor, limit: float, offset: float) -> tuple[Tensor, Tensor]:
    b = u.clamp(-limit, limit) + offset  # (eq: clamped-up)
    return b, is_unclamped(u.abs(), limit).to(u.dtype)  # (eq: clamped-up-slope)


def branches(
    g: Tensor, u: Tensor, activation: str, gate_cap: float, up_cap: float | None,
    alpha: float = 1.0, up_offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:  # fmt: skip
    """a(g) and its slope, then b(u) and its slope."""
    b_slope: Tensor | float
    b, b_slope = u, 1.0
    if activation == "swiglu":
        a, a_slope = silu(g)
    elif activation == "geglu":
        a, a_slope = gelu_tanh(g)
    elif activation == "geglu_exact":
        a, a_slope = gelu_exact(g)
    elif activation == "clamped_swiglu":
        a, a_slope = clamped_silu(g, gate_cap, alpha)
        b, b_slope = hard_cap(u, gate_cap, up_offset)
    else:
        assert activation == "situ_glu", f"activation is {activation!r}, but must be one of {UNITS}"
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
