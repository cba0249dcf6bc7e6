"""The divergence between a student's softmax q and a teacher's softmax p, and its gradient by hand.

With u the student's logits, and m = β·p + (1 − β)·q:

    β = 0      KL(p‖q)                          dL/du = q − p
    β = 1      KL(q‖p)                          dL/du = q · (log(q/p) − KL(q‖p))
    between    β·KL(p‖m) + (1 − β)·KL(q‖m)      dL/du = (1 − β) · q · (log(q/m) − KL(q‖m))

Each gradient is a difference that vanishes as q nears p, so the logits must not be rounded to 16 bits.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.linear_cross_entropy import logits
from gradbook_reference.logsumexp import finite
from gradbook_reference.pieces import join, slabs, take
from gradbook_reference.softcap import scale_and_cap, slope
from gradbook_reference.statistics import times

FARTHEST = 80.0  # beyond this log-ratio exp would overflow, and a mixture is its larger part alone


class Logits(NamedTuple):
    """One model's logits, scale_and_cap(z + bias). z is in the compute dtype, and has contiguous rows."""

    z: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None


class Statistics(NamedTuple):
    """What is kept of each row: log q = (u − top_q) − log_sum_q, and likewise log p."""

    top_q: Tensor
    log_sum_q: Tensor
    top_p: Tensor
    log_sum_p: Tensor
    divergence: Tensor
    student_kl: Tensor  # what the gradient subtracts: KL(q‖p) or KL(q‖m); 0 for β = 0
    entropy: Tensor  # the student's
    upstream: Tensor | None = None  # dL/d(divergence), which `backward` needs


def definition(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, *, beta: float = 0.0,
    temperature: float = 1.0, mask: Tensor | None = None, bias: Tensor | None = None,
    logit_scale: float = 1.0, softcap: float | None = None, teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0, teacher_softcap: float | None = None, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """The formula, for autograd to differentiate. It holds both models' logits."""
    counted = hidden.new_ones(hidden.shape[:-1], dtype=torch.bool) if mask is None else mask
    z = logits(hidden.where(counted[..., None], 0), weight, bias)
    teacher_z = logits(teacher_hidden.where(counted[..., None], 0), teacher_weight, teacher_bias).detach()
    log_q = (scale_and_cap(z, logit_scale, softcap) / temperature).log_softmax(-1)
    log_p = (scale_and_cap(teacher_z, teacher_logit_scale, teacher_softcap) / temperature).log_softmax(-1)

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b).where(log_a != -math.inf, 0)).sum(-1)

    if beta in (0, 1):
        loss = kl(log_q, log_p) if beta else kl(log_p, log_q)
    else:
        possible = (log_p != -math.inf) | (log_q != -math.inf)
        log_m = torch.logaddexp(log_p.where(possible, 0) + math.log(beta), log_q + math.log1p(-beta))
        loss = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    loss = loss.where(counted, 0)
    if reduction == "none":
        return loss
    return loss.sum() / (counted.sum().clamp(min=1) if reduction == "mean" else 1)


def expected(probability: Tensor, log_ratio: Tensor) -> Tensor:
    """A term of a KL: 0 for a class that cannot occur, and ∞ for one that only the other model rules out."""
    return torch.where(log_ratio == math.inf, math.inf, times(probability, log_ratio))  # (eq: guard)


def over_mixture(log_ratio: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """log(q/m) and log(p/m), from log(q/p).

    m is close to a, the model with the larger share, so log(m/a) comes from log1p and keeps its digits.
    """
    a_over_b = log_ratio if beta <= 0.5 else -log_ratio
    clamped = a_over_b.clamp(min=-FARTHEST)
    m_over_a = torch.log1p(min(beta, 1 - beta) * (torch.exp(-clamped) - 1))  # (eq: mixture)
    a_over_m, b_over_m = (a_over_b + FARTHEST).clamp(max=0) - m_over_a, -clamped - m_over_a  # (eq: mixture)
    return (a_over_m, b_over_m) if beta <= 0.5 else (b_over_m, a_over_m)


def capped(model: Logits, rows: slice) -> Tensor:
    """The logits that softmax sees, for those rows."""
    z = model.z[rows] if model.bias is None else model.z[rows] + model.bias
    return scale_and_cap(z, model.scale, model.cap)


def statistics(u: Tensor, v: Tensor, beta: float) -> Statistics:
    """`forward` for a few rows of the student's logits u and the teacher's logits v."""
    top_q, top_p = finite(u.amax(1)), finite(v.amax(1))
    gap_q, gap_p = u - top_q[:, None], v - top_p[:, None]
    log_sum_q, log_sum_p = gap_q.exp().sum(1).log(), gap_p.exp().sum(1).log()
    log_q, log_p = gap_q - log_sum_q[:, None], gap_p - log_sum_p[:, None]
    q, p = log_q.exp(), log_p.exp()
    log_ratio = (gap_q - gap_p) - (log_sum_q - log_sum_p)[:, None]
    if beta == 0:
        divergence, student_kl = expected(p, -log_ratio).sum(1), torch.zeros_like(top_q)  # (eq: forward-kl)
    elif beta == 1:
        divergence = student_kl = expected(q, log_ratio).sum(1)  # (eq: reverse-kl)
    else:
        q_over_m, p_over_m = over_mixture(log_ratio, beta)
        student_kl = times(q, q_over_m).sum(1)  # (eq: jsd)
        divergence = beta * times(p, p_over_m).sum(1) + (1 - beta) * student_kl  # (eq: jsd)
    entropy = -times(q, log_q).sum(1)
    return Statistics(top_q, log_sum_q, top_p, log_sum_p, divergence.clamp(min=0), student_kl, entropy)


def gradient(u: Tensor, v: Tensor, beta: float, stats: Statistics) -> Tensor:
    """d(divergence)/du for a few rows. An infinite reverse KL has no gradient, and gets 0."""
    gap_q, gap_p = u - stats.top_q[:, None], v - stats.top_p[:, None]
    q, kl = torch.exp(gap_q - stats.log_sum_q[:, None]), stats.student_kl[:, None]
    if beta == 0:
        return q - torch.exp(gap_p - stats.log_sum_p[:, None])  # (eq: d-forward-kl)
    log_ratio = (gap_q - gap_p) - (stats.log_sum_q - stats.log_sum_p)[:, None]
    if beta == 1:
        return torch.where(kl == math.inf, 0, times(q, log_ratio - kl))  # (eq: d-reverse-kl)
    return (1 - beta) * times(q, over_mixture(log_ratio, beta)[0] - kl)  # (eq: d-jsd)


def forward(student: Logits, teacher: Logits, beta: float) -> Statistics:
    """The statistics of whole rows."""
    return join([statistics(capped(student, r), capped(teacher, r), beta) for r in slabs(student.z)])


def backward(student: Logits, teacher: Logits, beta: float, stats: Statistics, out: Tensor) -> None:
    """Write dL/dz to `out`, for all the classes or a block of them. An upstream gradient of 0 gives 0."""
    assert stats.upstream is not None
    for rows in slabs(student.z):
        u = capped(student, rows)
        du = times(stats.upstream[rows, None], gradient(u, capped(teacher, rows), beta, take(stats, rows)))
        out[rows] = du * slope(u, student.scale, student.cap)
