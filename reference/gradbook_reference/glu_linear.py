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
    needs: Sequence[bool] = (True, True, True, True), unit: GLU | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """dgate, dup, dW and db, each None unless `needs` asks for it. No `unit` means this backend's own."""
    (need_dgate, need_dup, need_dw, need_db), unit = needs, unit or glu
    dgate = dup = h = None
    if need_dgate or need_dup:
        dh = dy @ weight  # (eq: dh)
        h = dh if need_dw else None  # the unit's backward overwrites dh with h
        dgate, dup = unit.backward(dh, gate, up, activation, gate_cap, up_cap, needs, h)
    elif need_dw:
        h = unit.forward(gate, up, activation, gate_cap, up_cap).to(weight.dtype)
    return dgate, dup, *parameter_gradients(dy, h, need_db)


def parameter_gradients(dy: Tensor, h: Tensor | None, need_db: bool) -> tuple[Tensor | None, Tensor | None]:
    """dW if there is an h, and db if it is needed."""
    return None if h is None else _rows(dy).t() @ _rows(h), _rows(dy).sum(0) if need_db else None


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]
