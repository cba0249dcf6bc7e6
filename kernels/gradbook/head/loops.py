"""The two loops of the fused head. They cut the logits into pieces, and leave the loss to an `Objective`.

With G = dL/dz for a piece of the logits z = x Wᵀ + b:    dX = G W,    dW = Gᵀ X,    db = Σ over rows of G.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from gradbook.head.selection import Selection
from gradbook.runtime import spare
from gradbook.runtime.matmul import column_sums, matmul
from gradbook_reference.linear_cross_entropy import Gradients
from gradbook_reference.pieces import join, spans, take
from gradbook_reference.precision import compute_dtype

# NamedTuples with a row for each token: what an objective keeps of the logits, and what defines their G.
Stats = TypeVar("Stats", bound=tuple[Any, ...])
Terms = TypeVar("Terms", bound=tuple[Any, ...], contravariant=True)


class Head(NamedTuple):
    hidden: Tensor  # [tokens, hidden]
    weight: Tensor  # [classes, hidden]
    bias: Tensor | None  # [classes]


class Needs(NamedTuple):
    """Which of the head's gradients to compute."""

    dx: bool = False
    dw: bool = False
    db: bool = False


class Piece(NamedTuple):
    """The operands of a chunk of tokens or of a block of classes."""

    head: Head
    target: Tensor
    rows: slice | None = None  # a chunk's place among the selected tokens
    cols: slice | None = None  # a block's place among the classes


class Objective(Protocol[Stats, Terms]):
    """The work on one piece. `z` and `out` are the loop's workspace, of shape [tokens, classes]."""

    dtype: torch.dtype  # of the workspace
    stores_logits: bool  # whether `start` needs a workspace even when no `finish` follows

    def start(self, piece: Piece, z: Tensor | None, live: Tensor | None) -> Stats:
        """The piece's statistics, leaving in z what `finish` needs. Only the first `live` rows matter."""

    def finish(self, z: Tensor, target: Tensor, stats: Stats, terms: Terms) -> Tensor | None:
        """Overwrite z, and return row scales for which G = diag(scale) · z. None stands for ones."""

    def scaled(self, x: Tensor, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        """diag(scale) · x for the scales of `finish`, in `out` if that is given."""

    def merge(self, a: Stats, b: Stats) -> Stats:
        """The statistics of two blocks of classes together."""

    def gradient(self, piece: Piece, terms: Terms, out: Tensor) -> None:
        """Compute the piece's logits again, and write G to `out`."""


def precompute(
    objective: Objective[Stats, Terms], head: Head, tokens: Selection,
    terms_of: Callable[[Stats, slice | Tensor], Terms], needs: Needs,
    *, chunk: int, row_stride: int, fp32_dw: bool,
) -> tuple[Stats, Gradients]:  # fmt: skip
    """The selected tokens' statistics and a scalar loss's gradients, by chunks of tokens.

    `terms_of` takes a chunk's statistics and its tokens' positions in the batch.
    """
    (hidden, weight, bias), wide = head, compute_dtype(head.hidden.dtype)
    dx = hidden.new_empty(tokens.count, hidden.shape[1]) if needs.dx else None
    dw = weight.new_empty(weight.shape, dtype=wide if fp32_dw else weight.dtype) if needs.dw else None
    db = weight.new_zeros(len(weight), dtype=wide) if needs.db else None
    space = spare.empty(hidden, chunk, row_stride, objective.dtype)  # new, unless a CUDA graph has room
    parts: list[Stats] = []
    for rows in spans(tokens.count, chunk) or [slice(0, 0)]:
        if parts and rows.start >= tokens.count:
            break
        x, y = tokens.take(hidden, rows)
        g = space[: len(x), : len(weight)]
        piece = Piece(Head(x, weight, bias), y, rows)
        stats = objective.start(piece, g, tokens.pending)  # (eq: chunk-logits)
        rows = slice(rows.start, min(rows.stop, tokens.settle()))
        if rows.stop < rows.start + len(x):  # the count has arrived, and is less than the first chunk
            x, y, g, stats = x[rows], y[rows], g[rows], take(stats, rows)
        terms = terms_of(stats, tokens.index(rows))  # (eq: early)
        scale = objective.finish(g, y, stats, terms)  # (eq: early)
        if dx is not None:
            objective.scaled(matmul(g, weight, x.new_empty(x.shape, dtype=wide)), scale, dx[rows])  # (eq: dx)
        if dw is not None:
            matmul(g.T, objective.scaled(x, scale), dw, add=rows.start > 0)  # (eq: dw)
        if db is not None:
            db += column_sums(g, scale)  # (eq: db)
        parts.append(stats)
    del space, g  # before the gradients are copied into their final form
    dw, db = (None if grad is None else grad.to(weight.dtype) for grad in (dw, db))
    return join(parts), Gradients(None if dx is None else tokens.spread(dx), dw, db)


def recompute_forward(
    objective: Objective[Stats, Any], head: Head, tokens: Selection, *, block: int
) -> Stats:
    """Every token's statistics, by blocks of classes. No logits are kept."""
    x, y = tokens.take(head.hidden)
    space = x.new_empty(len(x), block, dtype=objective.dtype) if objective.stores_logits else None
    stats = None
    for cols in spans(len(head.weight), block):
        z = None if space is None else space[:, : cols.stop - cols.start]
        part = objective.start(_block(head, x, y, cols), z, tokens.pending)
        stats = part if stats is None else objective.merge(stats, part)  # (eq: merge)
    assert stats is not None
    return tokens.spread_all(stats)


def recompute_backward(
    objective: Objective[Any, Terms], head: Head, tokens: Selection, terms: Terms, needs: Needs,
    *, block: int, dx_dtype: torch.dtype,
) -> Gradients:  # fmt: skip
    """Gradients for any `terms`, by blocks of classes. A block of dW is finished in one matmul."""
    (x, y), weight = tokens.take(head.hidden), head.weight
    terms = take(terms, tokens.index())
    dx = x.new_empty(x.shape, dtype=compute_dtype(x.dtype)) if needs.dx else None
    dw = weight.new_empty(weight.shape) if needs.dw else None
    db = weight.new_empty(len(weight)) if needs.db else None
    space = x.new_empty(len(x), block, dtype=objective.dtype)
    for cols in spans(len(weight), block):
        g = space[:, : cols.stop - cols.start]
        objective.gradient(_block(head, x, y, cols), terms, g)  # (eq: block-logits)
        if dx is not None:
            matmul(g, weight[cols], dx, add=cols.start > 0)  # (eq: block-dx)
        if dw is not None:
            matmul(g.T, x, dw[cols])  # (eq: block-dw)
        if db is not None:
            db[cols] = column_sums(g, None)  # (eq: db)
    del space, g, x  # before dX is rounded into a second buffer
    return Gradients(None if dx is None else tokens.spread(dx.to(dx_dtype)), dw, db)


def _block(head: Head, x: Tensor, y: Tensor, cols: slice) -> Piece:
    return Piece(Head(x, head.weight[cols], None if head.bias is None else head.bias[cols]), y, cols=cols)
