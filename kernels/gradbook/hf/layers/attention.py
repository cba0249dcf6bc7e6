"""Attention layers: their own code runs, in a copy for which the rotary function means the op."""

import functools
import re
import threading
from typing import Any, Self

import torch
from torch import nn

from gradbook.hf.core import code, probe
from gradbook.hf.core.deferred import real
from gradbook.hf.core.override import Arguments, Decline, Keywords, Override, Stock
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers.attention_call import call_on_a_view, fused_norm
from gradbook.hf.layers.attention_probe import probe_attention
from gradbook.hf.layers.rotation import Rotation
from gradbook.hf.linear import adapter
from gradbook.hf.step.attention import steered

_ROTARY = re.compile(r"rotary|(^|_)rope|rotate_?q", re.IGNORECASE)


class _Running(threading.local):
    """The layer whose forward this thread is in, and its override. The rotation is not told of them."""

    layer: Any = None


_running = _Running()


class _Forward:
    """A class's forward with its rotary functions swapped. Layers share it, so that it compiles once."""

    def __init__(self, kind: Any) -> None:
        self.kind, self.code = kind, code.Code()
        self.code.add_method(kind, "forward", deep=False)  # the copy holds its globals as they are now
        self.rotations: dict[str, Rotation] = {}
        self.refused: dict[str, str] = {}
        swapped = {}
        for name, function in _rotary_functions(kind.forward).items():
            self.code.add_global(kind, name)
            try:
                self.rotations[name] = Rotation(function)
            except Decline as reason:
                self.refused[name] = f"{name}: {reason}"
            swapped[name] = functools.partial(self._rotate, name, function)
        if not self.rotations:
            raise Decline("; ".join(self.refused.values()))
        self.function = code.with_globals(kind.forward, swapped)
        if self.function is None:
            raise Decline("its forward has a decorator that cannot be looked through")

    def _rotate(self, name: str, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = self.rotations[name].fused(*args, **kwargs) if name in self.rotations else None
        if not torch.compiler.is_compiling() and _running.layer is not None:
            module, override = _running.layer
            if output is not None:
                override.count(module)
            elif name in self.rotations and self.rotations[name].takes_form(args, kwargs):
                override.lose(f"{name} is given tensors that the op does not take")
            else:  # the model's own code always calls it so, and no fusion has been lost
                override.lost = self.refused.get(name, f"{name} is called in a way that the op does not take")
        if output is None:
            return stock(*map(real, args), **{key: real(x) for key, x in kwargs.items()})
        return output

    def __reduce__(self) -> Any:
        """A function made at run time does not pickle."""
        return _forward_or_none, (self.kind if self.code.replaced() is None else None,)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


_forwards: dict[type, _Forward] = {}


def _forward_of(kind: type) -> _Forward:
    if kind not in _forwards or _forwards[kind].code.replaced() is not None:
        with probe.isolated():
            _forwards[kind] = _Forward(kind)
    return _forwards[kind]


def _forward_or_none(kind: type | None) -> _Forward | None:
    """Pickles name this function."""
    try:
        return None if kind is None else _forward_of(kind)
    except Decline:
        return None


class FusedRope(Override):
    kind = "rope"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.forward: Any = _forward_of(stock_class(module))
        self._probe(module)

    def _probe(self, module: nn.Module) -> None:
        self.before, called = probe_attention(module, [*self.forward.rotations, *self.forward.refused])
        if called in self.forward.refused:
            raise Decline(self.forward.refused[called])

    def for_sibling(self, module: nn.Module, probed: nn.Module) -> Self | None:
        if (sibling := super().for_sibling(module, probed)) is not None:
            sibling._probe(module)  # some layers of a model may not rotate at all
        return sibling

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        module = steered(module, kwargs)
        if (reason := self.obstacle(module)) is not None:
            return self.decline(reason, module, stock, args, kwargs)
        if torch.compiler.is_compiling():
            return self.forward.function(module, *args, **kwargs)
        adapter.adopt(module._modules.values(), self.tally)
        outer, _running.layer = _running.layer, (module, self)
        try:
            return call_on_a_view(self.forward.function, module, self.before, args, kwargs)
        finally:
            _running.layer = outer

    def obstacle(self, module: Any) -> str | None:
        name = "its code" if self.forward is None else self.forward.code.replaced()
        return None if name is None else f"{name} has been replaced"

    def state(self, module: Any) -> tuple[bool, str]:
        if self.visits and not self.calls and self.lost is None:
            return False, "it does not rotate"
        return super().state(module)

    def describe(self, module: Any) -> str:
        rotations, norms = self.forward.rotations.values(), self.before.norms
        interleaved = any(rotation.convention.interleaved for rotation in rotations)
        name = "rope(interleaved=True)" if interleaved else "rope"
        if any(rotation.partial_differs for rotation in rotations):
            name += " for whole heads, not parts of them"
        if norms and all(fused_norm(module._modules.get(norm)) for norm in norms):
            name += f", which takes in {' and '.join(norms)} if whole heads turn"
        return name


def is_candidate(module: nn.Module) -> bool:
    """Whether the forward of `module` calls a global function that is named like a rotation."""
    return bool(_rotary_functions(stock_class(module).forward))


def _rotary_functions(forward: Any) -> dict[str, Any]:
    found = code.globals_read(forward).items()
    return {name: f for name, f in found if _ROTARY.search(name) and callable(f) and not isinstance(f, type)}
