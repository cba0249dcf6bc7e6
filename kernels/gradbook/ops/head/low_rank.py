"""A low-rank term in the head's logits: x·Wᵀ + s·Bᵀ is [x | s] · [W | B]ᵀ.

Joined, the two are a plain head, at the cost of a copy of W and a gradient of its size. Beside a frozen W,
an op takes [x | s] and B as its head, and W apart.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.head.loops import Head, Needs, Objective, Stats, Terms
from gradbook.head.low_rank import LowRank
from gradbook.head.objectives import GeneralPath
from gradbook.head.second import SecondHead
from gradbook.ops.core.autocast import product_dtype
from gradbook.ops.head.run import PLAIN, HeadSettings, Run, check_head
from gradbook_reference.labels import Labels
from gradbook_reference.linear_cross_entropy import Gradients
from gradbook_reference.precision import compute_dtype
from gradbook_reference.statistics import Classes, Statistics, Wanted

Term = tuple[Tensor, Tensor]  # s and B


def check_term(op: str, term: Term, hidden: Tensor, head: Head) -> Term:
    """s as a matrix, and B, in the head's dtype."""
    if not isinstance(term, tuple | list) or len(term) != 2:
        raise TypeError(f"{op}: low_rank must be a pair of tensors, or None")
    s, b, _ = check_head(f"{op} (low_rank)", *term, None)
    if term[0].shape[:-1] != hidden.shape[:-1] or b.shape[0] != head.weight.shape[0]:
        raise ValueError(
            f"{op}: low_rank has shapes {tuple(term[0].shape)} and {tuple(b.shape)}, but must have "
            f"the tokens of hidden, {tuple(hidden.shape[:-1])}, and {head.weight.shape[0]} classes"
        )
    if s.dtype != head.hidden.dtype:
        raise TypeError(f"{op}: low_rank has dtype {s.dtype}, but must have hidden's, {head.hidden.dtype}")
    if s.device != hidden.device:
        raise ValueError(f"{op}: low_rank is on {s.device}, but must be on hidden's device, {hidden.device}")
    return s, b


def widened(hidden: Tensor, term: Term) -> Term:
    """[x | s], and B. Zeros pad the rank, since the head's matmuls need rows that start every 16 bytes."""
    dtype = product_dtype(hidden)
    s, b = [F.pad(x.to(dtype), (0, -x.shape[-1] % 8)) for x in term]
    return torch.cat([hidden.to(dtype), s], -1), b


def joined(hidden: Tensor, weight: Tensor, term: Term) -> tuple[Tensor, Tensor]:
    """[x | s] and [W | B]."""
    hidden, b = widened(hidden, term)
    return hidden, torch.cat([weight.to(b.dtype), b], 1)


class LowRankRun(Run):
    """A pass over the head [x | s] and B, beside a frozen W. Its gradients are those of that head."""

    def __init__(
        self, s: HeadSettings, head: Head, frozen: Tensor, labels: Labels, count: Tensor | None,
        frozen_hidden: bool,
    ) -> None:  # fmt: skip
        x, shrunk = head.hidden.split([frozen.shape[1], head.weight.shape[1]], 1)
        super().__init__(s, Head(x, frozen, head.bias), labels, count)
        self.term = SecondHead(Head(shrunk, head.weight, None), self.tokens)
        self.frozen_hidden = frozen_hidden

    def objective(self, classes: Classes, wanted: Wanted = PLAIN) -> Objective[Statistics, Any]:
        plain = super().objective(classes, wanted)
        assert isinstance(plain, GeneralPath)
        return LowRank(plain, self.term, self.s.fused)

    def precompute(
        self, objective: Any, terms_of: Callable[[Stats, slice | Tensor], Terms], needs: Needs
    ) -> tuple[Stats, Gradients]:
        stats, gradients = super().precompute(objective, terms_of, self._prepare(objective, needs))
        return stats, self._with_term(objective, gradients)

    def gradients(self, objective: Any, terms: Terms, needs: Needs, wide_dx: bool = False) -> Gradients:
        gradients = super().gradients(objective, terms, self._prepare(objective, needs), wide_dx)
        return self._with_term(objective, gradients)

    def _prepare(self, objective: LowRank, needs: Needs) -> Needs:
        """Give the objective room for the term's gradients. Returns what is left to the loop."""
        b = self.term.head.weight
        wide = compute_dtype(b.dtype)
        objective.ds = b.new_zeros(self.tokens.count, b.shape[1], dtype=wide) if needs.dx else None
        objective.db = b.new_zeros(b.shape, dtype=wide) if needs.dw else None
        return Needs(needs.dx and not self.frozen_hidden, False, needs.db)

    def _with_term(self, objective: LowRank, gradients: Gradients) -> Gradients:
        dx, _, d_bias = gradients
        if objective.ds is not None:
            dx = torch.zeros_like(self.head.hidden) if dx is None else dx
            dx = torch.cat([dx, self.tokens.spread(objective.ds.to(dx.dtype))], 1)
        db = None if objective.db is None else objective.db.to(self.head.weight.dtype)
        return Gradients(dx, db, d_bias)
