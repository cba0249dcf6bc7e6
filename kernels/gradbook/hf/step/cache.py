"""A packed or replayed step fills no KV cache. If the config asks for one, it returns one that raises."""

import dataclasses
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from transformers.utils import ModelOutput

_FIELDS = ("cache", "past_key_values", "cache_params")  # by family, and by version of transformers


class CacheUnavailableError(RuntimeError, AttributeError):
    """The cache of such a step was used. It is an `AttributeError` too, so that `hasattr` works."""


def _unavailable(*args: object) -> NoReturn:
    raise CacheUnavailableError(
        "gradbook.hf.patch: this training step was packed or replayed, so it filled no cache. To get one, "
        "call the model with use_cache=True, or after model.eval()."
    )


class NoCache:
    """Any use raises. None would not do: the next call would silently start from an empty cache."""

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = _unavailable

    def __repr__(self) -> str:
        return "<no cache: the step was packed or replayed; see use_cache>"


def with_no_cache(output: "ModelOutput") -> "ModelOutput":
    """A decoder's `output`, with a `NoCache` where the stock decoder's has its cache."""
    names = [field.name for field in dataclasses.fields(output) if field.name in _FIELDS]
    return type(output)(**output, **{name: NoCache() for name in names[:1]})
