"""Finds whether a language model's own loss is all that reads its decoder's output."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gradbook.hf.core import code, library
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.hooks import has_users_hook
from gradbook.hf.core.override import Keywords, Stock
from gradbook.hf.core.reader import Reader
from gradbook.hf.core.subclass import override_of, stock_class


def of_model(
    model: nn.Module, wrapper: Stock | None, labels: object, kwargs: Keywords, is_scoring: bool
) -> Reader:
    """The reader in one call of a language model. `wrapper` is the instance's own `forward`, if any."""
    reader = Reader(model, labels, kwargs.get("shift_labels"), is_scoring=is_scoring)
    if not is_scoring:
        reader.returns_logits = True
        reader.ignore_index = kwargs.get("ignore_index", -100)
    elif reader.shift_labels is not None:  # TRL then reads nothing else
        reader.labels = None
    reader.unknown = _custom_code(model, wrapper, is_scoring) or _other_reader(
        model, labels, kwargs, is_scoring
    )
    return reader


def _custom_code(model: nn.Module, wrapper: Stock | None, is_scoring: bool) -> Decline | None:
    kind = stock_class(model)
    name = code.custom_in_class(kind) or library.custom_callable(wrapper)
    if name is not None:
        return Decline(f"the model's forward runs {name}, which is not library code")
    takes_a_loss = not is_scoring and code.mentions(kind.forward, "loss_function")
    name = code.custom_in_function(model.loss_function) if takes_a_loss else None
    if name is not None:
        return Decline(f"its loss_function runs {name}, which is not library code")
    return None


def _other_reader(model: nn.Module, labels: object, kwargs: Keywords, is_scoring: bool) -> Decline | None:
    if labels is None and not is_scoring:
        return Decline("the model is called without labels, so the loss is not its own")
    logits_to_keep = kwargs.get("logits_to_keep")
    if isinstance(logits_to_keep, Tensor) or logits_to_keep:
        return Decline("the call has logits_to_keep")
    for name, module in _after_the_decoder(model):
        if has_users_hook(module):
            return Decline(f"{name} has a hook")
        custom = code.custom_in_module(module)
        if custom is not None:
            return Decline(f"{name} runs {custom}, which is not library code")
    return None


def _after_the_decoder(model: Any, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules that hold the decoder, and the model's other children, apart from the head."""
    head = None if prefix else model.get_output_embeddings()
    for name, child in model.named_children():
        if child is head or _is_decoder(child):
            continue
        if any(map(_is_decoder, child.modules())):
            yield prefix + name, child
            yield from _after_the_decoder(child, f"{prefix}{name}.")
        elif not prefix:
            yield from child.named_modules(prefix=name)


def _is_decoder(module: nn.Module) -> bool:
    return getattr(override_of(module), "kind", None) == "decoder"
