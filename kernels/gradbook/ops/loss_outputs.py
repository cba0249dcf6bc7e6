"""How a loss op lays out its outputs: the loss, the report, then what backward needs."""

import torch
from torch import Tensor

from gradbook.ops.binding import Tensors
from gradbook_reference.labels import Labels
from gradbook_reference.loss import Loss, LossStats, Options
from gradbook_reference.precision import compute_dtype
from gradbook_reference.statistics import Statistics

PUBLIC = 1 + len(LossStats._fields)  # how many outputs are the caller's
NO_REPORT = (None,) * (PUBLIC - 1)


def public_outputs(loss: Loss, stats: Statistics) -> Tensors:
    """The loss, and the fields of its report or None for each."""
    return loss.value(stats), *(loss.report(stats) if loss.options.return_stats else NO_REPORT)


def fake_outputs(options: Options, rows: Tensor, target: Tensor) -> tuple[Tensors, Statistics]:
    """`public_outputs` and the statistics, in shape alone."""
    stats = Statistics.empty(rows, options.wanted)
    labels = Labels(target, target.new_empty(()), target.new_empty((), dtype=torch.bool))
    return public_outputs(Loss(options, labels, 1, compute_dtype(rows.dtype)), stats), stats


def result(outputs: Tensors, options: Options, shape: torch.Size) -> Tensor | tuple[Tensor, LossStats]:
    """What the public function returns. Per-token results take the target's `shape`."""
    loss = outputs[0].view(shape) if options.reduction == "none" else outputs[0]
    if not options.return_stats:
        return loss
    cross_entropy, logsumexp, argmax, z_loss, count = outputs[1:PUBLIC]
    return loss, LossStats(
        cross_entropy.view(shape), logsumexp.view(shape), argmax.view(shape), z_loss, count
    )
