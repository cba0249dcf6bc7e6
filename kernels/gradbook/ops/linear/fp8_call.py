"""The projection for layers that are all in FP8. Their input is cast once, and so are their gradients."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.ops.core.binding import Tensors
from gradbook.ops.linear.call import Call
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.fp8 import Input, Wanted, Weights, cast, casts, weight_gradients
from gradbook.ops.linear.fp8_norm import cast_of
from gradbook.ops.linear.operands import Gradients, Inputs, Operands, ThroughWeights
from gradbook.ops.linear.work import Begun
from gradbook_reference.fp8 import THIN_RANK, Scaled, Thin
from gradbook_reference.lora import runs
from gradbook_reference.pieces import as_rows


@dataclass
class Fp8Call(Call):
    """A `Call` with other wide matmuls. The adapters and a gated unit run as they do there, in 16 bits.

    Attributes:
        keeps_cast: Whether backward reads the cast of x. It is kept after the other tensors. Its scales
            are then one more output, which ties the gradients to x, so that a second derivative raises.
        weight_scales: Those of forward's cast, which spare backward a pass over the weights. They are not
            saved with the tensors, since a checkpoint's recomputation may stop before it casts the weights.
        x_cast: The cast of x, from the start of backward until dW is made.
    """

    keeps_cast: bool = False
    weight_scales: Tensor | None = None
    x_cast: Scaled | None = None

    def begin(self, tensors: Tensors) -> Begun:
        operands = self.operands(tensors)
        x, up, a, weights, biases, bs = operands
        kept = (x, up, a, *weights, *[None] * len(biases), *bs)
        h, s = self.shrink(operands)
        outputs = self.empty_outputs(x)
        if not self.keeps_cast:
            return Begun(outputs, kept, s, functools.partial(self.multiply, operands, h, s, outputs))
        x_cast = cast_of(x, self.fused)
        finish = functools.partial(self._fill, operands, x_cast, s, outputs)
        return Begun((*outputs, x_cast.scales), (*kept, *x_cast), s, finish)

    def multiply(
        self, operands: Operands, h: Tensor | None, s: Tensor | None, outputs: Sequence[Tensor] | None
    ) -> list[Tensor]:
        outputs = self.empty_outputs(operands.x) if outputs is None else outputs
        if self.unit is None:
            return self._fill(operands, cast_of(operands.x, self.fused), s, outputs)
        return self._fill(operands, cast([self._h(operands) if h is None else h], self.fused), s, outputs)

    def _fill(
        self, operands: Operands, h: Scaled, s: Tensor | None, outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        ys = list(map(as_rows, outputs))
        code = casts(self.fused, h.scales)
        weights = Weights(self.formats, operands.weights, self.fused)
        joined = weights.cast(h.scales)
        self.weight_scales = joined.scales
        biases: Gradients = list(operands.biases)
        thins: list[Thin | None] = [None] * len(ys)
        started: Sequence[int] = ()
        if s is not None and operands.a.dtype == self.dtype:
            ranks = runs([b.shape[1] for b in operands.bs])
            for i, run, b, scale in zip(self.adapted, ranks, operands.bs, self.scales, strict=True):
                thins[i] = Thin(s[:, run], b, scale)
        elif s is not None:  # float16 lacks the range for a float32 adapter, so its term is written first
            started = self.adapted
            lora = implementation(self.fused).lora
            lora.expand(s, operands.bs, self.scales, [None] * len(started), [ys[i] for i in started])
        for i, weight in enumerate(joined.split(self.widths)):
            code.product(h, weight, ys[i], biases[i], thins[i], i in started, weights.may_be_fast)
        return ys

    def backward(self, needs: Sequence[bool], kept: Tensors, s: Tensor | None, dys: Tensors) -> Tensors:
        if not self.keeps_cast:
            return super().backward(needs, kept, s, dys)
        *kept, values, scales = kept
        self.x_cast = Scaled(values.contiguous(), scales.contiguous())  # a hook may change strides
        try:
            return super().backward(needs, kept, s, dys[:-1])
        finally:
            self.x_cast = None

    def gradients(
        self, needs: Inputs[bool], kept: Operands, s: Tensor | None, dys: Sequence[Tensor | None],
        totals: Operands | None = None, through_weights: ThroughWeights | None = None,
    ) -> Inputs[Tensor | None]:  # fmt: skip
        used = [i for i, dy in enumerate(dys) if dy is not None]
        weights = Weights([self.formats[i] for i in used], [kept.weights[i] for i in used], self.fused)
        is_trained = any(needs.weights[i] for i in used)
        parts = [dy for dy in dys if dy is not None]
        dy_cast = cast(parts, self.fused) if is_trained else None

        def through(
            _: Operands, __: object, dh: Tensor | None, add: bool, thin: Thin | None = None
        ) -> Tensor:
            if dh is None:
                dh = parts[0].new_empty((parts[0].shape[0], weights.features), dtype=self.dtype)
            scales = self.weight_scales if len(used) == len(dys) else None
            weights.input_gradient(dy_cast or cast(parts, self.fused), scales, dh, add, thin)
            return dh

        dws: Gradients = [None] * len(dys)
        if dy_cast is not None:
            wanted = []
            for i in used:
                dtype: torch.dtype | None = self.weight_dtypes[i] if needs.weights[i] else None
                wanted.append(Wanted(self.widths[i], dtype, None if totals is None else totals.weights[i]))
            h = Input.of(self.x_cast or cast([self._h(kept)], self.fused), weights.features, self.fused)
            for i, dw in zip(used, weight_gradients(dy_cast, h, wanted, self.fused), strict=True):
                dws[i] = dw
            del h
        others = needs._replace(weights=[False] * len(dys))
        if s is None or not needs.x or not self._term_fits_the_matmul(kept.a):
            return super().gradients(others, kept, s, dys, totals, through)._replace(weights=dws)
        ds, dbs = self._through_bs(needs, kept, s, dys)
        assert ds is not None
        with_term = functools.partial(through, thin=Thin(ds, kept.a.T, 1.0))
        gradients = super().gradients(others, kept, None, dys, totals, with_term)
        lora = implementation(self.fused).lora
        da = lora.shrink_backward(ds, self._h(kept), kept.a, None, None) if needs.a else None
        return gradients._replace(a=da, weights=dws, bs=dbs)

    def _term_fits_the_matmul(self, a: Tensor) -> bool:
        """Whether the twin's epilogue can add the adapters' term of dx, which then never reaches memory."""
        is_plain = self.unit is None and self.masks is None
        return self.fused and is_plain and a.dtype == self.dtype and len(a) <= THIN_RANK


def joined_in_fp8(call: Call, layers: Sequence[Projection] | None = None) -> Call:
    """`call` as an `Fp8Call`, if all its layers are in FP8.

    Args:
        layers: Its layers, if it may keep the cast of x in place of x. A custom op can keep only its inputs.
    """
    if not all(format.is_fp8 for format in call.formats):
        return call
    joined = Fp8Call(*[getattr(call, name) for name in Call.__match_args__])
    if layers is not None and call.unit is None and call.keeps_x:
        is_read = any(adapter.a.requires_grad for layer in layers for adapter in layer.adapters)
        joined.keeps_x = is_read  # an adapter's gradient needs x in 16 bits, and dW can cast that again
        joined.keeps_cast = not is_read
    return joined
