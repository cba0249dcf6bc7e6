"""When a step that trains the decoder's own weights keeps the GPU busy, so that a graph would not pay.

A graph keeps room for its gradients in its pool, so accumulating them holds them twice.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from gradbook.hf.core.decline import Decline

# An H100's. On a slower card a step is busier still.
_FLOPS = 6e14
_BYTES_A_SECOND = 3e12
_BYTES_A_WEIGHT = 20  # read or written in a step of bf16: by three matmuls, and by AdamW
_HOST_SECONDS = 3e-3  # to launch a layer's forward and backward, on a slow host


class Trained(NamedTuple):
    """The trained weights of an average layer. A token meets all the `dense` ones, but few experts."""

    dense: float
    total: float

    @staticmethod
    def of(modules: Iterable[nn.Module], layers: int) -> "Trained":
        trained = [x for module in modules for x in module.parameters(recurse=False) if x.requires_grad]
        dense = sum(x.numel() for x in trained if x.dim() == 2)
        return Trained(dense / layers, sum(x.numel() for x in trained) / layers)

    def obstacle(self, tokens: int) -> Decline | None:
        seconds = 6 * tokens * self.dense / _FLOPS + _BYTES_A_WEIGHT * self.total / _BYTES_A_SECOND
        if seconds < _HOST_SECONDS:
            return None
        return Decline("its trained weights keep the GPU busy without graphs", warns=False)
