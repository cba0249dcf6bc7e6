"""What the catalogue needs for the layer around the delta rule: its baselines, and packed rows."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.measure import delta_rule as delta_baselines
from gradbook.measure import eager
from gradbook.ops.mixers.delta_layer import Filter, Heads, Norm, delta_layer, unpack
from gradbook_reference import causal_conv1d, delta_rule, gated_rms_norm
from gradbook_reference.causal_conv1d import convolve, positions

_SEQUENCES = 6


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


def _heads(g: Tensor, filters: Tensor, gain: Tensor) -> Heads:
    dim = gain.shape[0]
    return Heads((filters.shape[0] // dim - g.shape[2]) // 2, dim, g.shape[2], dim)


def our_layer(qkvz: Tensor, g: Tensor, beta: Tensor, filters: Tensor, gain: Tensor) -> Tensor:
    """The node between a layer's projections, with q | k | v | z for each key head in turn."""
    heads = _heads(g, filters, gain)
    return delta_layer([qkvz], g, beta, heads, Filter(filters, None, "silu", None), Norm(gain, 1e-6, "silu"))


def _layer(
    conv: Callable[..., Tensor], rule: Callable[..., Tensor], norm: Callable[..., Tensor],
    qkvz: Tensor, g: Tensor, beta: Tensor, filters: Tensor, gain: Tensor,
) -> Tensor:  # fmt: skip
    heads = _heads(g, filters, gain)
    *parts, z = unpack([qkvz], heads)
    convolved = conv(torch.cat([x.flatten(2) for x in parts], 2), filters)
    q, k, v = (x.unflatten(2, (-1, heads.key_dim)) for x in convolved.split(heads.channels(), 2))
    return norm(rule(q, k, v, g, beta, normalize_qk=True), z.reshape(v.shape), gain).flatten(2)


layer_definition = partial(
    _layer,
    partial(causal_conv1d.definition, activation="silu"),
    delta_rule.definition,
    gated_rms_norm.definition,
)
eager_layer = partial(_layer, eager_causal_conv1d, delta_baselines.eager, eager_gated_rms_norm)
