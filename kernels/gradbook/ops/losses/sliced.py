"""Logits such as `logits[:, :-1]`, as one matrix with no copy.

Their rows are evenly spaced but for a gap after each sequence. The matrix takes in the rows of the gaps too,
and the loss treats those as ignored tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.ops.core.binding import is_tracing
from gradbook.ops.core.transforms import hand_written


def has_gaps(logits: Tensor) -> bool:
    """Whether `Gapped` serves these logits. If over half the rows are gaps, a copy costs less."""
    if logits.dim() != 3 or logits.is_contiguous() or is_tracing():
        return False
    batch, seq, _ = logits.shape
    outer, inner, _ = logits.stride()
    return batch > 1 and seq * inner < outer <= 2 * seq * inner and outer % inner == 0


class Gapped:
    """Converts between the tokens of `logits`, which are [batch, seq, vocab], and the rows of `matrix`."""

    def __init__(self, logits: Tensor) -> None:
        self.shape = logits.shape[:2]
        self.period = logits.stride(0) // logits.stride(1)
        self.n_rows = (self.shape[0] - 1) * self.period + self.shape[1]
        self.matrix = _AsMatrix.apply(logits, self.n_rows, self.period)

    def by_row(self, x: Tensor, gap: int) -> Tensor:
        """A flat tensor with a value for each token, with `gap` in the gaps."""
        padded = x.new_full((self.shape[0], self.period), gap)
        padded[:, : self.shape[1]] = x.reshape(self.shape)
        return padded.view(-1)[: self.n_rows]

    def by_token(self, x: Tensor) -> Tensor:
        """The inverse of `by_row`: the tokens' values, without the gaps."""
        padded = F.pad(x, (0, self.period - self.shape[1])).view(-1, self.period)
        return padded[:, : self.shape[1]].flatten()


@hand_written("cross_entropy")
class _AsMatrix(torch.autograd.Function):
    """`as_strided`, whose own backward would copy the gradient twice."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, n_rows: int, period: int) -> Tensor:
        ctx.shape = logits.shape
        ctx.period = period
        return logits.as_strided((n_rows, logits.shape[2]), logits.stride()[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        row, column = grad.stride()
        return grad.as_strided(ctx.shape, (ctx.period * row, row, column)), None, None
