"""A gated unit between two FP8 matmuls. It writes FP8 each way, and keeps its inputs in FP8.

Gate and up come packed, as one matrix [tokens, gate | up], whose halves have a width that needs no padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference import fp8, glu
from gradbook_reference.fp8 import Scaled
from gradbook_reference.glu import Unit

WIDEST = 16384  # the twin holds a whole row of gate and of up


class Halves(NamedTuple):
    """Gate and up, for backward."""

    gate: Scaled
    up: Scaled


def forward(packed: Tensor, unit: Unit, h: Scaled, kept: Halves | None) -> None:
    """Fill `h` with the unit's output, and `kept` with its inputs."""
    fp8.cast([glu.forward(packed, None, unit)], h)
    if kept is not None:
        gate, up = glu.unpack(packed, None)
        fp8.cast([gate], kept.gate)
        fp8.cast([up], kept.up)


def _packed(kept: Halves) -> Tensor:
    return torch.cat([half.values.float() * half.scales[:, None] for half in kept], 1)


def transpose(kept: Halves, unit: Unit, scales: Tensor, factors: Tensor, out: Tensor) -> None:
    """`fp8.transpose` of h / scales, for an h that is made again. A value beyond the range stops at 448."""
    h = glu.forward(_packed(kept), None, unit) * (factors / scales)[:, None]
    fp8.transpose(h.clamp(-fp8.LARGEST, fp8.LARGEST), factors.new_ones(1), out)


def backward(dh: Tensor, kept: Halves, unit: Unit, dpacked: Scaled) -> None:
    """Fill `dpacked` with [dgate | dup]."""
    gradient, _ = glu.backward(dh.float(), _packed(kept), None, unit)
    assert gradient is not None
    fp8.cast([gradient], dpacked)
