"""The override of a whole model's forward, which other libraries often wrap before or after the patch."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from gradbook.hf.core import unasked
from gradbook.hf.core.context import context
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock, is_training
from gradbook.hf.core.reader import Reader
from gradbook.hf.core.record import Record, note_compiled
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.head import readers, smoothing, wrappers


class Seam(Protocol):
    """Serves a trainer that brings a head of its own."""

    obstacle: Decline | None

    def describe(self) -> str: ...

    def call(
        self, override: Any, model: nn.Module, forward: Stock, args: Arguments, kwargs: Keywords
    ) -> Any: ...


class ModelOverride(Override):
    """Tells the decoder who reads its output, and at which positions. `FusedHead` adds the loss.

    A hook would not do: PEFT calls `forward` directly.

    Attributes:
        announces: Whether the decoder has an override that wants to know its reader.
        seam: What serves TRL's head, if `patch_trainer` has set it.
    """

    kind = "model"

    def __init__(self, module: nn.Module, announces: bool, seam: Seam | None = None) -> None:
        super().__init__(module)
        self.announces = announces
        self.seam = seam
        names = list(inspect.signature(stock_class(module).forward).parameters)[1:]
        self._labels_at = names.index("labels") if "labels" in names else len(names)

    def options(self) -> Keywords:
        return {"announces": self.announces, "seam": self.seam}

    def install(self, module: nn.Module, record: Record) -> None:
        super().install(module, record)
        forward = vars(module).get("forward")
        serves_trl = self.seam is not None or (self.announces and wrappers.has_trl_forward(module))
        if forward is not None and (serves_trl or not wrappers.leads_to_the_override(forward)):
            wrappers.wrap(module)

    def remove(self, module: nn.Module) -> None:
        wrappers.unwrap(module)
        super().remove(module)

    def enter(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        if torch.compiler.is_compiling():
            note_compiled(self.record.key, self.kind)
            return self.call(module, stock, args, kwargs)
        self.visits += 1
        with self._announced(module, None, args, kwargs):
            return self.call(module, stock, args, kwargs)

    def enter_wrapper(
        self, module: nn.Module, inner: Stock, args: Arguments, kwargs: Keywords, opaque: bool
    ) -> Any:
        """`enter`, around a `forward` that the instance had."""
        if torch.compiler.is_compiling():
            return self._call_wrapper(module, inner, args, kwargs, opaque)
        self.visits += 1
        with self._announced(module, inner, args, kwargs):
            return self._call_wrapper(module, inner, args, kwargs, opaque)

    def _call_wrapper(
        self, module: nn.Module, inner: Stock, args: Arguments, kwargs: Keywords, opaque: bool
    ) -> Any:
        if self.seam is not None:
            return self.seam.call(self, module, inner, args, kwargs)
        return self.call(module, inner, args, kwargs, opaque)

    def call(
        self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords, opaque: bool = False
    ) -> Any:
        """`opaque` says that `stock` is bound to the model, whatever it is given as `self`."""
        return stock(module, *args, **kwargs)

    def bypassed(self, module: nn.Module) -> None:
        """The decoder notices that it has no known reader."""

    def labels(self, args: Arguments, kwargs: Keywords) -> object:
        """The call's labels, or None."""
        return args[self._labels_at] if len(args) > self._labels_at else kwargs.get("labels")

    @contextmanager
    def _announced(
        self, module: nn.Module, wrapper: Stock | None, args: Arguments, kwargs: Keywords
    ) -> Iterator[None]:
        """In the block, the decoder and its layers can tell what the model's caller wants."""
        with (
            context.having("reader", self._reader(module, wrapper, args, kwargs)),
            context.having("unasked_cache", unasked.token(module, args, kwargs)),
        ):
            yield

    def _reader(
        self, module: nn.Module, wrapper: Stock | None, args: Arguments, kwargs: Keywords
    ) -> Reader | None:
        """`wrapper` is the instance's `forward`, if the call goes through one."""
        if not self.announces:
            return None
        if context.reader is not None and context.reader.model is module:  # the wrapper has led here
            return context.reader
        is_scoring = bool(kwargs.get("fused_lm_head")) and wrappers.has_trl_forward(module)
        if not (is_scoring or is_training(module)):
            return None
        request = kwargs.get(smoothing.KEYWORD)
        labels = self.labels(args, kwargs) if request is None else request.labels
        return readers.of_model(module, wrapper, labels, kwargs, is_scoring)
