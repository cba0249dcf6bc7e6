"""The tensors of a call of the projection, by name."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")


class Inputs(NamedTuple, Generic[T]):
    """A call's tensors. The same record holds their gradients, and whether each needs one."""

    x: T  # [..., in]; with a unit, its gate
    up: T | None  # None without a unit, or if x is packed as [..., gate | up]
    a: T  # [the sum of the ranks, in]; None without adapters
    weights: Sequence[T]  # one for each layer
    biases: Sequence[T]  # one for each layer
    bs: Sequence[T]  # [out, rank], for each layer that has adapters

    def flat(self) -> tuple[T | None, ...]:
        """As autograd takes them."""
        return self.x, self.up, self.a, *self.weights, *self.biases, *self.bs


Operands = Inputs[Tensor]  # a tensor that the call lacks is None
Gradients = list[Tensor | None]
# From the operands and the dys, dh = Σ dy · W. It is written to the third argument, or if the fourth, added.
ThroughWeights = Callable[[Operands, Sequence[Tensor | None], Tensor | None, bool], Tensor]


@functools.cache
def splitter(n: int) -> Callable[[Sequence[T]], tuple]:
    """Cuts autograd's sequence for n layers into the fields of `Inputs`, which it lists in their order."""
    return operator.itemgetter(0, 1, 2, slice(3, 3 + n), slice(3 + n, 3 + 2 * n), slice(3 + 2 * n, None))
