"""Converts between an op's NamedTuples and the plain sequences that autograd and custom ops take."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic

from torch import Tensor

from gradbook_reference.pieces import Record

_SCHEMA_TYPES: dict[Any, str] = {bool: "bool", int: "SymInt", float: "float", str: "str"}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}
_SCHEMA_TYPES |= {Tensor: "Tensor?", Tensor | None: "Tensor?"}
_new: Any = tuple.__new__


class Layout(Generic[Record]):
    """The order of a NamedTuple's leaves. A field may be a NamedTuple itself, but its fields may not."""

    def __init__(self, kind: type[Record]) -> None:
        self.kind: Any = kind
        self.leaves: list[tuple[str, Any]] = []  # each one's name and type
        self.fields: list[tuple[Any, int, int]] = []  # each one's class if it is nested, and its leaves
        for name, field in kind.__annotations__.items():
            start = len(self.leaves)
            nested = field not in _SCHEMA_TYPES
            self.leaves += field.__annotations__.items() if nested else [(name, field)]
            self.fields.append((field if nested else None, start, len(self.leaves)))
        # Eager calls convert several times each, so a tuple with no nesting is converted without Python code.
        self.flatten: Callable[[Record], tuple[Any, ...]] = tuple
        self.unflatten: Callable[[Sequence[Any]], Record] = functools.partial(_new, kind)
        if any(nested for nested, _, _ in self.fields):
            self.flatten = _flatten
            self.unflatten = self._unflatten

    def _unflatten(self, leaves: Sequence[Any]) -> Record:
        return _new(self.kind, [_new(kind, leaves[i:j]) if kind else leaves[i] for kind, i, j in self.fields])

    def build(self, leaves: Sequence[Any]) -> Record:
        """`unflatten` in a form that torch.compile can trace."""
        return self.kind(*[leaves[i] if kind is None else kind(*leaves[i:j]) for kind, i, j in self.fields])

    def schema(self) -> str:
        """The leaves as a custom op's arguments."""
        return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in self.leaves)


def _flatten(record: tuple[Any, ...]) -> tuple[Any, ...]:
    leaves: list[Any] = []
    for field in record:
        leaves.extend(field if isinstance(field, tuple) else (field,))
    return tuple(leaves)
