"""A method replaced on one module, and the facts that must still hold for the replacement to be used."""

import functools
from types import MethodType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from gradbook.plain import has_hooks

Path = tuple[str, ...]


class Unfusable(Exception):
    """A probe's verdict that a layer must be left alone. The message is the reason."""


def follow(start: Any, path: Path) -> Any:
    """`start.a.b` for the path `("a", "b")`, or None if there is no such thing."""
    for name in path:
        start = getattr(start, name, None)
    return start


def sole_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The argument of a call that has exactly one, by position or by name. Otherwise None."""
    if len(args) + len(kwargs) != 1:
        return None
    return args[0] if args else next(iter(kwargs.values()))


class Facts:
    """What a layer's own code relied on while it was probed.

    Attributes:
        values: The attributes that it read, such as its epsilon.
        skipped: The children that the op does not call, such as its activation, with their types.
    """

    def __init__(self) -> None:
        self.values: list[tuple[Path, Any]] = []
        self.skipped: list[tuple[Path, type[nn.Module]]] = []

    def broken(self, module: nn.Module) -> str | None:
        """What no longer holds, if anything."""
        for path, kind in self.skipped:
            child = follow(module, path)
            if type(child) is not kind or "forward" in child.__dict__:
                return f"its {'.'.join(path)} has been replaced"
            if has_hooks(child):
                return f"its {'.'.join(path)} has a hook"
        for path, value in self.values:
            now = follow(module, path)
            if now is not value and (isinstance(now, Tensor) or now != value):
                return f"its {'.'.join(path)} has changed"
        return None


class Override:
    """Sits in one module's `__dict__` in place of a method, and calls that method whenever it is unsure.

    It is an object rather than a closure, so that it follows its module through deepcopy and pickle.
    """

    method: ClassVar[str] = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.facts = Facts()
        self.probed: Any = getattr(type(module), self.method, None)
        self.active = True  # False after `remove`, in case another library has kept hold of this object
        self.fuse_compiled = True

    def install(self, is_root: bool) -> None:
        # torch.compile would compile again for each layer whose forward is an object, but not for a method.
        # accelerate binds a root's method to the model, whatever it was bound to, but leaves an object alone.
        self.module.__dict__[self.method] = self if is_root else self.__call__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler checks again at every step whatever it has seen here, so it is shown little.
        if torch.compiler.is_compiling() and not self.fuse_compiled:
            return getattr(type(self.module), self.method)(self.module, *args, **kwargs)
        return self.call(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """The op, or `stock`."""
        raise NotImplementedError

    def remove(self) -> None:
        self.active = False
        if override_in(self.module.__dict__.get(self.method)) is self:
            del self.module.__dict__[self.method]

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's own code."""
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    def obstacle(self) -> str | None:
        """Why the op cannot be used just now, if it cannot. Every call asks."""
        if not self.active:
            return "undone"
        if getattr(type(self.module), self.method) is not self.probed:
            return "its code has been replaced"
        return self.facts.broken(self.module)

    def for_sibling(self, module: nn.Module) -> Self | None:
        """This override for another layer, if that has all that the probe relied on. It saves a probe."""
        if _outline(module) != _outline(self.module) or self.facts.broken(module) is not None:
            return None
        sibling = object.__new__(type(self))
        vars(sibling).update(vars(self), module=module)
        return sibling

    def describe(self) -> str:
        """What runs in place of the model's own code."""
        raise NotImplementedError

    def is_reached(self) -> bool:
        """Whether the module's method is still this object, or a wrapper that leads to it."""
        found = self.module.__dict__.get(self.method)
        if isinstance(found, functools.partial):  # accelerate's hooks
            found = self.module.__dict__.get("_old_forward", found)
        while found is not None and override_in(found) is not self:
            found = getattr(found, "__wrapped__", None)
        return found is not None

    @property
    def __wrapped__(self) -> Any:
        """Trainer and `generate` read the signature of `forward`, and `inspect` finds it here."""
        return MethodType(getattr(type(self.module), self.method), self.module)

    def __getstate__(self) -> dict[str, Any]:
        """A decorated function may not pickle, so its class stands for it."""
        kind = type(self.module)
        return {**vars(self), "probed": kind if getattr(kind, self.method) is self.probed else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, probed=getattr(state["probed"], self.method, None))


def override_in(method: Any) -> Override | None:
    """The override that `method` is, or is bound to."""
    found = getattr(method, "__self__", method)
    return found if isinstance(found, Override) else None


def _outline(module: nn.Module) -> Any:
    weights = {name: getattr(x, "shape", None) for name, x in (module._parameters | module._buffers).items()}
    children = {name: getattr(child, "out_features", type(child)) for name, child in module._modules.items()}
    return type(module), vars(module).keys() - {"forward", "_apply_gate"}, weights, children
