"""Checkpoints around attention layers that read an earlier layer's keys and values, as Gemma 4's do.

transformers passes those in a mapping, which a checkpoint neither saves nor differentiates. So in the stock
model, a recomputed layer may read a later layer's keys, and a reentrant checkpoint loses their gradient.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core.deferred import is_inside_a_function
from gradbook.hf.core.override import Arguments, Keywords, Stock, is_named
from gradbook.ops.core.binding import is_checkpointing

Entries = dict[Any, tuple[Tensor, ...]]
_KEYWORD = "shared_kv_states"
_AFTER = "_gradbook_after"  # on the mapping: its entries after each checkpointed layer, by the layer's id


class _WithGradients(torch.autograd.Function):
    """`output` as it is. Its backward also gives each of `keys` its gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradients: list[Tensor | None], *keys: Tensor) -> Tensor:
        ctx.gradients = gradients
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, *ctx.gradients


def shares_keys(module: nn.Module) -> bool:
    """Whether `module` is an attention layer that is given that mapping."""
    return is_named(module, "attention") and _KEYWORD in inspect.signature(type(module).forward).parameters


def with_shared_keys(module: nn.Module, call: Stock, args: Arguments, kwargs: Keywords) -> Any:
    """Call an attention layer. Its mode does not count: a checkpoint recomputes it in either."""
    shared = kwargs.get(_KEYWORD)
    if not hasattr(shared, "__dict__") or not (torch.is_grad_enabled() or is_inside_a_function()):
        return call(module, *args, **kwargs)
    run = functools.partial(call, module, *args, **kwargs)
    entries = getattr(shared, _AFTER, {}).get(id(module))
    in_backward = torch._C._current_autograd_node() is not None
    if in_backward and entries is not None:
        return _recompute(run, shared, entries)
    return _forward(run, shared, module)


def _forward(run: Callable[[], Any], shared: Any, module: nn.Module) -> Any:
    """Keys that were made without a graph become leaves, where their readers' gradients add up."""
    before = dict(shared)
    output = run()
    has_graph = torch.is_grad_enabled()
    if not has_graph:
        for name in _written(shared, before):
            shared[name] = tuple(x.detach().requires_grad_() for x in shared[name])
    if not has_graph or is_checkpointing():
        vars(shared).setdefault(_AFTER, {})[id(module)] = dict(shared)
    return output


def _recompute(run: Callable[[], Any], shared: Any, entries: Entries) -> Any:
    """Run the layer on the entries of its forward pass, and pass on what its own leaves have received."""
    shared.update(entries)
    before = dict(shared)
    output, *rest = run()
    for name in _written(shared, before):
        leaves = before[name]
        if all(x.is_leaf and x.requires_grad for x in leaves):
            output = _WithGradients.apply(output, [x.grad for x in leaves], *shared[name])
            for x in leaves:
                x.grad = None
    return output, *rest


def _written(shared: Any, before: Entries) -> list[Any]:
    """By their tensors, since accelerate's hooks put the same ones in a new tuple."""
    earlier = {id(x) for entry in before.values() for x in entry}
    return [name for name, entry in shared.items() if any(id(x) not in earlier for x in entry)]
