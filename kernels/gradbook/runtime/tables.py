"""Tables that tell one launch about many tensors. They reach the GPU without a wait, also in a capture."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_RESERVE = 2**17  # integers

# A captured copy reads the host's memory at each replay, so that memory is never used again. It is pinned
# beforehand, since some versions of PyTorch cannot pin during a capture.
_reserve: list[Tensor] = []
_captured: list[Tensor] = []


class Table(NamedTuple):
    """A row of int64s for each tensor: the number of its first program, and then the caller's columns."""

    rows: Tensor
    tensors: int
    programs: int
    aligned: bool


def as_column(values: Sequence[int]) -> np.ndarray:
    """struct reads a list several times as fast as NumPy or PyTorch."""
    return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)


def as_rows(columns: Sequence[Sequence[int] | None]) -> np.ndarray:
    """A column of zeros, and then these. The first holds the tensors' sizes, and one of None holds zeros."""
    rows = np.zeros((len(columns[0] or ()), 1 + len(columns)), np.int64)
    for i, column in enumerate(columns, 1):
        if column is not None:
            rows[:, i] = as_column(column)
    return rows


def tables(rows: np.ndarray, vectors: int, elements: int, device: torch.device) -> list[Table]:
    """A table for the tensors whose first `vectors` given columns are multiples of 16, and one for the rest.

    `rows` comes from `as_rows`. A program takes `elements` of a tensor.
    """
    odd = rows[:, 1 : 1 + vectors] & 15
    parts = {True: rows[~odd.any(1)], False: rows[odd.any(1)]} if odd.any() else {True: rows}
    return [_table(part, elements, aligned, device) for aligned, part in parts.items() if len(part)]


def overlapping(starts: np.ndarray, lengths: np.ndarray) -> list[bool]:
    """Which runs of bytes begin inside one that starts no later. The others do not overlap each other."""
    order = np.argsort(starts, kind="stable")
    reached = np.maximum.accumulate((starts + lengths)[order])
    inside = np.zeros(len(order), bool)
    inside[order[1:]] = starts[order[1:]] < reached[:-1]
    return (inside & (lengths > 0)).tolist()


def stream_of(device: torch.device) -> int | None:
    """A table may be used again on the stream that it was made on. None in a capture, which needs its own."""
    if device.type != "cuda":
        return 0
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device).cuda_stream


def _table(rows: np.ndarray, elements: int, aligned: bool, device: torch.device) -> Table:
    ends = np.cumsum((rows[:, 1] + (elements - 1)) // elements)
    rows[1:, 0] = ends[:-1]
    return Table(_upload(torch.from_numpy(rows.reshape(-1)), device), len(rows), int(ends[-1]), aligned)


def _upload(table: Tensor, device: torch.device) -> Tensor:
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
