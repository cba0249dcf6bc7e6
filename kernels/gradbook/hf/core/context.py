"""What one part of the patch tells another, past the model's own code. Each thread has its own."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from torch import nn

from gradbook.hf.core.reader import Reader


class Context(threading.local):
    """Where this thread is in a patched model's call.

    Attributes:
        reader: The loss that the decoder's output goes to.
        attention: The call of an attention layer, for its projections and its rotation.
        tiled_mlp: The MLP that the memory budget wants run in tiles.
        offers: The adapters that PEFT has around the experts that are about to run.
        expert_costs: Where experts note what a call costs, while the budget records their layer.
        forward_pass: The budget's count of the layers so far.
        unasked_cache: A token of the training call under way, if its caller has asked for no cache.
        servers: What runs in place of TRL's private heads, by their names.
    """

    reader: Reader | None = None
    attention: Any = None
    tiled_mlp: nn.Module | None = None
    offers: tuple[Any, ...] = ()
    expert_costs: list[Any] | None = None
    forward_pass: Any = None
    unasked_cache: object = None
    servers: Mapping[str, Callable[..., object]] = MappingProxyType({})

    @contextmanager
    def having(self, name: str, value: object) -> Iterator[None]:
        """In the block, that attribute has that value."""
        outer = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, outer)


context = Context()
