"""The fused head at K ids a token under each schedule, bound to autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.head.loops import Head, Needs
from gradbook.head.sparse import Sparse
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.head.loss import Precomputing
from gradbook.ops.head.run import HeadSettings, Run, fake_gradients
from gradbook.ops.losses.checks import check_integers, check_probabilities, checked_labels, saved_labels
from gradbook_reference import sparse
from gradbook_reference.linear_cross_entropy import Gradients
from gradbook_reference.precision import compute_dtype
from gradbook_reference.sparse import SparseStatistics, SparseTerms
from gradbook_reference.statistics import IGNORED, Classes


class Settings(NamedTuple):
    head: HeadSettings
    ignore_index: int
    scale: float
    cap: float | None
    reduction: str = "none"
    early: Needs = Needs()  # the gradients that forward is to make


class Inputs(NamedTuple):
    head: Head
    ids: Tensor  # [tokens, K]
    probs: Tensor | None = None  # they choose the anchors, and get no gradient from these ops


class _Precomputed(NamedTuple):
    loss: Tensor
    early: Gradients


class _LogProbs(NamedTuple):
    logprobs: Tensor
    ids: Tensor  # checked
    anchor: Tensor
    n_counted: Tensor
    stats: SparseStatistics


class _Saved(NamedTuple):
    head: Head
    ids: Tensor
    anchor: Tensor
    n_counted: Tensor
    stats: SparseStatistics


def check_ids(op: str, name: str, ids: Tensor, hidden: Tensor) -> Tensor:
    """`ids` has K classes for each row of `hidden`. Returns it as an int64 matrix."""
    check_integers(op, name, ids, hidden)
    if ids.dim() != hidden.dim() or ids.shape[:-1] != hidden.shape[:-1] or ids.shape[-1] == 0:
        raise ValueError(
            f"{op}: {name} has shape {tuple(ids.shape)}, but must have K ids for each token, at least one: "
            f"the shape of hidden, {tuple(hidden.shape)}, with K as its last dimension"
        )
    return ids.reshape(-1, ids.shape[-1]).long()


def _checked(s: Settings, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The ids, with `IGNORED` in empty slots, and each token's anchor."""
    vocab = len(inputs.head.weight)
    flat = inputs.ids.reshape(-1)
    name = "target" if inputs.probs is None else "ids"  # in `linear_logprobs`, and in the soft loss
    labels = checked_labels(s.head.fused, flat, vocab, s.ignore_index, None, name=name)
    ids = labels.target.view(inputs.ids.shape)
    if inputs.probs is not None:
        check_probabilities("probs", inputs.probs.masked_fill(ids == IGNORED, 0))
    return ids, sparse.anchors(ids, inputs.probs)


def _start(
    s: Settings, head: Head, ids: Tensor, anchor: Tensor, count: Tensor | None = None
) -> tuple[Run, Sparse]:
    run = Run(s.head, head, saved_labels(s.head.fused, anchor, s.head.sorts), count)
    classes = Classes(s.scale, s.cap)
    return run, Sparse(implementation(s.head.fused), run.objective(classes), classes, ids, run.tokens)


class _PrecomputedLoss(Precomputing[_Precomputed]):
    def forward(self, s: Settings, inputs: Inputs) -> _Precomputed:
        assert inputs.probs is not None
        ids, anchor = _checked(s, inputs)
        run, objective = _start(s, inputs.head, ids, anchor)
        probs = inputs.probs.to(compute_dtype(inputs.head.hidden.dtype))
        d = -probs / run.tokens.labels.counted.clamp(min=1) if s.reduction == "mean" else -probs

        def terms_of(stats: SparseStatistics, rows: slice | Tensor) -> SparseTerms:
            return objective.kernels.chain(stats, ids[rows], anchor[rows], d[rows], objective.classes)

        stats, early = run.precompute(objective, terms_of, s.early)
        log_q = sparse.logprobs(run.tokens.spread_all(stats), ids, anchor)
        return _Precomputed(sparse.soft_loss(log_q, probs, ids != IGNORED, s.reduction), early)

    def fake_forward(self, s: Settings, inputs: Inputs) -> _Precomputed:
        x = inputs.head.hidden
        return _Precomputed(
            x.new_empty((), dtype=compute_dtype(x.dtype)), fake_gradients(inputs.head, s.early)
        )


class _RecomputedLogProbs(Op[Settings, Inputs, _LogProbs, _Saved]):
    saves_on_host = True  # the count of tokens
    reuses_buffers = True

    def forward(self, s: Settings, inputs: Inputs) -> _LogProbs:
        ids, anchor = _checked(s, inputs)
        run, objective = _start(s, inputs.head, ids, anchor)
        stats = run.statistics(objective)
        return _LogProbs(sparse.logprobs(stats, ids, anchor), ids, anchor, run.count_to_save(), stats)

    def save(self, inputs: Inputs, outputs: _LogProbs) -> _Saved:
        return _Saved(inputs.head, *outputs[1:])

    def backward(self, s: Settings, needs: Flags, saved: _Saved, grad: _LogProbs) -> Tensors:
        ids = saved.ids.contiguous()
        run, objective = _start(s, saved.head, ids, saved.anchor, saved.n_counted)
        terms = objective.kernels.chain(saved.stats, ids, saved.anchor, grad.logprobs, objective.classes)
        return run.gradients(objective, terms, Needs(*needs.head))

    def fake_forward(self, s: Settings, inputs: Inputs) -> _LogProbs:
        ids = inputs.ids
        wide = compute_dtype(inputs.head.hidden.dtype)
        logprobs, u_ids = (ids.new_empty(ids.shape, dtype=wide) for _ in range(2))
        stats = SparseStatistics._make([*(ids.new_empty(ids.shape[0], dtype=wide) for _ in range(3)), u_ids])
        count = torch.empty((), dtype=torch.int64, device="cpu")
        return _LogProbs(logprobs, ids.new_empty(ids.shape), ids.new_empty(ids.shape[0]), count, stats)

    def fake_backward(self, s: Settings, needs: Flags, saved: _Saved, grad: _LogProbs) -> Tensors:
        return fake_gradients(saved.head, needs.head)


PRECOMPUTED_SOFT_LOSS = _PrecomputedLoss(
    "linear_soft_cross_entropy", Settings, Inputs, _Precomputed, Gradients
)
SPARSE_LOGPROBS = _RecomputedLogProbs("linear_sparse_logprobs", Settings, Inputs, _LogProbs, _Saved)
