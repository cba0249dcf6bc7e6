"""The traffic tracer: the bytes that each PyTorch op and each Triton kernel loads and stores."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

from gradbook.backends import HAS_TRITON
from gradbook.measure.programs import Touch, observe
from gradbook.measure.tensors import storage_key, tensors_in

_ALLOCATES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These take their first argument only as a destination, or for its shape.
_FILLS = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
_LIKES = {"zeros_like", "ones_like", "full_like", "randn_like", "rand_like"}
_IGNORES_FIRST = _FILLS | _LIKES | {"new_zeros", "new_ones", "new_full"}
_GATHERS = {"gather", "index", "index_select", "embedding"}
_SCATTERS = {"scatter_", "scatter_add_", "index_put_", "index_add_", "index_copy_"}


@dataclass
class Step:
    """One PyTorch op, or one launch of a Triton kernel.

    Attributes:
        name: The name of the op or the kernel.
        loads: The bytes read, for each tensor. In a kernel, what two programs read counts twice.
        stores: The bytes written, for each tensor.
        grid: The kernel's grid, or None for an op.
        touches: Each load and store of the kernel, with its program.
    """

    name: str
    loads: Counter[str] = field(default_factory=Counter)
    stores: Counter[str] = field(default_factory=Counter)
    grid: tuple[int, ...] | None = None
    touches: list[Touch] = field(default_factory=list, repr=False)

    @property
    def total(self) -> int:
        """The bytes read and written."""
        return self.loads.total() + self.stores.total()

    def by_program(self) -> Counter[int]:
        """The bytes that each of the kernel's programs reads and writes."""
        totals = Counter[int]()
        for touch in self.touches:
            totals[touch.program] += touch.nbytes
        return totals


@dataclass
class Traffic:
    """What `trace` saw: a `Step` for each op or kernel that moved bytes."""

    steps: list[Step] = field(default_factory=list)

    @property
    def kernels(self) -> list[Step]:
        """The steps that are Triton kernels."""
        return [step for step in self.steps if step.grid is not None]

    @property
    def loads(self) -> Counter[str]:
        """The bytes read, for each tensor."""
        return sum((step.loads for step in self.steps), Counter())

    @property
    def stores(self) -> Counter[str]:
        """The bytes written, for each tensor."""
        return sum((step.stores for step in self.steps), Counter())

    @property
    def total(self) -> int:
        """All the bytes read and written."""
        return sum(step.total for step in self.steps)


@contextmanager
def trace(**names: Tensor) -> Iterator[Traffic]:
    """Count the memory traffic of the block, backward passes included.

    A Triton kernel is interpreted and its accesses are observed, so it needs small CPU tensors, and our
    ops need `gb.backend("interpret")`. A PyTorch op is modelled, at any size: it reads each input once and
    writes each output once, which is the least that it can do. Views move nothing.

    Args:
        names: What to call tensors in PyTorch ops; others are called after the op that made them. In a kernel
            a tensor is called after the kernel's own parameter.

    Examples:
        >>> from gradbook import lab
        >>> x = torch.ones(1000)
        >>> with lab.trace(x=x) as traffic:
        ...     y = x * x.exp()
        >>> traffic.total, dict(traffic.loads)
        (20000, {'x': 8000, 'exp': 4000})
    """
    traffic = Traffic()
    with ExitStack() as stack:
        if HAS_TRITON:
            from gradbook.runtime.launch import INTERPRETER, redirect

            stack.enter_context(redirect(INTERPRETER, cast(Any, run_kernel)))
        stack.enter_context(_EagerCounter(traffic, names))
        yield traffic


def run_kernel(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> Step:
    """`kernel[grid](*args, **kwargs)` on CPU tensors, traced, with every address checked before it is used.

    A missing mask then gives a message, where a bare launch would corrupt the notebook's memory. The step
    that it returns can go to `plot_programs`, and joins any `trace` that is open.

    Raises:
        AssertionError: if a program loads or stores outside the storage of the kernel's tensors.
    """
    counters = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, _EagerCounter)]
    with _disable_current_modes():  # the interpreter's own copies are not the kernel's traffic
        touches = observe(kernel, grid, *args, **kwargs)
    step = Step(kernel.fn.__name__, grid=grid, touches=touches)
    for touch in touches:
        (step.loads if touch.kind == "load" else step.stores)[touch.tensor] += touch.nbytes
    for counter in counters:
        counter.traffic.steps.append(step)
    return step


class _EagerCounter(TorchDispatchMode):
    def __init__(self, traffic: Traffic, names: dict[str, Tensor]) -> None:
        super().__init__()
        self.traffic = traffic
        self.names = {storage_key(x): name for name, x in names.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        op, outputs = func.overloadpacket.__name__, tensors_in(result)
        inputs = tensors_in((args, {key: value for key, value in kwargs.items() if key != "out"}))
        older = set(map(storage_key, tensors_in((args, kwargs))))
        made = [key for key in map(storage_key, outputs) if key not in older]
        self.names |= dict.fromkeys(made, op)
        writes = func._schema.is_mutable and "inplace_view" not in [tag.name for tag in func.tags]
        if op not in _ALLOCATES and (made or writes):
            self.traffic.steps.append(self._step(op, inputs, outputs))
        return result

    def _step(self, op: str, inputs: list[Tensor], outputs: list[Tensor]) -> Step:
        loads, stores = [_extent(x) for x in inputs], [_extent(y) for y in outputs]
        if op in _IGNORES_FIRST:
            loads[0] = 0
        elif op in _GATHERS:
            loads[0] = stores[0]
        elif op in _SCATTERS:
            stores[0] = max(x.numel() for x in inputs[1:]) * inputs[0].element_size()
            loads[0] = stores[0] if "add" in op else 0
        elif op == "nll_loss_forward":  # one entry for each target
            loads[0] = inputs[1].numel() * inputs[0].element_size()
        elif op == "nll_loss_backward":  # takes the log-probs for their shape
            loads[1] = 0
        step, seen = Step(op), set()
        for x, nbytes in zip(inputs, loads, strict=True):
            view = storage_key(x), x.storage_offset(), x.shape, x.stride()
            if nbytes and view not in seen:  # x * x reads x once
                seen.add(view)
                step.loads[self._name(x)] += nbytes
        for y, nbytes in zip(outputs, stores, strict=True):
            step.stores[self._name(y)] += nbytes
        return step

    def _name(self, x: Tensor) -> str:
        return self.names.get(storage_key(x), "unnamed")


def _extent(x: Tensor) -> int:
    """The bytes of the distinct elements: a broadcast dimension counts once."""
    nbytes = x.element_size()
    for size, stride in zip(x.shape, x.stride(), strict=True):
        nbytes *= size if stride else min(size, 1)
    return nbytes
