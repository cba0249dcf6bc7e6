"""The limit on a decoder's activations, and what the latest step did to meet it."""

import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.memory import free_memory

Limit = float | str | None  # `activation_bytes`: a number of bytes, "auto", or no limit


class MemoryPlan(NamedTuple):
    """What the latest training step did.

    Attributes:
        recomputed: For each layer, `"nothing"`, `"mlp"` or `"layer"`.
        kept: The bytes that the decoder kept on its device between forward and backward.
        budget: The bound on them, which `"auto"` works out at each step. None if there was none.
        least: The smallest budget that this batch could have had.
        offloaded: The bytes that waited in host memory.
    """

    recomputed: tuple[str, ...]
    kept: int
    budget: int | None
    least: int
    offloaded: int


class Budget:
    """The state that a decoder's layers share. It refers to the model weakly, so `del model` frees the model.

    Attributes:
        layers: The number of layers.
        uncounted: The number of modules outside the layers that save hidden states, such as an unfused final
            norm. Each is allowed three float32 copies.
        kept_everything: Under "auto", the plan and the workspace of each kind of batch that has run with
            nothing recomputed.
    """

    def __init__(self, model: nn.Module, layers: int, limit: Limit, offload: bool, uncounted: int) -> None:
        self.model = weakref.ref(model)
        self.layers = layers
        self.limit = limit
        self.offload = offload
        self.uncounted = uncounted
        self.latest: MemoryPlan | None = None
        self.on_gpu = True
        self.kept_everything: dict[Hashable, tuple[MemoryPlan, int]] = {}
        self._rooms: dict[tuple[torch.Size, torch.dtype], tuple[int, int]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Budget":
        """A copy of the model gets its own budget. A copy of one layer, as PEFT makes, shares this one."""
        if id(self.model()) not in memo:
            return self
        other = Budget(memo[id(self.model())], self.layers, self.limit, self.offload, self.uncounted)
        other.latest = self.latest
        other.on_gpu = self.on_gpu
        return other

    def model_trains(self) -> bool:
        """Whether the model is in training mode, even if its frozen layers are not."""
        return getattr(self.model(), "training", False)

    def room(self, x: Tensor, trained: list[Tensor]) -> tuple[float, int]:
        """The bytes that this step may use, and how many of them the head needs."""
        if self.limit is None:
            return math.inf, 0
        if not isinstance(self.limit, str):
            return self.limit, 0
        if not x.is_cuda:
            return math.inf, 0
        key = (x.shape, x.dtype)
        # The capture of a CUDA graph reuses the figures of its last eager step.
        if key not in self._rooms or not torch.cuda.is_current_stream_capturing():
            self._rooms[key] = free_memory.room(self.model() or nn.Module(), x, trained)
        return self._rooms[key]
