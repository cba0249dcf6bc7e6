"""What the projection's autograd node asks of the work that it runs: one call, or a whole MLP."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradbook.ops.core.binding import Tensors


class Begun(NamedTuple):
    """Forward, up to the point at which backward's tensors can be saved.

    Attributes:
        outputs: One for each layer. `finish` fills them.
        kept: For each of the node's tensors, what backward needs in its place, or None.
        s: The input, shrunk by the adapters. None if there are none, or if backward computes it again.
        finish: Does the wide matmuls. None if they are done.
    """

    outputs: tuple[Tensor, ...]
    kept: Tensors
    s: Tensor | None
    finish: Callable[[], object] | None


class EagerWork(Protocol):
    """It holds all but the tensors that can have a gradient. Those come as one sequence, with x first."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the matmuls' operands and of the outputs."""

    @property
    def keeps_x(self) -> bool:
        """Whether backward reads x."""

    def begin(self, tensors: Tensors) -> Begun:
        """Start forward."""

    def backward(self, needs: Sequence[bool], kept: Tensors, s: Tensor | None, dys: Tensors) -> Tensors:
        """A gradient for each tensor that needs one. An output that was not used has None in `dys`."""


class Work(EagerWork, Protocol):
    """Work that a custom op can run too."""

    def keep(self, tensors: Tensors) -> Tensors:
        """What `begin` would keep, from the node's tensors themselves. A custom op saves those."""

    def allocate(self, tensors: Tensors) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """Empty tensors like the outputs and s, for the compiler."""
