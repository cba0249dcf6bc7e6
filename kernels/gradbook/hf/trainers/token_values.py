"""Each token's log-probability and other statistics, from which a trainer builds its own loss."""

import math
from collections.abc import Callable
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
    logit_options: dict[str, Any],
    head_options: dict[str, Any],
    summed: bool,
) -> gb.TokenStats:
    """The statistics of each token's logits.

    Args:
        logit_options: `logit_scale` and `softcap`.
        head_options: The patch's `head_options`.
        summed: Whether the loss is expected to be the plain sum of the log-probabilities.
    """
    options = _for_recomputing(head_options)

    def recompute(hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> gb.TokenStats:
        return gb.linear_token_stats(hidden, weight, target, bias=bias, **logit_options, **options)

    if not (summed and torch.is_grad_enabled() and len(target)):
        return recompute(hidden, weight, target, bias=bias)
    total, stats = linear_loss_with_stats(hidden, weight, target, bias=bias, **logit_options, **head_options)
    logprob, entropy = _ExpectSum.apply(recompute, stats, target, total, hidden, weight, bias)
    return stats._replace(logprob=logprob, entropy=entropy)


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    logit_options: dict[str, Any],
    head_options: dict[str, Any],
) -> Tensor:
    """The log-probabilities alone, as a reference model needs them.

    They have the bits of `token_values`, on its path, so a policy with equal weights differs by exactly 0.
    """
    options = _for_recomputing(head_options)
    return gb.linear_logprobs(hidden, weight, target, bias=bias, path="general", **logit_options, **options)


def scored_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ids: Tensor,
    logit_options: dict[str, Any],
    head_options: dict[str, Any],
) -> Tensor:
    """Each token's log-probabilities: of its target in column 0, then of its `ids`, where -1 is padding."""
    ignored = (ids < 0) | (target[:, None] == -100)
    ids = torch.cat([target[:, None], ids.masked_fill(ignored, -100)], 1)
    return token_logprobs(hidden, weight, bias, ids, logit_options, head_options)


def _for_recomputing(head_options: dict[str, Any]) -> dict[str, Any]:
    """An op that recomputes its logits rounds dW only once, so it has no `accumulate_fp32`."""
    return {name: x for name, x in head_options.items() if name != "accumulate_fp32"}


class _ExpectSum(torch.autograd.Function):
    """Each token's log-probability and entropy, for a loss that is expected to use only the sum of the first.

    Then every counted token has the same upstream gradient, and the precomputed gradients of the sum serve.
    Any other loss gets its gradients from the recomputing op.
    """

    @staticmethod
    def forward(
        ctx: Any,
        recompute: Callable[..., gb.TokenStats],
        stats: gb.TokenStats,
        target: Tensor,
        total: Tensor,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.recompute = recompute
        _, ctx.autocast_dtype = modes(target)
        ctx.save_for_backward(target, hidden, weight, bias)
        return stats.logprob.clone(), stats.entropy.clone()

    @staticmethod
    def backward(ctx: Any, d_logprob: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        target, *inputs = ctx.saved_tensors
        if d_entropy is None and d_logprob is not None:
            counted = target != -100
            low = d_logprob.where(counted, math.inf).min()
            if low >= d_logprob.where(counted, -math.inf).max():
                d_total = -low  # `total` is the sum of the negated log-probabilities
                return None, None, None, d_total, None, None, None

        hidden, weight, bias = (
            None if x is None else x.detach().requires_grad_(needs_grad)
            for x, needs_grad in zip(inputs, ctx.needs_input_grad[4:], strict=True)
        )
        autocast = torch.autocast(
            target.device.type, ctx.autocast_dtype, enabled=ctx.autocast_dtype is not None
        )
        with torch.enable_grad(), autocast:
            stats = ctx.recompute(hidden, weight, target, bias=bias)
        if d_logprob is not None:
            stats.logprob.backward(d_logprob, retain_graph=True)
        if d_entropy is not None:
            stats.entropy.backward(d_entropy, retain_graph=True)
        d_hidden, d_weight, d_bias = (None if x is None else x.grad for x in (hidden, weight, bias))
        return None, None, None, None, d_hidden, d_weight, d_bias
