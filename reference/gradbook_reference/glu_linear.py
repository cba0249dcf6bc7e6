"""A gated unit and the projection after it: y = glu(gate, up) · weightᵀ + bias.

dW needs the unit's output h. Backward computes h again instead of keeping it, in the pass that reads dh.
The matmuls take the weight's dtype.
"""

import torch.nn.functional as F
from torch import Tensor

from gradbook_reference import glu
from gradbook_reference.glu import SWIGLU, Unit
from gradbook_reference.pieces import as_rows


def definition(
    gate: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None = None,
    activation: str = "swiglu", gate_cap: float = 4.0, up_cap: float | None = 25.0,
) -> Tensor:  # fmt: skip
    """y, for autograd to differentiate. The arguments are those of `gradbook.glu_linear`."""
    return F.linear(glu.definition(gate, up, activation, gate_cap, up_cap).to(weight.dtype), weight, bias)


def forward(
    gate: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None = None, unit: Unit = SWIGLU
) -> Tensor:
    """y, in the dtype of the weight."""
    return F.linear(glu.forward(gate, up, unit).to(weight.dtype), weight, bias)


def backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, weight: Tensor, unit: Unit = SWIGLU
) -> tuple[Tensor | None, ...]:
    """dgate, dup, dW and the bias's gradient."""
    h = dh = dy @ weight  # the unit's backward overwrites dh with h
    dgate, dup = glu.backward(dh, gate, up, unit, h_out=h)
    return dgate, dup, as_rows(dy).t() @ as_rows(h), as_rows(dy).sum(0)
