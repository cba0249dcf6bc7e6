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
from gradbook.runtime.matmul import matmul, torch_serves
from gradbook_reference import projections as reference
from gradbook_reference.pieces import as_rows


@hand_written("projections")
class _Projections(torch.autograd.Function):
    """After x come each weight and bias; then, for each weight, the float32 one it was cast from, or None.

    A GPU writes that one's gradient in float32 at once, which spares a pass and a rounding.
    """

    @staticmethod
    def forward(ctx: Any, source: Source, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        parameters = tensors[: len(tensors) // 3 * 2]
        kept = source[:2] if any(ctx.needs_input_grad[2 : 2 + len(parameters) : 2]) else (None, None)
        ctx.save_for_backward(*kept, *parameters[::2])
        ctx.norm = source.settings
        # A caller could not change a view in place.
        return tuple(y.detach() if y._is_view() else y for y in reference.forward(x, parameters))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        x, gain, *weights = ctx.saved_tensors
        x, n = rebuild(x, gain, ctx.norm, weights[0].dtype), len(weights)
        needs = list(ctx.needs_input_grad[1:-n])
        wide_dws: list[Tensor | None] = [None] * n
        with no_autocast(weights[0]):
            for i, (dy, is_cast) in enumerate(zip(grads, ctx.needs_input_grad[-n:], strict=True)):
                if is_cast and dy is not None and not torch.is_grad_enabled() and torch_serves(dy, x):
                    dw = dy.new_empty(weights[i].shape, dtype=torch.float32)
                    wide_dws[i], needs[1 + 2 * i] = matmul(as_rows(dy).T, as_rows(x), dw), False
            return None, *reference.backward(grads, x, weights, needs), *wide_dws


def projections(x: Tensor, parameters: Sequence[Any]) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each weight and bias, which alternate in `parameters`."""
    inputs = [x, *parameters]
    if is_autocasting(x):  # x is rounded and saved once, not once for each projection
        inputs = product_operands(inputs)
    pairs = zip(parameters[::2], inputs[1::2], strict=True)
    uncast = [w if w is not cast and w.dtype == torch.float32 else None for w, cast in pairs]
    return _Projections.apply(source_of(x, inputs[0]), *inputs, *uncast)
