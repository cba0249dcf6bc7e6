"""What the loss ops return: the loss, its report, and what backward needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.labels import Labels
from gradbook_reference.loss import Loss, LossStats, Options
from gradbook_reference.precision import compute_dtype
from gradbook_reference.statistics import Statistics

NO_REPORT = LossStats._make([None] * len(LossStats._fields))


class LossOutputs(NamedTuple):
    loss: Tensor
    report: LossStats
    target: Tensor  # the checked labels
    stats: Statistics
    n_counted: Tensor | None  # how many tokens count; the head keeps it on the host


def loss_outputs(loss: Loss, stats: Statistics, n_counted: Tensor | None = None) -> LossOutputs:
    value = loss.value(stats)
    report = loss.report(stats) if loss.options.return_stats else NO_REPORT
    if stats.mass is not None:  # only a merge needs it, so it is not saved
        stats = stats._replace(mass=None)
    return LossOutputs(value, report, loss.target, stats, n_counted)


def fake_outputs(
    options: Options, rows: Tensor, target: Tensor, n_counted: Tensor | None = None
) -> LossOutputs:
    """Empty tensors like those of `loss_outputs`, for the compiler."""
    labels = Labels(
        target.new_empty(target.shape), target.new_empty(()), target.new_empty((), dtype=torch.bool)
    )
    loss = Loss(options, labels, 1, compute_dtype(rows.dtype))
    return loss_outputs(loss, Statistics.empty(rows, options.wanted), n_counted)


def result(
    loss: Tensor, report: LossStats, options: Options, shape: torch.Size
) -> Tensor | tuple[Tensor, LossStats]:
    """What the public function returns. Per-token results take the target's `shape`."""
    loss = loss.view(shape) if options.reduction == "none" else loss
    if not options.return_stats:
        return loss
    cross_entropy, logsumexp, argmax, z_loss, count = report
    return loss, LossStats(
        cross_entropy.view(shape), logsumexp.view(shape), argmax.view(shape), z_loss, count
    )
