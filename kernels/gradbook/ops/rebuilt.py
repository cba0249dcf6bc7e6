"""A norm's output, rebuilt in backward from its input, which the norm has saved anyway.

A patched norm calls `remember`. An op that would save its own input x asks `source_of(x)`, saves the
source's tensors in its place, and calls `rebuild` on them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradbook.ops.binding import is_checkpointing
from gradbook.ops.rms_norm import RMS_NORM, Inputs, Settings


class Source(NamedTuple):
    """How to get a tensor back: it is the norm of `x`, or with no settings, `x` itself."""

    x: Any
    weight: Tensor | None = None
    settings: Settings | None = None


_sources = WeakIdKeyDictionary()  # by a norm's output, for as long as that lives


def _versions(y: Tensor, source: Source) -> tuple[int, ...]:
    return y._version, source.x._version, 0 if source.weight is None else source.weight._version


def remember(y: Tensor, source: Source) -> None:
    """Note that `y` is that norm. A checkpoint keeps neither, so there a rebuild would be wasted."""
    if torch.is_grad_enabled() and not source.x.is_inference() and not is_checkpointing():
        _sources[y] = source, _versions(y, source)


def source_of(y: Tensor, operand: Tensor | None = None) -> Source:
    """The norm that made `y`, unless there is none or a tensor has changed. Else `operand`, a cast of y."""
    source, versions = _sources.get(y, (None, None))
    if source is not None and versions == _versions(y, source):
        return source
    return Source(y if operand is None else operand)


def rebuild(x: Any, weight: Tensor | None, settings: Settings | None, dtype: torch.dtype) -> Any:
    """The same bits that the source gave in forward, cast to `dtype`. None stays None."""
    if x is None or settings is None:
        return x
    return RMS_NORM(settings, Inputs(x, None, weight if weight is None else weight.contiguous())).y.to(dtype)
