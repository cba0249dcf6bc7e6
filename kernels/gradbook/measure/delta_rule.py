"""The delta rule's baseline, its packed rows, and the inputs on which it loses most to rounding."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.measure.accuracy import relative_error
from gradbook_reference import delta_rule

RESULTS = ("o", "dq", "dk", "dv", "dg", "dbeta")
_SEQUENCES = 4


def eager(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, cu_seqlens: Tensor | None = None,
    normalize_qk: bool = False,
) -> Tensor:  # fmt: skip
    """As a model's own code: chunks in float32, and autograd's backward."""
    return delta_rule.forward(
        delta_rule.Inputs(q, k, v, g, beta, cu_seqlens), q.shape[3] ** -0.5, normalize_qk
    )


def packed(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`rule` on all the tokens in one row, as sequences that grow longer. The first may be empty."""

    def call(*tensors: Tensor) -> Tensor:
        row = [x.flatten(0, 1)[None] for x in tensors]
        ends = torch.arange(_SEQUENCES + 1, device=row[0].device) ** 2 * row[0].shape[1] // _SEQUENCES**2
        return rule(*row, cu_seqlens=ends.int())

    return call


class Regime(NamedTuple):
    """A kind of input, for `normalize_qk=True`.

    Attributes:
        decay: g is uniform between minus this and 0.
        beta_logit: The mean of beta's logit.
        key_noise: A key is one common vector plus this much noise. With None, keys are independent.
        query_noise: Likewise, around the same vector.
    """

    decay: float
    beta_logit: float = 0.0
    key_noise: float | None = None
    query_noise: float | None = None


REGIMES = {
    "long": Regime(decay=0.002),
    "strong_decay": Regime(decay=20.0),
    "like_keys": Regime(decay=0.01, beta_logit=3.0, key_noise=0.1),
    "like_queries_too": Regime(decay=0.1, beta_logit=3.0, key_noise=0.1, query_noise=0.1),
}


def draw(
    regime: Regime, tokens: int, key_heads: int, heads: int, key_width: int, value_width: int,
    dtype: torch.dtype = torch.bfloat16,
) -> list[Tensor]:  # fmt: skip
    """q, k, v, g, beta and do for one row, on the default device. g has float32 or more, as in a model."""
    common = torch.randn(key_heads, key_width)
    q, k = (
        torch.randn(1, tokens, key_heads, key_width) * (noise or 1) + (0 if noise is None else common)
        for noise in (regime.query_noise, regime.key_noise)
    )
    v, do = torch.randn(2, 1, tokens, heads, value_width)
    g = -regime.decay * torch.rand(1, tokens, heads, dtype=torch.promote_types(dtype, torch.float32))
    beta = torch.sigmoid(torch.randn(1, tokens, heads) + regime.beta_logit)
    inputs = q.to(dtype), k.to(dtype), v.to(dtype, copy=True), g, beta.to(dtype)
    return [*(x.requires_grad_() for x in inputs), do.to(dtype)]


def results(rule: Callable[..., Tensor], tensors: list[Tensor], **options: object) -> list[Tensor]:
    """The output and the five gradients, for tensors from `draw`."""
    *inputs, do = tensors
    o = rule(*inputs, **options)
    return [o.detach(), *torch.autograd.grad(o, inputs, do)]


def exact(tensors: list[Tensor], **options: object) -> list[Tensor]:
    """`results` of the recurrence in float64."""
    return results(delta_rule.definition, [x.detach().double().requires_grad_() for x in tensors], **options)


def errors(got: list[Tensor], want: list[Tensor]) -> dict[str, float]:
    """The relative error of each of `RESULTS`."""
    return {name: relative_error(a, b) for name, a, b in zip(RESULTS, got, want, strict=True)}
