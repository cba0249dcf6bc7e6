"""Checks a decoder's masks at their real size.

Packed attention has no mask: it is causal, within the window that the layer passes to it. The stock model
builds its masks from the config, which may say something else. A few tokens would not show that, so this
asks the rule behind each mask which keys a far query sees.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Keywords
from gradbook.hf.layers.steering import budget_of
from gradbook.hf.step import attention
from gradbook.hf.step.miniature import Miniature

_NAME = "gradbook_masks"  # in transformers' two interfaces
_KEYWORD = "gradbook_seen"
_FAR = 2**20 + 3  # beyond any window, and no multiple of a chunk


class Seen(NamedTuple):
    """What an attention function is given.

    Attributes:
        layer_type: The config's name for its layer, if it has one.
        has_positions: Whether it is given `position_ids`, as FlashAttention needs to split a row.
    """

    layer_type: str | None
    window: int | None
    has_positions: bool


def check(miniature: Miniature, inputs: dict[str, Tensor], mask: Tensor) -> list[Seen]:
    """What each attention layer is given. Raises `Decline` unless each mask is what packed attention does."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    seen: list[Seen] = []
    miniature.set_attention(_NAME)
    miniature.model(**inputs, attention_mask=mask, use_cache=False, **{_KEYWORD: seen})
    miniature.set_attention(None)
    return seen


def _mask(mask_function: Callable[..., Tensor], use_vmap: bool = False, **kwargs: object) -> Tensor:
    """An empty mask, which notes how many keys a far query sees."""
    if use_vmap:
        raise Decline(attention.OWN_MASK)
    zero = torch.zeros((), dtype=torch.int64)
    keys = torch.arange(_FAR + 2)
    sees = mask_function(zero, zero, torch.tensor(_FAR), keys).expand(keys.shape)
    if sees[-1]:
        raise Decline(attention.NOT_CAUSAL)
    window = int(sees.sum())
    if not sees[-1 - window : -1].all():
        raise Decline(attention.OWN_MASK)
    mask = torch.empty(1, 1, 0, 0, dtype=torch.bool)
    vars(mask)["window"] = window
    return mask


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **kwargs: Any
) -> tuple[Tensor, None]:
    """An attention function that checks its mask's window, and returns zeros."""
    seen = kwargs.pop(_KEYWORD, None)
    if seen is None:
        raise Decline(attention.NO_KEYWORDS)
    types = getattr(module.config, "layer_types", None)
    layer_type = types[module.layer_idx] if types and hasattr(module, "layer_idx") else None
    seen.append(Seen(layer_type, kwargs.get("sliding_window"), kwargs.get("position_ids") is not None))
    if budget_of(module) is None or kwargs.get("sliding_window"):
        _check_window(attention_mask, kwargs)
    return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None


def _check_window(mask: object, kwargs: Keywords) -> None:
    if isinstance(mask, Tensor) and mask._base is not None:  # Gemma 4 slices it, and keeps every row
        mask = mask._base
    if not hasattr(mask, "window"):
        raise Decline(attention.OWN_MASK)
    if mask.window != min(kwargs.get("sliding_window") or _FAR + 1, _FAR + 1):
        raise Decline("its mask has another window than its attention layer")
