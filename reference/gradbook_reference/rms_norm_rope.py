"""RMSNorm on each head of q and k, then RoPE, with no rounding and no trip through memory between the two.

The shapes are those of `rope`, whole heads turn, and a weight is [dim]. Backward needs the inputs alone: it
holds a whole head anyway, so rstd costs it one more sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference import rope
from gradbook_reference.precision import round_like, upcast


class Variant(NamedTuple):
    """The options of `rms_norm`, then those of `rope`."""

    eps: float = 1e-6
    weight_offset: float = 0.0
    round_before_weight: bool = False
    interleaved: bool = False
    heads_dim: int = 1


def normalise(x: Tensor, v: Variant) -> tuple[Tensor, Tensor]:
    """x̂ and rstd, in the compute dtype."""
    x = upcast(x)
    rstd = torch.rsqrt((x * x).mean(-1, keepdim=True) + v.eps)
    return x * rstd, rstd


def rounded(x_hat: Tensor, x: Tensor, v: Variant) -> Tensor:
    """x̂, rounded to the dtype of x if `round_before_weight` asks for that."""
    return x_hat.to(x.dtype).to(x_hat.dtype) if v.round_before_weight else x_hat


def norm(x: Tensor, weight: Tensor, v: Variant) -> Tensor:
    x_hat, _ = normalise(x, v)
    return rounded(x_hat, x, v) * (weight.to(x_hat.dtype) + v.weight_offset)


def turn(x: Tensor, cos: Tensor, sin: Tensor, v: Variant, transpose: bool) -> Tensor:
    return rope.turn(x, torch.empty_like(x), cos, sin, v.interleaved, v.heads_dim, x.shape[-1], transpose)


def definition(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, v: Variant
) -> tuple[Tensor, Tensor]:
    """q and k normalised and turned, for autograd to differentiate."""
    normed = norm(q, q_weight, v), norm(k, k_weight, v)
    q_out, k_out = rope.definition(*normed, cos, sin, v.interleaved, v.heads_dim, q.shape[-1])
    return q_out.to(q.dtype), k_out.to(k.dtype)


def forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, v: Variant
) -> tuple[Tensor, Tensor]:
    """q and k normalised and turned, in new tensors that keep their order in memory."""
    q_out, k_out = (
        round_like(turn(norm(x, weight, v), cos, sin, v, transpose=False), x)  # (eq: norm-rope)
        for x, weight in ((q, q_weight), (k, k_weight))
    )
    return q_out, k_out


def gradients(
    dy: Tensor, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, v: Variant
) -> tuple[Tensor, Tensor]:
    """dx and dw, for q or for k."""
    x_hat, rstd = normalise(x, v)
    dn = turn(upcast(dy), cos, sin, v, transpose=True)  # (eq: norm-rope)
    dx_hat = dn * (weight.to(dn.dtype) + v.weight_offset)
    dx = rstd * (dx_hat - (dx_hat * x_hat).mean(-1, keepdim=True) * x_hat)
    return round_like(dx, x), (dn * rounded(x_hat, x, v)).sum((0, 1, 2)).to(weight.dtype)


def backward(
    dq_out: Tensor | None,
    dk_out: Tensor | None,
    inputs: Sequence[Tensor],
    v: Variant,
    needs: Sequence[bool] = (True, True, True, True),
) -> list[Tensor | None]:
    """The gradients of q, k and their weights. `inputs` are forward's six.

    Each is None unless `needs` asks for it and its upstream gradient is there.
    """
    q, k, q_weight, k_weight, cos, sin = inputs
    (dq, dq_weight), (dk, dk_weight) = (
        (None, None) if dy is None else gradients(dy, x, weight, cos, sin, v)
        for dy, x, weight in ((dq_out, q, q_weight), (dk_out, k, k_weight))
    )
    return [grad if need else None for grad, need in zip((dq, dk, dq_weight, dk_weight), needs, strict=True)]
