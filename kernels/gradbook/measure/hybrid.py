"""What the catalogue needs for the layer around the delta rule: its baselines, and packed rows."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.measure import eager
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
