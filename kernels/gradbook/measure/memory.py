"""The memory meter: the bytes that a forward and backward pass hold, counted exactly and without a GPU.

It sees each tensor that a PyTorch op returns, and a weak reference to the storage tells it when it is freed.
It does not see scratch space inside one op, or the allocator's rounding.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from gradbook.measure.tensors import name_arguments, storage_key, tensors_in


class Sample(NamedTuple):
    """The bytes alive just after an op that allocated."""

    op: str
    phase: str  # "forward" or "backward"
    live: int
    grown: int  # how many of them the op added


class Saved(NamedTuple):
    """A storage that autograd keeps for backward, however many nodes share it."""

    name: str  # the argument's name, or the op that made it
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    kind: str  # "input", "parameter" (any other existing tensor), "intermediate" or "output"


@dataclass(frozen=True)
class Memory:
    """What `measure` found. Every figure is in bytes, and none counts the upstream gradient.

    Attributes:
        peak: The most that was alive at once, above the inputs. Outputs and gradients count.
        held: What is alive between forward and backward, above the inputs and outputs.
        outputs: The size of the outputs.
        gradients: The size of the gradients.
        saved: What autograd keeps for backward, inputs included.
        timeline: A sample for each op that allocated.
    """

    peak: int
    held: int
    outputs: int
    gradients: int
    saved: tuple[Saved, ...]
    timeline: tuple[Sample, ...]

    @property
    def saved_bytes(self) -> int:
        """The size of everything in `saved`, inputs included."""
        return sum(tensor.nbytes for tensor in self.saved)


@functools.cache  # a second mode would copy the first one's tensors, and the meter would count the copies
def shapes_only() -> FakeTensorMode:
    """A `with` block whose new tensors have shapes and dtypes but no memory, so that any size is free.

    Ops on them compute nothing and kernels are not launched, but the meter counts what they would allocate.
    """
    return FakeTensorMode(allow_non_fake_inputs=True)


class MemoryMeter(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside a `with` block, for as long as they live.

    Attributes:
        live: The bytes alive now.
        timeline: A sample for each op that allocated.

    Examples:
        >>> from gradbook.measure.memory import MemoryMeter
        >>> x = torch.ones(1000)
        >>> with MemoryMeter() as meter:
        ...     y = (x + 1).exp()
        >>> meter.peak, meter.live
        (8000, 4000)
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.timeline: list[Sample] = []
        self._sizes: dict[int, int] = {}
        self._makers: dict[int, str] = {}
        self._between_nodes = False
        self._addend: int | None = None

    @property
    def peak(self) -> int:
        """The most bytes that were alive at once."""
        return max((sample.live for sample in self.timeline), default=0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "gradbook":
            raise RuntimeError(f"the meter cannot see inside {func}: measure the call without torch.compile")
        # The interpreter wraps a kernel's own storages in new tensors with `set_`.
        if func.namespace == "prim" or func.overloadpacket is torch.ops.aten.set_:
            return func(*args, **(kwargs or {}))
        op = func.overloadpacket.__name__
        older = set() if op == "lift_fresh" else set(map(storage_key, tensors_in((args, kwargs))))
        self._addend = None
        result = func(*args, **(kwargs or {}))
        # Views allocate nothing, though under `shapes_only` a view of a real tensor gets a new storage.
        if func.is_view and op != "lift_fresh":
            return result
        grown = [self._track(x, op) for x in tensors_in(result) if self._is_ours(x, older)]
        if any(grown):
            phase = "forward" if torch._C._current_graph_task_id() < 0 else "backward"
            self.timeline.append(Sample(op, phase, self.live, sum(grown)))
            if self._between_nodes and op == "add" and args[0].shape == result.shape:
                first, second = map(storage_key, args[:2])
                self._addend = first if first != second else None
        return result

    def _is_ours(self, x: Tensor, older: set[int]) -> bool:
        return storage_key(x) in self._sizes or storage_key(x) not in older

    def _track(self, x: Tensor, op: str) -> int:
        key, storage = storage_key(x), x.untyped_storage()
        if key not in self._sizes:
            self._sizes[key], self._makers[key] = 0, op
            weakref.finalize(storage, self._release, key)
        growth = storage.nbytes() - self._sizes[key]  # `out=` may resize a storage
        self._sizes[key] += growth
        self.live += growth
        return growth

    def _release(self, key: int) -> None:
        size = self._sizes.pop(key)
        self.live -= size
        del self._makers[key]
        # Autograd normally accumulates gradients in place, but under a dispatch mode it allocates a third
        # buffer for the sum. That is the meter's doing, so it is not counted.
        if key == self._addend:
            self.timeline[-1] = self.timeline[-1]._replace(live=self.timeline[-1].live - size)
            self._addend = None

    def _size_of(self, tensors: Any) -> int:
        return sum(self._sizes.get(key, 0) for key in set(map(storage_key, tensors_in(tensors))))


class _Box:
    """Holds a saved tensor. It is freed with the autograd node that saved it."""

    def __init__(self, x: Tensor) -> None:
        self.tensor = x.detach()


def measure(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Memory:
    """Run `function(*args, **kwargs)` and its backward pass under the meter.

    Backward runs if an output requires grad, to every leaf, a module's parameters included. No `.grad` is
    changed. Inside `shapes_only()` the tensors may be of any size.

    Examples:
        >>> from gradbook.measure.memory import measure, shapes_only
        >>> with shapes_only():
        ...     x = torch.empty(2**30, requires_grad=True)
        ...     memory = measure(lambda x: x.sin().cos(), x)
        >>> [(saved.name, saved.nbytes // 2**30) for saved in memory.saved]
        [('x', 4), ('sin', 4)]
    """
    meter = MemoryMeter()
    boxes: list[weakref.ref[_Box]] = []

    def pack(x: Tensor) -> _Box:
        box = _Box(x)
        boxes.append(weakref.ref(box))
        return box

    with meter, torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box.tensor):
        outputs = tensors_in(function(*args, **kwargs))
    saved = _describe(boxes, meter, name_arguments(function, args, kwargs), outputs)
    output_bytes = meter._size_of(outputs)
    held = meter.live - output_bytes

    gradient_bytes = 0
    if roots := [y for y in outputs if y.requires_grad]:
        upstream = [torch.ones_like(y) for y in roots]
        leaves = [y for y in roots if y.is_leaf]
        for node in _nodes(roots):
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            else:
                node.register_prehook(lambda *_: setattr(meter, "_between_nodes", False))
                node.register_hook(lambda *_: setattr(meter, "_between_nodes", True))
        with meter:
            gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True)
        gradient_bytes = meter._size_of(gradients)
    return Memory(meter.peak, held, output_bytes, gradient_bytes, saved, tuple(meter.timeline))


def _describe(
    boxes: list[weakref.ref[_Box]], meter: MemoryMeter, inputs: dict[str, Tensor], outputs: list[Tensor]
) -> tuple[Saved, ...]:
    names = {storage_key(x): name for name, x in reversed(inputs.items())}
    returned = set(map(storage_key, outputs))
    found: dict[int, Saved] = {}
    for x in [box.tensor for reference in boxes if (box := reference())]:
        key = storage_key(x)
        if key in meter._makers:
            name, kind = meter._makers[key], "output" if key in returned else "intermediate"
        elif key in names:
            name, kind = names[key], "input"
        else:
            name, kind = "parameter", "parameter"
        found.setdefault(key, Saved(name, tuple(x.shape), x.dtype, x.untyped_storage().nbytes(), kind))
    return tuple(found.values())


def _nodes(roots: list[Tensor]) -> Iterator[Any]:
    pending, seen = [y.grad_fn for y in roots], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            yield node
