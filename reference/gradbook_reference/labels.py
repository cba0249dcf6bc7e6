"""All that a loss needs to know of its labels, before it sees a logit."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.statistics import IGNORED


class Labels(NamedTuple):
    target: Tensor  # [tokens]: a class, or `IGNORED` for `ignore_index` and for a label that is no class
    counted: Tensor  # how many tokens have a class
    valid: Tensor  # whether each label was a class or `ignore_index`
    order: Tensor | None = None  # the tokens' positions, the counted ones first
    ordered: Tensor | None = None  # target[order]


def read(target: Tensor, vocab: int, ignore_index: int, excluded: int | None, sort: bool) -> Labels:
    """`target` is [tokens], in int64. `sort` asks for the last two fields."""
    ignored = target == ignore_index
    is_class = (target >= 0) & (target < vocab) & ~ignored
    if excluded is not None:
        is_class &= target != excluded
    labels = Labels(target.where(is_class, IGNORED), is_class.sum(), (is_class | ignored).all())
    if not sort:
        return labels
    before = is_class.cumsum(0) - is_class.long()  # the counted tokens before each token
    token = torch.arange(len(target), device=target.device)
    slot = torch.where(is_class, before, labels.counted + token - before)
    order = torch.empty_like(token).scatter_(0, slot, token)
    return labels._replace(order=order, ordered=labels.target[order])
