"""Notices any change to a model that a probe or a graph may have relied on.

It lists no settings. It copies every attribute of every module, so a switched adapter, a new hook, `eval()`
and a weight with new storage all show in the same way. Nearly all of the comparison runs in C.
"""

import functools
import logging
import weakref
from collections import deque
from operator import attrgetter
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from gradbook.hf.core import code
from gradbook.hf.core.override import Override
from gradbook.hf.core.probe import SCALARS
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.step import obstacles

_OPAQUE = (ModuleType, logging.Logger)  # they reach the whole process


class _Same:
    """Equals one object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


def _facts(tensors: list[Tensor], scalars: list[Tensor]) -> list[list[Any]]:
    """What a kernel reads a tensor by. Values may change, except a CPU scalar's, which a graph bakes in."""
    readers: tuple[Any, ...] = Tensor.data_ptr, Tensor.stride, attrgetter("dtype", "shape", "requires_grad")
    return [*(list(map(read, tensors)) for read in readers), [x.item() for x in scalars]]


class _SamePartial:
    """TRL switches checkpointing off and on at each step, which makes a new `partial`."""

    def __init__(self, value: Any, found: list[Any]) -> None:
        self.parts = _copy((value.func, value.args, value.keywords), found)

    def __eq__(self, other: Any) -> bool:
        return type(other) is functools.partial and self.parts == (other.func, other.args, other.keywords)


def _copy(value: Any, found: list[Any]) -> Any:
    """Something that equals `value` while that is unchanged. Objects with attributes are added to `found`."""
    if isinstance(value, (*SCALARS, nn.Module)):
        return value
    if isinstance(value, Override):  # the decoder's owns the snapshot, and `del` cannot free a cycle
        return weakref.proxy(value)
    if isinstance(value, dict):
        return {key: _copy(x, found) for key, x in value.items()}
    if type(value) in (list, tuple, deque):
        return type(value)(_copy(x, found) for x in value)
    if type(value) is set:
        return set(value)
    if type(value) is functools.partial:
        return _SamePartial(value, found)
    if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, _OPAQUE):
        found.append(value)
    return _Same(value)


class Snapshot:
    """The state of a decoder and of all below it. It holds no reference to the decoder, which owns it.

    Attributes:
        modules: Those below it, but for the embedding, which no graph holds.
        obstacle: Why they can be neither packed nor replayed, if there is a reason.
        uncapturable: Why a graph of them would be wrong, if it would.
        proof: The `Proof` that is known to hold for this state.
    """

    proof: object = None

    def __init__(self, root: Any, trust_code: bool) -> None:
        modules = obstacles.layers_of(root)
        self.modules = list(modules.values())
        self.obstacle = obstacles.of_layers(root, modules, trust_code)
        self.uncapturable = obstacles.to_capture(modules)
        self._code = [code.of_class(kind) for kind in {stock_class(m) for m in (root, *self.modules)}]
        found: list[Any] = []
        self._root = _copy(vars(root), found)
        self._parts: list[tuple[str, Any, type, Any]] = [
            (name, m, type(m), _copy(vars(m), found)) for name, m in modules.items()
        ]
        seen: dict[int, Any] = {}
        for x in found:  # it grows meanwhile. bitsandbytes keeps its scales on the weight.
            if id(x) not in seen and (not isinstance(x, Tensor) or hasattr(x, "quant_state")):
                self._parts.append((f"its {type(x).__name__}", x, type(x), _copy(vars(x), found)))
            seen[id(x)] = x
        tensors = [x for x in seen.values() if isinstance(x, Tensor)]
        self._tensors = tensors, [x for x in tensors if x.dim() == 0 and x.is_cpu and not x.requires_grad]
        self._facts = _facts(*self._tensors)

    def changed(self, root: nn.Module) -> str | None:
        """The name of something that has changed, if anything has."""
        for each in self._code:
            if (replaced := each.replaced()) is not None:
                return replaced
        name = "the decoder"
        try:
            if self._root != vars(root):
                return name
            for name, part, kind, attributes in self._parts:
                if type(part) is not kind or attributes != part.__dict__:
                    return name
        except (RuntimeError, ValueError, ReferenceError):  # a number is now a tensor, or an override gone
            return name
        return None if _facts(*self._tensors) == self._facts else "a weight or a buffer"
