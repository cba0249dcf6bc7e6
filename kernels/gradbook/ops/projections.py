"""Projections of one input, such as q, k and v, whose backward adds their gradients inside the matmuls.

This is no `Op`: it has no kernel, and the compiler does not need it, since it fuses those sums by itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradbook.ops.autocast import is_autocasting, no_autocast, product_operands
from gradbook.ops.rebuilt import Source, rebuild, source_of
from gradbook.ops.transforms import hand_written
from gradbook_reference import projections as reference


@hand_written("projections")
class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Source, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        kept = source[:2] if any(ctx.needs_input_grad[2::2]) else (None, None)
        ctx.save_for_backward(*kept, *parameters[::2])
        ctx.norm = source.settings
        # A caller could not change a view in place.
        return tuple(y.detach() if y._is_view() else y for y in reference.forward(x, parameters))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        x, gain, *weights = ctx.saved_tensors
        x = rebuild(x, gain, ctx.norm, weights[0].dtype)
        with no_autocast(weights[0]):
            return None, *reference.backward(grads, x, weights, ctx.needs_input_grad[1:])


def projections(x: Tensor, parameters: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each weight and bias, which alternate in `parameters`."""
    inputs = [x, *parameters]
    if is_autocasting(x):  # x is rounded and saved once, not once for each projection
        inputs = product_operands(inputs)
    return _Projections.apply(source_of(x, inputs[0]), *inputs)
