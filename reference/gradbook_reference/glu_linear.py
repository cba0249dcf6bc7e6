"""A gated unit and the projection after it: y = glu(gate, up) · weightᵀ + bias.

dW needs the unit's output h. Backward computes h again instead of keeping it, in the pass that reads dh.
The matmuls take the weight's dtype. `unit` is the module `glu` or its twin.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from gradbook_reference import glu
from gradbook_reference.protocols import GLU


def definition(
    gate: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None = None,
    activation: str = "swiglu", gate_cap: float = 4.0, up_cap: float | None = 25.0,
) -> Tensor:  # fmt: skip
    """y, for autograd to differentiate."""
    return F.linear(glu.definition(gate, up, activation, gate_cap, up_cap).to(weight.dtype), weight, bias)


def forward(
    gate: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None = None,
    activation: str = "swiglu", gate_cap: float = 4.0, up_cap: float | None = 25.0, unit: GLU = glu,
) -> Tensor:  # fmt: skip
    """y, in the dtype of the weight."""
    h = unit.forward(gate, up, activation, gate_cap, up_cap).to(weight.dtype)
    return F.linear(_rows(h), weight, bias).view(*h.shape[:-1], weight.shape[0])


def backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, weight: Tensor,
    activation: str = "swiglu", gate_cap: float = 4.0, up_cap: float | None = 25.0,
    needs: Sequence[bool] = (True, True, True, True), unit: GLU = glu,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """dgate, dup, dW and db, each None unless `needs` asks for it."""
    need_dgate, need_dup, need_dw, need_db = needs
    dgate = dup = dw = None
    if need_dgate or need_dup:
        h = dh = dy @ weight  # the unit's backward overwrites dh with h
        dgate, dup = unit.backward(dh, gate, up, activation, gate_cap, up_cap, needs, h if need_dw else None)
    elif need_dw:
        h = unit.forward(gate, up, activation, gate_cap, up_cap).to(weight.dtype)
    if need_dw:
        dw = _rows(dy).t() @ _rows(h)
    return dgate, dup, dw, _rows(dy).sum(0) if need_db else None


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]
