"""Cross-entropy against a probability for every class, and its gradients by hand.

With c = w · ((1 − ε) · target + ε/V) and q = softmax(u), a token's loss is −Σ c · log q + λ · lse², so

    dL/du = (Σ c + 2λ · lse) · q − c        dL/dtarget = −(1 − ε) · w · log q

z and target are [rows, classes].
"""

import math
from typing import NamedTuple

from torch import Tensor

from gradbook_reference.logsumexp import finite
from gradbook_reference.pieces import join, slabs, take
from gradbook_reference.precision import upcast
from gradbook_reference.softcap import scale_and_cap, slope
from gradbook_reference.statistics import Classes, times


class Statistics(NamedTuple):
    """What is kept of each row: log q = (u − top) − log_sum."""

    top: Tensor
    log_sum: Tensor
    mass: Tensor  # Σ c
    cross_entropy: Tensor  # −Σ c · log q


class Terms(NamedTuple):
    """dL/du = softmax · q − upstream · c."""

    top: Tensor
    log_sum: Tensor
    softmax: Tensor
    upstream: Tensor


def definition(
    logits: Tensor, target: Tensor, *, reduction: str = "mean", label_smoothing: float = 0.0,
    class_weights: Tensor | None = None, logit_scale: float = 1.0, softcap: float | None = None,
    z_loss: float = 0.0, token_weights: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The formula, for autograd to differentiate."""
    u = scale_and_cap(upcast(logits), logit_scale, softcap)
    c = (1 - label_smoothing) * target.to(u.dtype) + label_smoothing / u.shape[-1]
    c = c if class_weights is None else c * class_weights.to(u.dtype)
    log_q = u.log_softmax(-1)
    loss = -(c * log_q.masked_fill((c == 0) & (u == -math.inf), 0)).sum(-1) + z_loss * u.logsumexp(-1) ** 2
    loss = loss if token_weights is None else loss * token_weights.to(u.dtype)
    if reduction == "none":
        return loss
    return loss.sum() / (max(loss.numel(), 1) if reduction == "mean" else 1)


def weighted(target: Tensor, like: Tensor, classes: Classes, smoothing: float) -> Tensor:
    """c, in the dtype of `like`."""
    c = (1 - smoothing) * target.to(like.dtype) + smoothing / target.shape[1]
    return c if classes.weights is None else c * classes.weights


def forward(z: Tensor, target: Tensor, classes: Classes, smoothing: float) -> Statistics:
    """Each row's statistics."""
    parts = []
    for rows in slabs(z):
        u = scale_and_cap(upcast(z[rows]), classes.scale, classes.cap)
        c, top = weighted(target[rows], u, classes, smoothing), finite(u.amax(1))
        gap = u - top[:, None]
        log_sum, mass = gap.exp().sum(1).log(), c.sum(1)
        parts.append(Statistics(top, log_sum, mass, mass * log_sum - times(c, gap).sum(1)))
    return join(parts)


def backward(
    z: Tensor, target: Tensor, classes: Classes, smoothing: float, terms: Terms, dz: Tensor | None,
    dtarget: Tensor | None,
) -> None:  # fmt: skip
    """Write the gradients that are not None. `dz` may be z itself."""
    for rows in slabs(z):
        top, log_sum, softmax, upstream = (x[:, None] for x in take(terms, rows))
        u = scale_and_cap(upcast(z[rows]), classes.scale, classes.cap)
        log_q = (u - top) - log_sum
        if dz is not None:
            du = softmax * log_q.exp() - upstream * weighted(target[rows], u, classes, smoothing)
            dz[rows] = du * slope(u, classes.scale, classes.cap)
        if dtarget is not None:
            factor = upstream * (smoothing - 1)
            dtarget[rows] = times(factor if classes.weights is None else factor * classes.weights, log_q)
