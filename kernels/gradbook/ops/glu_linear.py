"""`glu_linear`: a gated unit and the projection after it, without keeping the tensor between them."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.autocast import product_dtype
from gradbook.ops.binding import Flags, Op, Tensors
from gradbook.ops.checks import check_choice, check_float
from gradbook.ops.glu import Settings, check_caps, check_halves
from gradbook_reference import glu_linear as reference
from gradbook_reference.glu import ACTIVATIONS
from gradbook_reference.pieces import as_rows


class Inputs(NamedTuple):
    gate: Tensor
    up: Tensor | None
    weight: Tensor  # already cast for autocast
    bias: Tensor | None


class Outputs(NamedTuple):
    y: Tensor


class _GLULinear(Op[Settings, Inputs, Outputs, Inputs]):
    saves_early = reuses_buffers = True

    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        y = reference.forward(*inputs, s.activation, s.gate_cap, s.up_cap, implementation(s.fused).glu)
        return Outputs(y.detach())  # autograd would not let a caller change a view in place

    def begin(self, s: Settings, inputs: Inputs) -> Outputs:
        return Outputs(inputs.weight.new_empty(*inputs.gate.shape[:-1], len(inputs.weight)))

    def finish(self, s: Settings, inputs: Inputs, outputs: Outputs) -> None:
        (gate, up, weight, bias), y = inputs, as_rows(outputs.y)
        h = implementation(s.fused).glu.forward(gate, up, s.activation, s.gate_cap, s.up_cap)
        operands = as_rows(h).to(weight.dtype), weight.t()
        torch.mm(*operands, out=y) if bias is None else torch.addmm(bias, *operands, out=y)

    def save(self, inputs: Inputs, outputs: Outputs) -> Inputs:
        return Inputs(inputs.gate, inputs.up, inputs.weight, None)

    def backward(self, s: Settings, needs: Flags, saved: Inputs, grad: Outputs) -> Tensors:
        (gate, up, weight, _), unit = saved, implementation(s.fused).glu
        return reference.backward(grad.y, gate, up, weight, s.activation, s.gate_cap, s.up_cap, needs, unit)


GLU_LINEAR = _GLULinear("glu_linear", Settings, Inputs, Outputs, Inputs)


def _operand(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    if product_dtype(x) != dtype:
        raise TypeError(f"glu_linear: {name} has dtype {x.dtype}, but must have the dtype of gate, {dtype}")
    return x.to(dtype)


def glu_linear(
    gate: Tensor,
    up: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "swiglu",
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
) -> Tensor:
    r"""The second half of a gated MLP: `F.linear(glu(gate, up), weight, bias)`, with a third less saved.

    $$
    y = \operatorname{glu}(g, u) \, W^\top + b
    $$

    The weight's gradient needs the unit's output. Autograd would keep it; here the unit's backward kernel
    writes it again, over a buffer that it has just read. Under autocast the products take the autocast dtype.

    Args:
        gate: `[..., features]`, or packed as `[..., gate | up]` with `up=None`.
        up: The same shape as `gate`, or None.
        weight: `[out, features]`.
        bias: `[out]`, or None.
        activation: `"swiglu"`, `"geglu"` (the tanh form), `"geglu_exact"` or `"situ_glu"`.
        gate_cap: As in `situ_glu`. The other activations ignore it.
        up_cap: Likewise.

    Returns:
        `[..., out]`.

    Raises:
        TypeError: for an argument of the wrong type, or dtypes that `F.linear` would refuse.
        ValueError: for shapes or devices that do not match, an unknown activation, or a bad cap.

    Examples:
        >>> gate, up, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(4, 8)
        >>> torch.allclose(gb.glu_linear(gate, up, weight), gb.swiglu(gate, up) @ weight.T)
        True
    """
    op = "glu_linear"
    check_halves(op, gate, up)
    check_choice(op, "activation", activation, ACTIVATIONS)
    features = gate.shape[-1] // (2 if up is None else 1)
    check_float(op, "weight", weight, gate)
    if weight.ndim != 2 or weight.shape[1] != features:
        raise ValueError(
            f"{op}: weight has shape {tuple(weight.shape)}, but must have shape [out, {features}]"
        )
    dtype = product_dtype(gate)
    if bias is not None:
        check_float(op, "bias", bias, gate)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"{op}: bias has shape {tuple(bias.shape)}, but must have shape ({len(weight)},)"
            )
        bias = _operand("bias", bias, dtype)
    settings = Settings(use_triton(gate), activation, *check_caps(op, gate_cap, up_cap))
    return GLU_LINEAR(settings, Inputs(gate, up, _operand("weight", weight, dtype), bias)).y
