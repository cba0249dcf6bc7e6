"""The override of a whole model's forward, which other libraries often wrap before or after the patch."""

import inspect
from types import MethodType
from typing import Any

import torch
from torch import nn

from gradbook.hf.core.override import Arguments, Keywords, Override, Stock
from gradbook.hf.core.record import Tally
from gradbook.hf.core.subclass import is_ours, override_of, stock_class
from gradbook.hf.head import smoothing
from gradbook.hf.step import readers
from gradbook.hf.trainers import trl_head


class RootOverride(Override):
    """It tells the decoder who reads its output, and at which positions. `FusedHead` adds the loss.

    A hook would not do: PEFT calls `forward` directly.

    Attributes:
        seam: What serves TRL's head, if `patch_trainer` has set it.
        shows_labels: Whether the decoder has an override that wants them.
    """

    kind = "pack"
    seam: trl_head.Seam | None = None
    shows_labels = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        names = list(inspect.signature(stock_class(module).forward).parameters)[1:]
        self.labels_at = names.index("labels") if "labels" in names else len(names)

    def install(self, module: nn.Module, tally: Tally, fuse_compiled: bool) -> None:
        """A `forward` that the instance has already would never reach the subclass, so it is wrapped."""
        super().install(module, tally, fuse_compiled=True)
        forward = vars(module).get("forward")
        serves_trl = self.seam is not None or (self.shows_labels and trl_head.has_trl_forward(module))
        if forward is not None and (serves_trl or not _leads_here(forward)):
            vars(module)["forward"] = _wrap(module, forward)

    def remove(self, module: nn.Module) -> None:
        outer: Any = vars(module).get("forward")
        if hasattr(outer, "unpatched") and outer.__globals__ is globals():
            vars(module)["forward"] = (
                MethodType(outer.unpatched, module) if outer.is_method else outer.unpatched
            )
        super().remove(module)

    def enter(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        if not self.shows_labels or torch.compiler.is_compiling():
            return super().enter(module, stock, args, kwargs)
        with readers.reading(self._reader(module, None, args, kwargs)):
            return super().enter(module, stock, args, kwargs)

    def enter_wrapper(
        self, module: Any, inner: Stock, args: Arguments, kwargs: Keywords, opaque: bool
    ) -> Any:
        """`enter`, around a `forward` that the instance had."""
        is_eager = not torch.compiler.is_compiling()
        if is_eager:
            self.visits += 1
        if not (self.shows_labels and is_eager):
            return self._call_wrapper(module, inner, args, kwargs, opaque)
        with readers.reading(self._reader(module, inner, args, kwargs)):
            return self._call_wrapper(module, inner, args, kwargs, opaque)

    def _call_wrapper(
        self, module: Any, inner: Stock, args: Arguments, kwargs: Keywords, opaque: bool
    ) -> Any:
        if self.seam is not None:
            return self.seam.call(self, module, inner, args, kwargs)
        return self.call(module, inner, args, kwargs, opaque)

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords, opaque: bool = False) -> Any:
        """`opaque` says that `stock` is bound to the model, whatever it is given as `self`."""
        return stock(module, *args, **kwargs)

    def bypassed(self, module: Any) -> None:
        """The decoder notices that it has no known reader."""

    def labels(self, args: Arguments, kwargs: Keywords) -> Any:
        """The call's labels, or None."""
        return args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")

    def _reader(
        self, module: nn.Module, wrapper: Stock | None, args: Arguments, kwargs: Keywords
    ) -> readers.Reader | None:
        """`wrapper` is the instance's `forward`, if the call goes through one."""
        outer = readers.current()
        if outer is not None and outer.model is module:  # the wrapper has led here
            return outer
        is_scoring = bool(kwargs.get("fused_lm_head")) and trl_head.has_trl_forward(module)
        if not (is_scoring or (module.training and torch.is_grad_enabled())):
            return None
        request = kwargs.get(smoothing.KEYWORD)
        labels = self.labels(args, kwargs) if request is None else request.labels
        return readers.of_model(module, wrapper, labels, kwargs, is_scoring)


def _leads_here(forward: Any) -> bool:
    """Whether `forward` wraps the subclass's method, or is TRL's, which takes no loss from the logits."""
    inner = inspect.unwrap(forward, stop=trl_head.is_trl_forward)
    return trl_head.is_trl_forward(inner) or is_ours(inner)


def _wrap(module: nn.Module, forward: Any) -> MethodType:
    """A method that runs the override around `forward`, a wrapper such as accelerate's autocast."""
    is_method = isinstance(forward, MethodType) and forward.__self__ is module
    inner = forward.__func__ if is_method else lambda _, *args, **kwargs: forward(*args, **kwargs)
    if not is_method:
        vars(inner)["__wrapped__"] = forward  # to show whose code it is

    def outer(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (override := override_of(self)) is None:
            return inner(self, *args, **kwargs)
        return override.enter_wrapper(self, inner, args, kwargs, opaque=not is_method)

    # accelerate unwraps a model by following `__wrapped__` to its end. That must keep the head fused.
    vars(outer).update(__wrapped__=type(module).forward, unpatched=inner if is_method else forward)
    vars(outer).update(is_method=is_method, is_trl=trl_head.has_trl_forward(module))
    return MethodType(outer, module)
