"""The one module that looks inside functions: which globals they read, and a copy that reads other ones.

A probe's verdict holds only while the code that it ran is unchanged, helpers included, so `Code` lists them.

An attention layer's rotation is a global of the model's source file, shared by every instance. To change it
for one model, `with_globals` copies the layer's own `forward`. The alternatives are to replace the global for
the whole process, or to keep a `forward` of our own for each family.
"""

import inspect
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Self

from torch import nn

from gradbook.hf.core import library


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
    closure, scope = function.__closure__, function.__globals__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        # With `__name__`, torch.compile would look the globals up in the original module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | replacements
    elif any(cell.cell_contents is inner for cell in closure or ()):
        if (copied := with_globals(inner, replacements)) is None:
            return None
        closure = tuple(CellType(copied) if cell.cell_contents is inner else cell for cell in closure)
    else:
        return None
    # A code object of its own, because torch.compile keeps its cache there.
    result = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, closure)
    result.__kwdefaults__, result.__module__ = function.__kwdefaults__, function.__module__
    return result


class Code:
    """Some methods, and all that they reach through globals outside PyTorch, as it was when it was added.

    Attributes:
        custom: The name of a function among them that no library defines, if there is one.
    """

    def __init__(self) -> None:
        self.custom: str | None = None
        self._methods: list[tuple[type, str, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._added: list[tuple[Any, ...]] = []  # the calls that a pickle repeats
        self._seen: set[Any] = set()
        self._stale: str | None = None

    def add_method(self, kind: type, name: str, deep: bool = True) -> None:
        """Without `deep`, only the globals that the method itself names are added."""
        self._added.append((kind, name, deep))
        self._method(kind, name, deep)

    def add_global(self, kind: type, name: str) -> None:
        """Add a global that the `forward` of `kind` names, with its helpers."""
        self._added.append((kind, name))
        self._function(globals_read(kind.forward)[name])  # type: ignore[attr-defined]

    def add_class_attributes(self, kind: type, name: str) -> None:
        """Add that attribute of `kind`. If it is a method, add the class's attributes that it names, too."""
        if not self._is_new("attributes", kind, name):
            return
        self._method(kind, name)
        value = getattr(kind, name)
        method = inspect.unwrap(value.fget if isinstance(value, property) else value)  # type: ignore[arg-type]
        if isinstance(method, FunctionType):
            self._function(method)
            for other in _names(method.__code__):
                if hasattr(kind, other) and not hasattr(nn.Module, other):
                    self.add_class_attributes(kind, other)

    def replaced(self) -> str | None:
        """The name of something that is no longer what it was, if there is any."""
        for kind, name, method in self._methods:
            if getattr(kind, name) is not method:
                return f"{kind.__name__}.{name}"
        for scope, name, value in self._globals:
            if scope.get(name) is not value:
                return name
        return self._stale

    def _method(self, kind: type, name: str, deep: bool = True) -> None:
        if self._is_new(kind, name):
            method = getattr(kind, name)
            if not isinstance(method, MethodType):  # a class method is bound anew at each lookup
                self._methods.append((kind, name, method))
            if deep:
                self._function(method)
            else:
                scope = inspect.unwrap(method).__globals__
                self._globals += [(scope, *item) for item in globals_read(method).items()]

    def _function(self, function: object) -> None:
        for part in library.parts_of(function):
            if isinstance(part, nn.Module):
                self._method(type(part), "forward")
            elif isinstance(part, FunctionType) and self._is_new(part):
                if not library.is_library(part):
                    self.custom = self.custom or part.__code__.co_qualname
                if library.package_of(part) not in library.SUPPORT_LIBRARIES:
                    self._scope(part.__globals__, list(_names(part.__code__)))

    def _scope(self, scope: dict[str, Any], names: list[str]) -> None:
        """A name may be an attribute of an imported module too, as in `F.silu`."""
        for name in names:
            if name not in scope:
                continue
            value = scope[name]
            if self._is_new(id(scope), name):
                self._globals.append((scope, name, value))
                self._function(value)
            if isinstance(value, ModuleType) and self._is_new(id(value), *names):
                self._scope(vars(value), names)

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Functions made at run time do not pickle, so their classes stand for them."""
        return {"added": self._added, "stale": self.replaced()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Code.__init__(self)
        self._stale = state["stale"]
        for call in state["added"] if self._stale is None else ():
            self.add_method(*call) if len(call) == 3 else self.add_global(*call)


_of_classes: dict[type, Code] = {}
_of_functions: dict[FunctionType, Code] = {}


def of_class(kind: type) -> Code:
    """All that the `forward` of `kind` uses. It is the same object for as long as none of that changes."""
    if kind not in _of_classes or _of_classes[kind].replaced() is not None:
        _of_classes[kind] = Code()
        _of_classes[kind].add_class_attributes(kind, "forward")
    return _of_classes[kind]


def custom_in_class(kind: type) -> str | None:
    """The name of a user's own code that a module of that class would run, if there is any."""
    return library.custom_class(kind) or of_class(kind).custom


def custom_in_function(function: object) -> str | None:
    """The same for a call of `function`."""
    if (name := library.custom_callable(function)) is not None or not isinstance(function, FunctionType):
        return name
    if function not in _of_functions or _of_functions[function].replaced() is not None:
        _of_functions[function] = Code()
        _of_functions[function]._function(function)
    return _of_functions[function].custom
