"""What a linear layer computes, whatever module wraps it.

A description holds the layer's own parameters and nothing that is computed from them. So it stays true while
their values change, and may be kept between calls.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.ops.linear.format import AnyFormat


class Adapter(NamedTuple):
    """The term `scale · (dropout(x) @ a.T @ b.T + bias)`."""

    a: Tensor
    b: Tensor
    scale: float = 1.0
    dropout: float = 0.0
    bias: Tensor | None = None


class Projection(NamedTuple):
    """`x @ W.T + bias`, plus each adapter's term. `weight` is None if the format holds all of W."""

    format: AnyFormat
    weight: Tensor | None
    bias: Tensor | None = None
    adapters: tuple[Adapter, ...] = ()

    def total_bias(self) -> Tensor | None:
        """The layer's bias plus those of its adapters."""
        total = self.bias
        for adapter in self.adapters:
            if adapter.bias is not None:
                term = adapter.scale * adapter.bias
                term = term if self.weight is None else term.to(self.weight.dtype)
                total = term if total is None else total + term
        return total


def joined(adapters: Sequence[Adapter]) -> tuple[Tensor, float]:
    """One b and one scale that serve the adapters' stacked a."""
    if len(adapters) == 1:
        return adapters[0].b, adapters[0].scale
    return torch.cat([adapter.b * adapter.scale for adapter in adapters], 1), 1.0
