"""The one way to notice that a module has changed.

A guard lists no settings. It copies every attribute of a module and of those below it, so a switched adapter,
a new hook, `eval()` and a replaced weight all show in the same way. The comparison runs in C.
"""

import functools
import logging
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import repeat
from operator import attrgetter, is_
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from gradbook.hf.core.code import MISSING, Code
from gradbook.hf.core.subclass import KEY

_OPAQUE = (ModuleType, logging.Logger, weakref.ProxyType)  # they reach the whole process, or the owner
# Nothing calls these, so only their items count.
_CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict)
_GLOBAL_HOOKS = [
    every_module._global_forward_hooks,
    every_module._global_forward_pre_hooks,
    every_module._global_backward_hooks,
    every_module._global_backward_pre_hooks,
]
_FORM = attrgetter("__class__", "dtype", "shape", "device", "requires_grad")
_ERRORS = (RuntimeError, ValueError, ReferenceError)  # of `==`: a tensor is new, or an override has gone


class Guard:
    """The state of one module. It holds no reference to that module, whose override owns the guard.

    Args:
        below: The modules below it that count, by name.
        code: The code that counts.
        addresses: Whether a tensor's address counts, and a CPU scalar's value. A CUDA graph bakes those in.
    """

    def __init__(
        self, module: nn.Module, below: Mapping[str, nn.Module], code: Iterable[Code], addresses: bool = False
    ) -> None:
        self._code = list(code)
        self._addresses = addresses
        self._held: list[Any] = []  # the tensors and objects that the attributes hold
        # Each of these entries must still be the very object, and not merely an equal one.
        self._entries = {
            (id(scope), name): (scope, name, x) for c in self._code for scope, name, x in c.globals
        }
        self._own_entries = {name: x for name, x in vars(module).items() if _has_identity(x) and name != KEY}
        self._kind = type(module)
        # A number equals a tensor of its value, so its type is compared too.
        self._numbers: list[tuple[Any, str, object]] = []
        self._own_numbers = {name: type(x) for name, x in vars(module).items() if type(x) in (int, float)}
        self._own = {name: self._copy(x) for name, x in vars(module).items() if name != KEY}
        self._own[KEY] = weakref.proxy(vars(module)[KEY])  # `del` cannot free a cycle
        self._names: list[str] = []
        self._dicts: list[dict[str, Any]] = []
        self._copies: list[dict[str, Any]] = []
        self._modules = list(below.values())
        self._kinds = list(map(type, self._modules))
        for name, child in below.items():
            if type(child) in _CONTAINERS:
                self._watch(name, child._modules)
                self._watch(name, child._parameters)
            else:
                self._watch(name, vars(child))
        self._watch_what_is_held()
        self._tensors = list({id(x): x for x in self._held if isinstance(x, Tensor)}.values())
        self._scalars = [x for x in self._tensors if x.dim() == 0 and x.is_cpu and not x.requires_grad]
        self._forms = self._read_tensors()
        self._global_hooks = list(map(len, _GLOBAL_HOOKS))
        of_classes = {(id(kind), name): (kind, name, x) for c in self._code for kind, name, x in c.attributes}
        self._classes = _columns(of_classes.values())
        self._pinned = _columns(self._entries.values())
        self._typed = _columns(self._numbers)

    def holds(self, module: nn.Module) -> bool:
        """Whether all is as it was."""
        attributes = module.__dict__
        scopes, names, values = self._pinned
        kinds, members, methods = self._classes
        owners, keys, types = self._typed
        try:
            return (
                type(module) is self._kind
                and all(map(is_, map(attributes.get, self._own_entries), self._own_entries.values()))
                and all(map(is_, map(dict.get, scopes, names), values))
                and all(map(is_, map(getattr, kinds, members, repeat(MISSING)), methods))
                and types == list(map(type, map(dict.get, owners, keys)))
                and all(
                    map(is_, map(type, map(attributes.get, self._own_numbers)), self._own_numbers.values())
                )
                and self._own == attributes
                and self._copies == self._dicts
                and self._kinds == list(map(type, self._modules))
                and self._global_hooks == list(map(len, _GLOBAL_HOOKS))
                and self._forms == self._read_tensors()
            )
        except _ERRORS:
            return False

    def change(self, module: nn.Module) -> str | None:
        """The name of something that has changed, if anything has."""
        if self.holds(module):
            return None
        for code in self._code:
            replaced = code.replaced()
            if replaced is not None:
                return replaced
        for name, attributes, copy in zip(self._names, self._dicts, self._copies, strict=True):
            try:
                if copy != attributes:
                    return name
            except _ERRORS:
                return name
        return "a weight or a buffer" if self._forms != self._read_tensors() else "the model"

    def _read_tensors(self) -> list[Any]:
        forms: list[Any] = list(map(_FORM, self._tensors))
        if self._addresses:
            forms += map(Tensor.data_ptr, self._tensors)
            forms += map(Tensor.stride, self._tensors)
            forms += map(Tensor.item, self._scalars)
        return forms

    def _watch(self, name: str, attributes: dict[str, Any]) -> None:
        self._names.append(name)
        self._dicts.append(attributes)
        self._copies.append(self._copy(attributes))

    def _watch_what_is_held(self) -> None:
        """Such as a config. bitsandbytes keeps its scales in an object on the weight."""
        seen = set()
        for x in self._held:  # it grows meanwhile
            if id(x) not in seen and (not isinstance(x, Tensor) or type(x) not in (Tensor, nn.Parameter)):
                seen.add(id(x))
                self._watch(f"its {type(x).__name__}", vars(x))

    def _copy(self, value: Any) -> Any:
        """Something that equals `value` while that is unchanged."""
        if isinstance(value, dict):
            for key, x in value.items():
                if _has_identity(x) and key != KEY:
                    self._entries[id(value), key] = value, key, x
                elif type(x) in (int, float):
                    self._numbers.append((value, key, type(x)))
            return {key: x if key == KEY else self._copy(x) for key, x in value.items()}
        if type(value) in (list, tuple, deque):
            return type(value)(map(self._copy, value))
        if type(value) is set:
            return set(value)
        if type(value) is functools.partial:
            return _SamePartial(self._copy((value.func, value.args, value.keywords)))
        if _has_identity(value):
            self._held.append(value)
        return value


def _has_identity(value: object) -> bool:
    """Whether `value` is a tensor or an object with attributes, for which `==` does not tell a new one."""
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, (dict, *_OPAQUE))


def _columns(rows: Iterable[tuple[Any, str, object]]) -> tuple[list[Any], list[str], list[object]]:
    rows = list(rows)
    return [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]


class _SamePartial:
    """TRL switches checkpointing off and on at each step, which makes a new `partial`."""

    def __init__(self, parts: object) -> None:
        self.parts = parts

    def __eq__(self, other: Any) -> bool:
        return type(other) is functools.partial and self.parts == (other.func, other.args, other.keywords)
