"""A divergence from a teacher's head under each schedule, bound to autograd.

A given workspace is shared between the loop, for G, and the objective, for both models' logits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.head import divergence
from gradbook.head.divergence import Divergence
from gradbook.head.loops import Head, Needs, Piece
from gradbook.ops.core.autocast import no_autocast
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.head.loss import Precomputing
from gradbook.ops.head.run import HeadSettings, Run, fake_gradients, logits_dtype, problem
from gradbook.ops.losses.checks import saved_labels
from gradbook_reference.divergence import Statistics
from gradbook_reference.linear_cross_entropy import Gradients
from gradbook_reference.planner import costs
from gradbook_reference.precision import compute_dtype
from gradbook_reference.statistics import IGNORED


class Settings(NamedTuple):
    head: HeadSettings
    options: divergence.Options
    reduction: str
    early: Needs  # the gradients that forward is to make, if it precomputes


class Inputs(NamedTuple):
    head: Head
    teacher_hidden: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    mask: Tensor | None


class _Precomputed(NamedTuple):
    loss: Tensor
    entropy: Tensor
    early: Gradients


class _Recomputed(NamedTuple):
    loss: Tensor
    entropy: Tensor
    n_counted: Tensor
    stats: Statistics


class _Saved(NamedTuple):
    head: Head
    teacher: Head
    mask: Tensor | None
    n_counted: Tensor
    stats: Statistics


def share_of(s: HeadSettings, head: Head) -> HeadSettings:
    """The settings for the loop. It gets more than half the workspace if that lets it precompute."""
    if s.workspace_bytes is None:
        return s
    sizes = costs(problem(s, head, head.hidden.shape[0], True))
    half = s.workspace_bytes // 2
    needed = sizes.least_chunk * sizes.token_bytes
    spare = s.workspace_bytes - divergence.TILE * divergence.token_bytes(
        head.weight.shape[0], head.hidden.dtype
    )
    return s._replace(workspace_bytes=needed if half < needed <= spare else half)


def least_workspace(s: HeadSettings, head: Head) -> int:
    """Room for one token's logits, and for the narrowest block of G."""
    block = costs(problem(s, head, head.hidden.shape[0], False)).narrowest_block_bytes
    return 2 * max(block, divergence.token_bytes(head.weight.shape[0], head.hidden.dtype))


class _Pass:
    """A `Run` over the tokens that count, and what turns their divergences into the loss."""

    def __init__(
        self, s: Settings, head: Head, teacher: Head, mask: Tensor | None, count: Tensor | None = None
    ) -> None:
        self.s = s
        self.teacher = teacher
        x = head.hidden
        self.counted = x.new_ones(len(x), dtype=torch.bool) if mask is None else mask
        labels = saved_labels(s.head.fused, torch.where(self.counted, 0, IGNORED), s.head.sorts)
        self.run = Run(share_of(s.head, head), head, labels, count)
        self.divisor = labels.counted.clamp(min=1) if s.reduction == "mean" else labels.counted.new_ones(())
        self.divisor = self.divisor.to(compute_dtype(x.dtype))

    def objective(self, upstream: Tensor | None = None, alone: bool = False) -> Divergence:
        """This pass's objective. With `alone`, it gets the whole workspace."""
        s = self.s.head
        head = self.run.head
        if s.workspace_bytes is not None:
            room = s.workspace_bytes - (0 if alone else self.run.s.workspace_bytes or 0)
        else:
            tokens = divergence.TOKENS // (4 if not s.fused and head.hidden.is_cpu else 1)
            room = tokens * divergence.token_bytes(len(head.weight), head.hidden.dtype)
        code = implementation(s.fused)
        dtype = logits_dtype(s, head)
        return Divergence(code, dtype, self.s.options, self.teacher, self.run.tokens, room, upstream)

    def results(self, stats: Statistics) -> tuple[Tensor, Tensor]:
        """The loss and each token's entropy, from every token's statistics."""
        loss = stats.divergence.where(self.counted, 0)
        entropy = stats.entropy.where(self.counted, 0)
        return loss if self.s.reduction == "none" else loss.sum() / self.divisor, entropy


def _teacher(inputs: Inputs) -> Head:
    return Head(inputs.teacher_hidden, inputs.teacher_weight, inputs.teacher_bias)


def _per_token(head: Head) -> Tensor:
    return head.hidden.new_empty(head.hidden.shape[0], dtype=compute_dtype(head.hidden.dtype))


class _PrecomputedDivergence(Precomputing[_Precomputed]):
    def forward(self, s: Settings, inputs: Inputs) -> _Precomputed:
        this = _Pass(s, inputs.head, _teacher(inputs), inputs.mask)
        stats, early = this.run.precompute(this.objective(1 / this.divisor), lambda stats, _: stats, s.early)
        return _Precomputed(*this.results(this.run.tokens.spread_all(stats)), early)

    def fake_forward(self, s: Settings, inputs: Inputs) -> _Precomputed:
        entropy = _per_token(inputs.head)
        return _Precomputed(entropy.new_empty(()), entropy, fake_gradients(inputs.head, s.early))


class _RecomputedDivergence(Op[Settings, Inputs, _Recomputed, _Saved]):
    """Forward takes whole rows, as JSD must. Backward makes both logits again, by blocks of classes."""

    saves_on_host = True  # the count of tokens
    reuses_buffers = True

    def forward(self, s: Settings, inputs: Inputs) -> _Recomputed:
        this = _Pass(s, inputs.head, _teacher(inputs), inputs.mask)
        hidden, weight, bias = inputs.head
        tokens = this.run.tokens
        x, target = tokens.take(hidden)
        with no_autocast(x):
            stats = this.objective(alone=True).start(Piece(Head(x, weight, bias), target), None, None)
        stats = tokens.spread_all(stats)
        return _Recomputed(*this.results(stats), this.run.count_to_save(), stats)

    def save(self, inputs: Inputs, outputs: _Recomputed) -> _Saved:
        return _Saved(inputs.head, _teacher(inputs), inputs.mask, outputs.n_counted, outputs.stats)

    def backward(self, s: Settings, needs: Flags, saved: _Saved, grad: _Recomputed) -> Tensors:
        this = _Pass(s, saved.head, saved.teacher, saved.mask, saved.n_counted)
        terms = saved.stats._replace(upstream=torch.where(this.counted, grad.loss / this.divisor, 0))
        return this.run.gradients(this.objective(), terms, Needs(*needs.head))

    def fake_forward(self, s: Settings, inputs: Inputs) -> _Recomputed:
        loss, entropy, *stats = [_per_token(inputs.head) for _ in range(len(Statistics._fields) + 1)]
        loss = loss if s.reduction == "none" else loss.new_empty(())
        count = loss.new_empty((), dtype=torch.int64, device="cpu")
        return _Recomputed(loss, entropy, count, Statistics(*stats))

    def fake_backward(self, s: Settings, needs: Flags, saved: _Saved, grad: _Recomputed) -> Tensors:
        return fake_gradients(saved.head, needs.head)


PRECOMPUTED_DIVERGENCE = _PrecomputedDivergence(
    "linear_divergence_precompute", Settings, Inputs, _Precomputed, Gradients
)
RECOMPUTED_DIVERGENCE = _RecomputedDivergence(
    "linear_divergence_recompute", Settings, Inputs, _Recomputed, _Saved
)
