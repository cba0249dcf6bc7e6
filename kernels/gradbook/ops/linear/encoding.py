"""Passes nested dataclasses through a custom op, whose arguments can only be flat lists and strings."""

import functools
import json
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gradbook_reference.glu import Unit
from gradbook_reference.lora import Masks

_KINDS: dict[str, type] = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in (Unit, Masks)}


class Record:
    """The base of a dataclass that can be encoded.

    Its fields may be None, bools, numbers, dtypes, tensors that get no gradient, strings without quotes or
    backslashes, other records, and tuples or lists of those.
    """

    __match_args__: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _KINDS[f"{cls.__module__}.{cls.__qualname__}"] = cls


class Leaves(NamedTuple):
    """What stays outside the text, since the compiler may make it symbolic."""

    tensors: list[Tensor]
    integers: list[int]
    floats: list[float]


def encode(value: Any, leaves: Leaves) -> str:
    """The structure of `value` as JSON. Its tensors and numbers are appended to `leaves`."""
    if value is None:
        return '["constant", null]'
    if isinstance(value, bool):
        return '["constant", true]' if value else '["constant", false]'
    if isinstance(value, str):
        return f'["constant", "{value}"]'
    if isinstance(value, torch.dtype):
        return f'["dtype", "{value}"]'
    if isinstance(value, Tensor):
        leaves.tensors.append(value)
        return f'["tensor", {len(leaves.tensors) - 1}]'
    if isinstance(value, (int, torch.SymInt)):
        leaves.integers.append(value)  # type: ignore[arg-type]
        return f'["integer", {len(leaves.integers) - 1}]'
    if isinstance(value, (float, torch.SymFloat)):
        leaves.floats.append(value)  # type: ignore[arg-type]
        return f'["float", {len(leaves.floats) - 1}]'
    kind = type(value)
    if isinstance(value, (Record, Unit, Masks)):
        name = f"{kind.__module__}.{kind.__qualname__}"
        items = [getattr(value, field) for field in kind.__match_args__]
    elif isinstance(value, (tuple, list)):
        name = "tuple"
        items = list(value)
    else:
        raise TypeError(f"a {kind.__name__} cannot be passed to a custom op")
    content = ", ".join([encode(item, leaves) for item in items])
    return f'["{name}", [{content}]]'


def decode(text: str, leaves: Leaves) -> Any:
    """The value that `encode` was given. Lists come back as tuples."""
    return _build(_parse(text), leaves)


_parse = functools.cache(json.loads)


def _build(parsed: list[Any], leaves: Leaves) -> Any:
    name, content = parsed
    match name:
        case "constant":
            return content
        case "dtype":
            return getattr(torch, content.removeprefix("torch."))
        case "tensor":
            return leaves.tensors[content]
        case "integer":
            return leaves.integers[content]
        case "float":
            return leaves.floats[content]
    items = [_build(item, leaves) for item in content]
    return tuple(items) if name == "tuple" else _KINDS[name](*items)
