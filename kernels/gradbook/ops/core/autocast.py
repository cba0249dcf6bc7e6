"""What autocast means for the ops that multiply matrices."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

# A context in which autocast is off on every device. It costs the host far less than `torch.autocast`.
AutocastOff = torch._C._DisableAutocast


def is_autocasting(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`. The meta device has none."""
    device = "cuda" if x.is_cuda else x.device.type  # the first is much the quicker question
    return device != "meta" and torch.is_autocast_enabled(device)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives `x` in a matmul. None if it is off, or `x` is float64."""
    device = "cuda" if x.is_cuda else x.device.type
    if device == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype that `x` would have inside `F.linear`."""
    return autocast_dtype(x) or x.dtype


def product_operands(tensors: Iterable[Any]) -> list[Any]:
    """Each tensor as `F.linear` would cast it. None stays None."""
    return [x if x is None else x.to(product_dtype(x)) for x in tensors]


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    """For operands that have their dtype already: autocast would round the float32 products."""
    return torch.autocast(x.device.type, enabled=False) if is_autocasting(x) else nullcontext()
