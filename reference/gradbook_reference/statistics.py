"""One gradient formula for every loss.

A loss sees a row of logits only through a few `Statistics`. Its derivatives with respect to those are its
`Slopes`, and the chain rule turns the two into the `Terms` of

    dL/du[j] = exp(u[j] − top) · (softmax + entropy · (u[j] − top)) + uniform · w[j]

The target's entry is computed apart, and the largest logit may get `max_grad` as well. The code that touches
logits (`cross_entropy.py`) makes statistics and applies terms, and knows no loss by name. Everything here is
a number for each token.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.logsumexp import finite
from gradbook_reference.precision import compute_dtype
from gradbook_reference.softcap import scale_and_cap, slope

IGNORED = -1  # the target of a token that does not count


class Classes(NamedTuple):
    """What the columns of a block of logits stand for."""

    scale: float = 1.0
    cap: float | None = None
    first: int = 0  # the class in column 0
    excluded: int | None = None  # a class with probability 0
    weights: Tensor | None = None  # w, one for each column; None for ones

    def block(self, cols: slice) -> "Classes":
        """The same, for those columns."""
        weights = None if self.weights is None else self.weights[cols]
        return self._replace(first=self.first + cols.start, weights=weights)


class Wanted(NamedTuple):
    """Which of the optional statistics to compute."""

    total: bool = False
    moment: bool = False
    argmax: bool = False  # with `best`
    z_excluded: bool = False
    gaps: bool = False  # with `mass`


class Statistics(NamedTuple):
    """What is kept of each row. The target stays out of the sums, so a confident row loses no digits.

    `top` is the target's logit or a larger one of the row. The fast path lets others lie somewhat above it.
    """

    top: Tensor
    other_sum: Tensor  # Σ exp(u[j] − top) over j ≠ target
    u_target: Tensor  # u[target]; −∞ if these columns lack the target
    total: Tensor | None = None  # Σ w[j] · u[j]
    moment: Tensor | None = None  # Σ exp(u[j] − top) · (u[j] − top) over j ≠ target
    best: Tensor | None = None  # the largest raw logit z, the excluded class aside
    argmax: Tensor | None = None  # the first class that has it
    z_excluded: Tensor | None = None  # the excluded class's raw logit
    gaps: Tensor | None = None  # Σ w[j] · (u[j] − top): `total`, without its cancellation against top
    mass: Tensor | None = None  # Σ w[j]

    @classmethod
    def empty(cls, like: Tensor, wanted: Wanted) -> "Statistics":
        """Room for the statistics of each row of `like`."""
        new = partial(like.new_empty, like.shape[0], dtype=compute_dtype(like.dtype))
        return cls(
            new(), new(), new(),
            total=new() if wanted.total else None,
            moment=new() if wanted.moment else None,
            best=new() if wanted.argmax else None,
            argmax=new(dtype=torch.int64) if wanted.argmax else None,
            z_excluded=new() if wanted.z_excluded else None,
            gaps=new() if wanted.gaps else None,
            mass=new() if wanted.gaps else None,
        )  # fmt: skip

    @property
    def gap(self) -> Tensor:
        return self.u_target - self.top

    @property
    def log_sum(self) -> Tensor:
        """log S, where S = other_sum + exp(gap). log1p keeps a confident row's small `other_sum`."""
        return torch.log1p(self.other_sum + torch.expm1(self.gap))  # (eq: loss)

    @property
    def logprob(self) -> Tensor:
        return self.gap - self.log_sum  # (eq: logprob)

    @property
    def logsumexp(self) -> Tensor:
        return self.top + self.log_sum

    @property
    def mean_gap(self) -> Tensor:
        """Σ p[j] · (u[j] − top)."""
        assert self.moment is not None
        e = torch.exp(self.gap)
        return (self.moment + times(e, self.gap)) / (self.other_sum + e)  # (eq: mean-gap)

    @property
    def entropy(self) -> Tensor:
        return self.log_sum - self.mean_gap  # (eq: entropy)


def times(e: Tensor, gap: Tensor) -> Tensor:
    """e · gap, taking 0 · ∞ as 0: a class with probability 0 adds nothing."""
    return torch.where(e == 0, 0, e * gap)


def merge(a: Statistics, b: Statistics) -> Statistics:
    """The statistics of two blocks of columns together, a's coming first: the online-logsumexp rule."""
    top = torch.maximum(a.top, b.top)
    shift = finite(top)
    drop_a, drop_b = a.top - shift, b.top - shift
    keep_a, keep_b = torch.exp(drop_a), torch.exp(drop_b)
    other_sum = a.other_sum * keep_a + b.other_sum * keep_b
    both = Statistics(top, other_sum, torch.maximum(a.u_target, b.u_target))
    if a.total is not None and b.total is not None:
        both = both._replace(total=a.total + b.total)
    if a.gaps is not None and b.gaps is not None:
        assert a.mass is not None and b.mass is not None
        gaps = a.gaps + a.mass * (finite(a.top) - shift) + b.gaps + b.mass * (finite(b.top) - shift)
        both = both._replace(gaps=gaps, mass=a.mass + b.mass)
    if a.moment is not None and b.moment is not None:
        moment = times(keep_a, a.moment + a.other_sum * drop_a)
        both = both._replace(moment=moment + times(keep_b, b.moment + b.other_sum * drop_b))
    if a.best is not None and b.best is not None:
        assert a.argmax is not None and b.argmax is not None
        argmax = torch.where(b.best > a.best, b.argmax, a.argmax)
        both = both._replace(best=torch.maximum(a.best, b.best), argmax=argmax)
    if a.z_excluded is not None and b.z_excluded is not None:
        both = both._replace(z_excluded=torch.maximum(a.z_excluded, b.z_excluded))
    return both


def peak(stats: Statistics, classes: Classes) -> tuple[Tensor, Tensor]:
    """Each row's largest raw logit, the excluded class's too, and the first class that has it."""
    assert stats.best is not None and stats.argmax is not None
    if stats.z_excluded is None or classes.excluded is None:
        return stats.best, stats.argmax
    z = stats.z_excluded
    wins = (z > stats.best) | ((z == stats.best) & (stats.argmax > classes.excluded))
    return torch.where(wins, z, stats.best), torch.where(wins, classes.excluded, stats.argmax)


class Slopes(NamedTuple):
    """dL/d(each statistic), for each token. None where the loss does not use it."""

    logprob: Tensor | None = None
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    total: Tensor | None = None
    max_logit: Tensor | None = None  # the largest u
    peak: Tensor | None = None  # the largest z


class Terms(NamedTuple):
    """The coefficients of the gradient formula, for each token. None where a term is absent."""

    top: Tensor
    softmax: Tensor
    target: Tensor  # replaces the first term at the target
    entropy: Tensor | None = None
    uniform: Tensor | None = None
    max_grad: Tensor | None = None  # added to dL/dz, after the cap's slope, and in ignored rows too
    max_class: Tensor | None = None  # the class that gets `max_grad`


def chain(stats: Statistics, d: Slopes, classes: Classes) -> Terms:
    """The chain rule, from the derivatives with respect to the statistics to those with respect to u."""
    e = torch.exp(stats.gap)
    S = stats.other_sum + e
    # d logprob/du = onehot − p. At the target that is other_sum/S: the equal 1 − e/S would cancel.
    share = torch.zeros_like(S) if d.logprob is None else d.logprob / S  # (eq: d-logprob)
    softmax, target = -share, share * stats.other_sum  # (eq: terms)
    if d.logsumexp is not None:  # d logsumexp/du = p
        share = d.logsumexp / S  # (eq: d-lse)
        softmax, target = softmax + share, torch.addcmul(target, share, e)  # (eq: d-lse)
    terms = Terms(stats.top, softmax, target, uniform=d.total)
    if d.entropy is not None:  # d entropy/du = −p · (u − top − mean_gap)
        b, mean_gap = -d.entropy / S, stats.mean_gap  # (eq: d-entropy)
        target = target + b * times(e, stats.gap - mean_gap)  # (eq: d-entropy)
        terms = terms._replace(softmax=softmax - b * mean_gap, target=target, entropy=b)  # (eq: d-entropy)
    if d.max_logit is not None:
        assert stats.best is not None and d.peak is None
        u = scale_and_cap(stats.best, classes.scale, classes.cap)
        max_grad = d.max_logit * slope(u, classes.scale, classes.cap)
        terms = terms._replace(max_grad=max_grad, max_class=stats.argmax)
    if d.peak is not None:
        terms = terms._replace(max_grad=d.peak, max_class=peak(stats, classes)[1])  # (eq: l2warp)
    return terms
