"""A recomputed layer would write to the KV cache twice. So, as under checkpointing, it is given none."""

import sys
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradbook.hf.core.override import Arguments, Keywords

_SKIPPED = "_gradbook_skipped"  # on a cache that a training step left empty: the id of that step's `Pass`


def _caches(args: Arguments, kwargs: Keywords) -> list[Any]:
    kind = sys.modules["transformers.cache_utils"].Cache
    return [x for x in (*args, *kwargs.values()) if isinstance(x, kind)]


def is_filled(args: Arguments, kwargs: Keywords) -> bool:
    """Whether a layer's arguments have a cache with earlier tokens in it, as in prefix tuning."""
    layers = [layer for cache in _caches(args, kwargs) if _is_new(cache) for layer in _layers(cache)]
    states = tree_leaves([vars(layer) for layer in layers])
    return any(isinstance(x, Tensor) and x.ndim > 1 and x.numel() > 0 for x in states)


def _is_new(cache: Any) -> bool:
    return _SKIPPED not in vars(cache)


def _layers(cache: Any) -> list[Any]:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", [])


def without(args: Arguments, kwargs: Keywords, step: Any = None) -> tuple[Arguments, Keywords]:
    """The arguments with None for each cache, which is marked as left empty by `step`."""
    if not (found := _caches(args, kwargs)):
        return args, kwargs
    for cache in found if step is not None else ():
        setattr(cache, _SKIPPED, id(step))

    def strip(x: Any) -> Any:
        return None if any(x is cache for cache in found) else x

    return tuple(map(strip, args)), {
        name: False if name == "use_cache" else strip(x) for name, x in kwargs.items()
    }


def refuse_unfilled(args: Arguments, kwargs: Keywords, step: Any) -> None:
    """Continuing from a cache that an earlier step left empty would silently forget that step's tokens."""
    if any(not _is_new(cache) and getattr(cache, _SKIPPED) != id(step) for cache in _caches(args, kwargs)):
        raise RuntimeError(
            "gradbook.hf.patch: this cache is empty, because it comes from a training step under "
            "activation_bytes. Fill it in eval() mode or under torch.no_grad(), and train with "
            "use_cache=False."
        )
