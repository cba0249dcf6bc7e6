"""Leads an attention layer to packed attention.

transformers picks a layer's attention function by a name in its config. In a packed call the layer runs on a
view whose config names ours, so no other call, copy or thread sees a change.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core.override import Keywords
from gradbook.hf.core.subclass import override_of
from gradbook.hf.core.view import view

NAME = "gradbook_packed"  # in transformers' `AttentionInterface`
KEYWORD = "gradbook_rows"  # only a packed call has it. The decoder hands its keywords down to attention.


@dataclass(frozen=True)
class Rows:
    """The boundaries between the sequences of a packed batch, for the layers that mix tokens.

    Attributes:
        starts: Where each sequence starts, and then the total, in int32. None if all have one length.
        longest: That length; otherwise a bound on their lengths.
    """

    starts: Tensor | None
    longest: int


def rows_of(kwargs: Keywords) -> Rows | None:
    """The boundaries among a layer's keywords, if its call is packed. Some layers get only `seq_idx`."""
    rows = kwargs.get(KEYWORD, kwargs.get("seq_idx"))
    return rows if isinstance(rows, Rows) else None


def is_mixer(module: nn.Module) -> bool:
    """Whether `module` mixes tokens without attention, and has an override that keeps packed rows apart.

    Such an override has `splits_by`: the keywords that the stock layer needs to keep the sequences of a
    flattened row apart, or None if it never does. It has `forgets_padding` too.
    """
    return hasattr(override_of(module), "splits_by")


class PackedConfig:
    """A layer's config, but for the name of its attention function."""

    def __init__(self, stock: object, name: str = NAME) -> None:
        self.stock = stock
        self._attn_implementation = name

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)


def budget_of(module: nn.Module) -> int | None:
    """The most keys that a sparse attention layer picks for a query, as in qwen4. None for a dense layer.

    In a sequence no longer than that, its indexer picks every key. No gradient passes through the choice.
    """
    return getattr(module._modules.get("indexer"), "token_budget", None)


def no_indices(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Takes the place of the indexer in a packed call. The mask that the layer builds from this is empty."""
    return hidden_states.new_empty(1, 0, 0, dtype=torch.int32)


def steered(module: nn.Module, kwargs: Keywords) -> nn.Module:
    """The attention layer that a call with these keywords must run on."""
    if KEYWORD not in kwargs:
        return module
    dense = {} if budget_of(module) is None else {"indexer": no_indices}
    return view(module, {"config": PackedConfig(module.config), **dense})
