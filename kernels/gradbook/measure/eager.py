"""The baselines: each op as models write it in plain PyTorch. The `compile` candidate compiles these."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos.unsqueeze(-3) + torch.cat([-second, first], -1) * sin.unsqueeze(-3)

    return rotate(q), rotate(k)


def rms_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    return rope(rms_norm(q, q_weight), rms_norm(k, k_weight), cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    return F.gelu(gate, approximate=approximate) * up


def situ_glu(packed: Tensor) -> Tensor:
    gate, up = packed.float().chunk(2, -1)
    return (4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (25 * torch.tanh(up / 25))).to(packed.dtype)


def mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return F.linear(swiglu(F.linear(x, w_gate), F.linear(x, w_up)), w_down)


def lora_linear(x: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float = 2.0) -> Tensor:
    return F.linear(x, weight) + F.linear(F.linear(x, a), b) * scale


def logsumexp(x: Tensor) -> Tensor:
    return x.float().logsumexp(-1)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
    z_loss: float = 0.0,
    token_weights: Tensor | None = None,
    excluded_class: int | None = None,
    l2warp: float = 0.0,
) -> Tensor:
    """The mean loss. It covers each option alone, and z-loss with token weights: not every combination."""
    z = u = logits.float()
    if logit_scale != 1:
        u = u * logit_scale
    if softcap is not None:
        u = softcap * torch.tanh(u / softcap)
    if excluded_class is not None:
        u = u.masked_fill(torch.arange(u.shape[-1], device=u.device) == excluded_class, -torch.inf)
    if token_weights is None:
        weights = None if class_weights is None else class_weights.float()
        loss = F.cross_entropy(u, target, weights, label_smoothing=label_smoothing)
    else:
        lse, counted = u.logsumexp(-1), target >= 0
        each = lse - u.gather(-1, target.clamp(min=0)[:, None])[:, 0] + z_loss * lse.square()
        loss = (each * token_weights * counted).sum() / counted.sum()
    if l2warp:
        penalty = l2warp / 2 * z.max(-1).values.square().mean()
        loss = loss + (penalty - penalty.detach())
    return loss


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None, **options: Any
) -> Tensor:
    return cross_entropy(F.linear(hidden, weight, bias), target, **options)


def linear_logprobs(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return -F.cross_entropy((hidden @ weight.T).float(), target, reduction="none")


def linear_logprobs_at(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return (hidden @ weight.T).float().log_softmax(-1).gather(-1, ids)


def linear_soft_cross_entropy(hidden: Tensor, weight: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
    return -(probs * linear_logprobs_at(hidden, weight, ids)).sum(-1).mean()


def divergence(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    """For each token."""
    log_q, log_p = logits.float().log_softmax(-1), teacher_logits.float().log_softmax(-1)

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    if beta in (0, 1):
        return kl(log_q, log_p) if beta else kl(log_p, log_q)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)


def linear_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, *, beta: float = 0.0,
    mask: Tensor | None = None, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    each = divergence(hidden @ weight.T, teacher_hidden @ teacher_weight.T, beta)
    each = each if mask is None else each * mask
    return each if reduction == "none" else each.sum() / (each.numel() if mask is None else mask.sum())
