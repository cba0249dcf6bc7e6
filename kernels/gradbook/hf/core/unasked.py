"""A cache that nobody asked for: a training step makes one whenever the model's config has `use_cache`.

A fused layer with a recurrent state leaves such a cache unfilled, and marks it, so that using it raises.
"""

from typing import Any

from torch import nn

from gradbook.hf.core.context import context
from gradbook.hf.core.override import Arguments, Keywords, is_training

CACHES = ("cache", "past_key_values", "cache_params")  # by family, and by version of transformers
_UNFILLED = "_gradbook_unfilled"  # on a cache: the numbers of the layers that have left it unfilled


def token(model: nn.Module, args: Arguments, kwargs: Keywords) -> object:
    """A new token for a training call that neither asks for a cache nor brings one. Otherwise None."""
    asks = kwargs.get("use_cache") or any(kwargs.get(name) is not None for name in CACHES)
    asks_by_position = any(x is True or hasattr(x, "get_seq_length") for x in args)
    return object() if is_training(model) and not asks and not asks_by_position else None


def may_skip(cache: Any, layer: nn.Module) -> bool:
    """Whether `layer` may leave `cache` unfilled, which marks it. Raises if it has done so before."""
    index = getattr(layer, "layer_idx", None)
    skipped = vars(cache).get(_UNFILLED, ())
    if index in skipped:
        raise RuntimeError(
            "gradbook.hf.patch: this cache lacks the states of the linear attention layers, because it comes "
            "from a training step that did not ask for one. To get one, call the model with use_cache=True, "
            "or after model.eval()."
        )
    if context.unasked_cache is None or index is None or not is_training(layer):
        return False
    if cache.has_previous_state(index, state_idx=0):  # the model's own forward has brought it
        return False
    setattr(cache, _UNFILLED, (*skipped, index))
    return True
