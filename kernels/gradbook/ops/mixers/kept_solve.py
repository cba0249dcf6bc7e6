"""Hands the delta rule's solve from a checkpoint's recomputation to the backward pass that follows at once.

Autograd cannot save it, since both passes of a checkpoint must save the same tensors. So it is noted beside
the rule's output, which is saved, and it is freed with that. A backward that finds no note solves again.

Only the latest solve is kept. If a checkpoint holds several layers, that is the first that backward needs.
The scan's results are not kept: with them, the MLP's backward would raise a layer's peak.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gradbook.ops.core.binding import is_recorded

# By the storage of the rule's output: whether the twin made the solve, and the solve.
_latest: weakref.WeakKeyDictionary[UntypedStorage, tuple[bool, list[Any]]] = weakref.WeakKeyDictionary()


def is_recomputing() -> bool:
    """Whether this eager call is recorded for autograd during a backward pass, as any checkpoint's is."""
    return not is_recorded() and torch._C._current_graph_task_id() >= 0 and torch.is_grad_enabled()


def forget() -> None:
    _latest.clear()


def keep(o: Tensor, fused: bool, solve: list[Any]) -> None:
    _latest[o.untyped_storage()] = fused, solve


def take(o: Tensor, fused: bool) -> list[Any] | None:
    """The solve that gave `o`, once. A recomputation may have run on another backend than backward does."""
    if not _latest:
        return None
    was_fused, solve = _latest.pop(o.untyped_storage(), (None, None))
    return solve if was_fused == fused else None
