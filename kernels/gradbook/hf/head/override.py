"""Fuses a model's output projection with its loss.

Given labels, the model's own forward runs on a view of the model whose head is a `HeadCall`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core.override import REPLACED, Arguments, Decline, Keywords, Path, Stock, follow
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.core.view import view
from gradbook.hf.head import smoothing
from gradbook.hf.head.call import HeadCall
from gradbook.hf.head.model import RootOverride
from gradbook.hf.head.probe import find_head, path_of, probe_head
from gradbook.hf.head.weight import head_obstacle
from gradbook.hf.linear import adapter
from gradbook.hf.step import readers
from gradbook.hf.trainers import trl_head
from gradbook.plain import has_hooks
from gradbook.runtime.reading import later
from gradbook_reference.pieces import has_values

_NO_LABELS = (
    "training calls the model without labels, and takes a loss from its logits; see "
    "gradbook.hf.patch_trainer and gradbook.hf.model_head, or patch with head=False"
)
_UNDER_TRL = "TRL brings a head of its own; use gradbook.hf.patch_trainer"


class FusedHead(RootOverride):
    kind = "head"
    _adapters: tuple[str, ...] = ()  # the names of the model's adapters at its latest call

    def __init__(self, module: nn.Module, options: dict[str, Any], fuse_evaluation: bool) -> None:
        super().__init__(module)
        self.path = path_of(find_head(module), module)
        self.options, self.fuse_evaluation = options, fuse_evaluation
        self.loss_function = module.__dict__.get("_loss_function")
        if "labels" not in inspect.signature(stock_class(module).forward).parameters:
            raise Decline("the model's forward takes no labels")
        self.transform = probe_head(module, self.path).transform

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords, opaque: bool = False) -> Any:
        self._notice_adapters(module)
        request = kwargs.pop(smoothing.KEYWORD, None)
        labels = self.labels(args, kwargs)
        trains = module.training and torch.is_grad_enabled()
        if not (trains or self.fuse_evaluation) or isinstance(follow(module, self.path), HeadCall):
            return stock(module, *args, **kwargs)
        if labels is None and request is None:
            return self._watch(stock(module, *args, **kwargs))
        if (reason := self._obstacle(module)) is not None:
            return self.decline(reason, module, stock, args, kwargs)
        most_counted = self._most_counted(module, labels, kwargs)
        call = HeadCall(follow(module, self.path), self.options, self.tally.key, most_counted)
        if (reader := self._current_reader(module)) is not None:
            reader.returns_logits = False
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

    def _current_reader(self, module: nn.Module) -> readers.Reader | None:
        reader = readers.current() if self.shows_labels and not torch.compiler.is_compiling() else None
        return reader if reader is not None and reader.model is module else None

    def _most_counted(self, module: nn.Module, labels: Any, kwargs: Keywords) -> Callable[[], int] | None:
        """To skip ignored tokens, the op waits for the decoder. A packed or replayed step counts first."""
        reader = self._current_reader(module)
        if reader is None or reader.unknown is not None or "skip_ignored" in self.options:
            return None  # a user's own loss may score more tokens than have labels
        if type(labels) is not Tensor or not has_values(labels) or kwargs.get("shift_labels") is not None:
            return None
        if labels.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        return later((labels >= 0).sum())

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
