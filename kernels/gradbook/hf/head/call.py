"""One call of a model's head, postponed until it is known what the logits are for."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.hf.core.record import count_head
from gradbook.hf.head.logits import DeferredLogits, Transform, no_logits, unavailable
from gradbook.hf.head.rows import counted_first
from gradbook.hf.head.weight import call_with_forward, operands
from gradbook.ops.head.run import reserve_workspace
from gradbook.plain import is_plain, modes


class HeadCall:
    """Takes the place of the model's head for one step. Its first call returns deferred logits.

    Args:
        most_counted: Returns an upper bound on the number of tokens that are not ignored. None if unknown.

    Attributes:
        hidden: The input of the postponed call. None until the head is called.
        real: The logits, if they had to be computed.
        fused: The loss, if it was computed without them.
    """

    def __init__(
        self,
        head: nn.Module,
        options: dict[str, Any],
        record_key: str,
        most_counted: Callable[[], int] | None,
    ) -> None:
        self.head: Any = head  # a linear layer, or PEFT's wrapper of one
        self.options = options
        self.record_key = record_key
        self.most_counted = most_counted
        self.thread = None if torch.compiler.is_compiling() else threading.get_ident()
        self.hidden: Any = None
        self.real: Tensor | None = None
        self.fused: Tensor | None = None
        self.finished = False

    def __getattr__(self, name: str) -> Any:
        if name == "head":  # a copy that is still being made
            raise AttributeError(name)
        return getattr(self.head, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_first = self.hidden is None and (self.thread is None or self.thread == threading.get_ident())
        if not is_first or self.finished or kwargs or len(args) != 1 or not is_plain(args[0]):
            return self.head(*args, **kwargs)
        hidden = args[0]
        self.hidden = hidden
        self.had_grad, self.autocast = modes(hidden)
        shape = (*hidden.shape[:-1], self.head.weight.shape[0])
        return DeferredLogits(self, shape, self.autocast or hidden.dtype, Transform())

    def is_pending(self) -> bool:
        """Whether the head has not run yet, and gradients and autocast are set as at the postponed call."""
        has_run = self.real is not None or self.fused is not None
        return not has_run and (self.had_grad, self.autocast) == modes(self.hidden)

    def logits(self) -> Tensor:
        """The real logits. The head runs at most once for them."""
        if self.real is None:
            if self.finished:
                unavailable()
            if self.fused is not None and self.head._forward_hooks:
                raise RuntimeError(
                    "gradbook.hf.patch: the model used its logits after its loss, which would run a sharded "
                    "head twice; patch it with head=False"
                )
            with torch.set_grad_enabled(self.had_grad), self.same_autocast():
                self.real = self.head(self.hidden)
        return self.real

    def same_autocast(self) -> torch.autocast:
        """A `with` block that has the autocast setting of the postponed call."""
        return torch.autocast(self.hidden.device.type, self.autocast, self.autocast is not None)

    def loss(self, target: Tensor, **options: Any) -> Tensor | None:
        """The fused loss; or None, if the weight turns out to be no ordinary tensor."""
        head = self.head

        def forward(hidden: Tensor) -> Tensor:
            found = operands(head, hidden)
            if found is None:
                return type(head).forward(head, hidden)
            weight, bias, term = found
            settings = options | self.options
            kept = None
            if self.most_counted is not None and options["reduction"] != "none":
                kept = counted_first(target, options["ignore_index"], self.most_counted())
                settings["skip_ignored"] = False
            if kept is not None and kept.is_cuda and settings.get("workspace_bytes") is None:
                reserve_workspace(len(kept), len(target), weight)
            if term is not None:
                settings["low_rank"] = _rows(term[0], kept), term[1]
            y = target if kept is None else target[kept]
            self.fused = gb.linear_cross_entropy(_rows(hidden, kept), weight, y, bias=bias, **settings)
            if torch.compiler.is_compiling():
                self.fused = count_head(self.fused, self.record_key)
            return self.fused

        output = call_with_forward(head, forward, self.hidden)
        if self.fused is None:
            self.real = output
        return self.fused  # `output` may have been rounded to FSDP's output dtype

    def settle(self, output: Any) -> Any:
        """The model's output, with nothing deferred left in it."""

        def settled(x: object) -> object:
            if not isinstance(x, DeferredLogits):
                return x
            return no_logits() if self.fused is not None and self.real is None else x.tensor()

        if isinstance(output, dict):
            for key in [key for key, value in output.items() if isinstance(value, DeferredLogits)]:
                output[key] = settled(output[key])
        elif type(output) in (tuple, list):
            output = type(output)([settled(x) for x in output])
        else:
            output = settled(output)
        self.finished = True
        return output


def _rows(x: Tensor, kept: Tensor | None) -> Tensor:
    x = x.reshape(-1, x.shape[-1])
    return x if kept is None else x.index_select(0, kept)
