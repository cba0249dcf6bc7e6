"""Projections with adapters or 4-bit weights: several of one input, or one of a gated unit's output.

This is `lora_linear`, with the passes shared. The adapters' `a` are stacked, so x is read once for them all,
and a gated unit's kernels compute the products that need its output. Like `projections`, it is no `Op`: the
number of its inputs varies, and under the compiler each layer is a `lora_linear`.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.autocast import no_autocast
from gradbook.ops.binding import _as_stored, _FirstDerivative, _has_saved_tensor_hooks
from gradbook.ops.lora_linear import as_adapter
from gradbook.ops.rebuilt import Source, rebuild, source_of
from gradbook.ops.transforms import hand_written
from gradbook_reference.dropout import draw_seeds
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


class _Call:
    """One call of `adapted`: all that is not a differentiable tensor.

    Attributes:
        quantised: Each layer's 4-bit weight, or None.
        adapted: The layers that have adapters, and `scales` their scales.
        unfinished: The wide matmuls' input and s, if forward has left the outputs to be filled.
    """

    def __init__(self, fused: bool, dtype: torch.dtype, unit: Unit | None) -> None:
        self.code, self.dtype, self.unit = implementation(fused), dtype, unit
        self.masks: Masks | None = None
        self.quantised: list[FourBit | None] = []
        self.widths: list[int] = []
        self.adapted: list[int] = []
        self.scales: list[float] = []
        self.unfinished: Any = None

    def matrix(self, i: int, weights: Sequence[Tensor]) -> Tensor:
        """An expanded weight lives for one matmul, so the allocator hands the same block to the next."""
        quantised = self.quantised[i]
        return weights[i] if quantised is None else self.code.four_bit.dequantise(quantised, self.dtype)

    def shrink(self, x: Tensor, up: Tensor | None, a: Tensor | None) -> tuple[Tensor, Any, Any]:
        """The wide matmuls' input, `a` as an operand, and s."""
        code, unit, s = self.code, self.unit, None
        if a is not None:
            a = _cast(a, operand_dtype(self.dtype, a.dtype))
            x, s = (
                (x, code.lora.shrink(x, a, self.masks))
                if unit is None
                else code.lora.glu_shrink(x, up, unit, a, self.masks)
            )
        elif unit is not None:
            x = code.glu.forward(x, up, *unit)
        return x, a, s

    def fill(self, outputs: Sequence[Tensor], x: Tensor, s: Tensor, tensors: Sequence[Any]) -> None:
        """Each output is its adapter's term and its bias, to which its wide matmul adds."""
        weights, biases, bs, which = tensors[::3], tensors[1::3], tensors[2::3], self.adapted
        ys = [as_rows(y) for y in outputs]
        if which:
            self.code.lora.expand(
                s, [bs[i] for i in which], self.scales, [biases[i] for i in which], [ys[i] for i in which]
            )
        for i, y in enumerate(ys):
            if bs[i] is None and biases[i] is not None:  # `addmm_` may round the product before it adds
                torch.addmm(biases[i], x, self.matrix(i, weights).t(), out=y)
            else:
                y.addmm_(x, self.matrix(i, weights).t(), beta=0 if bs[i] is None else 1)

    def backward(self, needs: Sequence[bool], saved: Sequence[Any], dys: Sequence[Tensor]) -> list[Any]:
        """The gradients of x, up and a, then of each layer's weight, bias and b."""
        x, up, a, s, *tensors = saved
        code, unit, which, need_dx, need_da = (
            self.code,
            self.unit,
            self.adapted,
            needs[0] or needs[1],
            needs[2],
        )
        gradients: list[Any] = [None] * len(needs)
        ds = dx = None
        if which:
            bs, need_db = tensors[len(dys) :], any(needs[5::3])
            ds, dbs = code.lora.expand_backward(
                [dys[i] for i in which], s, [bs[i] for i in which], self.scales, need_dx or need_da, need_db
            )
            for i, db in zip(which, dbs, strict=True):
                gradients[3 * i + 5] = db
        if any(needs[3::3]) or any(needs[4::3]):
            h = x if unit is None or not any(needs[3::3]) else code.glu.forward(x, up, *unit)
            gradients[3::3] = [
                dy.t() @ h if need else None for dy, need in zip(dys, needs[3::3], strict=True)
            ]
            gradients[4::3] = [dy.sum(0) if need else None for dy, need in zip(dys, needs[4::3], strict=True)]

        if ds is not None and (unit is None or not need_dx):
            dx = dys[0].new_empty((ds.shape[0], a.shape[1])) if need_dx else None
            h = x if unit is None else code.glu.forward(x, up, *unit)
            gradients[2] = code.lora.shrink_backward(ds, h if need_da else None, a, self.masks, dx)
        for i, dy in enumerate(dys if need_dx else ()):
            dx = dy.mm(self.matrix(i, tensors)) if dx is None else dx.addmm_(dy, self.matrix(i, tensors))
        if unit is None or dx is None:
            gradients[0] = dx
        elif ds is None:
            gradients[:2] = code.glu.backward(dx, x, up, *unit, needs)
        else:
            gradients[:2], gradients[2] = code.lora.glu_shrink_backward(dx, ds, x, up, unit, a, self.masks)
        return gradients


@hand_written("lora_linear")
class _Adapted(torch.autograd.Function):
    """The last inputs are each layer's weight, bias and b."""

    @staticmethod
    def forward(ctx: Any, how: tuple[_Call, Source], x: Tensor, up: Any, a: Any, *tensors: Any) -> Any:
        call, source = how
        ctx.set_materialize_grads(False)
        ctx.call, ctx.norm, ctx.shape, needs = call, source.settings, x.shape, ctx.needs_input_grad
        rows, operand, s = call.shrink(as_rows(x), up if up is None else as_rows(up), a)
        keeps_x = call.unit is not None or needs[3] or any(needs[4::3])
        kept = source[:2] if keeps_x else (None, None)
        ctx.save_for_backward(*kept, up, operand, s, *tensors[::3], *tensors[2::3])
        outputs = tuple([x.new_empty((*ctx.shape[:-1], width)) for width in call.widths])
        # A checkpoint's recomputation stops once its last tensor is saved, which is after this returns.
        if _has_saved_tensor_hooks():
            call.unfinished = rows, s
        else:
            call.fill(outputs, rows, s, tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        call, shape, given = ctx.call, ctx.shape, [dy for dy in grads if dy is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        x, gain, *saved = ctx.saved_tensors
        saved.insert(0, rebuild(x, gain, ctx.norm, call.dtype))
        dys = [
            given[0].new_zeros(shape[:-1].numel(), width) if dy is None else as_rows(dy)
            for dy, width in zip(_as_stored(grads), call.widths, strict=True)
        ]
        creates_graph, rows = torch.is_grad_enabled(), [x if x is None else as_rows(x) for x in saved[:2]]
        with no_autocast(given[0]), torch.no_grad() if creates_graph else nullcontext():
            results = call.backward(ctx.needs_input_grad[1:], [*rows, *saved[2:]], dys)
        results[:2] = [x if x is None else x.view(shape) for x in results[:2]]
        for i in [i for i, dy in enumerate(grads) if dy is None]:
            results[3 * i + 3 : 3 * i + 6] = None, None, None
        if creates_graph:
            tie = _FirstDerivative.apply
            results = [x if x is None else tie("lora_linear", [x], *saved, *given) for x in results]
        return None, *results


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x if x is None or x.dtype == dtype else x.to(dtype)


def joined(adapters: Sequence[Adapter]) -> tuple[Tensor, float]:
    """One b and one scale that serve the adapters' stacked a."""
    if len(adapters) == 1:
        return adapters[0].b, adapters[0].scale
    return torch.cat([adapter.b * adapter.scale for adapter in adapters], 1), 1.0


def prepare(
    layers: Sequence[Projection], dtype: torch.dtype, x: Tensor, unit: Any = None
) -> tuple[_Call, list[Any]]:
    """A call of those layers, and its tensors: the stacked a, then each layer's weight, bias and b."""
    is_half, tensors = dtype == torch.float16, []
    call, stack = (
        _Call(use_triton(x), dtype, unit),
        [adapter for layer in layers for adapter in layer.adapters],
    )
    for i, (weight, bias, adapters, _) in enumerate(layers):
        b, quantised = None, weight if isinstance(weight, FourBit) else None
        if adapters:
            b, scale = joined(adapters)
            b = as_adapter(b) if is_half else b
            call.adapted.append(i)
            call.scales.append(scale)
        call.quantised.append(quantised)
        call.widths.append(weight.shape[0])
        tensors += [None if quantised else _cast(weight, dtype), _cast(bias, dtype), b]
    a = None if not stack else stack[0].a if len(stack) == 1 else torch.cat([adapter.a for adapter in stack])
    if any(ps := tuple(adapter.dropout for adapter in stack)):
        call.masks = Masks(tuple(adapter.a.shape[0] for adapter in stack), ps, draw_seeds(len(stack), x))
    return call, [as_adapter(a) if is_half and a is not None else a, *tensors]


def adapted(
    layers: Sequence[Projection], dtype: torch.dtype, x: Tensor, up: Tensor | None = None, unit: Any = None
) -> Sequence[Tensor]:
    """Each layer's output for `x`; or, given a `unit`, for its output with `x` as the gate.

    The matmuls and the results have that `dtype`. Nothing is checked: the layers fit the input.
    """
    (call, (a, *tensors)), operand = prepare(layers, dtype, x, unit), _cast(x, dtype)
    source = source_of(x, operand) if unit is None else Source(operand)
    with nullcontext() if use_triton(x) else no_autocast(x):  # the twins' operands have autocast's dtype
        outputs = _Adapted.apply((call, source), operand, _cast(up, dtype), a, *tensors)
        if call.unfinished is not None:
            with torch.no_grad():
                call.fill(outputs, call.unfinished[0], call.unfinished[1], tensors)
            call.unfinished = None
    return outputs
