"""Fuses a model's output projection with its loss.

Given labels, the model's own forward runs on a view of the model whose head is a `HeadCall`.
"""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from gradbook.hf.core.context import context
from gradbook.hf.core.decline import EVALUATING, REPLACED, Decline
from gradbook.hf.core.facts import Path, follow
from gradbook.hf.core.override import Arguments, Keywords, Stock, is_training, on_backward
from gradbook.hf.core.reader import Reader
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.core.view import view
from gradbook.hf.head import smoothing
from gradbook.hf.head.call import HeadCall
from gradbook.hf.head.model import ModelOverride, Seam
from gradbook.hf.head.probe import find_head, path_of, probe_head
from gradbook.hf.head.weight import head_obstacle
from gradbook.hf.head.wrappers import has_trl_forward
from gradbook.hf.linear import adapter, fp8_rule
from gradbook.plain import has_hooks
from gradbook.runtime.reading import later
from gradbook_reference.pieces import has_values

_NO_LABELS = Decline(
    "training calls the model without labels, and takes a loss from its logits; see "
    "gradbook.hf.patch_trainer and gradbook.hf.model_head, or patch with head=False"
)
_EVALUATING = Decline(f"{EVALUATING}, or patch with fuse_evaluation=True")
_UNDER_TRL = Decline("TRL brings a head of its own; use gradbook.hf.patch_trainer")
_NEEDED_LOGITS = Decline("the last step with labels needed its logits")


class FusedHead(ModelOverride):
    """Runs `linear_cross_entropy`. `head_options`, `fuse_evaluation` and `fp8` are those of `patch`."""

    kind = switch = "head"

    def __init__(
        self,
        module: nn.Module,
        announces: bool,
        seam: Seam | None,
        head_options: Keywords,
        fuse_evaluation: bool,
        fp8: bool = False,
    ) -> None:
        super().__init__(module, announces, seam)
        self.head_options = head_options
        self.fuse_evaluation = fuse_evaluation
        self.fp8 = fp8
        self.path = path_of(find_head(module), module)
        self._loss_function = module.__dict__.get("_loss_function")
        self._adapters: tuple[str, ...] = ()  # the names of the model's adapters at its latest call
        if "labels" not in inspect.signature(stock_class(module).forward).parameters:
            raise Decline("the model's forward takes no labels")
        self.transform = probe_head(module, self.path).transform

    def options(self) -> Keywords:
        return super().options() | {
            "head_options": self.head_options,
            "fuse_evaluation": self.fuse_evaluation,
            "fp8": self.fp8,
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = super().__deepcopy__(memo)
        other._loss_function = deepcopy(self._loss_function, memo)
        return other

    def call(
        self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords, opaque: bool = False
    ) -> Any:
        self._notice_adapters(module)
        request = kwargs.pop(smoothing.KEYWORD, None)
        labels = self.labels(args, kwargs)
        head = follow(module, self.path)
        if isinstance(head, HeadCall):
            return stock(module, *args, **kwargs)
        if not (is_training(module) or self.fuse_evaluation):
            return self._watch(stock(module, *args, **kwargs), "loss", _EVALUATING)
        if labels is None and request is None:
            return self._watch(stock(module, *args, **kwargs), "logits", _NO_LABELS)
        reason = self._obstacle_to_the_op(module)
        if reason is not None:
            return self.decline(reason, module, stock, args, kwargs)
        reader = None if torch.compiler.is_compiling() else context.reader
        if reader is not None:
            reader.returns_logits = False
        options = self.head_options
        if self.fp8 and fp8_rule.head_gains(head, labels):
            options = options | {"fp8_gradients": True}
        call = HeadCall(head, options, self.record.key, self._most_counted(reader, labels, kwargs))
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
            self.lose(_NEEDED_LOGITS)
        return output

    def _most_counted(
        self, reader: Reader | None, labels: object, kwargs: Keywords
    ) -> Callable[[], int] | None:
        """To skip ignored tokens, the op waits for the decoder. A packed or replayed step counts first."""
        if reader is None or reader.unknown is not None or "skip_ignored" in self.head_options:
            return None  # a user's own loss may score more tokens than have labels
        if type(labels) is not Tensor or not has_values(labels) or kwargs.get("shift_labels") is not None:
            return None
        if labels.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        return later((labels >= 0).sum())

    def _notice_adapters(self, module: nn.Module) -> None:
        """MLPs and attention layers find their own new adapters. This finds those anywhere else."""
        if torch.compiler.is_compiling():
            return
        names = tuple(module.__dict__.get("peft_config", ()))
        if names != self._adapters:
            adapter.adopt(module.modules(), self.record)
            self._adapters = names
        adapter.adopt([follow(module, self.path)], self.record)

    def _watch(self, output: Any, name: str, reason: Decline) -> Any:
        """A look at that field of an unfused output loses nothing, but training through it does."""
        if isinstance(output, dict):
            on_backward(output.get(name), lambda: self.lose(reason))
        return output

    def obstacle(self, module: nn.Module) -> Decline | None:
        if self.seam is not None:
            return self.seam.obstacle
        return _UNDER_TRL if has_trl_forward(module) else self._obstacle_to_the_op(module)

    def _obstacle_to_the_op(self, module: nn.Module) -> Decline | None:
        if module.__dict__.get("_loss_function") is not self._loss_function:
            return Decline("loss_function has been replaced; patch again to probe the new one")
        if any(has_hooks(follow(module, self.path[:i])) for i in range(1, len(self.path))):
            return Decline(f"a module around {self.path[-1]} has a hook")
        return head_obstacle(follow(module, self.path), self.path[-1])

    def bypassed(self, module: nn.Module) -> None:
        if is_training(module) and not self.is_compiled():
            self.lose(self.obstacle(module) or REPLACED)

    def before_training(self, module: nn.Module) -> None:
        """Under PEFT and TRL together, nothing else of this override is ever called."""
        if self.seam is None and has_trl_forward(module):
            self.record.tell(self.kind, _UNDER_TRL)

    def state(self, module: nn.Module) -> tuple[bool, str]:
        if self.is_compiled() and self.obstacle(module) is None:  # the compiler is never left the head
            return True, f"{self.describe(module)}; compiled"
        return super().state(module)

    def describe(self, module: nn.Module) -> str:
        if self.seam is not None:
            return self.seam.describe()
        options = [f"{name}={value:g}" for name, value in self.transform.options().items() if value != 1]
        if self.fp8:
            options.append("fp8_gradients where they gain")
        name = f"linear_cross_entropy({', '.join(options)})" if options else "linear_cross_entropy"
        return f"{name}, given labels" if self.fuse_evaluation else f"{name}, given labels in training mode"


def _with_view(module: nn.Module, path: Path, call: HeadCall) -> Any:
    """A view of `module` that has `call` at `path`."""
    if not path:
        return call
    return view(module, {path[0]: _with_view(follow(module, path[:1]), path[1:], call)})


def _with_swap(
    module: nn.Module, path: Path, call: HeadCall, stock: Stock, args: Arguments, kwargs: Keywords
) -> Any:
    """The model's own forward, with `call` put at `path` for as long as it runs."""
    children = follow(module, path[:-1])._modules
    children[path[-1]] = call
    try:
        return stock(module, *args, **kwargs)
    finally:
        children[path[-1]] = call.head
