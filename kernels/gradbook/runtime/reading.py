"""Reads a number from the GPU without draining its queue."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def later(x: Tensor) -> Callable[[], Any]:
    """Start to copy a scalar to the host. The result waits for it, and for nothing queued after it."""
    copy = x.to("cpu", non_blocking=x.is_cuda)
    copied = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None

    def value() -> Any:
        if copied is not None:
            copied.synchronize()
        return copy.item()

    return value
