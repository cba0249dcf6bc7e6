"""The weight sharded by vocabulary: the recompute schedule, in which each rank has some of the blocks."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from gradbook.backends import implementation
from gradbook.head.loops import Head, Needs
from gradbook.ops.core.binding import Flags, Tensors
from gradbook.ops.core.checks import check_choice, check_integer
from gradbook.ops.head.loss import Inputs, RecomputedLoss, Saved
from gradbook.ops.head.run import HeadSettings, Run, check_head, check_settings, fake_gradients, problem
from gradbook.ops.losses.checks import (
    Weights,
    check_options,
    check_target,
    check_weights,
    checked_labels,
    saved_labels,
)
from gradbook.ops.losses.outputs import LossOutputs, loss_outputs, result
from gradbook.parallel.ranks import add_up, gather, gather_sizes
from gradbook.parallel.style import LossStyle, Spread
from gradbook_reference import planner
from gradbook_reference.labels import Labels
from gradbook_reference.loss import Loss, Options
from gradbook_reference.precision import compute_dtype
from gradbook_reference.statistics import Classes, Statistics, merge


class VocabParallelLoss(LossStyle):
    r"""Shards the weight and bias of a `LinearCrossEntropyLoss` by vocabulary, and never gathers logits.

    Every rank $r$ scores all tokens against its own classes. The ranks exchange a few numbers for each token,
    among them a shift $m_r$ and a sum of exponentials $s_r$, and merge them by the online-logsumexp rule:

    $$
    m = \max_r m_r, \qquad s = \sum_r s_r\, e^{m_r - m}
    $$

    Every rank gets the same results, as plain tensors, and must call `backward`. The gradients are those of
    one process with the whole weight, each placed like its input; dX is summed over the ranks before it is
    rounded. A DTensor is redistributed if it needs to be. A plain `weight` or `bias` is this rank's rows, of
    any number, and the ranks' rows follow each other in order. Any other plain tensor is whole, and the same
    on every rank. Labels and `excluded_class` count from the start of the whole vocabulary.

    Args:
        vocab_size: If given, each call checks that the ranks' rows add up to it. Without it, a plain weight
            that is the same on every rank is refused, since it may be the whole weight.

    Raises:
        TypeError: if it is applied to another kind of module.
        ValueError: from a call, for `schedule="precompute"`, rows that do not add up to `vocab_size` or
            that need it, or a DTensor on another mesh; and as in `linear_cross_entropy`.
        RuntimeError: if the ranks' targets differ, or a DTensor's shards do not have the sizes that its shape
            implies. On a GPU these trip a device-side assert.

    Examples:
        >>> from gradbook.parallel import VocabParallelLoss
        >>> from torch.distributed.tensor.parallel import parallelize_module
        >>> def sharded_loss(mesh):
        ...     return parallelize_module(gb.nn.LinearCrossEntropyLoss(), mesh, VocabParallelLoss())
    """

    def __init__(self, *, vocab_size: int | None = None) -> None:
        super().__init__()
        if vocab_size is not None:
            vocab_size = check_integer("VocabParallelLoss", "vocab_size", vocab_size)
        self.vocab_size = vocab_size

    def __repr__(self) -> str:
        return f"VocabParallelLoss(vocab_size={self.vocab_size})"

    def _loss(self, on: Spread, hidden: Any, weight: Any, target: Any, bias: Any, **options: Any) -> Any:
        op = on.op
        if options["schedule"] == "precompute":
            raise ValueError(f"{op}: schedule is 'precompute', but no rank knows a row's sum that early")
        check_choice(op, "schedule", options["schedule"], ("auto", "recompute"))
        hidden, target = on.local("hidden", hidden, Replicate()), on.local("target", target, Replicate())
        token_weights = on.local("token_weights", options["token_weights"], Replicate())
        rows, bias = on.local("weight", weight, Shard(0)), on.local("bias", bias, Shard(0))
        head = check_head(op, hidden, rows, bias, is_shard=True)
        labels = check_target(op, target, "hidden", hidden)

        widths = _widths(on, weight, rows)
        vocab = sum(widths)
        if vocab == 0 or (self.vocab_size is not None and vocab != self.vocab_size):
            needs = "more than 0" if self.vocab_size is None else f"vocab_size, {self.vocab_size}"
            raise ValueError(f"{op}: the ranks hold {widths} rows of weight, but they must add up to {needs}")
        weights = check_weights(op, options["class_weights"], token_weights, target, vocab)
        given = check_options(op, Options(*[options[name] for name in Options._fields]), vocab)
        choices = options["workspace_bytes"], options["skip_ignored"], options["path"]
        s = check_settings(op, head, given, *choices, options["accumulate_fp32"])
        planner.choose(problem(s, head, len(labels), False), s.workspace_bytes, "recompute")
        is_even = on.ranks > 1 and len(set(widths)) == 1
        if self.vocab_size is None and is_even and not isinstance(weight, DTensor) and _is_copied(on, rows):
            raise ValueError(
                f"{op}: every rank has the same weight, but a plain weight is that rank's own rows; shard "
                f"it, or pass vocab_size={vocab} if these are shards"
            )
        share = _Share(on.group, on.ranks, sum(widths[: on.rank]), vocab)
        outputs = _SHARDED_LOSS(_Settings(s, given, share), Inputs(head, labels, weights))
        return result(outputs.loss, outputs.report, given, target.shape)


def _widths(on: Spread, weight: Tensor, rows: Tensor) -> list[int]:
    """How many classes each rank has. A DTensor's shape says so without waiting for the GPU."""
    found = gather_sizes([len(rows)], rows, on.group, on.ranks)[:, 0]
    if not isinstance(weight, DTensor):
        return found.tolist()
    vocab = weight.shape[0]
    most = (vocab + on.ranks - 1) // on.ranks
    implied = (vocab - most * torch.arange(on.ranks, device=found.device)).clamp(0, most)
    torch._assert_async(
        (found == implied).all(),
        "VocabParallelLoss: the shards of weight must have the sizes that torch.chunk gives; "
        "pass `shape` to DTensor.from_local, or pass each rank's rows as a plain tensor",
    )
    return [min(max(vocab - most * rank, 0), most) for rank in range(on.ranks)]


def _is_copied(on: Spread, rows: Tensor) -> bool:
    """Whether the ranks' first and last rows agree. Shards that start as one constant do not count."""
    ends = gather(torch.stack([rows[0], rows[-1]]).detach(), on.group, on.ranks)
    return bool((ends == ends[0]).all() & (ends != ends[0, 0, 0]).any())


class _Share(NamedTuple):
    group: str
    ranks: int
    first: int  # the class in this rank's first row
    vocab: int  # of all ranks together


class _Settings(NamedTuple):
    head: HeadSettings
    options: Options
    share: _Share


class _ShardedLoss(RecomputedLoss):
    """The recompute schedule, with one message in each pass."""

    def forward(self, s: Any, inputs: Inputs) -> LossOutputs:
        head, choices = inputs.head, (s.options.ignore_index, s.options.excluded_class, s.head.sorts)
        labels = checked_labels(s.head.fused, inputs.target, s.share.vocab, *choices)
        loss, classes = _loss(s, head, labels, inputs.weights)
        if len(head.weight):
            run = Run(s.head, head, labels)
            stats, count = run.statistics(run.objective(classes, s.options.wanted)), run.count_to_save()
        else:
            stats, count = _of_no_class(head.hidden, s.options), torch.tensor(0, device="cpu")
        return loss_outputs(loss, functools.reduce(merge, _exchange(stats, labels.target, s.share)), count)

    def backward(self, s: Any, needs: Flags, saved: Saved, grad: LossOutputs) -> Tensors:
        head, needs = saved.head, Needs(*needs.head)
        labels = saved_labels(s.head.fused, saved.target, s.head.sorts)
        loss, classes = _loss(s, head, labels, saved.weights)
        if len(head.weight):
            terms = loss.terms(saved.stats, grad.loss)
            run = Run(s.head, head, labels, saved.n_counted)
            dx, dw, db = run.gradients(run.objective(classes), terms, needs, wide_dx=True)
        else:
            dx = head.hidden.new_zeros(head.hidden.shape, dtype=loss.dtype) if needs.dx else None
            _, dw, db = fake_gradients(head, needs._replace(dx=False))  # they have no elements
        if dx is not None:  # the ranks' terms cancel on a confident row, so none may be rounded first
            dx = add_up(dx, s.share.group).to(head.hidden.dtype)
        return dx, dw, db


_SHARDED_LOSS = _ShardedLoss("linear_cross_entropy_vocab_parallel", _Settings, Inputs, LossOutputs, Saved)


def _loss(s: _Settings, head: Head, labels: Labels, weights: Weights) -> tuple[Loss, Classes]:
    """The loss over the whole vocabulary, and this rank's classes."""
    dtype = compute_dtype(head.hidden.dtype)
    loss = implementation(s.head.fused).Loss(s.options, labels, s.share.vocab, dtype, *weights)
    return loss, loss.classes.block(slice(s.share.first, s.share.first + len(head.weight)))


def _of_no_class(hidden: Tensor, options: Options) -> Statistics:
    """The identity of `merge`: sums of 0, and maxima of −∞."""
    stats = Statistics.empty(hidden, options.wanted)
    for name, x in stats._asdict().items():
        if x is not None:
            x.fill_(-torch.inf if name in ("top", "u_target", "best", "z_excluded") else 0)
    return stats


def _exchange(stats: Statistics, labels: Tensor, share: _Share) -> list[Statistics]:
    """Every rank's statistics, in one message. float64 holds a class index exactly."""
    message = torch.stack([x.double() for x in (labels, *stats) if x is not None])
    messages = gather(message, share.group, share.ranks)
    torch._assert_async(
        (messages[:, 0] == message[0]).all(),
        "VocabParallelLoss: target differs between ranks, but every rank must be given the same tokens",
    )
    return [
        Statistics._make([None if x is None else next(rows).to(x.dtype, copy=True) for x in stats])
        for rows in (iter(received[1:]) for received in messages)
    ]
