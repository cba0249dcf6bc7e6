"""`rms_norm` and `add_rms_norm`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import (
    FLOATS,
    check_features,
    check_flag,
    check_float,
    check_number,
    check_same_shape,
)


class Settings(NamedTuple):
    fused: bool
    eps: float
    weight_offset: float
    round_before_weight: bool
    narrow: str | None = None  # for a float32 x, the name of a 16-bit dtype for y

    def writing(self, dtype: torch.dtype | None, x: Tensor) -> "Settings":
        """These settings, with y written in `dtype` if that narrows a float32 x."""
        if x.dtype != torch.float32 or dtype not in (torch.bfloat16, torch.float16):
            return self
        name = "bfloat16" if dtype == torch.bfloat16 else "float16"
        return Settings(self.fused, self.eps, self.weight_offset, False, name)

    def normalise(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        """The norm, with no checks and no gradient."""
        weight = None if weight is None else weight.contiguous()  # a saved-tensor hook may change strides
        return RMS_NORM.forward(self, Inputs(x, None, weight)).y


class Inputs(NamedTuple):
    x: Tensor
    residual: Tensor | None
    weight: Tensor | None


class Outputs(NamedTuple):
    y: Tensor
    total: Tensor  # x + residual; None without a residual
    rstd: Tensor


class Saved(NamedTuple):
    x: Tensor  # what was normalised
    weight: Tensor | None
    rstd: Tensor


class _RMSNorm(Op[Settings, Inputs, Outputs, Saved]):
    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        dtype = None if s.narrow is None else getattr(torch, s.narrow)
        y, rstd, total = implementation(s.fused).rms_norm.forward(
            inputs.x, inputs.weight, s.eps, s.weight_offset, s.round_before_weight, inputs.residual, dtype
        )
        return Outputs(y, total, rstd)

    def save(self, inputs: Inputs, outputs: Outputs) -> Saved:
        return Saved(inputs.x if inputs.residual is None else outputs.total, inputs.weight, outputs.rstd)

    def backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        """The residual gets no gradient here, since the results of a custom op may not share memory."""
        wanted = needs.x or needs.residual, needs.weight
        dx, dw = implementation(s.fused).rms_norm.backward(
            grad.y, *saved, s.weight_offset, s.round_before_weight, grad.total, wanted
        )
        return dx, None, dw


class _AddRMSNorm(_RMSNorm):
    """Both addends get one tensor as their gradient, as from `+`. Autograd rounds it to each one's dtype."""

    differentiable = 2

    def eager_backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        return self._share(super().eager_backward, s, needs, saved, grad)

    def traced_backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        return self._share(super().traced_backward, s, needs, saved, grad)

    @staticmethod
    def _share(
        backward: Callable[..., Tensors], s: Settings, needs: Flags, saved: Saved, grad: Outputs
    ) -> Tensors:
        dx = grad.total
        dw = None
        if grad.y is not None:
            dx, _, dw = backward(s, needs, saved, grad)
        return dx if needs.x else None, dx if needs.residual else None, dw


RMS_NORM = _RMSNorm("rms_norm", Settings, Inputs, Outputs, Saved)
ADD_RMS_NORM = _AddRMSNorm("add_rms_norm", Settings, Inputs, Outputs, Saved)


def check_operands(op: str, x: Tensor, weight: Tensor | None) -> None:
    """x has features, and the weight has a value for each."""
    check_features(op, "x", x)
    if weight is not None:
        check_float(op, "weight", weight, x)
        if weight.shape != (x.shape[-1],):
            raise ValueError(
                f"{op}: weight has shape {tuple(weight.shape)}, but must have shape ({x.shape[-1]},), "
                "one value for each feature of x"
            )


def _check(
    op: str, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, round_before_weight: bool
) -> Settings:
    check_operands(op, x, weight)
    return Settings(
        use_triton(x),
        check_number(op, "eps", eps, low=0),
        check_number(op, "weight_offset", weight_offset),
        check_flag(op, "round_before_weight", round_before_weight),
    )


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    r"""Scale each row of `x` to a root mean square of 1, then each feature by its weight.

    $$
    y = \frac{x}{\sqrt{\operatorname{mean}(x^2) + \varepsilon}} \cdot (w + \text{offset})
    $$

    Backward keeps `x` and one number for each row. The weight's gradient is summed in float32.

    Args:
        x: `[..., features]`, of any width and strides.
        weight: `[features]`, in any float dtype. None leaves out the whole factor, its offset too.
        eps: Added to the mean square.
        weight_offset: Added to the weight in float32. Gemma uses 1.
        round_before_weight: Round the normalised value to the dtype of `x` before the weight, as Llama does.
        out_dtype: The dtype of the result, if not that of `x`. For a float32 `x` it takes no extra pass.

    Returns:
        A new tensor with the shape and memory order of `x`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a weight of the wrong shape or device, or a negative `eps`.

    Examples:
        >>> gb.rms_norm(torch.tensor([1.0, 7.0]), torch.tensor([1.0, 2.0]))
        tensor([0.2000, 2.8000])
    """
    settings = _check("rms_norm", x, weight, eps, weight_offset, round_before_weight)
    if out_dtype is None:
        return RMS_NORM(settings, Inputs(x, None, weight)).y
    if out_dtype not in FLOATS:
        raise TypeError(f"rms_norm: out_dtype is {out_dtype!r}, but must be None or one of {FLOATS}")
    return RMS_NORM(settings.writing(out_dtype, x), Inputs(x, None, weight)).y.to(out_dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Tensor, Tensor]:
    r"""Add a block's output to the residual stream and normalise the sum, in one pass.

    $$
    t = x + \text{residual}, \qquad y = \operatorname{rms\_norm}(t)
    $$

    The sum is rounded to its dtype before it is normalised. Backward keeps it, and neither addend.

    Args:
        x: `[..., features]`.
        residual: The same shape, in any float dtype.
        weight: As in `rms_norm`.
        eps: As in `rms_norm`.
        weight_offset: As in `rms_norm`.
        round_before_weight: As in `rms_norm`.

    Returns:
        `y` in the dtype of `x`, and the sum in the dtype of `x + residual`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a residual or weight of the wrong shape or device, or a negative `eps`.

    Examples:
        >>> gb.add_rms_norm(torch.tensor([1.0, 3.0]), torch.tensor([0.0, 4.0]))
        (tensor([0.2000, 1.4000]), tensor([1., 7.]))
    """
    settings = _check("add_rms_norm", x, weight, eps, weight_offset, round_before_weight)
    check_same_shape("add_rms_norm", "residual", residual, "x", x)
    y, total, _ = ADD_RMS_NORM(settings, Inputs(x, residual, weight))
    return y, total
