"""The one module that looks inside functions: which globals they read, and a copy that reads other ones.

A probe's verdict holds only while the code that it ran is unchanged, helpers included, so `Code` lists them.

An attention layer's rotation is a global of the model's source file, shared by every instance. To change it
for one model, `with_globals` copies the layer's own `forward`. The alternatives are to replace the global for
the whole process, or to keep a `forward` of our own for each family.
"""

import dis
import enum
import inspect
import logging
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from gradbook.hf.core import hub, library
from gradbook.hf.core.subclass import stock_class

MISSING = object()  # the value of a name that is not there
_CONSTANTS = (
    int,
    float,
    str,
    type(None),
    tuple,
    frozenset,
    enum.Enum,
    torch.dtype,
    ModuleType,
    logging.Logger,
)


def globals_read(function: Any) -> dict[str, Any]:
    """The globals that `function` names, under its decorators."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        return {}
    return {name: inner.__globals__[name] for name in _names(inner.__code__) if name in inner.__globals__}


def mentions(function: Any, *names: str) -> bool:
    """Whether `function`, under its decorators, uses one of those globals, builtins or attributes."""
    return not set(names).isdisjoint(_names(inspect.unwrap(function).__code__))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def with_globals(function: Any, replacements: dict[str, Any]) -> FunctionType | None:
    """A copy of `function` for which those globals differ. None if a decorator hides what it wraps."""
    closure = function.__closure__
    scope = function.__globals__
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        # With `__name__`, torch.compile would look the globals up in the original module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | replacements
    elif any(cell.cell_contents is inner for cell in closure or ()):
        copied = with_globals(inner, replacements)
        if copied is None:
            return None
        closure = tuple(CellType(copied) if cell.cell_contents is inner else cell for cell in closure)
    else:
        return None
    # A code object of its own, because torch.compile keeps its cache there.
    result = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    result.__module__ = function.__module__
    return result


class Code:
    """The names that some functions use, each with the value that it had when it was added.

    Attributes:
        attributes: Those of classes, as (class, name, value).
        globals: Those of modules, as (the module's `__dict__`, name, value).
        custom: The name of a function among them that no library defines, if there is one.
        state: The name of something outside the layer that such a function may write to, if there is one.
    """

    def __init__(self) -> None:
        self.attributes: list[tuple[type, str, object]] = []
        self.globals: list[tuple[dict[str, Any], str, object]] = []
        self.custom: str | None = None
        self.state: str | None = None
        self._seen: set[object] = set()

    def replaced(self) -> str | None:
        """The name of something that is no longer what it was, if there is any."""
        for kind, name, value in self.attributes:
            if getattr(kind, name, MISSING) is not value:
                return f"{kind.__name__}.{name}"
        for scope, name, value in self.globals:
            if scope.get(name) is not value:
                return name
        return None

    def add_attribute(self, kind: type, name: str) -> None:
        """Add that attribute of `kind`, and nothing that it uses."""
        value = getattr(kind, name, MISSING)
        is_class_method = isinstance(value, MethodType)  # it is bound anew at each lookup
        if not is_class_method and self._is_new(kind, name):
            self.attributes.append((kind, name, value))

    def add_global(self, scope: dict[str, Any], name: str) -> None:
        """Add that global, with all that it uses."""
        self._add_globals(scope, [name])

    def add_method(self, kind: type, name: str, deep: bool = True) -> None:
        """Add a method, with all that it uses. Without `deep`, only the globals that it names itself."""
        method = getattr(kind, name)
        self.add_attribute(kind, name)
        if deep:
            self.add_function(method)
        else:
            scope = inspect.unwrap(method).__globals__
            self.globals += [(scope, *item) for item in globals_read(method).items()]

    def add_method_and_attributes(self, kind: type, name: str) -> None:
        """`add_method`, and the same for each attribute of `kind` that the method names."""
        if not self._is_new("attributes", kind, name):
            return
        value: Any = getattr(kind, name)
        self.add_attribute(kind, name)
        method = inspect.unwrap(value.fget if isinstance(value, property) else value)  # type: ignore[arg-type]
        if not isinstance(method, FunctionType):
            return
        self.add_function(value.fget if isinstance(value, property) else value)
        if method.__module__.startswith("torch.nn."):  # such as the `F.linear` of `nn.Linear`
            self._add_globals(method.__globals__, list(_names(method.__code__)))
        for other in _names(method.__code__):
            if hasattr(kind, other) and not hasattr(nn.Module, other):
                self.add_method_and_attributes(kind, other)
                if not library.is_library(method) and isinstance(getattr(kind, other), list | dict | set):
                    self.state = self.state or other

    def add_function(self, function: object) -> None:
        """Add all that `function` uses, as far as it is a model library's code or a user's."""
        for part in library.parts_of(function):
            if isinstance(part, nn.Module):
                self.add_method(type(part), "forward")
            if not isinstance(part, FunctionType):
                if isinstance(type(part).__call__, FunctionType):  # an object, and not compiled code
                    kind: type = type(part)
                    self.custom = self.custom or library.custom_class(kind)
            elif self._is_new(part):
                if not library.is_library(part):
                    self.custom = self.custom or part.__code__.co_qualname
                    self.state = self.state or _outside_state(part)
                if not library.is_support(part):
                    self._add_globals(part.__globals__, list(_names(part.__code__)))

    def _add_globals(self, scope: dict[str, Any], names: list[str]) -> None:
        """A name may be an attribute of an imported module too, as in `F.silu`."""
        for name in names:
            if name not in scope:
                continue
            value = scope[name]
            if self._is_new(id(scope), name):
                self.globals.append((scope, name, value))
                self.add_function(value)
            if isinstance(value, ModuleType) and self._is_new(id(value), *names):
                self._add_globals(vars(value), names)

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _outside_state(function: FunctionType) -> str | None:
    """The name of a variable from outside `function` that it sets, or whose object it may write into."""
    outside = library.closure_of(function)
    for step in dis.get_instructions(function):
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in outside):
            return step.argval
        if step.opname == "LOAD_GLOBAL":
            outside[step.argval] = function.__globals__.get(step.argval)
    for name, value in outside.items():
        if not callable(value) and not isinstance(value, _CONSTANTS):
            return name
    return None


_known: dict[type | FunctionType, Code] = {}


def of(source: type | FunctionType) -> Code:
    """All that a function uses, or a class's `forward`. It is the same object while none of that changes."""
    if source not in _known or _known[source].replaced() is not None:
        _known[source] = Code()
        if isinstance(source, type):
            _known[source].add_method_and_attributes(source, "forward")
        else:
            _known[source].add_function(source)
    return _known[source]


def custom_in_class(kind: type) -> str | None:
    """The name of a user's own code that a module of that class would run, if there is any."""
    return library.custom_class(kind) or of(kind).custom


def custom_in_function(function: object) -> str | None:
    """The same for a call of `function`."""
    name = library.custom_callable(function)
    return of(function).custom if name is None and isinstance(function, FunctionType) else name


def custom_in_module(module: nn.Module) -> str | None:
    """The same for `module`: in its class, or in a function that it holds."""
    if hub.has_foreign_forward(module):
        return library.custom_callable(module.forward)
    names = [custom_in_class(stock_class(module))]
    for name, value in vars(module).items():
        if callable(value) and name != "forward":
            names.append(library.custom_callable(value))
    return next(filter(None, names), None)
