"""Lets an op save a norm's input instead of its output, and compute the output again in backward.

The norm has saved its input anyway. A patched norm calls `remember`. An op that needs its own input x in
backward asks `source_of(x)`, saves the source's tensors, and later calls `rebuild`.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.ops.core.binding import is_checkpointing

Recipe = Callable[..., Tensor]


class Source(NamedTuple):
    """How to get a tensor back: it is `recipe(*tensors)`. With no recipe, it is the only one of `tensors`.

    A recipe holds no tensor itself, and gives the same bits at each call.
    """

    tensors: Sequence[Tensor]
    recipe: Recipe | None = None


# By the id of a norm's output: its source, their versions, and a weak reference that removes the entry.
_sources: dict[int, tuple[Source, list[int], weakref.ref[Tensor]]] = {}
_version = operator.attrgetter("_version")


def _versions(y: Tensor, source: Source) -> list[int]:
    return list(map(_version, (y, *source.tensors)))


def remember(y: Tensor, source: Source) -> None:
    """Note where `y` came from. Inside a checkpoint nothing is kept anyway, so nothing is noted."""
    if y.requires_grad and not is_checkpointing():
        forget = functools.partial(_sources.pop, id(y))
        _sources[id(y)] = source, _versions(y, source), weakref.ref(y, forget)


def has_source(y: Tensor) -> bool:
    """Whether a source is noted for `y`. None counts inside a checkpoint, whose two passes must agree."""
    return id(y) in _sources and not is_checkpointing()


def source_of(y: Tensor, operand: Tensor | None = None) -> Source:
    """The source noted for `y`, if no tensor has changed since. Otherwise `operand`, or `y` itself."""
    source, versions, _ = _sources.get(id(y), (None, None, None))
    if source is not None and versions == _versions(y, source):
        return source
    return Source((y if operand is None else operand,))


def rebuild(tensors: Sequence[Tensor], recipe: Recipe | None, dtype: torch.dtype) -> Tensor:
    """The tensor of that source. One that has to be computed is cast to `dtype`."""
    return tensors[0] if recipe is None else recipe(*tensors).to(dtype)
