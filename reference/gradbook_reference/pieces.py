"""Cutting work into pieces, so that temporaries stay small."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Record = TypeVar("Record", bound=tuple[Any, ...])


def ceil_div(a: int, b: int) -> int:
    """How many pieces of b cover a."""
    return (a + b - 1) // b


def spans(total: int, step: int) -> list[slice]:
    """Slices of `step` that cover `total`. The last may be shorter."""
    step = max(step, 1)
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def as_rows(x: Tensor) -> Tensor:
    """x as a matrix with a row for each token: a view, if its strides allow one."""
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def slabs(x: Tensor) -> list[slice]:
    """At least one run of rows, each so small that float32 copies of it cost next to nothing."""
    elements = 2**17 if x.is_cpu else 2**23
    return spans(len(x), elements // max(x.shape[1], 1)) or [slice(0, 0)]


def each(change: Callable[..., Tensor], *records: Record) -> Record:
    """`change`, applied field by field to NamedTuples of per-token tensors. A field that is None stays so."""
    kind: Any = type(records[0])
    return kind(*(None if fields[0] is None else change(*fields) for fields in zip(*records, strict=True)))


def take(record: Record, rows: slice | Tensor) -> Record:
    """Those rows of each field."""
    return each(lambda field: field[rows], record)


def join(records: list[Record]) -> Record:
    """The inverse of `take`: consecutive pieces, put together."""
    return records[0] if len(records) == 1 else each(lambda *parts: torch.cat(parts), *records)


def has_values(x: Tensor) -> bool:
    """False for meta and fake tensors, which have a shape and nothing to read."""
    return x.untyped_storage().device.type != "meta"
