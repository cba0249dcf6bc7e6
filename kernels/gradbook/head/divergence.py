"""The objective for a divergence from a teacher's head. `loops.Objective` documents its methods.

Both models' logits stay in float32, which is four times the size of a 16-bit G. So they are made for a few
of a piece's tokens at a time, while G fills the loop's workspace, and dW is summed as seldom as ever.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.backends import Implementation
from gradbook.head.loops import Head, Piece
from gradbook.head.second import SecondHead
from gradbook.head.selection import Selection
from gradbook.runtime.matmul import product
from gradbook_reference.divergence import Logits, Statistics
from gradbook_reference.pieces import ceil_div, join, take
from gradbook_reference.precision import compute_dtype
from gradbook_reference.statistics import IGNORED

TOKENS = 512  # enough arithmetic in a product to hide the time of reading its weight
TILE = 128  # tokens: the height of a matmul's tile


class Options(NamedTuple):
    """The temperature is part of each scale and cap."""

    beta: float
    scale: float
    cap: float | None
    teacher_scale: float
    teacher_cap: float | None


def token_bytes(classes: int, dtype: torch.dtype) -> int:
    """The scratch memory for one token's logits of both models."""
    return 2 * _row_stride(classes) * compute_dtype(dtype).itemsize


class Divergence:
    """Its statistics are also its terms, once they hold the upstream gradient.

    Args:
        dtype: Of G.
        room: The bytes that the logits may take.
        upstream: Each counted token's upstream gradient, a scalar. With it, `start` writes G at once.
    """

    stores_logits = False

    def __init__(
        self, code: Implementation, dtype: torch.dtype, options: Options, teacher: Head, tokens: Selection,
        room: int, upstream: Tensor | None = None,
    ) -> None:  # fmt: skip
        self.kernels, self.dtype, self.options = code.divergence, dtype, options
        self.teacher, self.room, self.upstream = SecondHead(teacher, tokens), room, upstream

    def start(self, piece: Piece, z: Tensor | None, live: Tensor | None) -> Statistics:
        parts = []
        upstream = None if self.upstream is None else self.upstream * (piece.target != IGNORED)
        for rows, student, teacher in self._logits(piece, z):
            parts.append(self.kernels.forward(student, teacher, self.options.beta))
            if z is not None and upstream is not None:
                terms = parts[-1]._replace(upstream=upstream[rows])
                self.kernels.backward(student, teacher, self.options.beta, terms, z[rows])
        return join(parts)

    def finish(self, z: Tensor, target: Tensor, stats: Statistics, terms: Statistics) -> Tensor | None:
        return None

    def scaled(self, x: Tensor, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        return x if out is None else out.copy_(x)

    def merge(self, a: Statistics, b: Statistics) -> Statistics:
        raise TypeError("blocks of classes cannot be merged: JSD's sums need the normalisers of whole rows")

    def gradient(self, piece: Piece, terms: Statistics, out: Tensor) -> None:
        for rows, student, teacher in self._logits(piece):
            self.kernels.backward(student, teacher, self.options.beta, take(terms, rows), out[rows])

    def _logits(self, piece: Piece, g: Tensor | None = None) -> Iterator[tuple[slice, Logits, Logits]]:
        """Runs of the piece's tokens, with the student's and the teacher's logits. They share one buffer.

        Each run reads both weights, so few are best. While the end of `g` is still unwritten, it holds the
        teacher's logits, and a run is twice as long.
        """
        student, teacher, o = piece.head, self.teacher.of(piece), self.options
        (n, _), width, wide = student.hidden.shape, len(student.weight), compute_dtype(self.dtype)
        most = max(self.room // token_bytes(width, wide), 1)
        most -= most % TILE if most > TILE else 0
        most, start = min(most, n), 0
        space = student.hidden.new_empty(2 * most, _row_stride(width), dtype=wide)
        while True:
            borrowed = None if g is None else _last_rows(g, 2 * most, wide, after=start + 2 * most)
            rows = slice(start, min(start + (most if borrowed is None else 2 * most), n))
            z = space[: rows.stop - start, :width]
            teacher_z = space[most : most + len(z), :width] if borrowed is None else borrowed
            product(student.hidden[rows], student.weight, z)  # (eq: logits)
            product(teacher.hidden[rows], teacher.weight, teacher_z)  # (eq: logits)
            yield (
                rows,
                Logits(z, _contiguous(student.bias), o.scale, o.cap),
                Logits(teacher_z, _contiguous(teacher.bias), o.teacher_scale, o.teacher_cap),
            )
            if (start := rows.stop) >= n:
                return


def _last_rows(g: Tensor, rows: int, dtype: torch.dtype, after: int) -> Tensor | None:
    """The end of g's memory as so many rows of `dtype`; None if that would reach into its first `after`."""
    ratio, stride = dtype.itemsize // g.itemsize, _row_stride(g.shape[1])  # the student's: kernels take one
    first = len(g) - ratio * rows
    if rows == 0 or first < after:
        return None
    memory = g[first:].as_strided((rows, ratio * stride), (ratio * stride, 1))
    return memory.view(dtype)[:, : g.shape[1]]


def _row_stride(classes: int) -> int:
    return ceil_div(classes, 16) * 16


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
