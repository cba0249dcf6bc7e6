"""What a layer's own code relied on while it was probed, and the copy of the layer that notes it."""

import copy
import functools
import inspect
import weakref
from collections import deque
from types import MappingProxyType, MethodType
from typing import Any

from torch import Tensor, nn

from gradbook.hf.core import code, hollow, hub, library
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.subclass import stock_class
from gradbook.plain import has_hooks

Path = tuple[str, ...]  # of an attribute: ("config", "eps") is `module.config.eps`
SCALARS = (bool, int, float, str, type(None))
_PARTS = {functools.partial: ("func", "args", "keywords"), MethodType: ("__func__",)}


def follow(start: object, path: Path) -> Any:
    """`start.a.b` for the path `("a", "b")`, or None if there is no such thing."""
    for name in path:
        start = getattr(start, name, None)
    return start


class Facts:
    """A probe's verdict holds for as long as these do.

    Attributes:
        values: The attributes that the layer read, such as its epsilon.
        skipped: The children that the op does not call, such as its activation, with their types.
        helpers: The methods that it called, which neither an instance nor a subclass may come to hide.
        code: The methods and helpers that ran.
    """

    def __init__(self) -> None:
        self.values: list[tuple[Path, Any]] = []
        self.skipped: list[tuple[Path, type[nn.Module]]] = []
        self.helpers: list[tuple[Path, type]] = []
        self.code = code.Code()

    def broken(self, module: nn.Module) -> Decline | None:
        """What no longer holds, if anything."""
        name = self.code.replaced()
        if name is not None:
            return Decline(f"{name} has been replaced")
        for path, kind in self.skipped:
            child = follow(module, path)
            if type(child) is not kind or hub.has_foreign_forward(child):
                return Decline(f"its {'.'.join(path)} has been replaced")
            if has_hooks(child):
                return Decline(f"its {'.'.join(path)} has a hook")
        for path, kind in self.helpers:
            owner = follow(module, path[:-1])
            name = path[-1]
            if name in owner.__dict__ or getattr(type(owner), name) is not getattr(kind, name):
                return Decline(f"its {'.'.join(path)} has been replaced")
        for path, value in self.values:
            now = follow(module, path)
            if now is not value and (isinstance(now, Tensor) or now != value):
                return Decline(f"its {'.'.join(path)} has changed")
        return None

    def spy(self, module: nn.Module, replace: dict[str, Any], path: Path = ()) -> Any:
        """A hollow `module` with `replace` in place of those attributes. It notes here what else it reads.

        It declines if the code reads another tensor or writes anywhere, since the op would do neither.
        """
        stock = stock_class(module)
        state = code.of(stock).state
        if state is not None:
            raise Decline(f"it also uses {state}, which may hold state outside the layer")
        bookkeeping = vars(nn.Module()).keys()
        children: dict[str, nn.Module] = {}
        original = weakref.ref(module)  # a class is a cycle, so `read` outlives the probe

        def read(spy: Any, name: str) -> Any:
            module: Any = original()
            if name in replace:
                return replace[name]
            if module._modules.get(name) is not None:
                if name not in children:
                    children[name] = self._skip(module._modules[name], (*path, name))
                return children[name].train(spy.training)
            if name in bookkeeping or name.startswith("__"):
                return object.__getattribute__(spy, name)
            is_own = name != "forward" and name in (*vars(module), *module._parameters, *module._buffers)
            if not is_own and not isinstance(getattr(type(module), name, None), SCALARS):
                self._add_helper(stock, (*path, name))
                return object.__getattribute__(spy, name)
            if not is_own:
                self.code.add_attribute(stock, name)
            if not hasattr(module, name):
                self._note(None, (*path, name))  # the code asks whether it is there
            return self._note(getattr(module, name), (*path, name))

        def write(spy: Any, name: str, value: object) -> None:
            if name != "training":
                raise Decline(f"it also sets {'.'.join((*path, name))}")
            object.__setattr__(spy, name, value)

        members = {"__getattribute__": read, "__setattr__": write}
        return hollow.blank(type(type(module).__name__, (type(module),), members))

    def _skip(self, child: nn.Module, path: Path) -> Any:
        self.skipped.append((path, type(child)))
        self.code.add_method(stock_class(child), "forward")
        return self.spy(child, {}, path)

    def _add_helper(self, kind: type, path: Path) -> None:
        name = path[-1]
        is_method = not hasattr(nn.Module, name) and inspect.isfunction(getattr(kind, name, None))
        if is_method and (path, kind) not in self.helpers:
            self.helpers.append((path, kind))
            self.code.add_method(kind, name)

    def _note(self, value: Any, path: Path) -> Any:
        """What the layer's code is given for the attribute at `path`."""
        if isinstance(value, Tensor):
            raise Decline(f"it also uses the tensor {'.'.join(path)}")
        is_of_an_object = isinstance(value, MethodType) and not isinstance(value.__self__, nn.Module)
        if is_of_an_object and library.custom_callable(value) is not None:  # it would run on the real object
            raise Decline(f"it also calls {'.'.join(path)}")
        is_container = isinstance(value, hollow.CONTAINERS)
        has_attributes = hasattr(value, "__dict__") or bool(getattr(value, "__slots__", ()))
        if has_attributes and not callable(value) and not is_container:
            return _Watched(value, self, path)
        if type(value) in _PARTS:  # equal in each layer, though the objects differ
            for name in _PARTS[type(value)]:
                self._note(getattr(value, name), (*path, name))
        elif all(path != seen for seen, _ in self.values):
            self.values.append((path, copy.copy(value) if is_container else value))
        return _read_only(value)


def _read_only(value: Any) -> Any:
    """Code that writes into a container has an effect that the op would skip. Here it raises."""
    if isinstance(value, dict):
        return MappingProxyType({key: _read_only(x) for key, x in value.items()})
    if isinstance(value, list | deque):
        return tuple(map(_read_only, value))
    return frozenset(value) if isinstance(value, set) else value


class _Watched:
    """An object that a layer holds, such as its config. Its attributes are noted as they are read."""

    def __init__(self, target: object, facts: Facts, path: Path) -> None:
        vars(self).update(_target=target, _facts=facts, _path=path)

    def __getattr__(self, name: str) -> Any:
        return self._facts._note(getattr(self._target, name), (*self._path, name))

    def __setattr__(self, name: str, value: object) -> None:
        raise Decline(f"it also sets {'.'.join((*self._path, name))}")
