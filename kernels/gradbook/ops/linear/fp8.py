"""FP8 as a format of weights. The weight stays as it is stored, and each matmul casts it afresh.

`gradbook_reference.fp8_linear` derives the three matmuls. Here they serve several layers of one input at
once: a cast is a copy anyway, so it joins their weights, or their gradients, for nothing.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.format import AnyFormat, Format
from gradbook.ops.linear.four_bit import FourBitFormat
from gradbook_reference.fp8 import E4M3, Scaled, Thin, empty, padded
from gradbook_reference.protocols import Fp8Casts


def casts(fused: bool, like: Tensor) -> Fp8Casts:
    """The twin, or the reference if the card of `like` has no FP8."""
    code = implementation(fused).fp8
    return code if code.serves(like) else implementation(False).fp8


def cast(parts: Sequence[Tensor], fused: bool) -> Scaled:
    """Those matrices side by side in FP8, with a scale for each row."""
    first = parts[0]
    out = empty(first, first.shape[0], sum([padded(part.shape[1]) for part in parts]))
    casts(fused, first).cast(parts, out)
    return out


@dataclass(frozen=True, eq=False)
class Fp8(Format[Any, Tensor]):
    """A float weight. `Fp8Call` joins layers that all have this format; the matmuls here serve the rest.

    Attributes:
        may_be_fast: It is a model's weight, so the terms of y and of dx have either sign.
    """

    is_fp8 = True
    may_be_fast: ClassVar[bool] = True

    @property
    def stored(self) -> AnyFormat:
        """The format of the same weight without FP8."""
        return DENSE

    @property
    def label(self) -> str:
        return "FP8"

    def shape(self, weight: Any) -> tuple[int, ...]:
        return self.stored.shape(weight)

    def matmul_dtype(self, weight: Any, x: Tensor, autocast: torch.dtype | None) -> torch.dtype | None:
        return self.stored.matmul_dtype(weight, x, autocast)

    def cast(self, weight: Any, out: Scaled, code: Fp8Casts) -> None:
        code.cast([weight], out)

    def transpose(self, weight: Any, factor: Tensor, out: Tensor, code: Fp8Casts) -> None:
        code.transpose(weight, factor, out)

    def prepare(self, x: Tensor, fused: bool) -> Tensor:
        return x

    def output(
        self, x: Tensor, weight: Any, bias: Tensor | None, out: Tensor | None, add: bool, fused: bool
    ) -> Tensor:
        out = x.new_empty((x.shape[0], self.shape(weight)[0])) if out is None else out
        w = Weights([self], [weight], fused).cast(x)
        casts(fused, x).product(cast([x], fused), w, out, bias, None, add, self.may_be_fast)
        return out

    def input_gradient(self, dy: Tensor, weight: Any, out: Tensor | None, add: bool, fused: bool) -> Tensor:
        out = dy.new_empty((dy.shape[0], self.shape(weight)[1])) if out is None else out
        Weights([self], [weight], fused).input_gradient(cast([dy], fused), None, out, add)
        return out

    def weight_gradient(
        self, dy: Tensor, x: Tensor, total: Tensor | None, dtype: torch.dtype, fused: bool
    ) -> Tensor:
        wanted = Wanted(dy.shape[1], dtype, total)
        (dw,) = weight_gradients(
            cast([dy], fused), Input.of(cast([x], fused), x.shape[1], fused), [wanted], fused
        )
        assert dw is not None
        return dw


@dataclass(frozen=True, eq=False)
class Fp8FourBit(Fp8):
    """A 4-bit weight, which is dequantised straight to FP8."""

    four_bit: FourBitFormat

    keeps_dtype = True
    generates_faster = True

    @property
    def stored(self) -> AnyFormat:
        return self.four_bit

    @property
    def label(self) -> str:
        return f"FP8 from {self.four_bit.label}"

    def cast(self, weight: None, out: Scaled, code: Fp8Casts) -> None:
        code.cast_four_bit(self.four_bit.matrix(), out)

    def transpose(self, weight: None, factor: Tensor, out: Tensor, code: Fp8Casts) -> None:
        code.transpose_four_bit(self.four_bit.matrix(), factor, out)


@dataclass(frozen=True, eq=False)
class Fp8OfAnything(Fp8):
    """A matrix of which nothing is known."""

    may_be_fast = False


FP8 = Fp8()
FP8_OF_ANYTHING = Fp8OfAnything()


def in_fp8(format: AnyFormat) -> Fp8:
    """The format that multiplies the same dense or 4-bit weight in FP8."""
    return Fp8FourBit(format) if isinstance(format, FourBitFormat) else FP8


class Weights:
    """The weights of layers that share an input, one above another."""

    def __init__(self, formats: Sequence[Any], weights: Sequence[Tensor | None], fused: bool) -> None:
        self.layers: list[tuple[Fp8, Tensor | None]] = list(zip(formats, weights, strict=True))
        shapes = [format.shape(weight) for format, weight in self.layers]
        self.widths = [width for width, _ in shapes]
        self.features = shapes[0][1]
        self.may_be_fast: bool = formats[0].may_be_fast
        self.fused = fused

    def cast(self, like: Tensor) -> Scaled:
        """W, with a scale for each row."""
        code = casts(self.fused, like)
        joined = empty(like, sum(self.widths), padded(self.features))
        for (format, weight), part in zip(self.layers, joined.split(self.widths), strict=True):
            format.cast(weight, part, code)
        return joined

    def input_gradient(
        self, dy: Scaled, scales: Tensor | None, out: Tensor, add: bool = False, thin: Thin | None = None
    ) -> None:
        """dx = dy · W. It sums over W's rows, so they all take the largest of their `scales` from `cast`."""
        code = casts(self.fused, out)
        scales = self.cast(out).scales if scales is None else scales
        factor, common = code.share_largest(scales, self.features)
        transposed = out.new_empty((self.features, dy.values.shape[1]), dtype=E4M3)
        parts = transposed.split_with_sizes([padded(width) for width in self.widths], 1)
        for (format, weight), part in zip(self.layers, parts, strict=True):
            format.transpose(weight, factor, part, code)
        code.product(dy, Scaled(transposed, common), out, None, thin, add, self.may_be_fast)


class Wanted(NamedTuple):
    """What a layer wants of dW: none if `dtype` is None, and else to have it added to `total`, if given."""

    width: int
    dtype: torch.dtype | None
    total: Tensor | None = None


class Input(NamedTuple):
    """x as dW reads it: its rows' scales, and what writes its values' transpose, given the rows' factors."""

    features: int
    scales: Tensor
    transpose: Callable[[Tensor, Tensor], None]

    @staticmethod
    def of(x: Scaled, features: int, fused: bool) -> "Input":
        transpose = functools.partial(casts(fused, x.scales).transpose, x.values[:, :features])
        return Input(features, x.scales, transpose)


def weight_gradients(dy: Scaled, x: Input, layers: Sequence[Wanted], fused: bool) -> list[Tensor | None]:
    """dW = dyᵀ · x, for each of the layers whose gradients lie side by side in `dy`."""
    code = casts(fused, x.scales)
    features = x.features
    x_shared, dy_shared = code.share(x.scales, dy.scales)
    room = padded(len(x.scales))
    x_t = Scaled(dy.values.new_empty((features, room)), x_shared.scale)
    dy_t = Scaled(dy.values.new_empty((dy.values.shape[1], room)), dy_shared.scale)
    x.transpose(x_shared.factors, x_t.values)
    code.transpose(dy.values, dy_shared.factors, dy_t.values)
    rooms = [padded(layer.width) for layer in layers]
    dtype = layers[0].dtype
    if dtype is not None and all(layer.dtype == dtype and layer.total is None for layer in layers):
        joined = x.scales.new_empty((sum(rooms), features), dtype=dtype)
        code.product(dy_t, x_t, joined)
        return [
            part[: layer.width] for part, layer in zip(joined.split_with_sizes(rooms), layers, strict=True)
        ]
    dws: list[Tensor | None] = []
    for part, (width, dtype, total) in zip(dy_t.values.split_with_sizes(rooms), layers, strict=True):
        dw = None
        if dtype is not None:
            dw = x.scales.new_empty((width, features), dtype=dtype) if total is None else total
            code.product(Scaled(part[:width], dy_t.scales), x_t, dw, add=total is not None)
        dws.append(dw)
    return dws
