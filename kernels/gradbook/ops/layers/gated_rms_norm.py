"""`gated_rms_norm`."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_choice, check_number, check_same_shape
from gradbook.ops.layers.rms_norm import check_operands
from gradbook_reference.gated_rms_norm import ACTIVATIONS

_NAME = "gated_rms_norm"


class Settings(NamedTuple):
    fused: bool
    eps: float
    activation: str


class Inputs(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor | None


class Outputs(NamedTuple):
    y: Tensor
    rstd: Tensor


class Saved(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor | None
    rstd: Tensor


class _GatedRMSNorm(Op[Settings, Inputs, Outputs, Saved]):
    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        return Outputs(*implementation(s.fused).gated_rms_norm.forward(*inputs, s.eps, s.activation))

    def save(self, inputs: Inputs, outputs: Outputs) -> Saved:
        return Saved(*inputs, outputs.rstd)

    def backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        dgate = torch.empty_like(saved.gate) if needs.gate else None
        norm = implementation(s.fused).gated_rms_norm
        dx, dw = norm.backward(grad.y, *saved, s.activation, dgate, (needs.x, needs.weight))
        return dx, dgate, dw


GATED_RMS_NORM = _GatedRMSNorm(_NAME, Settings, Inputs, Outputs, Saved)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, *, activation: str = "silu"
) -> Tensor:
    r"""RMSNorm, times an activation of a gate, in one pass.

    $$
    y = \operatorname{rms\_norm}(x, w) \odot a(\text{gate})
    $$

    The result is rounded once. Backward keeps `x`, `gate` and one number for each row.

    Args:
        x: `[..., features]`, of any width and strides.
        gate: The same shape, in any float dtype.
        weight: `[features]`, in any float dtype, or None.
        eps: Added to the mean square.
        activation: `"silu"` or `"sigmoid"`.

    Returns:
        A new tensor with the shape, dtype and memory order of `x`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a gate or weight of the wrong shape or device, a negative `eps`, or another
            activation.

    Examples:
        >>> x, weight = torch.tensor([1.0, 7.0]), torch.tensor([1.0, 2.0])
        >>> gb.gated_rms_norm(x, torch.zeros(2), weight, activation="sigmoid")
        tensor([0.1000, 1.4000])
    """
    check_operands(_NAME, x, weight)
    check_same_shape(_NAME, "gate", gate, "x", x)
    check_choice(_NAME, "activation", activation, ACTIVATIONS)
    settings = Settings(use_triton(x), check_number(_NAME, "eps", eps, low=0), activation)
    return GATED_RMS_NORM(settings, Inputs(x, gate, weight)).y
