"""Differentiable numbers for each token, from which a user builds a loss: their values, and their slopes."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.precision import upcast
from gradbook_reference.softcap import scale_and_cap
from gradbook_reference.statistics import IGNORED, Classes, Slopes, Statistics, Wanted, times

WANTED = Wanted(total=True, moment=True, argmax=True)


class TokenStats(NamedTuple):
    """What `linear_token_stats` returns. Each field has the target's shape, and is 0 where ignored.

    Attributes:
        logprob: `log_softmax(u)[target]`.
        logsumexp: `logsumexp(u)`.
        entropy: The entropy of `softmax(u)`, in nats.
        mean_logit: The mean of `u`.
        max_logit: The largest `u`. Its gradient goes to `argmax`.
        argmax: The first class with the largest logit, as int64; -1 where ignored. It carries no gradient.
    """

    logprob: Tensor
    logsumexp: Tensor
    entropy: Tensor
    mean_logit: Tensor
    max_logit: Tensor
    argmax: Tensor


def definition(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> TokenStats:
    """The formulas on logits that are held whole, for autograd to differentiate."""
    counted = target != ignore_index
    z = torch.where(counted[..., None], upcast(logits), 0)
    u = scale_and_cap(z, logit_scale, softcap) / temperature
    log_p = torch.log_softmax(u, -1)
    logprob = log_p.gather(-1, torch.where(counted, target, 0)[..., None])[..., 0]
    entropy = -times(log_p.exp(), log_p.nan_to_num(neginf=0)).sum(-1)
    argmax = z.argmax(-1)
    values = logprob, u.logsumexp(-1), entropy, u.mean(-1), u.gather(-1, argmax[..., None])[..., 0]
    return TokenStats._make([*(torch.where(counted, x, 0) for x in values), torch.where(counted, argmax, -1)])


def values(stats: Statistics, target: Tensor, classes: Classes, vocab: int) -> TokenStats:
    """Unless `stats` has all that is `WANTED`, every field but `logprob` is None."""
    counted, fields = target != IGNORED, [stats.logprob]
    if stats.total is None or stats.best is None or stats.argmax is None:
        return TokenStats._make([torch.where(counted, fields[0], 0), None, None, None, None, None])
    fields += stats.logsumexp, stats.entropy, stats.total / vocab
    fields.append(scale_and_cap(stats.best, classes.scale, classes.cap))
    return TokenStats._make(
        [*(torch.where(counted, x, 0) for x in fields), torch.where(counted, stats.argmax, -1)]
    )


def slopes(grad: TokenStats, target: Tensor, vocab: int) -> Slopes:
    """From the upstream gradients of `values`. A field that was not used has None, and costs nothing."""
    given = grad.logprob, grad.logsumexp, grad.entropy, grad.mean_logit, grad.max_logit
    d = Slopes(*(None if x is None else torch.where(target != IGNORED, x, 0) for x in given))
    return d if d.total is None else d._replace(total=d.total / vocab)
