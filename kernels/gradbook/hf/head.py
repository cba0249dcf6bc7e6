"""Fuses a model's output projection with its loss.

Given labels, the model's own forward runs on a view of the model whose head is a `HeadCall`.
"""

import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf import adapter, smoothing, trl_head
from gradbook.hf.head_call import HeadCall, head_obstacle
from gradbook.hf.head_probe import find_head, path_of, probe_head
from gradbook.hf.override import REPLACED, Arguments, Keywords, Override, Path, Stock, Unfusable, follow
from gradbook.hf.subclass import is_ours, override_of, stock_class
from gradbook.hf.tally import Tally
from gradbook.hf.view import view
from gradbook.plain import has_hooks

_NO_LABELS = (
    "training calls the model without labels, and takes a loss from its logits; see "
    "gradbook.hf.patch_trainer and gradbook.hf.model_head, or patch with head=False"
)
_UNDER_TRL = "TRL brings a head of its own; use gradbook.hf.patch_trainer"


class FusedHead(Override):
    """It overrides the model's forward. A hook would not do: PEFT calls `forward` directly.

    Attributes:
        seam: What serves TRL's head, if `patch_trainer` has set it.
    """

    kind = "head"
    seam: trl_head.Seam | None = None
    _adapters: tuple[str, ...] = ()  # the names of the model's adapters at its latest call

    def __init__(self, module: nn.Module, options: dict[str, Any], fuse_evaluation: bool) -> None:
        super().__init__(module)
        self.path = path_of(find_head(module), module)
        self.options, self.fuse_evaluation = options, fuse_evaluation
        self.loss_function = module.__dict__.get("_loss_function")
        names = list(inspect.signature(stock_class(module).forward).parameters)[1:]
        if "labels" not in names:
            raise Unfusable("the model's forward takes no labels")
        self.labels_at = names.index("labels")
        self.transform = probe_head(module, self.path).transform

    def install(self, module: nn.Module, tally: Tally, fuse_compiled: bool) -> None:
        """A `forward` that the instance has already would never reach the subclass, so it is wrapped."""
        super().install(module, tally, fuse_compiled=True)
        forward = vars(module).get("forward")
        if forward is not None and (self.seam is not None or not _leads_here(forward)):
            vars(module)["forward"] = _wrap(module, forward)

    def remove(self, module: nn.Module) -> None:
        outer: Any = vars(module).get("forward")
        if hasattr(outer, "unpatched") and outer.__globals__ is globals():
            vars(module)["forward"] = (
                MethodType(outer.unpatched, module) if outer.is_method else outer.unpatched
            )
        super().remove(module)

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords, opaque: bool = False) -> Any:
        """`opaque` says that `stock` is bound to the model, whatever it is given as `self`."""
        self._notice_adapters(module)
        request = kwargs.pop(smoothing.KEYWORD, None)
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        trains = module.training and torch.is_grad_enabled()
        if not (trains or self.fuse_evaluation) or isinstance(follow(module, self.path), HeadCall):
            return stock(module, *args, **kwargs)
        if labels is None and request is None:
            return self._watch(stock(module, *args, **kwargs))
        if (reason := self._obstacle(module)) is not None:
            return self.decline(reason, module, stock, args, kwargs)
        call = HeadCall(follow(module, self.path), self.options, self.tally.key)
        if opaque or torch.compiler.is_compiling():  # the compiler can trace a swap, but not a view
            output = _with_swap(module, self.path, call, stock, args, kwargs)
        else:
            output = stock(_with_view(module, self.path, call), *args, **kwargs)
        if request is not None:
            output = smoothing.with_loss(output, request)
        output = call.settle(output)
        if call.fused is not None:
            self.count(module)
        if call.fused is None or call.real is not None:
            self.lose("the last step with labels needed its logits")
        return output

    def _notice_adapters(self, module: Any) -> None:
        """MLPs and attention layers find their own new adapters. This finds those anywhere else."""
        if not torch.compiler.is_compiling():
            if (names := tuple(module.__dict__.get("peft_config", ()))) != self._adapters:
                adapter.adopt(module.modules(), self.tally)
                self._adapters = names
            adapter.adopt([follow(module, self.path)], self.tally)

    def _watch(self, output: Any) -> Any:
        """A look at the logits loses nothing, but training through them does."""
        logits = output.get("logits") if isinstance(output, dict) else None
        if not torch.compiler.is_compiling() and isinstance(logits, Tensor) and logits.requires_grad:
            logits.register_hook(lambda _: self.lose(_NO_LABELS))
        return output

    def obstacle(self, module: Any) -> str | None:
        if self.seam is not None:
            return self.seam.obstacle
        return _UNDER_TRL if trl_head.has_trl_forward(module) else self._obstacle(module)

    def _obstacle(self, module: Any) -> str | None:
        if module.__dict__.get("_loss_function") is not self.loss_function:
            return "loss_function has been replaced; patch again to probe the new one"
        if any(has_hooks(follow(module, self.path[:i])) for i in range(1, len(self.path))):
            return f"a module around {self.path[-1]} has a hook"
        return head_obstacle(follow(module, self.path), self.path[-1])

    def bypassed(self, module: Any) -> None:
        if module.training and torch.is_grad_enabled() and not self._is_compiled():
            self.lose(self.obstacle(module) or REPLACED)

    def before_training(self, module: Any) -> None:
        """Under PEFT and TRL together, nothing else of this override is ever called."""
        if self.seam is None and trl_head.has_trl_forward(module):
            self.tally.report_loss(self.kind, _UNDER_TRL)

    def describe(self, module: Any) -> str:
        if self.seam is not None:
            return self.seam.describe()
        options = [f"{name}={value:g}" for name, value in self.transform.options().items() if value != 1]
        name = f"linear_cross_entropy({', '.join(options)})" if options else "linear_cross_entropy"
        return f"{name}, given labels" + " in training mode" * (not self.fuse_evaluation)


def _with_view(module: nn.Module, path: Path, call: HeadCall) -> Any:
    return view(module, {path[0]: _with_view(follow(module, path[:1]), path[1:], call)}) if path else call


def _with_swap(
    module: nn.Module, path: Path, call: HeadCall, stock: Stock, args: Arguments, kwargs: Keywords
) -> Any:
    children = follow(module, path[:-1])._modules
    children[path[-1]] = call
    try:
        return stock(module, *args, **kwargs)
    finally:
        children[path[-1]] = call.head


def _leads_here(forward: Any) -> bool:
    """Whether `forward` wraps the subclass's method, or is TRL's, which takes no loss from the logits."""
    inner = inspect.unwrap(forward, stop=trl_head.is_trl_forward)
    return trl_head.is_trl_forward(inner) or is_ours(inner)


def _wrap(module: nn.Module, forward: Any) -> MethodType:
    """A method that runs the head's override around `forward`, a wrapper such as accelerate's autocast."""
    is_method = isinstance(forward, MethodType) and forward.__self__ is module
    inner = forward.__func__ if is_method else lambda _, *args, **kwargs: forward(*args, **kwargs)

    def outer(self: Any, *args: Any, **kwargs: Any) -> Any:
        override = override_of(self)
        if override is None:
            return inner(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            override.visits += 1
        if override.seam is not None:
            return override.seam.call(override, self, inner, args, kwargs)
        return override.call(self, inner, args, kwargs, opaque=not is_method)

    # accelerate unwraps a model by following `__wrapped__` to its end. That must keep the head fused.
    vars(outer).update(__wrapped__=type(module).forward, unpatched=inner if is_method else forward)
    vars(outer).update(is_method=is_method, is_trl=trl_head.has_trl_forward(module))
    return MethodType(outer, module)
