"""Log-probabilities at K ids for each token, and their gradient by hand.

With d[k] the upstream gradient of log q[ids[k]],

    dL/du[j] = −(Σ d) · q[j]  +  Σ d[k] over the slots where ids[k] = j

The first term is cross-entropy's, so its code fills the rows. The K entries that have both terms are
computed apart and written over it: the two nearly cancel when a student is near its teacher.

ids is [tokens, K], and holds `IGNORED` in an empty slot. One id of each token, its anchor, is the target
that `Statistics` keeps out of its sums.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.linear_cross_entropy import logits
from gradbook_reference.pieces import slabs
from gradbook_reference.precision import upcast
from gradbook_reference.softcap import scale_and_cap, slope
from gradbook_reference.statistics import IGNORED, Classes, Statistics


class SparseStatistics(NamedTuple):
    """The plain `Statistics`, and the logit at each id."""

    top: Tensor
    other_sum: Tensor
    u_target: Tensor
    u_ids: Tensor  # [tokens, K]; −∞ if these columns lack the id

    @property
    def plain(self) -> Statistics:
        return Statistics(self.top, self.other_sum, self.u_target)


class SparseTerms(NamedTuple):
    """dL/du is softmax · exp(u − top), but at the ids dL/dz is `entries`."""

    top: Tensor
    softmax: Tensor
    ids: Tensor
    entries: Tensor  # [tokens, K]; slots with the same id hold the same entry


def logprobs_definition(
    hidden: Tensor, weight: Tensor, ids: Tensor, *, bias: Tensor | None = None, ignore_index: int = -100,
    logit_scale: float = 1.0, softcap: float | None = None, temperature: float = 1.0,
) -> Tensor:  # fmt: skip
    """The formula, for autograd to differentiate. It holds all the logits."""
    used = ids != ignore_index
    z = logits(hidden.where(used.any(-1, keepdim=True), 0), weight, bias)
    log_q = (scale_and_cap(z, logit_scale, softcap) / temperature).log_softmax(-1)
    return log_q.gather(-1, ids.long().where(used, 0)).where(used, 0)


def definition(
    hidden: Tensor, weight: Tensor, ids: Tensor, probs: Tensor, *, ignore_index: int = -100,
    reduction: str = "mean", **options: object,
) -> Tensor:  # fmt: skip
    """The cross-entropy against a sparse teacher, for autograd to differentiate."""
    log_q = logprobs_definition(hidden, weight, ids, ignore_index=ignore_index, **options)  # type: ignore[arg-type]
    return soft_loss(log_q, probs, ids != ignore_index, reduction)


def soft_loss(log_q: Tensor, probs: Tensor, used: Tensor, reduction: str) -> Tensor:
    """−Σ probs · log q over the slots in use, reduced. A probability of 0 adds nothing, even at −∞."""
    probs = probs.to(log_q.dtype).where(used, 0)
    loss = -(probs * log_q.masked_fill((probs == 0) & (log_q == -math.inf), 0)).sum(-1)  # (eq: sparse)
    if reduction == "none":
        return loss
    return loss.sum() / used.any(-1).sum().clamp(min=1) if reduction == "mean" else loss.sum()


def anchors(ids: Tensor, probs: Tensor | None) -> Tensor:
    """Each token's most probable id, or with no probabilities its first. `IGNORED` if it has none."""
    used = ids != IGNORED
    rank = used.int() if probs is None else probs.abs().where(used, -1)
    return ids.gather(1, rank.argmax(1, keepdim=True))[:, 0]


def id_logits(x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, classes: Classes) -> Tensor:
    """u at the ids, by a dot product for each slot. −∞ if these classes lack the id."""
    col, here = _columns(ids, classes, len(weight))
    z = torch.stack([(upcast(x) * upcast(weight[slot])).sum(1) for slot in col.T], 1)
    if bias is not None:
        z += upcast(bias[col])
    return scale_and_cap(z, classes.scale, classes.cap).where(here, -math.inf)


def gathered(z: Tensor, ids: Tensor, classes: Classes) -> Tensor:
    """`id_logits` from stored logits, so that they are rounded as those in the row's sum were."""
    col, here = _columns(ids, classes, z.shape[1])
    return scale_and_cap(upcast(z.gather(1, col)), classes.scale, classes.cap).where(here, -math.inf)


def logprobs(stats: SparseStatistics, ids: Tensor, anchor: Tensor) -> Tensor:
    """log q at the ids, and 0 in empty slots."""
    u = torch.where(ids == anchor[:, None], stats.u_target[:, None], stats.u_ids)
    return ((u - stats.top[:, None]) - stats.plain.log_sum[:, None]).where(ids != IGNORED, 0)


def chain(stats: SparseStatistics, ids: Tensor, anchor: Tensor, d: Tensor, classes: Classes) -> SparseTerms:
    """The gradient's terms, from the upstream gradients d of `logprobs`."""
    used, is_anchor = ids != IGNORED, ids == anchor[:, None]
    d = d.where(used, 0)
    first = torch.searchsorted(ids.sort(1).values, ids)  # the same number for slots with the same id
    own, total = torch.zeros_like(d).scatter_add_(1, first, d).gather(1, first), d.sum(1, keepdim=True)
    top, other_sum, u_target = (x[:, None] for x in stats[:3])
    u = torch.where(is_anchor, u_target, stats.u_ids)
    e, S = torch.exp(u - top), other_sum + torch.exp(u_target - top)
    # own − total · q, with 1 − q taken from the other classes' sum where q may be close to 1.
    du = (own * torch.where(is_anchor, other_sum, S - e) - (total - own) * e) / S  # (eq: d-sparse)
    entries = torch.where(used, du * slope(u, classes.scale, classes.cap), 0)
    softmax = torch.where(anchor != IGNORED, (-total / S)[:, 0], 0)  # (eq: d-sparse)
    return SparseTerms(stats.top, softmax, ids, entries)


def write_entries(g: Tensor, terms: SparseTerms, classes: Classes, scale: Tensor | None) -> None:
    """Write the entries into the columns of g that hold their ids, for G = diag(scale) · g."""
    col, here = _columns(terms.ids, classes, g.shape[1])
    entries = (
        terms.entries if scale is None else (terms.entries / scale[:, None]).where(scale[:, None] != 0, 0)
    )
    for rows in slabs(g):
        padded = torch.nn.functional.pad(g[rows], (0, 1))  # a column for the slots that are not here
        padded.scatter_(1, col[rows].where(here[rows], g.shape[1]), entries[rows].to(g.dtype))
        g[rows] = padded[:, :-1]


def _columns(ids: Tensor, classes: Classes, width: int) -> tuple[Tensor, Tensor]:
    """Each id's column in this block, or 0; and whether it has one."""
    col = ids - classes.first
    here = (col >= 0) & (col < width)
    return col.where(here, 0), here
