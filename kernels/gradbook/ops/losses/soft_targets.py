"""`cross_entropy` for targets that are probabilities, bound to autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_same_shape
from gradbook.ops.losses.checks import Weights, check_probabilities, check_weights
from gradbook_reference.loss import Options, unsupported
from gradbook_reference.precision import compute_dtype
from gradbook_reference.soft_targets import Statistics, Terms
from gradbook_reference.statistics import Classes

_OPTIONS = ("ignore_index", "reduction", "label_smoothing", "logit_scale", "softcap", "z_loss")


class _Settings(NamedTuple):
    fused: bool
    inplace_backward: bool
    options: Options


class _Inputs(NamedTuple):
    logits: Tensor
    target: Tensor
    weights: Weights


class _Outputs(NamedTuple):
    loss: Tensor
    stats: Statistics


class _Saved(NamedTuple):
    logits: Tensor
    target: Tensor
    weights: Weights
    stats: Statistics


def _classes(o: Options, z: Tensor, weights: Weights) -> Classes:
    w = weights.class_weights
    w = None if w is None else w.to(compute_dtype(z.dtype)).contiguous()
    return Classes(o.logit_scale, o.softcap, weights=w)


def _weighted(per_token: Tensor, o: Options, weights: Weights) -> Tensor:
    """Applies the factor by which each token's loss is multiplied."""
    if weights.token_weights is not None:
        per_token = per_token * weights.token_weights.to(per_token.dtype)
    return per_token / max(len(per_token), 1) if o.reduction == "mean" else per_token


class _SoftTargets(Op[_Settings, _Inputs, _Outputs, _Saved]):
    def forward(self, s: _Settings, inputs: _Inputs) -> _Outputs:
        z, target, weights = inputs
        o = s.options
        code = implementation(s.fused).soft_targets
        check_probabilities("target", target)
        stats = code.forward(z, target, _classes(o, z, weights), o.label_smoothing)
        penalty = o.z_loss * (stats.top + stats.log_sum).square() if o.z_loss else 0
        loss = _weighted(stats.cross_entropy + penalty, o, weights)
        return _Outputs(loss if o.reduction == "none" else loss.sum(), stats)

    def save(self, inputs: _Inputs, outputs: _Outputs) -> _Saved:
        return _Saved(*inputs, outputs.stats)

    def backward(
        self, s: _Settings, needs: Flags, saved: _Saved, grad: _Outputs, out: Tensor | None = None
    ) -> Tensors:
        z, target, weights, stats = saved
        o = s.options
        code = implementation(s.fused).soft_targets
        upstream = _weighted(grad.loss.expand(len(z)), o, weights).contiguous()
        mass = stats.mass + 2 * o.z_loss * (stats.top + stats.log_sum) if o.z_loss else stats.mass
        terms = Terms(stats.top, stats.log_sum, upstream * mass, upstream)
        dz = z.new_empty(z.shape) if needs.logits and out is None else out
        dtarget = target.new_empty(target.shape) if needs.target else None
        code.backward(z, target, _classes(o, z, weights), o.label_smoothing, terms, dz, dtarget)
        return dz, dtarget

    def eager_backward(self, s: _Settings, needs: Flags, saved: _Saved, grad: _Outputs) -> Tensors:
        z = saved.logits.detach()
        rows_are_apart = z.stride(1) == 1 and z.stride(0) >= z.shape[1]
        if not (s.inplace_backward and needs.logits and rows_are_apart):
            return self.backward(s, needs, saved, grad)
        torch.autograd.graph.increment_version(z)  # so that whatever else saved the logits raises
        return self.backward(s, needs, saved, grad, out=z)

    def fake_forward(self, s: _Settings, inputs: _Inputs) -> _Outputs:
        z = inputs.logits
        loss, *stats = [z.new_empty(z.shape[0], dtype=compute_dtype(z.dtype)) for _ in range(5)]
        return _Outputs(loss if s.options.reduction == "none" else loss.new_empty(()), Statistics(*stats))

    def fake_backward(self, s: _Settings, needs: Flags, saved: _Saved, grad: _Outputs) -> Tensors:
        return [x.new_empty(x.shape) if need else None for x, need in zip(saved[:2], needs[:2], strict=True)]


SOFT_TARGETS = _SoftTargets("cross_entropy_soft_targets", _Settings, _Inputs, _Outputs, _Saved)


def soft_cross_entropy(
    logits: Tensor, target: Tensor, options: Options, class_weights: Tensor | None,
    token_weights: Tensor | None, inplace_backward: bool,
) -> Tensor:  # fmt: skip
    """The rest of a call of `cross_entropy`, whose logits and options have been checked."""
    op = "cross_entropy"
    vocab = logits.shape[-1]
    check_same_shape(op, "target", target, "logits", logits)
    refused = "an ignore_index that is a class" if options.ignore_index >= 0 else None
    refused = refused or unsupported(options, _OPTIONS)
    if refused:
        raise ValueError(f"{op}: target holds probabilities, but {refused} needs integer classes")
    weights = check_weights(op, class_weights, token_weights, target[..., 0], vocab)
    inputs = _Inputs(logits.reshape(-1, vocab), target.reshape(-1, vocab), weights)
    loss = SOFT_TARGETS(_Settings(use_triton(logits), inplace_backward, options), inputs).loss
    return loss.view(logits.shape[:-1]) if options.reduction == "none" else loss
