"""What the catalogue needs for the layer around the delta rule: its baselines, and packed rows."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.measure import delta_rule as delta_baselines
from gradbook.measure import eager
from gradbook.ops.mixers.delta_layer import Filter, Heads, Norm, delta_layer
from gradbook_reference import causal_conv1d, delta_rule, gated_rms_norm
from gradbook_reference.causal_conv1d import convolve, positions

_SEQUENCES = 6
_EPS = 1e-6


def eager_causal_conv1d(x: Tensor, weight: Tensor) -> Tensor:
    channels, width = weight.shape
    z = F.conv1d(x.mT, weight[:, None], padding=width - 1, groups=channels)
    return F.silu(z[..., : x.shape[1]]).mT


def eager_packed_conv1d(x: Tensor, weight: Tensor, bias: Tensor, cu_seqlens: Tensor) -> Tensor:
    return convolve(x, weight.unbind(1)[::-1], bias, positions(x, cu_seqlens))


def eager_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return (eager.rms_norm(x, weight) * F.silu(gate.float())).to(x.dtype)


def packed(conv: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`conv` on all the tokens in one row, as sequences that grow longer. The first ones may be empty."""

    def call(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        row = x.flatten(0, 1)[None]
        ends = torch.arange(_SEQUENCES + 1, device=x.device) ** 2 * row.shape[1] // _SEQUENCES**2
        return conv(row, weight, bias, cu_seqlens=ends.int())

    return call


def _heads(qkv: Tensor, z: Tensor) -> Heads:
    heads, dim = z.shape[2:]
    return Heads((qkv.shape[2] // dim - heads) // 2, dim, heads, dim)


def our_layer(qkv: Tensor, z: Tensor, g: Tensor, beta: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
    """The node between a Gated DeltaNet layer's projections, as the patch calls it for Qwen3.5."""
    conv, norm = Filter(weight, None, "silu", None), Norm(gain, _EPS, "silu")
    return delta_layer([qkv, z.flatten(2)], g, beta, _heads(qkv, z), conv, norm)


def _layer_of(
    conv: Callable[..., Tensor], rule: Callable[..., Tensor], norm: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    def layer(qkv: Tensor, z: Tensor, g: Tensor, beta: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
        parts = conv(qkv, weight).split(_heads(qkv, z).channels(), 2)
        q, k, v = (x.unflatten(2, (-1, len(gain))) for x in parts)
        return norm(rule(q, k, v, g, beta, normalize_qk=True), z, gain).flatten(2)

    return layer


layer_definition = _layer_of(
    partial(causal_conv1d.definition, activation="silu"), delta_rule.definition, gated_rms_norm.definition
)
eager_layer = _layer_of(eager_causal_conv1d, delta_baselines.eager, eager_gated_rms_norm)
