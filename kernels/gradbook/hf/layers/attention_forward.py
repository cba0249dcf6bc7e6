"""A copy of an attention class's forward, whose rotary functions and attention function are ours."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from gradbook.hf.core import code, probe
from gradbook.hf.core.context import context
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.deferred import real
from gradbook.hf.core.override import Arguments, Keywords
from gradbook.hf.layers.attention_unpacked import REGISTRY, Registry
from gradbook.hf.layers.rotation import Rotation

_ROTARY = re.compile(r"rotary|(^|_)rope|rotate_?q", re.IGNORECASE)


def rotary_functions(forward: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The globals that `forward` calls and that are named like a rotation."""
    found = code.globals_read(forward).items()
    return {name: f for name, f in found if _ROTARY.search(name) and callable(f) and not isinstance(f, type)}


class Forward:
    """The layers of one class share it, so that it compiles once. Without `rotates`, its rotation stays.

    Attributes:
        function: The copy.
        rotations: The rotary functions that the op takes the place of, by name.
        refused: Why it does not take the place of each of the others.
    """

    def __init__(self, kind: Any, rotates: bool) -> None:
        self.code = code.Code()
        self.code.add_method(kind, "forward", deep=False)  # the copy holds its globals as they are now
        self.rotations: dict[str, Rotation] = {}
        self.refused: dict[str, Decline] = {}
        swapped: dict[str, object] = {}
        registry = code.globals_read(kind.forward).get(REGISTRY)
        if registry is not None:
            swapped[REGISTRY] = Registry(registry)
        for name, function in rotary_functions(kind.forward).items() if rotates else ():
            self.code.add_function(function)
            try:
                self.rotations[name] = Rotation(function)
            except Decline as reason:
                self.refused[name] = Decline(f"{name}: {reason}", warns=False)
            swapped[name] = functools.partial(self._rotate, name, function)
        if rotates and not self.rotations:
            raise Decline("; ".join(map(str, self.refused.values())))
        copy = code.with_globals(kind.forward, swapped)
        if copy is None:
            raise Decline("its forward has a decorator that cannot be looked through")
        self.function = copy

    def _rotate(self, name: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = self.rotations[name].fused(*args, **kwargs) if name in self.rotations else None
        call = None if torch.compiler.is_compiling() else context.attention
        if output is not None:
            if call is not None:
                call.override.count(call.module)
            return output
        if call is not None:
            call.override.lose(self._why_not(name, args, kwargs))
        return stock(*map(real, args), **{key: real(x) for key, x in kwargs.items()})

    def _why_not(self, name: str, args: Arguments, kwargs: Keywords) -> Decline:
        if name in self.refused:
            return self.refused[name]
        if self.rotations[name].takes_form(args, kwargs):
            return Decline(f"{name} is given tensors that the op does not take")
        # The model's own code always calls it so, and no fusion has been lost.
        return Decline(f"{name} is called in a way that the op does not take", warns=False)


_forwards: dict[tuple[type, bool], Forward] = {}


def forward_of(kind: type, rotates: bool = True) -> Forward:
    """The copy for that class, or else `Decline`."""
    key = kind, rotates
    if key not in _forwards or _forwards[key].code.replaced() is not None:
        with probe.isolated():
            _forwards[key] = Forward(kind, rotates)
    return _forwards[key]
