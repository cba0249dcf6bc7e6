"""Reads a batch: which tokens are padding, where sequences start, and which positions the loss will score."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.hf.override import Keywords
from gradbook.hf.step.packing import Array, Packing, Unpackable, packing_of, whole_rows


class _Loss(threading.local):
    """The loss's arguments, while this thread is in a model's forward. The decoder is not given them."""

    given: Keywords | None = None


_loss = _Loss()


@contextmanager
def scoring(given: Keywords) -> Iterator[None]:
    """In the block, the decoder's output goes to a language-model loss with these keywords."""
    outer, _loss.given = _loss.given, given
    try:
        yield
    finally:
        _loss.given = outer


def is_scored_by_trl() -> bool:
    """Whether the decoder's output goes to TRL's head, and to nothing else."""
    return _loss.given is not None and bool(_loss.given.get("fused_lm_head"))


def read(x: Tensor, mask: Tensor | None, positions: Tensor | None, pack: bool, bucketed: bool) -> Packing:
    """The packing of the batch `x`. Given a mask or positions, it waits once for the GPU."""
    shape, device = x.shape[:2], x.device
    if mask is None and positions is None:
        return whole_rows(shape, torch.arange(shape[1], device=device), bucketed)
    positions = (torch.arange(shape[1], device=device) if positions is None else positions).expand(shape)
    if mask is None:  # a collator may have joined sequences; the positions start again with each
        on_host = positions.cpu().numpy()
        real, first = np.ones((2, *shape), bool)
        first[:, 1:] = np.diff(on_host) != 1
        if (restarts := on_host[:, 1:][first[:, 1:]]).size and not pack:
            raise Unpackable("pack is off")
        if (restarts != on_host.min()).any():
            raise Unpackable("position_ids jump, and do not start again")
    else:
        unmasked, scored, on_host = torch.stack([mask != 0, _scored(mask), positions]).cpu().numpy()
        real, first = unmasked != 0, unmasked != 0
        first[:, 1:] &= ~real[:, :-1]
        if not real.all():
            _check(real, first, scored != 0, pack)
    if real.all() and not first[:, 1:].any():
        return whole_rows(shape, positions, bucketed)
    return packing_of(real, first, on_host, bucketed, device)


def _check(real: Array, first: Array, scored: Array, pack: bool) -> None:
    if not pack:
        raise Unpackable("pack is off")
    if (first.sum(1) > 1).any():
        raise Unpackable("a row has padding between its tokens")
    if (scored & ~real).any():
        if _loss.given is not None and _labels(_loss.given) is None:
            raise Unpackable("without labels, the last position of left padding may be scored")
        raise Unpackable(
            "a padded position is scored: it has a label, or it predicts the first token after left padding"
        )


def _labels(given: Keywords) -> Any:
    return given.get("labels") if given.get("shift_labels") is None else given["shift_labels"]


def _scored(mask: Tensor) -> Tensor:
    """A caller of the decoder alone tells nothing; `Packing.unpack` checks that one's gradient."""
    if (given := _loss.given) is None:
        return torch.zeros_like(mask, dtype=torch.bool)
    if (labels := _labels(given)) is None:
        return F.pad(mask[:, 1:] != 0, (0, 1))
    if not isinstance(labels, Tensor) or labels.shape != mask.shape:
        raise Unpackable("the labels do not have the shape of the batch")
    counts = labels.to(mask.device) != given.get("ignore_index", -100)
    if labels is given.get("shift_labels"):
        return counts
    return counts | F.pad(counts[:, 1:], (0, 1))  # most models shift their labels, and a few do not
