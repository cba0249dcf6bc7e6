"""Cross-entropy as two passes over the logits: forward makes each row's statistics, backward applies terms.

z is [rows, width]: all the classes, or a block of them. `target` holds a class for each row, or `IGNORED`.
`loss.py` turns statistics into a loss, and `statistics.chain` turns its slopes into terms.
"""

import math

import torch
from torch import Tensor

from gradbook_reference.logsumexp import finite
from gradbook_reference.pieces import join, slabs, take
from gradbook_reference.precision import upcast
from gradbook_reference.softcap import scale_and_cap, slope
from gradbook_reference.statistics import IGNORED, Classes, Statistics, Terms, Wanted, times
from gradbook_reference.statistics import merge as merge_statistics


def definition(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weights: Tensor | None = None,
    excluded_class: int | None = None,
    l2warp: float = 0.0,
) -> Tensor:
    """The whole loss family as a formula, for autograd to differentiate."""
    z, counted = upcast(logits), target != ignore_index
    y = torch.where(counted, target, 0)
    w = z.new_ones(z.shape[-1]) if class_weights is None else class_weights.to(z.dtype)
    allowed = torch.arange(len(w), device=z.device) != (-1 if excluded_class is None else excluded_class)
    u = scale_and_cap(torch.where(counted[..., None], z, 0), logit_scale, softcap).where(allowed, -math.inf)
    surprise = -torch.log_softmax(u, -1).where(allowed, 0)
    loss = (1 - label_smoothing) * w[y] * surprise.gather(-1, y[..., None])[..., 0]
    if label_smoothing:
        loss = loss + label_smoothing * (w * surprise).sum(-1) / allowed.sum()
    if z_loss:
        loss = loss + z_loss * u.logsumexp(-1) ** 2
    if token_weights is not None:
        loss = loss * token_weights.to(z.dtype).where(counted, 0)
    loss = loss.where(counted, 0)
    if reduction != "none":
        divisor = w[y].where(counted, 0).sum() if reduction == "mean" else z.new_ones(())
        loss = loss.sum() / divisor.where(divisor != 0, math.inf)
    if l2warp:  # the gradient of this penalty, without its value
        penalty = l2warp / 2 * z.max(-1).values.square().sum() / max(target.numel(), 1)
        loss = loss + (penalty - penalty.detach())
    return loss


def statistics(z: Tensor, target: Tensor, classes: Classes, wanted: Wanted) -> Statistics:
    """`forward` for a few rows, in the compute dtype."""
    col = classes.first + torch.arange(z.shape[1], device=z.device)
    is_target, allowed = col == target[:, None], col != (-1 if classes.excluded is None else classes.excluded)
    u = scale_and_cap(z, classes.scale, classes.cap)  # (eq: softcap)
    u_target = u.where(is_target, -math.inf).amax(1)  # (eq: u-target)
    others = u.where(allowed & ~is_target, -math.inf)  # (eq: other-sum)
    top = torch.maximum(u_target, others.amax(1))  # (eq: top)
    gap = others - finite(top)[:, None]
    e = torch.exp(gap)  # (eq: other-sum)
    stats = Statistics(top, e.sum(1), u_target)  # (eq: other-sum)
    if wanted.total:
        weighted = u if classes.weights is None else classes.weights * u
        stats = stats._replace(total=weighted.where(allowed, 0).sum(1))  # (eq: total)
    if wanted.gaps:
        w = allowed.to(u.dtype) * (1 if classes.weights is None else classes.weights)
        gaps = (w * (u - finite(top)[:, None])).where(allowed, 0).sum(1)  # (eq: total)
        stats = stats._replace(gaps=gaps, mass=w.sum().repeat(len(z)))
    if wanted.moment:
        stats = stats._replace(moment=times(e, gap).sum(1))  # (eq: moment)
    if wanted.argmax:
        best, index = z.where(allowed, -math.inf).max(1)
        stats = stats._replace(best=best, argmax=classes.first + index)
    if wanted.z_excluded:
        stats = stats._replace(z_excluded=z.where(~allowed, -math.inf).amax(1))
    return stats


def gradient(z: Tensor, target: Tensor, classes: Classes, terms: Terms) -> Tensor:
    """`backward` for a few rows, in the compute dtype."""
    col, y = classes.first + torch.arange(z.shape[1], device=z.device), target[:, None]
    u = scale_and_cap(z, classes.scale, classes.cap)  # (eq: softcap)
    gap = u - terms.top[:, None]
    e = torch.exp(gap)
    du = terms.softmax[:, None] * e  # (eq: gradient)
    if terms.entropy is not None:
        du += terms.entropy[:, None] * times(e, gap)  # (eq: d-entropy)
    du = torch.where(col == y, terms.target[:, None], du)  # (eq: at-target)
    if terms.uniform is not None:
        du += terms.uniform[:, None] * (1 if classes.weights is None else classes.weights)  # (eq: d-total)
    dz = torch.where(y != IGNORED, du * slope(u, classes.scale, classes.cap), 0)  # (eq: slope)
    if classes.excluded is not None:
        dz = torch.where(col != classes.excluded, dz, 0)
    if terms.max_grad is not None and terms.max_class is not None:
        dz += torch.where(col == terms.max_class[:, None], terms.max_grad[:, None], 0)  # (eq: d-max)
    return dz


def forward(z: Tensor, target: Tensor, classes: Classes, wanted: Wanted) -> Statistics:
    """Each row's statistics. Those of an ignored row mean nothing, apart from its raw logits' maximum."""
    return join([statistics(upcast(z[rows]), target[rows], classes, wanted) for rows in slabs(z)])


def backward(z: Tensor, target: Tensor, classes: Classes, terms: Terms, out: Tensor) -> None:
    """Write dL/dz to `out`, which may be z itself."""
    for rows in slabs(z):
        out[rows] = gradient(upcast(z[rows]), target[rows], classes, take(terms, rows))


def merge(a: Statistics, b: Statistics) -> Statistics:
    """`forward` of two blocks of columns, from that of each. a's columns come first."""
    return merge_statistics(a, b)
