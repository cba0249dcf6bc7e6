"""The fused head's loss under each schedule, bound to autograd."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.head.loops import Head, Needs
from gradbook.ops.core.binding import Flags, Op, Outputs, Tensors, graph_is_retained
from gradbook.ops.head.low_rank import LowRankRun
from gradbook.ops.head.run import HeadSettings, Run, fake_gradients
from gradbook.ops.losses.checks import Weights, checked_labels, saved_labels
from gradbook.ops.losses.outputs import NO_REPORT, LossOutputs, fake_outputs, loss_outputs
from gradbook_reference import linear_cross_entropy as reference
from gradbook_reference import token_stats
from gradbook_reference.labels import Labels
from gradbook_reference.linear_cross_entropy import Gradients
from gradbook_reference.loss import Loss, LossStats, Options
from gradbook_reference.precision import compute_dtype
from gradbook_reference.statistics import Classes, Statistics, Wanted
from gradbook_reference.token_stats import TokenStats


class LossSettings(NamedTuple):
    head: HeadSettings
    options: Options
    early: Needs  # the gradients that forward is to make
    frozen_hidden: bool = False  # beside a low-rank term, only that term's input needs a gradient


class Inputs(NamedTuple):
    head: Head
    target: Tensor
    weights: Weights
    frozen: Tensor | None = None  # W, if the head is that of a low-rank term beside it


class Saved(NamedTuple):
    """What the recompute schedule keeps."""

    head: Head
    target: Tensor  # the checked labels
    weights: Weights
    n_counted: Tensor | None
    stats: Statistics
    frozen: Tensor | None


class Precomputed(NamedTuple):
    loss: Tensor
    report: LossStats
    early: Gradients


class PrecomputedWithStats(NamedTuple):
    loss: Tensor
    report: TokenStats
    early: Gradients


def _loss(s: LossSettings, head: Head, labels: Labels, weights: Weights) -> Loss:
    vocab = head.weight.shape[0]
    dtype = compute_dtype(head.hidden.dtype)
    return implementation(s.head.fused).Loss(s.options, labels, vocab, dtype, *weights)


def _run(
    s: LossSettings, head: Head, frozen: Tensor | None, labels: Labels, count: Tensor | None = None
) -> Run:
    if frozen is None:
        return Run(s.head, head, labels, count)
    return LowRankRun(s.head, head, frozen, labels, count, s.frozen_hidden)


def _start(s: LossSettings, inputs: Inputs) -> tuple[Loss, Run]:
    head, target, weights, frozen = inputs
    o = s.options
    vocab = head.weight.shape[0]
    labels = checked_labels(s.head.fused, target, vocab, o.ignore_index, o.excluded_class, s.head.sorts)
    return _loss(s, head, labels, weights), _run(s, head, frozen, labels)


def _precompute(s: LossSettings, inputs: Inputs, wanted: Wanted) -> tuple[Loss, Run, Statistics, Gradients]:
    loss, run = _start(s, inputs)
    objective = run.objective(loss.classes, wanted)
    return loss, run, *run.precompute(objective, lambda stats, rows: loss.terms(stats, None, rows), s.early)


class Recomputing(Op[Any, Inputs, Outputs, Saved]):
    """Forward keeps each token's statistics. Backward makes the logits again."""

    saves_on_host = True  # the count of tokens
    reuses_buffers = True

    def save(self, inputs: Inputs, outputs: Any) -> Saved:
        return Saved(
            inputs.head, outputs.target, inputs.weights, outputs.n_counted, outputs.stats, inputs.frozen
        )

    def fake_backward(self, s: Any, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        return fake_gradients(saved.head, needs.head)


class RecomputedLoss(Recomputing[LossOutputs]):
    def forward(self, s: LossSettings, inputs: Inputs) -> LossOutputs:
        loss, run = _start(s, inputs)
        stats = run.statistics(run.objective(loss.classes, s.options.wanted))
        return loss_outputs(loss, stats, run.count_to_save())

    def backward(self, s: LossSettings, needs: Flags, saved: Saved, grad: LossOutputs) -> Tensors:
        labels = saved_labels(s.head.fused, saved.target, s.head.sorts)
        loss = _loss(s, saved.head, labels, saved.weights)
        run = _run(s, saved.head, saved.frozen, labels, saved.n_counted)
        terms = loss.terms(saved.stats, grad.loss)
        return run.gradients(run.objective(loss.classes), terms, Needs(*needs.head))

    def fake_forward(self, s: LossSettings, inputs: Inputs) -> LossOutputs:
        n_counted = inputs.target.new_empty((), device="cpu")
        return fake_outputs(s.options, inputs.head.hidden, inputs.target, n_counted)


class Precomputing(Op[Any, Any, Outputs, Gradients]):
    """Forward makes the gradients, for an upstream gradient of 1, and saves them. Backward scales them."""

    reuses_buffers = True
    attached = len(Gradients._fields)

    def save(self, inputs: Any, outputs: Any) -> Gradients:
        return outputs.early

    def traced_backward(self, s: LossSettings, needs: Flags, saved: Gradients, grad: Any) -> Tensors:
        return reference.backward(grad.loss, saved)

    def eager_backward(self, s: LossSettings, needs: Flags, saved: Gradients, grad: Any) -> Tensors:
        """A scaled copy would double dW's memory, so a graph's last backward scales the saved tensors."""
        scale = implementation(s.head.fused).scaling.scale_in_place
        copy = graph_is_retained()
        own = partial(Tensor.clone, memory_format=torch.contiguous_format) if copy else Tensor.contiguous
        return [None if x is None else scale(own(x.detach()), grad.loss) for x in saved]


class _PrecomputedLoss(Precomputing[Precomputed]):
    def forward(self, s: LossSettings, inputs: Inputs) -> Precomputed:
        loss, run, stats, early = _precompute(s, inputs, s.options.wanted)
        report = loss.report(run.tokens.spread_all(stats)) if s.options.return_stats else NO_REPORT
        return Precomputed(loss.value(stats, run.tokens.index()), report, early)

    def fake_forward(self, s: LossSettings, inputs: Inputs) -> Precomputed:
        outputs = fake_outputs(s.options, inputs.head.hidden, inputs.target)
        return Precomputed(outputs.loss, outputs.report, fake_gradients(inputs.head, s.early))


class _LossWithStats(Precomputing[PrecomputedWithStats]):
    def forward(self, s: LossSettings, inputs: Inputs) -> PrecomputedWithStats:
        loss, run, stats, early = _precompute(s, inputs, token_stats.WANTED)
        vocab = len(inputs.head.weight)
        report = token_stats.values(run.tokens.spread_all(stats), loss.target, loss.classes, vocab)
        return PrecomputedWithStats(loss.value(stats, run.tokens.index()), report, early)

    def fake_forward(self, s: LossSettings, inputs: Inputs) -> PrecomputedWithStats:
        stats = Statistics.empty(inputs.head.hidden, token_stats.WANTED)
        report = token_stats.values(stats, inputs.target, Classes(), 1)
        return PrecomputedWithStats(stats.top.new_empty(()), report, fake_gradients(inputs.head, s.early))


RECOMPUTED_LOSS = RecomputedLoss("linear_cross_entropy_recompute", LossSettings, Inputs, LossOutputs, Saved)
PRECOMPUTED_LOSS = _PrecomputedLoss(
    "linear_cross_entropy_precompute", LossSettings, Inputs, Precomputed, Gradients
)
LOSS_WITH_STATS = _LossWithStats(
    "linear_loss_with_stats", LossSettings, Inputs, PrecomputedWithStats, Gradients
)
