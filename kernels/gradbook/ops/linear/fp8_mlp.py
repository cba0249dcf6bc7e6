"""A whole gated MLP in FP8, as one autograd node.

Between two nodes a gradient must have 16 bits. Within one, the unit's kernels hand FP8 straight to the next
matmul, each way. Backward keeps x, gate and up, all in FP8, and makes h again as it transposes it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.ops.core.binding import Tensors
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.format import AnyFormat
from gradbook.ops.linear.fp8 import Input, Wanted, Weights, cast, casts, weight_gradients
from gradbook.ops.linear.fp8_norm import cast_of
from gradbook.ops.linear.work import Begun
from gradbook_reference.fp8 import ALIGNMENT, Scaled, empty
from gradbook_reference.fp8_glu import WIDEST, Halves
from gradbook_reference.glu import Unit
from gradbook_reference.pieces import as_rows


@dataclass
class Fp8Mlp:
    """The work of an eager node. Its tensors are x and the weights: gate's and up's, or a packed one; down's.

    Its second output is only a tie from the gradients to those tensors, as in `Fp8Call`.

    Attributes:
        needs: For each of those tensors, whether backward will want its gradient.
        weight_scales: As in `Fp8Call`: of the first matmul's weights, and of down's.
    """

    fused: bool
    dtype: torch.dtype
    unit: Unit
    formats: Sequence[AnyFormat]
    needs: Sequence[bool]
    weight_scales: list[Tensor | None] = field(default_factory=lambda: [None, None])

    keeps_x = False

    @staticmethod
    def serves(layers: Sequence[Projection]) -> bool:
        """Whether the layers are plain FP8 matmuls, around a unit whose rows a program can hold."""
        down = layers[-1]
        width = down.format.shape(down.weight)[1]
        is_plain = all(layer.format.is_fp8 and layer.bias is None and not layer.adapters for layer in layers)
        return is_plain and 0 < width <= WIDEST and width % ALIGNMENT == 0

    @staticmethod
    def of(
        layers: Sequence[Projection], dtype: torch.dtype, fused: bool, unit: Unit, x: Tensor
    ) -> tuple["Fp8Mlp", Tensors]:
        """The work, and its tensors after x."""
        weights = [layer.weight for layer in layers]
        has_backward = torch.is_grad_enabled()
        needs = [has_backward and each is not None and each.requires_grad for each in (x, *weights)]
        fused = fused and implementation(fused).fp8.serves(x)
        return Fp8Mlp(fused, dtype, unit, [layer.format for layer in layers], needs), weights

    def _weights(self, weights: Tensors) -> tuple[Weights, Weights]:
        first = Weights(self.formats[:-1], weights[:-1], self.fused)
        return first, Weights(self.formats[-1:], weights[-1:], self.fused)

    def _output(self, x: Scaled, weights: Weights, which: int, out: Tensor) -> None:
        w = weights.cast(out)
        self.weight_scales[which] = w.scales
        casts(self.fused, out).product(x, w, out, may_be_fast=weights.may_be_fast)

    def begin(self, tensors: Tensors) -> Begun:
        x, *weights = tensors
        _, *first_needs, down_needs = self.needs
        first, down = self._weights(weights)
        x_cast = cast_of(x, self.fused)
        tokens = len(x_cast.scales)
        packed = x.new_empty((tokens, 2 * down.features))
        self._output(x_cast, first, 0, packed)
        h = empty(x, tokens, down.features)
        halves = None
        if any(self.needs):
            halves = Halves(empty(x, tokens, down.features), empty(x, tokens, down.features))
        implementation(self.fused).fp8_glu.forward(packed, self.unit, h, halves)
        del packed
        y = x.new_empty((*x.shape[:-1], *down.widths))
        kept = [None, *weights, h.scales if down_needs else None]
        for each in x_cast if any(first_needs) else None, *(halves or (None, None)):
            kept += each or (None, None)
        finish = functools.partial(self._output, h, down, 1, as_rows(y))
        return Begun((y, h.scales if halves is None else halves.gate.scales), kept, None, finish)

    def backward(self, needs: Sequence[bool], kept: Tensors, s: Tensor | None, dys: Tensors) -> Tensors:
        need_dx, *first_needs, down_needs = needs
        weights = kept[1 : len(needs)]
        first, down = self._weights(weights)
        h_scales = kept[len(needs)]
        x, *kept_halves = _casts(kept[len(needs) + 1 :])
        halves = Halves(*kept_halves)
        glu = implementation(self.fused).fp8_glu
        dy, _ = dys
        dy_cast = cast([as_rows(dy)], self.fused)
        tokens = len(dy_cast.scales)
        dx = None
        first_dws: Tensors = [None] * len(first_needs)
        down_dws: Tensors = [None]
        if down_needs:
            scales = 2 * h_scales  # room for an h that comes out larger than forward's
            h = Input(down.features, scales, functools.partial(glu.transpose, halves, self.unit, scales))
            down_dws = self._gradients(dy_cast, h, down, [True])
        if need_dx or any(first_needs):
            dh = dy.new_empty((tokens, down.features), dtype=self.dtype)
            down.input_gradient(dy_cast, self.weight_scales[1], dh)
            dpacked = empty(dy, tokens, 2 * down.features)
            glu.backward(dh, halves, self.unit, dpacked)
            del dh, dy_cast
            if need_dx:
                dx = dy.new_empty((*dy.shape[:-1], first.features), dtype=self.dtype)
                first.input_gradient(dpacked, self.weight_scales[0], as_rows(dx))
            if any(first_needs):
                first_dws = self._gradients(
                    dpacked, Input.of(x, first.features, self.fused), first, first_needs
                )
        return dx, *first_dws, *down_dws

    def _gradients(self, dy: Scaled, x: Input, weights: Weights, needs: Sequence[bool]) -> Tensors:
        wanted = []
        for (_, weight), width, need in zip(weights.layers, weights.widths, needs, strict=True):
            wanted.append(Wanted(width, weight.dtype if need and weight is not None else None))
        return weight_gradients(dy, x, wanted, self.fused)


def _casts(kept: Tensors) -> list[Scaled]:
    """Pairs of values and scales. A saved-tensor hook may have changed their strides."""
    tensors: list[Any] = [tensor if tensor is None else tensor.contiguous() for tensor in kept]
    return list(map(Scaled, tensors[::2], tensors[1::2]))
