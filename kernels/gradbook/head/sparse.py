"""The objective for K ids a token. `loops.Objective` documents its methods."""

import torch
from torch import Tensor

from gradbook.backends import Implementation
from gradbook.head.loops import Objective, Piece
from gradbook.head.selection import Selection
from gradbook_reference.linear_cross_entropy import DWARF
from gradbook_reference.sparse import SparseStatistics, SparseTerms, gathered
from gradbook_reference.statistics import Classes, Statistics, Terms


class Sparse:
    """Either path for one target, given each token's anchor, with the ids' entries written over its G."""

    def __init__(
        self, code: Implementation, path: Objective[Statistics, Terms], classes: Classes, ids: Tensor,
        tokens: Selection,
    ) -> None:  # fmt: skip
        self.kernels, self.path, self.classes, self.ids, self.tokens = code.sparse, path, classes, ids, tokens
        self.dtype, self.stores_logits = path.dtype, path.stores_logits

    def start(self, piece: Piece, z: Tensor | None, live: Tensor | None) -> SparseStatistics:
        stats = self.path.start(piece, z, live)
        ids, classes = self.ids[self.tokens.index(piece.rows or slice(None))], self._classes(piece)
        if self.stores_logits:
            assert z is not None
            u_ids = gathered(z, ids, classes)
        else:
            u_ids = self.kernels.id_logits(*piece.head, ids, classes)
        return SparseStatistics(stats.top, stats.other_sum, stats.u_target, u_ids)

    def finish(self, z: Tensor, target: Tensor, stats: SparseStatistics, terms: SparseTerms) -> Tensor | None:
        if not self.stores_logits:  # the entries are divided by the softmax term, so it must not vanish
            S = stats.other_sum + torch.exp(stats.plain.gap)
            least = terms.entries.abs().amax(1) * DWARF / S
            terms = terms._replace(softmax=torch.where(terms.softmax.abs() < least, least, terms.softmax))
        scale = self.path.finish(z, target, stats.plain, _dense(terms))
        self.kernels.write_entries(z, terms, self.classes, scale)
        return scale

    def scaled(self, x: Tensor, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        return self.path.scaled(x, scale, out)

    def merge(self, a: SparseStatistics, b: SparseStatistics) -> SparseStatistics:
        both = self.path.merge(a.plain, b.plain)
        return SparseStatistics(both.top, both.other_sum, both.u_target, torch.maximum(a.u_ids, b.u_ids))

    def gradient(self, piece: Piece, terms: SparseTerms, out: Tensor) -> None:
        self.path.gradient(piece, _dense(terms), out)
        self.kernels.write_entries(out, terms, self._classes(piece), None)

    def _classes(self, piece: Piece) -> Classes:
        return self.classes if piece.cols is None else self.classes.block(piece.cols)


def _dense(terms: SparseTerms) -> Terms:
    """The anchor is one of the ids, so what these terms put there is written over."""
    return Terms(terms.top, terms.softmax, torch.zeros_like(terms.softmax))
