"""Sends a table of integers to a device without waiting for it, also while a CUDA graph is captured."""

from array import array

import torch
from torch import Tensor

_RESERVE = 2**17  # integers

# A captured copy reads the host's memory at each replay, so that memory is never used again. It is pinned
# beforehand, since some versions of PyTorch cannot pin during a capture.
_reserve: list[Tensor] = []
_captured: list[Tensor] = []


def upload(values: list[int], device: torch.device) -> Tensor:
    """The values as an int64 vector on `device`."""
    table = torch.frombuffer(array("q", values), dtype=torch.int64)
    if device.type != "cuda":
        return table
    if torch.cuda.is_current_stream_capturing():
        return _kept_for_good(table).to(device, non_blocking=True)
    if not _reserve or len(_reserve[0]) < _RESERVE // 2:
        with torch.inference_mode(False):
            _reserve[:] = [torch.empty(_RESERVE, dtype=torch.int64, device="cpu", pin_memory=True)]
    return table.pin_memory().to(device, non_blocking=True)


def _kept_for_good(table: Tensor) -> Tensor:
    if _reserve and len(_reserve[0]) >= len(table):
        pinned = _reserve[0][: len(table)].copy_(table)
        _reserve[0] = _reserve[0][len(table) :]
    else:
        pinned = table.pin_memory()
    _captured.append(pinned)
    return pinned
