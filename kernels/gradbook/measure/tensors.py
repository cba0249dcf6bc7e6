"""Finding, naming and copying the tensors of a call."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in any nest of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def storage_key(x: Tensor) -> int:
    """The same for all views of one storage while it lives, even for a fake tensor, which has no address."""
    return x.untyped_storage()._cdata


def name_arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Tensor]:
    """The tensors of a call, by the names of the parameters that receive them."""
    target = function.forward if isinstance(function, torch.nn.Module) else function
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):  # its `apply`
        takes_ctx = owner.setup_context is torch.autograd.Function.setup_context
        target = functools.partial(owner.forward, None) if takes_ctx else owner.forward
    try:
        bound = dict(inspect.signature(target).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):  # a builtin has no signature; a bad call will raise by itself
        bound = {"input": args[0] if len(args) == 1 else args, **kwargs}
    return dict(named_tensors(bound))


def named_tensors(value: Any, name: str = "") -> list[tuple[str, Tensor]]:
    """The tensors in a nest of dicts, named tuples and sequences, each under its innermost name."""
    if isinstance(value, Tensor):
        return [(name, value)]
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return [pair for key, item in value.items() for pair in named_tensors(item, key)]
    if isinstance(value, tuple | list):
        pairs = [pair for i, item in enumerate(value) for pair in named_tensors(item, f"{name}[{i}]")]
        return [(name, pairs[0][1])] if len(pairs) == 1 else pairs  # such as a tensor with its strides
    return []


def cast(inputs: Sequence[Any], dtype: torch.dtype | None = None, device: str | None = None) -> list[Any]:
    """The inputs as new autograd leaves on `device`, with the floating-point ones in `dtype`."""
    return [
        x.detach().to(device, dtype if x.is_floating_point() else None).requires_grad_(x.requires_grad)
        if isinstance(x, Tensor)
        else x
        for x in inputs
    ]


def random_upstream(outputs: Sequence[Tensor], scalar: float | None = None) -> list[Tensor]:
    """Seeded upstream gradients that every float dtype holds exactly. A 0-d output gets `scalar`, if given.

    Gradients of ones would hide a backward pass that forgets to multiply by them.
    """
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(1))
    return [
        (draw(y.shape).bfloat16().half() if y.dim() or scalar is None else torch.tensor(scalar)).to(y)
        for y in outputs
    ]
