"""Finds out which gated unit some code computes, for the probes of MLPs and of experts."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.facts import Facts
from gradbook.ops.layers.glu import glu
from gradbook_reference.glu import ACTIVATIONS, Unit

UNKNOWN = "its activation is none of SwiGLU, GeGLU and SiTU-GLU"
_MODES = ((True, torch.float32), (False, torch.float32), (True, torch.bfloat16), (True, torch.float16))

Found = TypeVar("Found")


def sample(width: int, dtype: torch.dtype) -> Tensor:
    """Values over as many orders of magnitude as that dtype can check."""
    return probe.sample(2, 14, width, dtype=dtype, decades=(-3, 6) if dtype is torch.float32 else (-1, 1))


def in_every_mode(spy: nn.Module, trial: Callable[[torch.dtype], Found | None]) -> Found:
    """What `trial` finds, in training and in evaluation. In 16 bits it only checks, and gives None."""
    found = set()
    for training, dtype in _MODES:
        spy.training = training
        result = trial(dtype)
        if result is not None:
            found.add(result)
    if len(found) != 1:
        raise Decline("it differs between training and evaluation")
    return found.pop()


def constants(facts: Facts) -> list[float]:
    """The positive numbers that the code has read from its layer."""
    return [float(x) for _, x in facts.values if type(x) in (int, float) and 0 < x < math.inf]


def smooth(facts: Facts) -> list[Unit]:
    """The units without a clamp that the code may compute."""
    caps = constants(facts)
    capped = [Unit("situ_glu", gate_cap, up_cap) for gate_cap in caps for up_cap in (*caps, None)]
    return [*map(Unit, ACTIVATIONS), *capped]


def which(gated: Tensor, inputs: list[Tensor], facts: Facts) -> Unit | None:
    """The unit that makes `gated` from gate and up, or from one packed tensor. None if there is none."""
    gate = inputs[0]
    up = inputs[1] if len(inputs) == 2 else None
    has_two_halves = gate.shape[-1] % 2 == 0 if up is None else gate.shape == up.shape
    if not has_two_halves:
        return None
    for unit in smooth(facts):
        if probe.agree([gated], [glu(gate, up, unit)], inputs):
            return unit
    return None
