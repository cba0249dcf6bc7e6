"""Keeps the KV cache from a layer that may be recomputed, which would write to it twice."""

import sys
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradbook.hf.core.override import Arguments, Keywords

_SKIPPED = "_gradbook_skipped"  # on a cache that a training step left empty: the id of its `ForwardPass`


def _caches(args: Arguments, kwargs: Keywords) -> list[Any]:
    cache_class = sys.modules["transformers.cache_utils"].Cache
    return [x for x in (*args, *kwargs.values()) if isinstance(x, cache_class)]


def _was_skipped(cache: object) -> bool:
    return _SKIPPED in vars(cache)


def _layers(cache: object) -> list[object]:
    own_cache = getattr(cache, "self_attention_cache", cache)
    return getattr(own_cache, "layers", [])


def is_filled(args: Arguments, kwargs: Keywords) -> bool:
    """Whether a layer is given a cache with earlier tokens in it, as in prefix tuning."""
    layers = [layer for cache in _caches(args, kwargs) if not _was_skipped(cache) for layer in _layers(cache)]
    states = tree_leaves([vars(layer) for layer in layers])
    return any(isinstance(x, Tensor) and x.ndim > 1 and x.numel() > 0 for x in states)


def without(args: Arguments, kwargs: Keywords, forward_pass: object = None) -> tuple[Arguments, Keywords]:
    """The arguments with None for each cache. Marks each cache as skipped by `forward_pass`, if given."""
    found = _caches(args, kwargs)
    if not found:
        return args, kwargs
    if forward_pass is not None:
        for cache in found:
            setattr(cache, _SKIPPED, id(forward_pass))

    def strip(x: object) -> object:
        return None if any(x is cache for cache in found) else x

    kwargs = {name: False if name == "use_cache" else strip(x) for name, x in kwargs.items()}
    return tuple(map(strip, args)), kwargs


def refuse_unfilled(args: Arguments, kwargs: Keywords, forward_pass: object) -> None:
    """Raise on a cache that an earlier pass skipped. Using it would silently lose that pass's tokens."""
    found = _caches(args, kwargs)
    if any(_was_skipped(cache) and getattr(cache, _SKIPPED) != id(forward_pass) for cache in found):
        raise RuntimeError(
            "gradbook.hf.patch: this cache is empty, because it comes from a training step under "
            "activation_bytes. Fill it in eval() mode or under torch.no_grad(), and train with "
            "use_cache=False."
        )
