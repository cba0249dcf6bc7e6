"""Numbers for each token, from which a trainer builds its own loss."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

import gradbook as gb
from gradbook.ops.head.linear_token_stats import linear_loss_with_stats
from gradbook.plain import modes


def token_values(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    logits: dict[str, Any],
    options: dict[str, Any],
    summed: bool,
) -> gb.TokenStats:
    """`logits` has the scale and the cap, and `options` are the patch's `head_options`.

    A reference model needs log-probabilities alone, but gets the same op as its policy. The two then round
    alike, so their difference is exactly 0 while their weights are equal.
    """
    recomputing = {name: x for name, x in options.items() if name != "accumulate_fp32"}  # it rounds dW once
    recompute: Any = functools.partial(gb.linear_token_stats, **logits, **recomputing)
    if not (summed and torch.is_grad_enabled() and len(target)):
        return recompute(hidden, weight, target, bias=bias)
    total, stats = linear_loss_with_stats(hidden, weight, target, bias=bias, **logits, **options)
    logprob, entropy = _ExpectSum.apply(recompute, stats, target, total, hidden, weight, bias)
    return stats._replace(logprob=logprob, entropy=entropy)


def scored(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ids: Tensor, logits: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:  # fmt: skip
    """The log-probability of each token's target, then of its `ids`, which are padded with -1."""
    ids = torch.cat([target[:, None], ids.masked_fill((ids < 0) | (target[:, None] == -100), -100)], 1)
    options = {name: x for name, x in options.items() if name != "accumulate_fp32"}
    return gb.linear_logprobs(hidden, weight, ids, bias=bias, path="general", **logits, **options)


class _ExpectSum(torch.autograd.Function):
    """Each token's log-probability and entropy, for a loss that is expected to use only the sum of the first.

    Then every counted token has the same upstream gradient, and the precomputed gradients of the sum serve.
    Any other loss gets its gradients from the recomputing op.
    """

    @staticmethod
    def forward(ctx: Any, recompute: Any, stats: Any, target: Tensor, total: Tensor, *head: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.recompute, ctx.autocast = recompute, modes(target)[1]
        ctx.save_for_backward(target, *head)
        return stats.logprob.clone(), stats.entropy.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (target, *head), (d_logprob, d_entropy) = ctx.saved_tensors, grads
        if d_entropy is None and d_logprob is not None:
            counted = target != -100
            low = d_logprob.where(counted, math.inf).min()
            if low >= d_logprob.where(counted, -math.inf).max():
                return None, None, None, -low, None, None, None
        needs = ctx.needs_input_grad[4:]
        head = [x if x is None else x.detach().requires_grad_(n) for x, n in zip(head, needs, strict=True)]
        with torch.enable_grad(), torch.autocast(target.device.type, ctx.autocast, ctx.autocast is not None):
            stats = ctx.recompute(head[0], head[1], target, bias=head[2])
        for y, dy in zip((stats.logprob, stats.entropy), grads, strict=True):
            if dy is not None:
                y.backward(dy, retain_graph=True)
        return None, None, None, None, *(x if x is None else x.grad for x in head)
