"""The two loops of the fused head. Each exists once, and takes the work on one piece from a `Worker`.

With G = dL/dz for a piece of the logits z = x Wᵀ + b:    dX = G W,    dW = Gᵀ X,    db = Σ over rows of G.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook_reference.loss import Loss
from gradbook_reference.pieces import join, spans, take
from gradbook_reference.precision import compute_dtype
from gradbook_reference.products import column_sums, logits, product
from gradbook_reference.selection import Selection
from gradbook_reference.statistics import Classes, Statistics, Terms, Wanted, merge

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # dX, dW, db


class Head(NamedTuple):
    hidden: Tensor  # [tokens, hidden]
    weight: Tensor  # [classes, hidden]
    bias: Tensor | None  # [classes]

    def block(self, x: Tensor, cols: slice) -> "Head":
        """Other hidden states, and those of the classes."""
        return Head(x, self.weight[cols], None if self.bias is None else self.bias[cols])


class Worker(NamedTuple):
    """The work on one piece of the logits, done by the reference modules or by their Triton twins."""

    rows: Any  # the module `cross_entropy`
    epilogue: Any  # the module `linear_cross_entropy` on the fast path; None on the general path
    scaling: Any  # the module `scaling`
    dtype: torch.dtype  # of the logits in the workspace

    def statistics(
        self, piece: Head, y: Tensor, classes: Classes, wanted: Wanted, z: Tensor | None, live: Tensor | None
    ) -> Statistics:
        """The piece's statistics. z keeps what `finish` needs; the fast path can do without.

        The fast path also takes `live`, the number of rows that matter, from the device.
        """
        if self.epilogue:
            return self.epilogue.exp_product(*piece, y, classes, z, live)
        assert z is not None
        return self.rows.forward(logits(*piece, out=z), y, classes, wanted)

    def finish(
        self, z: Tensor, y: Tensor, classes: Classes, stats: Statistics, terms: Terms
    ) -> Tensor | None:
        """Turn what `statistics` left in z into G, up to the row scales that are returned (None: all 1)."""
        if self.epilogue:
            return self.epilogue.fold_target(z, y, classes, stats, terms)
        return self.rows.backward(z, y, classes, terms, z)

    def gradient(self, piece: Head, y: Tensor, classes: Classes, terms: Terms, out: Tensor) -> None:
        """Make the piece's logits again, and leave G in `out`."""
        if self.epilogue:
            self.epilogue.gradient_product(*piece, y, classes, terms, out)
        else:
            self.rows.backward(logits(*piece, out=out), y, classes, terms, out)

    def scaled(self, x: Tensor, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        """diag(scale) · x, in `out` if that is given."""
        if scale is None:
            return x if out is None else out.copy_(x)
        return self.scaling.scale_rows(x, scale, x.new_empty(x.shape) if out is None else out)


def precompute(
    worker: Worker,
    head: Head,
    tokens: Selection,
    loss: Loss,
    wanted: Wanted,
    needs: Sequence[bool],
    *,
    chunk: int,
    pitch: int,
    fp32_dw: bool,
) -> tuple[Statistics, Gradients]:
    """The selected tokens' statistics, and a scalar loss's gradients, in one go, by chunks of tokens."""
    (hidden, weight, bias), classes = head, loss.classes
    wide = compute_dtype(hidden.dtype)
    dx = hidden.new_empty(tokens.count, hidden.shape[1]) if needs[0] else None
    dw = weight.new_empty(weight.shape, dtype=wide if fp32_dw else weight.dtype) if needs[1] else None
    db = weight.new_zeros(len(weight), dtype=wide) if needs[2] else None
    space = hidden.new_empty(chunk, pitch, dtype=worker.dtype)
    parts: list[Statistics] = []
    for rows in spans(tokens.count, chunk) or [slice(0, 0)]:
        if parts and rows.start >= tokens.count:
            break
        x, y = tokens.take(hidden, rows)
        g = space[: len(x), : len(weight)]
        piece = Head(x, weight, bias)
        stats = worker.statistics(piece, y, classes, wanted, g, tokens.pending)  # (eq: chunk-logits)
        rows = slice(rows.start, min(rows.stop, tokens.settle()))
        if rows.stop < rows.start + len(x):  # the count has arrived, and is less than the first chunk
            x, y, g, stats = x[rows], y[rows], g[rows], take(stats, rows)
        terms = loss.terms(stats, None, tokens.index(rows))  # (eq: early)
        scale = worker.finish(g, y, classes, stats, terms)  # (eq: early)
        if dx is not None:
            worker.scaled(product(g, weight, x.new_empty(x.shape, dtype=wide)), scale, dx[rows])  # (eq: dx)
        if dw is not None:
            product(g.T, worker.scaled(x, scale), dw, add=rows.start > 0)  # (eq: dw)
        if db is not None:
            db += column_sums(g, scale)
        parts.append(stats)
    del space, g  # before the gradients are copied into their final form
    dw, db = (None if grad is None else grad.to(weight.dtype) for grad in (dw, db))
    return join(parts), (None if dx is None else tokens.spread(dx), dw, db)


def recompute_forward(
    worker: Worker, head: Head, tokens: Selection, classes: Classes, wanted: Wanted, *, block: int
) -> Statistics:
    """Statistics alone, by blocks of classes. No logits are kept."""
    x, y = tokens.take(head.hidden)
    space = None if worker.epilogue else x.new_empty(len(x), block, dtype=worker.dtype)
    stats = None
    for cols in spans(len(head.weight), block):
        z = None if space is None else space[:, : cols.stop - cols.start]
        part = worker.statistics(head.block(x, cols), y, classes.block(cols), wanted, z, tokens.pending)
        stats = part if stats is None else merge(stats, part)  # (eq: merge)
    assert stats is not None
    return tokens.spread_all(stats)


def recompute_backward(
    worker: Worker,
    head: Head,
    tokens: Selection,
    classes: Classes,
    terms: Terms,
    needs: Sequence[bool],
    *,
    block: int,
    dx_dtype: torch.dtype,
) -> Gradients:
    """Gradients for any `terms`, by blocks of classes. A block of dW is finished in one product."""
    hidden, weight, _ = head
    x, y = tokens.take(hidden)
    terms = take(terms, tokens.index())
    dx = x.new_empty(x.shape, dtype=compute_dtype(x.dtype)) if needs[0] else None
    dw = weight.new_empty(weight.shape) if needs[1] else None
    db = weight.new_empty(len(weight)) if needs[2] else None
    space = x.new_empty(len(x), block, dtype=worker.dtype)
    for cols in spans(len(weight), block):
        g = space[:, : cols.stop - cols.start]
        worker.gradient(head.block(x, cols), y, classes.block(cols), terms, g)  # (eq: block-logits)
        if dx is not None:
            product(g, weight[cols], dx, add=cols.start > 0)  # (eq: dx)
        if dw is not None:
            product(g.T, x, dw[cols])  # (eq: dw)
        if db is not None:
            db[cols] = column_sums(g, None)
    del space, g, x  # before dX is rounded into a second buffer
    return None if dx is None else tokens.spread(dx.to(dx_dtype)), dw, db
