"""One call of a model's head, postponed until it is known what the logits are for."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.hf import projections
from gradbook.hf.logits import DeferredLogits, Transform, no_logits, unavailable
from gradbook.hf.subclass import override_of
from gradbook.hf.tally import count_head
from gradbook.ops.autocast import product_dtype
from gradbook.plain import has_global_hooks, has_linear_forward, is_plain, modes
from gradbook_reference.planner import CHUNK

_FEW_IGNORED = 0.02  # of the tokens: leaving out fewer would cost more than it saves


def head_obstacle(head: Any, name: str) -> str | None:
    """Why an op may not be given the weight of `head` in place of a call, if it may not."""
    if "forward" in getattr(head, "__dict__", ()):
        return f"another library has replaced the forward of {name}"
    if not isinstance(head, nn.Module):
        return f"{name} is wrapped or quantised ({type(head).__module__}.{type(head).__name__})"
    hooks = [*head._forward_pre_hooks.values(), *head._forward_hooks.values()]
    foreign = [hook for hook in hooks if not _is_fsdp(hook)]
    if foreign or head._backward_hooks or head._backward_pre_hooks or has_global_hooks():
        return f"{name} has a hook, which may need the logits"
    if not has_linear_forward(head):
        layer = projections.describe_forward(head)
        if isinstance(layer, str):
            return None if layer in projections.PASSING else f"{name} is wrapped or quantised ({layer})"
        return None if is_plain(layer.weight) else f"{name} is wrapped or quantised (it has 4 bits)"
    weight = head._parameters.get("weight")
    if weight is None:
        return None if is_plain(head.__dict__.get("weight")) else f"the weight of {name} is parametrised"
    if not is_plain(weight) and not hasattr(weight, "placements"):
        return f"the weight of {name} is quantised ({type(weight).__name__}, {weight.dtype})"
    return None


def operands(head: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The input, weight and bias of a matmul that gives `head(hidden)`; None if the weight is not whole."""
    if type(head).forward is nn.Linear.forward:
        return (hidden, head.weight, head.bias) if is_plain(head.weight) else None
    if not torch.compiler.is_compiling() and (override := override_of(head)) is not None:
        override.visits += 1  # under FSDP the head is being called, and its adapter is not bypassed
    layer = projections.describe_forward(head)
    return None if isinstance(layer, str) else (*projections.head_operands(head, layer, hidden), layer.bias)


def _is_fsdp(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")


def call_with_forward(head: nn.Module, forward: Callable[[Tensor], Any], hidden: Tensor) -> Any:
    """`forward(hidden)`, between FSDP's hooks if there are any: only there is the weight whole."""
    if not head._forward_hooks:
        return forward(hidden)
    head.__dict__["forward"] = forward  # FSDP knows its modules by identity, so a view would not do
    try:
        return head(hidden)
    finally:
        del head.__dict__["forward"]


def _counted_first(rows: Tensor, target: Tensor, ignore_index: int, most: int) -> tuple[Tensor, Tensor]:
    """`most` of the rows and their targets, among them all that count. It does not wait for the GPU."""
    if most >= (1 - _FEW_IGNORED) * len(target):
        return rows, target
    ignored, order = (target == ignore_index).byte().sort(stable=True)
    torch._assert_async(
        ignored[most],
        "gradbook.hf.patch: the loss has more targets than there are labels from 0 up; check the labels, or "
        'patch with head_options={"skip_ignored": True}',
    )
    return rows.index_select(0, order[:most]), target[order[:most]]


def _reserve_workspace(tokens: int, weight: Tensor) -> None:
    """Leave one block in the allocator's cache that serves every count, or each new largest adds its own."""
    weight.new_empty(min(tokens, CHUNK), len(weight) + 64, dtype=product_dtype(weight))


class HeadCall:
    """What the model's own code finds in place of its head, for one step.

    Args:
        most_counted: Gives a bound on the number of tokens that are not ignored, if one is known.
    """

    def __init__(
        self, head: Any, options: dict[str, Any], tally_key: str, most_counted: Callable[[], int] | None
    ) -> None:
        self.head, self.options, self.tally_key, self.most_counted = head, options, tally_key, most_counted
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
        self.hidden = hidden = args[0]
        self.had_grad, self.autocast = modes(hidden)
        shape = (*hidden.shape[:-1], self.head.weight.shape[0])
        return DeferredLogits(self, shape, self.autocast or hidden.dtype, Transform())

    def is_pending(self) -> bool:
        """Whether the head has yet to run, and would run now as it would have when it was called."""
        return (
            self.real is None and self.fused is None and (self.had_grad, self.autocast) == modes(self.hidden)
        )

    def logits(self) -> Tensor:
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

    def same_autocast(self) -> Any:
        """A `with` block that has the autocast setting of the postponed call."""
        return torch.autocast(self.hidden.device.type, self.autocast, self.autocast is not None)

    def loss(self, target: Tensor, **options: Any) -> Tensor | None:
        """The fused loss; or None, if the weight turns out to be no ordinary tensor."""
        head = self.head

        def forward(hidden: Tensor) -> Tensor:
            if (found := operands(head, hidden)) is None:
                return type(head).forward(head, hidden)
            hidden, weight, bias = found
            rows, y, settings = hidden.reshape(-1, hidden.shape[-1]), target, options | self.options
            if self.most_counted is not None and options["reduction"] != "none":
                rows, y = _counted_first(rows, y, options["ignore_index"], self.most_counted())
                settings["skip_ignored"] = False
                if len(y) < len(target) and y.is_cuda and settings.get("workspace_bytes") is None:
                    _reserve_workspace(len(target), weight)
            self.fused = gb.linear_cross_entropy(rows, weight, y, bias=bias, **settings)
            if torch.compiler.is_compiling():
                self.fused = count_head(self.fused, self.tally_key)
            return self.fused

        output = call_with_forward(head, forward, self.hidden)
        if self.fused is None:
            self.real = output
        return self.fused  # `output` may have been rounded to FSDP's output dtype

    def settle(self, output: Any) -> Any:
        """The model's output, with nothing deferred left in it."""

        def settled(x: Any) -> Any:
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
