"""Matrices in FP8, and their product.

E4M3 has 3 bits of fraction, and spans only 2⁻⁹ to 448. So each row is divided by a scale of its own first.
The tensor cores sum along the rows of both operands, and a row's scale comes out of that sum:

    (a · bᵀ)[i, j] = a.scales[i] · b.scales[j] · Σₖ a.values[i, k] · b.values[j, k]

To sum down the columns instead, a matrix is transposed, and all its rows must first come to share one scale.
The tensor cores need rows that start every 16 bytes, so each width is padded with zeros.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook_reference import four_bit
from gradbook_reference.four_bit import FourBit
from gradbook_reference.pieces import ceil_div
from gradbook_reference.precision import compute_dtype, upcast

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2  # only for the gradient of the head's logits
LARGEST = 448.0
TINY = 2.0**-100  # stands in for the largest magnitude of a row of zeros
LEAST = 2.0**-126  # float32's smallest normal number
ALIGNMENT = 16
THIN_RANK = 64  # the highest rank of a `Thin` that the twin adds without a pass of its own


class Scaled(NamedTuple):
    """The matrix `values · scales[:, None]`."""

    values: Tensor  # E4M3
    scales: Tensor  # float32: one for each row, or one for all

    def split(self, heights: Sequence[int]) -> list["Scaled"]:
        """Runs of its rows, each of which has a scale."""
        if len(heights) == 1:
            return [self]
        return list(map(Scaled, self.values.split_with_sizes(heights), self.scales.split_with_sizes(heights)))


class Shared(NamedTuple):
    """How the rows of a matrix come to share one scale: each is multiplied by its factor."""

    factors: Tensor  # one for each row, or one for all
    scale: Tensor  # [1], or copies of it


class Thin(NamedTuple):
    """An adapter's term, `scale · left · rightᵀ`. Its operands are rounded to the dtype of the result."""

    left: Tensor
    right: Tensor
    scale: float


def serves(x: Tensor) -> bool:
    """Whether this module runs on the device of `x`. The twin needs a card that has FP8."""
    return True


def padded(width: int) -> int:
    """The room that a row of that width takes."""
    return ceil_div(width, ALIGNMENT) * ALIGNMENT


def empty(like: Tensor, n_rows: int, width: int) -> Scaled:
    """Room for a matrix with a scale for each row."""
    return Scaled(like.new_empty((n_rows, width), dtype=E4M3), like.new_empty(n_rows, dtype=torch.float32))


def _pad(x: Tensor) -> Tensor:
    return F.pad(x.float(), (0, -x.shape[1] % ALIGNMENT))


def _largest(x: Tensor) -> Tensor:
    """Each row's largest magnitude. A NaN is passed over: E4M3 can hold it."""
    magnitudes = F.pad(x.abs(), (0, 1), value=TINY)
    return magnitudes.nan_to_num(0, torch.inf).amax(1)


def _fill(x: Tensor, largest: Tensor, out: Scaled) -> None:
    factors = torch.full_like(largest, LARGEST) / largest  # (eq: scale)
    out.values.copy_(x * factors[:, None])  # (eq: cast)
    out.scales.copy_(largest * (1 / LARGEST))  # (eq: scale)


def cast(parts: Sequence[Tensor], out: Scaled) -> None:
    """Fill `out` with those matrices, side by side and each padded. A row's largest magnitude becomes 448."""
    x = torch.cat([_pad(part) for part in parts], 1)
    _fill(x, _largest(x), out)


def cast_four_bit(w: FourBit, out: Scaled) -> None:
    """`cast` for a 4-bit matrix, which is never rounded to 16 bits on the way."""
    cast([four_bit.dequantise(w, torch.float32)], out)


def share_largest(scales: Tensor, copies: int) -> Shared:
    """The largest of a weight's scales, for all its rows. It comes once for each row of the transpose."""
    largest = F.pad(scales, (0, 1), value=LEAST).amax(0, keepdim=True)
    return Shared(1 / largest, largest.repeat(copies))


def share(scales: Tensor, others: Tensor) -> tuple[Shared, Shared]:
    """One scale for each of two matrices, before they are summed down their columns.

    Row t counts in that sum with the weight `scales[t] · others[t]`. The heaviest row keeps its values. In
    any other, each matrix shrinks by about the root of the ratio, so that neither runs out of range early.
    The first one's factors are powers of two, which round nothing.
    """
    weights = scales * others  # (eq: heaviest)
    heaviest = F.pad(weights, (0, 1), value=LEAST).amax(0, keepdim=True)  # (eq: heaviest)
    ratios = (weights / heaviest).nan_to_num(0).clamp(min=LEAST)  # (eq: ratio)
    exponents = (ratios.view(torch.int32) + 0x7FFFFF) >> 23  # rounded up, and with float32's bias of 127
    roots = ((exponents + 128) >> 1 << 23).view(torch.float32)  # (eq: factors)
    return Shared(roots, torch.ones_like(heaviest)), Shared(ratios / roots, heaviest)  # (eq: factors)


def transpose(x: Tensor, factors: Tensor, out: Tensor) -> None:
    """Fill the E4M3 matrix `out` with (x · factors[:, None])ᵀ, padded. `x` may be in E4M3 itself."""
    out.copy_(_pad((x.float() * factors[:, None]).T))  # (eq: transpose)


def cast_both_ways(x: Tensor, factors: Tensor, out: Tensor, transposed: Tensor) -> None:
    """Fill `out` with x · factors[:, None], and `transposed` with its transpose. Both are padded."""
    values = x.float() * factors[:, None]
    out.copy_(_pad(values))
    transposed.copy_(_pad(values.T))


def transpose_four_bit(w: FourBit, factors: Tensor, out: Tensor) -> None:
    """`transpose` for a 4-bit matrix."""
    transpose(four_bit.dequantise(w, torch.float32), factors, out)


def product(
    a: Scaled, b: Scaled, out: Tensor, bias: Tensor | None = None, thin: Thin | None = None,
    add: bool = False, may_be_fast: bool = False,
) -> None:  # fmt: skip
    """out = a · bᵀ + bias + thin, or with `add`, out += that. It is summed in the compute dtype.

    Args:
        may_be_fast: The terms have either sign, so the twin may sum them with fewer bits.
    """
    wide = compute_dtype(out.dtype)
    finish(a.values.to(wide) @ b.values.to(wide).T, a, b, out, bias, thin, add)  # (eq: sum)


def finish(
    sums: Tensor, a: Scaled, b: Scaled, out: Tensor, bias: Tensor | None, thin: Thin | None, add: bool
) -> None:
    """`product`, from the sums of the values' products."""
    total = sums * a.scales[:, None] * b.scales  # (eq: unscale)
    if bias is not None:
        total += bias
    if thin is not None:
        total += upcast((thin.scale * thin.left).to(out.dtype)) @ upcast(thin.right.to(out.dtype)).T
    out.copy_(total + out if add else total)
