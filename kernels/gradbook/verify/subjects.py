"""The rows of the table: each op, with its definition, the eager code that it replaces, and its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import gradbook as gb
from gradbook.bench import eager
from gradbook.lab import accuracy
from gradbook_reference import (
    cross_entropy,
    glu,
    linear_cross_entropy,
    logsumexp,
    rms_norm,
    rms_norm_rope,
    rope,
    token_stats,
)

Function = Callable[..., Any]


class Size(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    vocab: int
    heads: int
    head_dim: int


class Subject(NamedTuple):
    """One row. All three functions take what `make` returns.

    Attributes:
        make: Float32 inputs, on the default device. Those that require grad are differentiated.
        products: Whether the op rounds the operands of matrix products, and not only its results.
        path: For the plain loss, the path whose three error limits apply.
        potential: The function whose gradient the op adds without adding its value.
    """

    name: str
    make: Callable[[Size], list[Tensor]]
    ours: Function
    definition: Function
    eager: Function
    products: bool = False
    path: str | None = None
    potential: Function | None = None


def _leaf(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).requires_grad_()


def _target(s: Size) -> Tensor:
    """One token is ignored, one wants the last class, and none wants class 0."""
    position, target = torch.arange(s.tokens), torch.randint(1, s.vocab, (s.tokens,))
    return target.masked_fill(position == 1, -100).masked_fill(position == 2, s.vocab - 1)


def _norm(s: Size) -> list[Tensor]:
    return [_leaf(s.tokens, s.hidden), _leaf(s.hidden)]


def _rope(s: Size) -> list[Tensor]:
    angles = (torch.rand(s.tokens, s.head_dim // 2) * 2 * torch.pi).repeat(1, 2)
    q, k = (_leaf(1, heads, s.tokens, s.head_dim) for heads in (s.heads, max(s.heads // 4, 1)))
    return [q, k, angles.cos(), angles.sin()]


def _norm_rope(s: Size) -> list[Tensor]:
    q, k, *tables = _rope(s)
    return [q, k, _leaf(s.head_dim), _leaf(s.head_dim), *tables]


def _glu(s: Size) -> list[Tensor]:
    return [_leaf(s.tokens, s.intermediate, scale=2), _leaf(s.tokens, s.intermediate)]


def _logits(s: Size) -> list[Tensor]:
    return [_leaf(s.tokens, s.vocab, scale=3)]


def _head(s: Size) -> list[Tensor]:
    return [_leaf(s.tokens, s.hidden), _leaf(s.vocab, s.hidden, scale=2 / s.hidden**0.5), _target(s)]


def _confident(s: Size) -> list[Tensor]:
    hidden, weight, target, _ = accuracy.confident(
        s.tokens, s.hidden, s.vocab, device=torch.get_default_device()
    )
    return [hidden.float().requires_grad_(), weight.float().requires_grad_(), target]


_TENSOR_OPTIONS: dict[str, Callable[[Size], Tensor]] = {
    "bias": lambda s: _leaf(s.vocab),
    "token_weights": lambda s: torch.randn(s.tokens) + 1,
    "class_weights": lambda s: torch.rand(s.vocab) + 0.5,
}


def _loss(name: str, *tensors: str, ours: dict[str, str] | None = None, **options: Any) -> Subject:
    """`tensors` names the options that are tensors, and `ours` go to gradbook alone."""

    def bind(function: Function, **fixed: Any) -> Function:
        return lambda *args: function(
            *args[:3], **dict(zip(tensors, args[3:], strict=True)), **options, **fixed
        )

    return Subject(
        f"linear_cross_entropy: {name}",
        lambda s: _head(s) + [_TENSOR_OPTIONS[option](s) for option in tensors],
        bind(gb.linear_cross_entropy, **(ours or {})),
        bind(linear_cross_entropy.definition),
        bind(eager.linear_cross_entropy),
        products=True,
    )


def _plain_loss(name: str, path: str, schedule: str) -> Subject:
    return _loss(name, ours={"path": path, "schedule": schedule})._replace(path=path)


def _l2warp(strength: float) -> Subject:
    def potential(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return strength / 2 * (hidden @ weight.T).amax(-1).square().mean()

    return _loss("l2warp", l2warp=strength)._replace(potential=potential)


def _all_stats(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    return _differentiable(token_stats.definition(hidden @ weight.T, target))


def _differentiable(stats: gb.TokenStats) -> tuple[Tensor, ...]:
    return stats.logprob, stats.logsumexp, stats.entropy, stats.mean_logit, stats.max_logit


def _causal_mean(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    total, count = gb.causal_lm_loss(hidden[None], weight, labels[None])
    return total / count


def _shifted(loss: Function) -> Function:
    return lambda hidden, weight, labels: loss(hidden[:-1], weight, labels[1:])


def _layers() -> list[Subject]:
    def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return rms_norm.definition(x, weight, residual=residual), x + residual

    def unit(activation: str) -> Function:
        return partial(glu.definition, activation=activation)

    def projected(function: Function) -> Function:
        return lambda gate, up, weight: F.linear(function(gate, up), weight)

    exact_geglu = (
        partial(gb.geglu, approximate="none"),
        unit("geglu_exact"),
        partial(eager.geglu, approximate="none"),
    )
    return [
        Subject("rms_norm", _norm, gb.rms_norm, rms_norm.definition, eager.rms_norm),
        Subject(
            "add_rms_norm", lambda s: _norm(s)[:1] + _norm(s), gb.add_rms_norm, add_norm, eager.add_rms_norm
        ),
        Subject("rope", _rope, gb.rope, rope.definition, eager.rope),
        Subject(
            "rms_norm_rope",
            _norm_rope,
            gb.rms_norm_rope,
            partial(rms_norm_rope.definition, v=rms_norm_rope.Variant()),
            eager.rms_norm_rope,
        ),
        Subject("swiglu", _glu, gb.swiglu, unit("swiglu"), eager.swiglu),
        Subject("geglu: tanh", _glu, gb.geglu, unit("geglu"), eager.geglu),
        Subject("geglu: exact", _glu, *exact_geglu),
        Subject(
            "situ_glu",
            lambda s: [_leaf(s.tokens, 2 * s.intermediate, scale=4)],
            gb.situ_glu,
            unit("situ_glu"),
            eager.situ_glu,
        ),
        Subject(
            "glu_linear",
            lambda s: [*_glu(s), _leaf(s.hidden, s.intermediate)],
            gb.glu_linear,
            projected(unit("swiglu")),
            projected(eager.swiglu),
            products=True,
        ),
    ]


def subjects() -> list[Subject]:
    """Every row, in the order of the lessons."""
    fast = {"path": "fast"}
    return [
        *_layers(),
        Subject("logsumexp", _logits, gb.logsumexp, logsumexp.definition, eager.logsumexp),
        Subject(
            "cross_entropy",
            lambda s: [*_logits(s), _target(s)],
            gb.cross_entropy,
            cross_entropy.definition,
            eager.cross_entropy,
        ),
        _plain_loss("fast path", "fast", "precompute"),
        _plain_loss("general path", "general", "precompute"),
        _plain_loss("recompute, fast", "fast", "recompute"),
        _plain_loss("recompute, general", "general", "recompute"),
        _plain_loss("confident rows, fast", "fast", "precompute")._replace(make=_confident),
        _loss("bias, scale, softcap", "bias", ours=fast, logit_scale=0.7, softcap=5.0),
        _loss("z-loss, token weights", "token_weights", ours=fast, z_loss=0.05),
        _loss("smoothing, class weights", "class_weights", label_smoothing=0.1),
        _loss("excluded class", excluded_class=0),
        _l2warp(0.02),
        Subject(
            "linear_logprobs",
            _head,
            gb.linear_logprobs,
            lambda *args: _all_stats(*args)[0],
            eager.linear_logprobs,
            products=True,
        ),
        Subject(
            "linear_token_stats",
            _head,
            lambda *args: _differentiable(gb.linear_token_stats(*args)),
            _all_stats,
            _all_stats,
            products=True,
        ),
        Subject(
            "causal_lm_loss",
            _head,
            _causal_mean,
            _shifted(linear_cross_entropy.definition),
            _shifted(eager.linear_cross_entropy),
            products=True,
        ),
    ]
