"""Whether a model's head may be read as a matmul, and how to reach its weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.core.decline import Decline
from gradbook.hf.core.hooks import is_fsdp
from gradbook.hf.core.subclass import override_of
from gradbook.hf.linear.describe import describe_forward
from gradbook.hf.linear.run import low_rank_term
from gradbook.ops.core.autocast import product_dtype
from gradbook.plain import has_global_hooks, has_linear_forward, is_plain


def head_obstacle(head: object, name: str) -> Decline | None:
    """Why `head` has to be called. None if an op may use its weight instead."""
    if "forward" in getattr(head, "__dict__", ()):
        return Decline(f"another library has replaced the forward of {name}")
    if not isinstance(head, nn.Module):
        return Decline(f"{name} is wrapped or quantised ({type(head).__module__}.{type(head).__name__})")
    hooks = [*head._forward_pre_hooks.values(), *head._forward_hooks.values()]
    foreign = [hook for hook in hooks if not is_fsdp(hook)]
    if foreign or head._backward_hooks or head._backward_pre_hooks or has_global_hooks():
        return Decline(f"{name} has a hook, which may need the logits")
    if not has_linear_forward(head):
        layer = describe_forward(head, of_class=True)
        if isinstance(layer, Decline):
            return None if layer.passing else Decline(f"{name} is wrapped or quantised ({layer.text})")
        if not layer.format.is_dense:
            return Decline(f"{name} is wrapped or quantised (its weight is {layer.format.label})")
        return None
    weight = head._parameters.get("weight")
    if weight is None:
        if is_plain(head.__dict__.get("weight")):
            return None
        return Decline(f"the weight of {name} is parametrised")
    if not is_plain(weight) and not hasattr(weight, "placements"):
        return Decline(f"the weight of {name} is quantised ({type(weight).__name__}, {weight.dtype})")
    return None


class Operands(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    low_rank: tuple[Tensor, Tensor] | None = None


def operands(head: Any, hidden: Tensor) -> Operands | None:
    """What `linear_cross_entropy` needs to stand for `head(hidden)`; None if the weight is not whole."""
    if type(head).forward is nn.Linear.forward:
        return Operands(head.weight, head.bias) if is_plain(head.weight) else None
    override = None if torch.compiler.is_compiling() else override_of(head)
    if override is not None:
        override.visits += 1  # under FSDP the head is being called, and its adapter is not bypassed
    layer = describe_forward(head, of_class=True)
    if isinstance(layer, Decline) or not layer.format.is_dense:
        return None
    assert layer.weight is not None
    weight = layer.weight.to(product_dtype(hidden)) if layer.adapters else layer.weight
    return Operands(weight, layer.total_bias(), low_rank_term(head, layer, hidden))


def call_with_forward(head: nn.Module, forward: Callable[[Tensor], Any], hidden: Tensor) -> Any:
    """Runs `forward(hidden)` between the head's FSDP hooks, if it has any. They gather the weight."""
    if not head._forward_hooks:
        return forward(hidden)
    head.__dict__["forward"] = forward  # FSDP knows its modules by identity, so a view would not do
    try:
        return head(hidden)
    finally:
        del head.__dict__["forward"]
