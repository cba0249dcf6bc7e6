"""Leads an attention layer to packed attention.

transformers picks a layer's attention function by a name in its config. In a packed call the layer runs on a
view whose config names ours, so no other call, copy or thread sees a change.
"""

from typing import Any

from torch import nn

from gradbook.hf.core.override import Arguments, Keywords, Override, Stock
from gradbook.hf.core.view import view

NAME = "gradbook_packed"  # in transformers' `AttentionInterface`
KEYWORD = "gradbook_rows"  # only a packed call has it. The decoder hands its keywords down to attention.


class PackedConfig:
    """A layer's config, but for the name of its attention function."""

    _attn_implementation = NAME

    def __init__(self, config: object) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def steered(module: nn.Module, kwargs: Keywords) -> nn.Module:
    """The attention layer that a call with these keywords must run on."""
    return view(module, {"config": PackedConfig(module.config)}) if KEYWORD in kwargs else module


class SteeredAttention(Override):
    """For an attention layer that is not fused. `FusedAttention` steers its own."""

    kind = "steering"

    def enter(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        return stock(steered(module, kwargs), *args, **kwargs)

    def bypassed(self, module: nn.Module) -> None:
        """The decoder notices that, before it packs."""
