"""Gradients that stay where a graph wrote them, so that they are not held twice."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from gradbook.runtime.graphs import Pool

LEAST_BYTES = 2**25  # smaller gradients are copied, which spares the next step a wait


class Loan:
    """The weights' gradients of one backward pass. They must be recalled before the pool is written again."""

    def __init__(self, pool: Pool, weights: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        self._pool = pool
        self._weights = weights
        self._grads = grads
        self._storages = [x.untyped_storage() for x in grads]
        self._own_references = self._references()

    def tensors(self) -> list[Tensor]:
        """New tensors on the gradients' memory, which autograd can keep as `.grad`."""
        return list(map(Tensor.detach, self._grads))

    def recall(self) -> bool:
        """Move each `.grad` out of the pool. False if anything else still holds a gradient, or a view of one.

        After an optimizer's `zero_grad()` there is nothing to move.
        """
        if self._references() == self._own_references:
            return True
        self._pool.synchronize()  # another stream may be writing to them
        pairs = enumerate(zip(self._weights, self._grads, strict=True))
        moved = [i for i, (weight, x) in pairs if weight.grad is not None and weight.grad.is_set_to(x)]
        for i, copy in zip(moved, copies([self._grads[i] for i in moved]), strict=True):
            self._weights[i].grad = copy
        references = self._references()
        for i in moved:
            if references[i] != self._own_references[i]:  # its holder must see what is added to `.grad`
                self._weights[i].grad = self._grads[i].detach()
        return references == self._own_references

    def _references(self) -> list[int]:
        """To each storage, from tensors and from Python."""
        return [torch._C._storage_Use_Count(x._cdata) + sys.getrefcount(x) for x in self._storages]


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each, by a few launches."""
    places: dict[torch.dtype, list[int]] = {}
    for i, x in enumerate(tensors):
        places.setdefault(x.dtype, []).append(i)
    made: dict[int, Tensor] = {}
    for alike in places.values():
        made.update(zip(alike, torch._foreach_mul([tensors[i] for i in alike], 1), strict=True))
    return [made[i] for i in range(len(tensors))]
