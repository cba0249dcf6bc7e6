"""A CUDA graph's semantics on a CPU: operators are recorded once, and run again on the same memory.

No Python of the captured code runs in a replay, so what a real graph bakes in is baked in here too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from gradbook.runtime import graphs

Step = tuple[Any, ...]
_READS = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero")


class Tape(TorchDispatchMode):
    """Records the operators that run in its `with` block.

    Attributes:
        steps: Each operator, with its arguments and its results.
    """

    def __init__(self, draws: dict[bytes, list[Step]] | None = None) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._draws = {} if draws is None else draws  # those that lead from the start to each generator state
        self._draws.setdefault(_generator_state(), [])
        self._earlier: dict[int, list[Step]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if name in _READS:
            raise graphs.WaitError(f"{name} is a synchronizing operation, which a graph cannot hold")
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        before, result = _generator_state() if is_random else b"", op(*args, **(kwargs or {}))
        if not op.is_view and "empty" not in name:  # those launch no kernel
            self.steps.append((op, *tree_map_only(Tensor, _address, (args, kwargs or {}, result))))
        if is_random and _generator_state() != before:
            earlier = self._earlier[len(self.steps) - 1] = self._draws[before]
            self._draws.setdefault(_generator_state(), [*earlier, self.steps[-1]])
        return result

    @torch.no_grad()
    def replay(self) -> None:
        """Run the operators again. Each reads and writes the memory that it did when it was recorded."""
        start = torch.get_rng_state()
        with torch.autocast("cpu", enabled=False):
            for i, (op, args, kwargs, results) in enumerate(self.steps):
                if i in self._earlier:  # a graph holds each draw's offset from where the replay starts
                    torch.set_rng_state(start)
                    for draw, *arguments, _ in self._earlier[i]:
                        given, named = tree_map_only(Tensor, torch.clone, arguments)
                        draw(*given, **named)
                for old, new in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor) and old is not new:
                        old.copy_(new)


def _generator_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _address(x: Tensor) -> Tensor:
    """The memory of `x`, which no later change to the object `x` affects."""
    memory = x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return memory.conj() if x.is_conj() else memory


class TapePool:
    """A `graphs.Pool` of tapes."""

    nbytes = 0
    is_one_range = True
    generator = torch.default_generator

    def __init__(self, device: torch.device) -> None:
        self._draws: dict[bytes, list[Step]] = {}

    def capture(self, work: graphs.Work) -> graphs.Work:
        state = self.generator.get_state()
        # transformers asks this, and then builds its masks without reading them.
        with mock.patch("torch.cuda.is_current_stream_capturing", lambda: True), Tape(self._draws) as tape:
            work()
        self.generator.set_state(state)
        return tape.replay

    def place_for(self, x: Tensor) -> Tensor:
        with _disable_current_modes():  # a tape runs as it records, so it needs real values
            return x.detach().clone(memory_format=torch.contiguous_format)

    def borrow(self, x: Tensor) -> Tensor:
        with _disable_current_modes():
            return _address(x.detach())

    def in_use(self) -> Sequence[graphs.Block]:
        return []

    def largest_gap(self, blocks: Sequence[graphs.Block]) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)  # each tensor of a tape has memory of its own

    def synchronize(self) -> None:
        pass

    def free_bytes(self) -> int:
        return 2**62


@contextmanager
def tapes_for_graphs() -> Iterator[None]:
    """In the block, `hf.patch(model, replay=True)` captures tapes on a CPU."""
    with mock.patch.multiple(graphs, has_graphs=lambda device: device.type == "cpu", pool_for=TapePool):
        yield
