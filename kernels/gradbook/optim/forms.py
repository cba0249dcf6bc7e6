"""The forms of a step's tensors. The kernels trust the addresses that they are given, so these must fit."""

import weakref
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradbook.optim import state
from gradbook_reference.adamw import Slots
from gradbook_reference.narrow import BLOCK, SIXTEEN_BITS


class Forms:
    """What some slots were like when they were checked. Only the gradients may move without a new check.

    One call into C++ compares the types, dtypes, devices, shapes and strides of the weights and gradients.
    For the state that would cost too much, so it must be the same tensors at the same addresses. No tensor
    is held, so a gradient or a state that the user drops is freed.
    """

    def __init__(self, slots: Slots) -> None:
        self.present = [x is not None for x in _state(slots)]
        self.places = self._places(slots)
        self.freed: list[Any] = []  # a new tensor may take the id and the address of a freed one
        self.watches = [weakref.ref(x, self.freed.append) for x in compress(_state(slots), self.present)]
        try:
            self.guards: Any = torch._C._dynamo.guards.TensorGuards(
                *slots.weights, *slots.grads, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
        except (AttributeError, TypeError):  # it is private. Without it, each step makes all the checks
            self.guards = None
        self.seeds = slots.seeds

    def match(self, slots: Slots) -> bool:
        """Whether the check still holds for these slots."""
        if self.guards is None or self.freed or slots.seeds != self.seeds:
            return False
        return self.guards.check(*slots.weights, *slots.grads) and self._places(slots) == self.places

    def _places(self, slots: Slots) -> tuple[list[int], list[int]]:
        tensors = list(compress(_state(slots), self.present))
        return list(map(id, tensors)), list(map(Tensor.data_ptr, chain(slots.weights, tensors)))


def _state(slots: Slots) -> Iterator[Any]:
    return chain(slots.remainders, slots.firsts, slots.seconds, slots.scales, slots.steps)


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
