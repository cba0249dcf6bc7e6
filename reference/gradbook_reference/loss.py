"""The loss family, as arithmetic on each token's statistics: its value, and its slopes by hand.

    loss = t · [ −(1 − ε) · w[y] · logprob  +  ε/V · Σ w[j] · (lse − u[j])  +  λ · lse² ]

with token weight t, class weights w, smoothing ε over the V classes that are not excluded, and z-loss λ.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.labels import Labels
from gradbook_reference.statistics import IGNORED, Classes, Slopes, Statistics, Terms, Wanted, chain, peak

EVERY_TOKEN = slice(None)


class Options(NamedTuple):
    """The loss options that are not tensors."""

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    excluded_class: int | None = None
    l2warp: float = 0.0
    return_stats: bool = False

    @property
    def wanted(self) -> Wanted:
        return Wanted(
            gaps=self.label_smoothing != 0,
            argmax=self.return_stats or self.l2warp != 0,
            z_excluded=self.l2warp != 0 and self.excluded_class is not None,
        )


_DEFAULTS = tuple(Options._field_defaults.items())


def unsupported(options: Options, supported: tuple[str, ...]) -> str | None:
    """The first option that is in use but not in `supported`. Fast code takes no call that has one."""
    for (name, default), value in zip(_DEFAULTS, options, strict=True):
        if name not in supported and (value is not None if default is None else value != default):
            return name
    return None


class LossStats(NamedTuple):
    """What `return_stats=True` returns beside the loss. Nothing here carries a gradient.

    Attributes:
        cross_entropy: Each token's plain cross-entropy, unweighted and unsmoothed; 0 where ignored.
        logsumexp: Each token's logsumexp; 0 where ignored.
        argmax: Each token's most likely class, as int64; -1 where ignored.
        z_loss: The mean of logsumexp² over the counted tokens.
        count: The number of counted tokens, as int64.
    """

    cross_entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor
    z_loss: Tensor
    count: Tensor  # type: ignore[assignment]  # it hides tuple.count


class Loss:
    """One batch's loss."""

    def __init__(
        self,
        options: Options,
        labels: Labels,
        vocab: int,
        dtype: torch.dtype,
        class_weights: Tensor | None = None,
        token_weights: Tensor | None = None,
    ) -> None:
        self.options, self.target, self.dtype = options, labels.target, dtype
        self.t = None if token_weights is None else token_weights.to(dtype)
        w = None if class_weights is None else class_weights.to(dtype).contiguous()
        self.w_y = None if w is None else torch.where(self.counted, w[self.target], 0)
        excluded = options.excluded_class
        self.classes = Classes(options.logit_scale, options.softcap, excluded=excluded, weights=w)
        allowed = vocab - (excluded is not None)
        self.share = options.label_smoothing / max(allowed, 1)  # ε/V
        self.mass: Tensor | int = allowed  # Σ w[j]
        if w is not None and self.share:
            self.mass = w.sum() if excluded is None else w[:excluded].sum() + w[excluded + 1 :].sum()
        self.counted_weight: Tensor | None = None  # what a mean divides by
        if options.reduction == "mean":
            self.counted_weight = labels.counted if self.w_y is None else self.w_y.sum()

    @cached_property
    def counted(self) -> Tensor:
        return self.target != IGNORED

    @cached_property
    def divisor(self) -> Tensor | None:
        """None but for a mean. If nothing counts it is ∞, which gives a loss of 0, with slopes of 0."""
        weight = self.counted_weight
        return None if weight is None else weight.to(self.dtype).masked_fill(weight == 0, math.inf)

    def value(self, stats: Statistics, rows: slice | Tensor = EVERY_TOKEN) -> Tensor:
        """The loss, reduced. `stats` are those of the tokens `rows`, which include all that count."""
        smoothing, z_loss = self.options.label_smoothing, self.options.z_loss
        loss = stats.log_sum - stats.gap  # (eq: loss)
        if self.w_y is not None:
            loss = loss * self.w_y[rows]  # (eq: family)
        if smoothing:
            if stats.gaps is not None:  # top is taken out of both terms, or large logits would cancel
                smooth = self.mass * stats.log_sum - stats.gaps  # (eq: family)
            else:
                assert stats.total is not None
                smooth = self.mass * stats.logsumexp - stats.total  # (eq: family)
            loss = (1 - smoothing) * loss + self.share * smooth  # (eq: family)
        if z_loss:
            loss = loss + z_loss * stats.logsumexp.square()  # (eq: family)
        if self.t is not None:
            loss = loss * self.t[rows]  # (eq: family)
        loss = torch.where(self.counted[rows], loss, 0)  # not multiplied: an ignored row may hold NaN
        if self.options.reduction == "none":
            return loss
        return loss.sum() if self.divisor is None else loss.sum() / self.divisor  # (eq: mean)

    def slopes(self, stats: Statistics, upstream: Tensor, rows: slice | Tensor = EVERY_TOKEN) -> Slopes:
        """dL/d(each statistic) for the tokens `rows`, whose statistics these are.

        `upstream` is the gradient of `value`: a scalar, or one number for each of those tokens.
        """
        smoothing, z_loss, l2warp = self.options.label_smoothing, self.options.z_loss, self.options.l2warp
        g = upstream if self.divisor is None else upstream / self.divisor  # (eq: d-mean)
        g = g.expand(len(stats.top)) if self.t is None else g * self.t[rows]
        d_logprob = g * (smoothing - 1)  # (eq: slopes)
        d = Slopes(logprob=d_logprob if self.w_y is None else d_logprob * self.w_y[rows])  # (eq: slopes)
        if smoothing:
            d = d._replace(logsumexp=g * (self.share * self.mass), total=g * -self.share)  # (eq: slopes)
        if z_loss:
            d_lse = g * (2 * z_loss) * stats.logsumexp  # (eq: slopes)
            d = d._replace(logsumexp=d_lse if d.logsumexp is None else d.logsumexp + d_lse)
        if l2warp:  # adds to the largest logit's gradient, and leaves the value alone
            pull = l2warp / max(len(self.target), 1)
            d = d._replace(peak=upstream * pull * peak(stats, self.classes)[0])  # (eq: l2warp)
        return d

    def terms(self, stats: Statistics, upstream: Tensor | None, rows: slice | Tensor = EVERY_TOKEN) -> Terms:
        """The gradient's terms for the tokens `rows`. An upstream gradient of None stands for 1."""
        upstream = stats.top.new_ones(()) if upstream is None else upstream
        return chain(stats, self.slopes(stats, upstream, rows), self.classes)

    def report(self, stats: Statistics) -> LossStats:
        """The figures that `return_stats` asks for."""
        assert stats.argmax is not None
        lse, count = torch.where(self.counted, stats.logsumexp, 0), self.counted.sum()
        cross_entropy = torch.where(self.counted, stats.log_sum - stats.gap, 0)
        argmax = torch.where(self.counted, stats.argmax, -1)
        return LossStats(cross_entropy, lse, argmax, lse.square().sum() / count.clamp(min=1), count)
