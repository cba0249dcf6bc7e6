"""Moves small gradients into large blocks while a backward pass is captured.

The allocator keeps small tensors in segments of their own. Adapters' gradients would add all of those to the
pool, though the activations leave room for them as backward goes on.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

_SMALL = 2**20  # bytes, to the allocator
_BLOCK = 2**23
_ALIGNMENT = 128


@contextmanager
def gathering(weights: Iterable[Tensor]) -> Iterator[None]:
    """In the block, backward leaves most small `.grad`s of those weights as views of a few large tensors."""
    waiting: dict[torch.dtype, list[Any]] = {}
    seen: set[Tensor] = set()

    def gather(weight: Tensor) -> None:
        if weight in seen or weight.grad is None:  # a second part is added in place
            return
        seen.add(weight)
        alike = waiting.setdefault(weight.dtype, [])
        alike.append(weight)
        if sum(x.nbytes for x in alike) >= _BLOCK:
            block = torch.cat([x.grad.flatten() for x in alike])
            for x, piece in zip(alike, block.split([x.numel() for x in alike]), strict=True):
                x.grad = piece.view(x.shape)
            alike.clear()

    with ExitStack() as stack:
        for weight in weights:
            if weight.nbytes <= _SMALL and weight.nbytes % _ALIGNMENT == 0 and weight.is_contiguous():
                stack.callback(weight.register_post_accumulate_grad_hook(gather).remove)
        yield
