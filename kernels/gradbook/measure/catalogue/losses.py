"""The entries of the losses, on logits and on the fused head."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gradbook as gb
from gradbook.measure import accuracy, eager
from gradbook.measure.catalogue.entry import Benchmark, Function, Op
from gradbook.measure.inputs import Size
from gradbook_reference import (
    cross_entropy,
    divergence,
    linear_cross_entropy,
    logsumexp,
    soft_targets,
    sparse,
    token_stats,
)

_HEAD = ("x", "weight", "target")


def with_options(loss: Function, tensors: Sequence[str], **options: Any) -> Function:
    """`loss` as a function of tensors alone. Those after the target become the keywords `tensors`."""

    def call(hidden: Tensor, weight: Tensor, target: Tensor, *others: Tensor) -> Tensor:
        return loss(hidden, weight, target, **dict(zip(tensors, others, strict=True)), **options)

    return call


def _loss(name: str, *tensors: str, ours: dict[str, str] | None = None, **options: Any) -> Op:
    """`tensors` names the options that are tensors, and `ours` are keywords for gradbook alone."""
    fused, ours = partial(with_options, gb.linear_cross_entropy, tensors, **options), ours or {}
    return Op(
        f"linear_cross_entropy: {name}",
        (*_HEAD, *tensors),
        fused(**ours),
        with_options(linear_cross_entropy.definition, tensors, **options),
        with_options(eager.linear_cross_entropy, tensors, **options),
        is_loss=True,
        has_matmuls=True,
        unforced=fused(**{key: "auto" if x in ("fast", "precompute") else x for key, x in ours.items()}),
    )


def _plain_loss(name: str, path: str, schedule: str) -> Op:
    return _loss(name, ours={"path": path, "schedule": schedule})._replace(path=path)


def _confident(s: Size) -> list[Tensor]:
    rows = accuracy.confident(s.tokens, s.hidden, s.vocab, device=torch.get_default_device())
    return [rows.hidden.float().requires_grad_(), rows.weight.float().requires_grad_(), rows.target]


def _l2warp(strength: float) -> Op:
    def potential(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return strength / 2 * (hidden @ weight.T).amax(-1).square().mean()

    return _loss("l2warp", l2warp=strength)._replace(potential=potential)


def _all_stats(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    return _differentiable(token_stats.definition(hidden @ weight.T, target))


def _our_stats(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    return _differentiable(gb.linear_token_stats(hidden, weight, target))


def _differentiable(stats: gb.TokenStats) -> tuple[Tensor, ...]:
    return stats.logprob, stats.logsumexp, stats.entropy, stats.mean_logit, stats.max_logit


def _causal_mean(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    total, count = gb.causal_lm_loss(hidden[None], weight, labels[None])
    return total / count


def _shifted(loss: Function) -> Function:
    return lambda hidden, weight, labels: loss(hidden[:-1], weight, labels[1:])


def loss_ops() -> list[Op]:
    loss, fast = partial(Op, is_loss=True), {"path": "fast"}
    head = partial(loss, has_matmuls=True)
    # The logits are read twice, and their gradient is written.
    rows = Benchmark(3, ("per_token",), [(8192, 128256)], suite="rows")
    return [
        loss(
            "cross_entropy",
            ("logits", "target"),
            gb.cross_entropy,
            cross_entropy.definition,
            eager.cross_entropy,
            rows._replace(upstream=("loss",), scale=3),
        ),
        loss("logsumexp", ("logits",), gb.logsumexp, logsumexp.definition, eager.logsumexp, rows),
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
        head(
            "linear_logprobs", _HEAD, gb.linear_logprobs, lambda *x: _all_stats(*x)[0], eager.linear_logprobs
        ),
        head("linear_token_stats", _HEAD, _our_stats, _all_stats, _all_stats),
        head(
            "causal_lm_loss",
            _HEAD,
            _causal_mean,
            _shifted(linear_cross_entropy.definition),
            _shifted(eager.linear_cross_entropy),
        ),
    ]


def _divergence(name: str, **options: Any) -> Op:
    def masked(loss: Function) -> Function:
        return lambda *tensors: loss(*tensors[:4], mask=tensors[4] != -100, **options)

    ours, formula, plain = map(masked, (gb.linear_divergence, divergence.definition, eager.linear_divergence))
    inputs = ("x", "weight", "teacher_x", "teacher_weight", "target")
    return Op(f"linear_divergence: {name}", inputs, ours, formula, plain, is_loss=True, has_matmuls=True)


def distillation_ops() -> list[Op]:
    head = partial(Op, is_loss=True, has_matmuls=True)
    return [
        _divergence("forward KL"),
        _divergence("reverse KL", beta=1.0),
        _divergence("JSD, per token", beta=0.3, reduction="none"),
        head(
            "linear_soft_cross_entropy",
            ("x", "weight", "ids", "probs"),
            gb.linear_soft_cross_entropy,
            sparse.definition,
            eager.linear_soft_cross_entropy,
        ),
        head(
            "linear_logprobs: K ids",
            ("x", "weight", "ids"),
            gb.linear_logprobs,
            sparse.logprobs_definition,
            eager.linear_logprobs_at,
        ),
        Op(
            "cross_entropy: probabilities",
            ("logits", "soft_target"),
            gb.cross_entropy,
            soft_targets.definition,
            eager.cross_entropy,
            is_loss=True,
        ),
    ]
