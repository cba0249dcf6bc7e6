"""The forms of a step's tensors. The kernels trust the addresses that they are given, so these must fit."""

from collections.abc import Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradbook.optim import state
from gradbook_reference.adamw import Slots
from gradbook_reference.narrow import BLOCK, SIXTEEN_BITS


class Forms:
    """The types, dtypes, devices, shapes and strides of some slots, which one call into C++ compares.

    It holds no tensor, so a gradient or a state that the user drops is freed.
    """

    def __init__(self, slots: Slots) -> None:
        self.seeds = slots.seeds
        self.present = [x is not None for x in chain(*slots[:-1])]
        try:
            make = torch._C._dynamo.guards.TensorGuards
            self.guards: Any = make(*self._tensors(slots), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        except (AttributeError, TypeError):  # it is private. Without it, each step makes all the checks
            self.guards = None

    def _tensors(self, slots: Slots) -> Any:
        return compress(chain(*slots[:-1]), self.present)

    def match(self, slots: Slots) -> bool:
        """Whether these slots have the same places in the optimizer, and the same forms."""
        if self.guards is None or slots.seeds != self.seeds:
            return False
        return bool(self.guards.check(*self._tensors(slots)))


def check(slots: Slots) -> None:
    """Raises `RuntimeError` unless the gradients and the state fit the weights, which are of one kind."""
    weights, seconds, dtype = slots.weights, slots.seconds, slots.weights[0].dtype
    shapes = _each("shape", weights)

    def are_here(tensors: Sequence[Any]) -> bool:
        return set(_each("device", tensors)) == {weights[0].device}

    def are(tensors: Sequence[Any], form: torch.dtype) -> bool:
        if any(x is None for x in tensors) or set(_each("dtype", tensors)) != {form}:
            return False
        return are_here(tensors) and all(map(Tensor.is_contiguous, tensors))

    if not (
        _each("shape", seconds) == shapes
        and are_here(seconds)
        and seconds[0].dtype in [state.moment_dtypes(dtype, bits)[1] for bits in (16, 8)]
        and {x is None for x in slots.remainders} == {dtype not in SIXTEEN_BITS}
    ):
        raise RuntimeError(
            "AdamW: a parameter's size, dtype or device has changed since its state was made. After a move "
            "or a cast, optimizer.load_state_dict(optimizer.state_dict()) makes the state follow"
        )
    if _each("shape", slots.grads) != shapes or not are_here(slots.grads):
        raise RuntimeError("AdamW: a gradient has another shape or device than its parameter")
    bits = 8 if seconds[0].dtype == torch.uint8 else 16
    first, second = state.moment_dtypes(dtype, bits)
    fits = are(slots.steps, torch.int32) and are(seconds, second)
    fits = fits and are(slots.firsts, first) and _each("shape", slots.firsts) == shapes
    if dtype in SIXTEEN_BITS:
        fits = fits and are(slots.remainders, torch.int8) and _each("shape", slots.remainders) == shapes
    if bits == 8:
        scales: Any = slots.scales
        fits = fits and are(scales, torch.float32)
        fits = fits and all(x.numel() * BLOCK >= 3 * w.numel() for x, w in zip(scales, weights, strict=True))
    if not fits:
        raise RuntimeError(
            "AdamW: part of the state has been cast, moved or reshaped; it must keep its own form, and be "
            "contiguous"
        )


def _each(name: str, tensors: Sequence[Any]) -> list[Any]:
    return list(map(attrgetter(name), tensors))
