"""Projections with adapters or 4-bit weights: several of one input, or one of a gated unit's output.

This is `lora_linear`, with the passes shared. The adapters' `a` are stacked, so x is read once for them all,
and a gated unit's kernels compute the products that need its output. Like `projections`, it is no `Op`: the
number of its inputs varies, and under the compiler each layer is a `lora_linear`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.backends import Implementation, implementation, use_triton
from gradbook.ops.autocast import no_autocast
from gradbook.ops.binding import _as_stored, _FirstDerivative
from gradbook.ops.lora_linear import as_adapter
from gradbook_reference.dropout import Dropout, draw_seed
from gradbook_reference.four_bit import FourBit
from gradbook_reference.lora import Masks, Unit, operand_dtype
from gradbook_reference.pieces import as_rows


class Adapter(NamedTuple):
    """The term `scale · dropout(x) @ a.T @ b.T`."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float


class Projection(NamedTuple):
    """What a linear layer computes, whatever wraps it.

    Attributes:
        dtype: For a 4-bit weight, the dtype of its matmul outside autocast; None means the input's. Such a
            layer's output always has its input's dtype.
    """

    weight: Tensor | FourBit
    bias: Tensor | None
    adapters: Sequence[Adapter] = ()
    dtype: torch.dtype | None = None


class _Plan(NamedTuple):
    """All about one call but its differentiable tensors."""

    code: Implementation
    unit: Unit | None
    masks: Masks
    parts: list[tuple[FourBit | None, int, slice, float]]  # a layer's 4-bit weight, width, ranks and scale
    dtype: torch.dtype


def _matrix(weight: Any, quantised: FourBit | None, plan: _Plan) -> Tensor:
    """An expanded weight lives for one matmul, so the allocator hands the same block to the next."""
    return weight if quantised is None else plan.code.four_bit.dequantise(quantised, plan.dtype)


class _Adapted(torch.autograd.Function):
    """The last inputs are each layer's weight, bias and b. Forward only saves; `adapted` fills y."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, thin: Any, x: Tensor, up: Any, a: Any, *tensors: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.shape, needs = plan, x.shape, ctx.needs_input_grad
        keeps_x = plan.unit is not None or needs[4] or any(needs[5::3])
        ctx.save_for_backward(x if keeps_x else None, up, *thin, *tensors[::3], *tensors[2::3])
        return tuple(x.new_empty(*x.shape[:-1], width, dtype=plan.dtype) for _, width, _, _ in plan.parts)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        given, saved = [dy for dy in grads if dy is not None], ctx.saved_tensors
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        creates_graph = torch.is_grad_enabled()
        with no_autocast(given[0]), torch.set_grad_enabled(False):
            results = _backward(ctx.plan, ctx.shape, ctx.needs_input_grad[2:], saved, _as_stored(grads))
        if creates_graph:
            results = [
                x if x is None else _FirstDerivative.apply("lora_linear", [x], *saved, *given)
                for x in results
            ]
        return None, None, *results


def _backward(plan: _Plan, shape: Any, needs: Sequence[bool], saved: Any, grads: Any) -> list[Tensor | None]:
    (x, up, a, s, *tensors), (code, unit, masks, parts, dtype) = saved, plan
    x, up = (t if t is None else as_rows(t) for t in (x, up))
    need_dx, need_da = needs[0] or needs[1], needs[2]
    ds = None
    if a is not None and (need_dx or need_da):
        ds = s.new_zeros(s.shape) if any(dy is None for dy in grads) else s.new_empty(s.shape)
    h = x if unit is None or not any(needs[3::3]) else code.glu.forward(x, up, *unit).to(dtype)

    gradients: list[Tensor | None] = []
    products = []  # each dy with its weight
    for i, (dy, (quantised, _, ranks, scale)) in enumerate(zip(grads, parts, strict=True)):
        if dy is None:
            gradients += None, None, None
            continue
        dy, b, db = as_rows(dy), tensors[len(parts) + i], None
        need_dw, need_dbias, need_db = needs[3 * i + 3 : 3 * i + 6]
        if b is not None:
            db = code.lora.expand_backward(
                dy, s[:, ranks], b, scale, None if ds is None else ds[:, ranks], need_db
            )
        gradients += dy.t() @ h if need_dw else None, dy.sum(0) if need_dbias else None, db
        products.append((dy, tensors[i], quantised))

    dx = dup = da = None
    if unit is None and ds is not None:
        dx = ds.new_empty(len(ds), shape[-1], dtype=dtype) if need_dx else None
        da = code.lora.shrink_backward(ds, x if need_da else None, a, masks, dx)
    for dy, weight, quantised in products if need_dx else ():
        dx = (
            dy @ _matrix(weight, quantised, plan)
            if dx is None
            else dx.addmm_(dy, _matrix(weight, quantised, plan))
        )
    if unit is not None and dx is None:
        da = (
            None
            if ds is None
            else code.lora.shrink_backward(ds, code.glu.forward(x, up, *unit), a, masks, None)
        )
    elif unit is not None and dx is not None and ds is None:
        dx, dup = code.glu.backward(dx, x, up, *unit, needs)
    elif unit is not None and dx is not None and ds is not None:
        (dx, dup), da = code.lora.glu_shrink_backward(dx, ds, x, up, unit, a, masks)
    return [*(t if t is None else t.view(shape) for t in (dx, dup)), da, *gradients]


def joined(adapters: Sequence[Adapter]) -> tuple[Tensor, float]:
    """One b and one scale that serve the adapters' stacked a."""
    if len(adapters) == 1:
        return adapters[0].b, adapters[0].scale
    return torch.cat([adapter.b * adapter.scale for adapter in adapters], 1), 1.0


def adapted(
    layers: Sequence[Projection], dtype: torch.dtype, x: Tensor, up: Tensor | None = None, unit: Any = None
) -> Sequence[Tensor]:
    """Each layer's output for `x`; or, given a `unit`, for its output with `x` as the gate.

    The matmuls and the results have that `dtype`. Nothing is checked: the layers fit the input.
    """
    parts, tensors, stack, masks, rank = [], [], [], [], 0
    for weight, bias, adapters, _ in layers:
        first = rank
        for adapter in adapters:
            stack.append(adapter.a)
            ranks = slice(rank, rank := rank + adapter.a.shape[0])
            masks.append((ranks, Dropout(adapter.dropout, draw_seed(x)) if adapter.dropout else None))
        b, scale = joined(adapters) if adapters else (None, 1.0)
        dense, quantised = (None, weight) if isinstance(weight, FourBit) else (weight.to(dtype), None)
        parts.append((quantised, weight.shape[0], slice(first, rank), scale))
        tensors += dense, bias if bias is None else bias.to(dtype), b if b is None else as_adapter(b)
    a = None if not stack else as_adapter(stack[0] if len(stack) == 1 else torch.cat(stack))
    code = implementation(use_triton(x))
    plan = _Plan(code, unit, masks if any(mask for _, mask in masks) else (), parts, dtype)
    x = x.to(dtype) if unit is None else x

    # A checkpoint's recomputation stops once the last tensor is saved. So the wide matmuls come after that.
    with no_autocast(x):
        with torch.set_grad_enabled(False):
            rows, cast, s = _shrink(plan, as_rows(x), up if up is None else as_rows(up), a)
        outputs = _Adapted.apply(plan, (cast, s), x, up, a, *tensors)
        with torch.set_grad_enabled(False):
            for i, (y, (quantised, width, ranks, scale)) in enumerate(zip(outputs, parts, strict=True)):
                (dense, bias, b), y = tensors[3 * i : 3 * i + 3], y.view(len(rows), width)
                if b is not None:
                    code.lora.expand(s[:, ranks], b, scale, bias, y)
                elif bias is not None:
                    y.copy_(bias)
                y.addmm_(
                    rows, _matrix(dense, quantised, plan).t(), beta=int(b is not None or bias is not None)
                )
    return outputs


def _shrink(plan: _Plan, x: Tensor, up: Tensor | None, a: Tensor | None) -> tuple[Tensor, Any, Any]:
    """The wide matmuls' input, a as an operand, and s."""
    code, unit, masks, _, dtype = plan
    if a is None:
        return x if unit is None else code.glu.forward(x, up, *unit).to(dtype), None, None
    a = a.to(operand_dtype(dtype, a.dtype))
    if unit is None:
        return x, a, code.lora.shrink(x, a, masks)
    h, s = code.lora.glu_shrink(x, up, unit, a, masks)
    return h.to(dtype), a, s
