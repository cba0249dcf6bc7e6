"""Projections of one input, such as q, k and v, whose backward adds their gradients inside the products.

Autograd would write each projection's gradient of the input, and add them in passes of their own. This is no
`Op`: it has no kernel, and the compiler needs none of it, since it moves those sums into the next kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.ops.autocast import is_autocasting, no_autocast, product_operands


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.set_materialize_grads(False)
        ctx.shape = x.shape
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        outputs = [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        # A caller could not change a view in place.
        return tuple(y.detach() if y._is_view() else y for y in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (x, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = None if x is None else x.reshape(-1, x.shape[-1])
        dx: Any = None
        results: list[Tensor | None] = [None] * len(needs)
        with no_autocast(weights[0]):
            for i, (dy, weight) in enumerate(zip(grads, weights, strict=True)):
                if dy is None:
                    continue
                dy = dy.reshape(-1, dy.shape[-1])
                if needs[0]:
                    dx = dy.mm(weight) if dx is None else dx.addmm_(dy, weight)
                if needs[2 * i + 1]:
                    results[2 * i + 1] = dy.t().mm(rows)
                if needs[2 * i + 2]:
                    results[2 * i + 2] = dy.sum(0)
        return None if dx is None else dx.view(ctx.shape), *results[1:]


def projections(x: Tensor, parameters: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each weight and bias, which alternate in `parameters`."""
    inputs = [x, *parameters]
    if is_autocasting(x):  # x is rounded and saved once, not once for each projection
        inputs = product_operands(inputs)
    return _Projections.apply(*inputs)
