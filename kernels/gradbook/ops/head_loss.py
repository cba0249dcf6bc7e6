"""The fused head's loss under each schedule, bound to autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.backends import twin
from gradbook.ops.binding import Op, Tensors, graph_is_retained
from gradbook.ops.head import HeadSettings, Run, fake_gradients
from gradbook.ops.loss_checks import checked_labels, saved_labels
from gradbook.ops.loss_outputs import NO_REPORT, PUBLIC, fake_outputs, public_outputs
from gradbook_reference import token_stats
from gradbook_reference.labels import Labels
from gradbook_reference.loss import Loss, Options
from gradbook_reference.precision import compute_dtype
from gradbook_reference.scaling import scaled
from gradbook_reference.schedules import Head
from gradbook_reference.statistics import Classes, Statistics

_INPUTS = ("hidden", "weight", "bias", "target", "class_weights", "token_weights")
_CONSTANTS = (None, None, None)  # the gradients of the last three


class Needs(NamedTuple):
    dx: bool = False
    dw: bool = False
    db: bool = False


class LossSettings(NamedTuple):
    head: HeadSettings
    options: Options
    early: Needs  # the gradients that forward is to make


def _begin(
    s: LossSettings, head: Head, labels: Labels, weights: Tensors, count: int | None
) -> tuple[Run, Loss]:
    dtype = compute_dtype(head.hidden.dtype)
    loss = twin("loss", s.head.fused).Loss(s.options, labels, head.weight.shape[0], dtype, *weights)
    return Run(s.head, head, labels, count), loss


def _start(s: LossSettings, inputs: Tensors) -> tuple[Run, Loss]:
    head, o = Head(*inputs[:3]), s.options
    vocab = head.weight.shape[0]
    labels = checked_labels(s.head.fused, inputs[3], vocab, o.ignore_index, o.excluded_class, s.head.sorts)
    return _begin(s, head, labels, inputs[4:], None)


def _resume(s: LossSettings, saved: Tensors, count: int) -> tuple[Run, Loss]:
    """`saved` is laid out as the inputs are, with the checked labels."""
    labels = saved_labels(s.head.fused, saved[3], s.head.sorts)
    return _begin(s, Head(*saved[:3]), labels, saved[4:6], count)


class RecomputedLoss(Op):
    """Forward keeps each token's statistics. Backward makes the logits again."""

    name = "linear_cross_entropy_recompute"
    saves_on_host = True  # the count of tokens
    reuses_buffers = True
    inputs = _INPUTS
    settings = LossSettings

    def forward(self, s: LossSettings, *inputs: Any) -> Tensors:
        run, loss = _start(s, inputs)
        stats = run.statistics(loss.classes, s.options.wanted)
        return *public_outputs(loss, stats), loss.target, run.count_to_save(), *stats

    def saved(self, s: LossSettings, inputs: Tensors, outputs: Tensors) -> Tensors:
        return *inputs[:3], outputs[PUBLIC], *inputs[4:], *outputs[PUBLIC + 1 :]

    def backward(self, s: LossSettings, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        run, loss = _resume(s, saved, int(saved[6]))
        return *run.gradients(loss.classes, loss.terms(Statistics(*saved[7:]), grads[0]), needs), *_CONSTANTS

    def fake_forward(self, s: LossSettings, *inputs: Any) -> Tensors:
        target = inputs[3]
        public, stats = fake_outputs(s.options, inputs[0], target)
        return *public, target.new_empty(target.shape), target.new_empty((), device="cpu"), *stats

    def fake_backward(
        self, s: LossSettings, needs: Sequence[bool], saved: Tensors, grads: Tensors
    ) -> Tensors:
        return *fake_gradients(saved[:3], needs[:3]), *_CONSTANTS


class _PrecomputedLoss(Op):
    """Forward makes the gradients, for an upstream gradient of 1, and saves them. Backward scales them."""

    name = "linear_cross_entropy_precompute"
    reuses_buffers = True
    inputs = _INPUTS
    settings = LossSettings

    def forward(self, s: LossSettings, *inputs: Any) -> Tensors:
        run, loss = _start(s, inputs)
        stats, gradients = run.precompute(loss, s.options.wanted, s.early)
        report = loss.report(run.tokens.spread_all(stats)) if s.options.return_stats else NO_REPORT
        return loss.value(stats, run.tokens.index()), *report, *gradients

    def fake_forward(self, s: LossSettings, *inputs: Any) -> Tensors:
        return *fake_outputs(s.options, inputs[0], inputs[3])[0], *fake_gradients(inputs[:3], s.early)

    def saved(self, s: LossSettings, inputs: Tensors, outputs: Tensors) -> Tensors:
        return outputs[-3:]

    def traced_backward(self, ctx: Any, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        return *(None if x is None else scaled(x, grads[0]).to(x.dtype) for x in saved), *_CONSTANTS

    def eager_backward(self, ctx: Any, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        """A scaled copy would double dW's memory, so a graph's last backward scales the saved tensors."""
        scale, copy = twin("scaling", ctx.settings.head.fused).scale_in_place, graph_is_retained()

        def finish(x: Tensor) -> Tensor:
            return scale(x.clone(memory_format=torch.contiguous_format) if copy else x.contiguous(), grads[0])

        return *(None if x is None else finish(x) for x in saved), *_CONSTANTS


class _LossWithStats(_PrecomputedLoss):
    """The precomputed loss, with the fields of `TokenStats` in place of its report."""

    name = "linear_loss_with_stats"

    def forward(self, s: LossSettings, *inputs: Any) -> Tensors:
        run, loss = _start(s, inputs)
        stats, gradients = run.precompute(loss, token_stats.WANTED, s.early)
        values = token_stats.values(run.tokens.spread_all(stats), loss.target, loss.classes, len(inputs[1]))
        return loss.value(stats._replace(total=None), run.tokens.index()), *values, *gradients

    def fake_forward(self, s: LossSettings, *inputs: Any) -> Tensors:
        values = token_stats.values(Statistics.empty(inputs[0], token_stats.WANTED), inputs[3], Classes(), 1)
        return values[0].new_empty(()), *values, *fake_gradients(inputs[:3], s.early)


LOSS_WITH_STATS = _LossWithStats()
RECOMPUTED_LOSS = RecomputedLoss()
PRECOMPUTED_LOSS = _PrecomputedLoss()
