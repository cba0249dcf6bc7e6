"""Who reads a decoder's output, and at which positions. The decoder's own arguments do not say.

The model around the decoder announces its reader for the length of its forward. A decoder that is called with
no reader announced may be read anywhere, padding included.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradbook.hf.core import code, library
from gradbook.hf.core.override import Decline, Keywords, Stock
from gradbook.hf.core.subclass import override_of, stock_class
from gradbook.hf.step import obstacles


@dataclass
class Reader:
    """The loss that a decoder's output goes to.

    Attributes:
        model: The module whose forward calls the decoder.
        labels: One for each position, or None.
        shifted: Whether a label belongs to the position that predicts it, and not to the one after.
        unknown: Why positions without a label may be read too, if they may.
        returns_logits: Whether the model's caller is given logits for every position.
        is_scoring: Whether this is one of TRL's scoring passes.
    """

    model: nn.Module | None
    labels: object
    shifted: bool = False
    ignore_index: int = -100
    unknown: str | None = None
    returns_logits: bool = False
    is_scoring: bool = False

    def scored(self, mask: Tensor) -> Tensor:
        """True at each position of the batch that the loss may read."""
        if self.model is None:  # only the user's word tells, and `Packing.unpack` checks it in backward
            return torch.zeros_like(mask, dtype=torch.bool)
        if self.labels is None:
            return F.pad(mask[:, 1:] != 0, (0, 1))
        if not isinstance(self.labels, Tensor) or self.labels.shape != mask.shape:
            raise Decline("the labels do not have the shape of the batch")
        counts = self.labels.to(mask.device) != self.ignore_index
        if self.shifted:
            return counts
        return counts | F.pad(counts[:, 1:], (0, 1))  # most models shift their labels, and a few do not


UNKNOWN = Reader(None, None, unknown="the decoder's output goes to something else than the model's own loss")


class _Current(threading.local):
    reader: Reader | None = None


_current = _Current()


def current() -> Reader | None:
    """The reader that this thread has announced."""
    return _current.reader


@contextmanager
def reading(reader: Reader | None) -> Iterator[None]:
    """In the block, a decoder's output goes to `reader`."""
    outer = _current.reader
    _current.reader = reader
    try:
        yield
    finally:
        _current.reader = outer


def of_model(
    model: nn.Module, wrapper: Stock | None, labels: object, kwargs: Keywords, is_scoring: bool
) -> Reader:
    """The reader in one call of a language model. `wrapper` is the instance's own `forward`, if any."""
    shifted = kwargs.get("shift_labels")
    reader = Reader(model, labels if shifted is None else shifted, shifted is not None)
    reader.is_scoring = is_scoring
    reader.returns_logits = not is_scoring
    if not is_scoring:
        reader.ignore_index = kwargs.get("ignore_index", -100)
    reader.unknown = _custom_code(model, wrapper, is_scoring) or _other_reader(
        model, labels, kwargs, is_scoring
    )
    return reader


def _custom_code(model: nn.Module, wrapper: Stock | None, is_scoring: bool) -> str | None:
    kind = stock_class(model)
    if (name := code.custom_in_class(kind) or library.custom_callable(wrapper)) is not None:
        return f"the model's forward runs {name}, which is not library code"
    takes_loss = not is_scoring and code.mentions(kind.forward, "loss_function")
    if takes_loss and (name := code.custom_in_function(model.loss_function)) is not None:
        return f"its loss_function runs {name}, which is not library code"
    return None


def _other_reader(model: nn.Module, labels: object, kwargs: Keywords, is_scoring: bool) -> str | None:
    if labels is None and not is_scoring:
        return "the model is called without labels, so the loss is not its own"
    logits_to_keep = kwargs.get("logits_to_keep")
    if isinstance(logits_to_keep, Tensor) or logits_to_keep:
        return "the call has logits_to_keep"
    for name, module in _after_the_decoder(model):
        if obstacles.has_hook(module):
            return f"{name} has a hook"
        if (custom := obstacles.custom_code(module)) is not None:
            return f"{name} runs {custom}, which is not library code"
    return None


def _after_the_decoder(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules that hold the decoder, and the model's other children, apart from the head."""
    head = model.get_output_embeddings() if not prefix else None  # type: ignore[operator]
    for name, child in model.named_children():
        if child is head or _is_decoder(child):
            continue
        if any(map(_is_decoder, child.modules())):
            yield prefix + name, child
            yield from _after_the_decoder(child, f"{prefix}{name}.")
        elif not prefix:
            yield from child.named_modules(prefix=name)


def _is_decoder(module: nn.Module) -> bool:
    return getattr(override_of(module), "is_decoder", False)
