"""Memory that its owner does not need for a while, and that an op may use as scratch within one call.

A CUDA graph's pool is largely idle between its forward and its backward, which is when the head runs.
"""

import threading
import weakref

import torch
from torch import Tensor

from gradbook_reference.pieces import has_values

_latest = threading.local()


class Offer:
    """Offers `memory`, a vector of bytes, to this thread's current stream, while this object lives."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.place = _place(memory)
        _latest.offer = weakref.ref(self)


def nbytes(like: Tensor) -> int:
    """How much is on offer to a call on `like`."""
    memory = _offered(like)
    return 0 if memory is None else len(memory)


def empty(like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """A matrix in the spare memory if it fits there, or else a new one. It must not outlive the call."""
    memory = _offered(like)
    size = rows * cols * dtype.itemsize
    if memory is None or not 0 < size <= len(memory):
        return like.new_empty(rows, cols, dtype=dtype)
    return memory[:size].view(dtype).view(rows, cols)


def _offered(like: Tensor) -> Tensor | None:
    offer = _latest.offer() if hasattr(_latest, "offer") else None
    if offer is None or not has_values(like) or offer.place != _place(like):
        return None
    return offer.memory


def _place(x: Tensor) -> object:
    return torch.cuda.current_stream(x.device) if x.is_cuda else x.device
