"""Notices any change to a model that a probe or a graph may have relied on.

It lists no settings. It copies every attribute of every module, so a switched adapter, a new hook, `eval()`
and a weight with new storage all show in the same way. The comparison runs in C, but for the tensors.
"""

import functools
from typing import Any

from torch import Tensor, nn

from gradbook.hf.probe import SCALARS
from gradbook.hf.step import obstacles


class _Same:
    """Equals one object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


class _SameMemory:
    """Equals a tensor that a kernel would read as it read this one. The values may change."""

    def __init__(self, x: Tensor) -> None:
        state = getattr(x, "quant_state", None)  # bitsandbytes' scales
        self.tensor, self.facts = x, _facts(x)
        self.state = None if state is None else _SameAttributes(state, {})

    def __eq__(self, other: Any) -> bool:
        same = other is self.tensor and _facts(other) == self.facts
        return same and (self.state is None or self.state == getattr(other, "quant_state", None))


def _facts(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.dtype, x.shape, x.stride(), x.requires_grad


class _SameAttributes:
    """Equals an object, such as a config, whose attributes are as this one's were."""

    def __init__(self, value: Any, seen: dict[int, Any]) -> None:
        self.kind, self.attributes = type(value), _copy(vars(value), seen)

    def __eq__(self, other: object) -> bool:
        return type(other) is self.kind and self.attributes == vars(other)


class _SamePartial:
    def __init__(self, value: Any, seen: dict[int, Any]) -> None:
        self.parts = _copy((value.func, value.args, value.keywords), seen)

    def __eq__(self, other: Any) -> bool:
        return type(other) is functools.partial and self.parts == (other.func, other.args, other.keywords)


def _copy(value: Any, seen: dict[int, Any]) -> Any:
    """Something that equals `value` for as long as that is unchanged."""
    if isinstance(value, (*SCALARS, nn.Module)):
        return value
    if isinstance(value, Tensor):
        return _SameMemory(value)
    if isinstance(value, dict):
        return {key: _copy(x, seen) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(x, seen) for x in value)
    if type(value) is set:
        return set(value)
    if type(value) is functools.partial:  # TRL switches checkpointing off and on, which makes a new one
        return _SamePartial(value, seen)
    if type(value).__name__ == "QuantState":
        return _SameAttributes(value, seen)
    if hasattr(value, "to_dict") and hasattr(value, "__dict__"):  # a config, which many layers share
        seen.setdefault(id(value), value)
    return _Same(value)


class Snapshot:
    """The state of a decoder and of all below it. It holds no reference to the decoder, which owns it.

    Attributes:
        modules: Those below it, but for the embedding, which no graph holds.
        uncapturable: Why a graph of them would be wrong, if it would.
        compiled: Why it is left to the compiler, if it is.
    """

    def __init__(self, root: Any) -> None:
        outside = {root, *root.get_input_embeddings().modules()}
        modules = {name: module for name, module in root.named_modules() if module not in outside}
        self.modules = list(modules.values())
        self.uncapturable, self.compiled = obstacles.to_capture(modules), obstacles.of_modules(modules)
        configs: dict[int, Any] = {}
        self._root = _copy(vars(root), configs)
        self._parts = [(name, m, type(m), _copy(vars(m), configs)) for name, m in modules.items()]
        self._parts += [("its config", x, type(x), _copy(vars(x), {})) for x in configs.values()]

    def changed(self, root: nn.Module) -> str | None:
        """The name of something that has changed, if anything has."""
        name = "the decoder"
        try:
            if self._root != vars(root):
                return name
            for name, part, kind, attributes in self._parts:
                if type(part) is not kind or attributes != part.__dict__:
                    return name
        except (RuntimeError, ValueError):  # a number has become a tensor or an array
            return name
        return None
