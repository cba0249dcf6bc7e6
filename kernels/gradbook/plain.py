"""When an op may replace a module's call: only if that skips nothing which the call would run."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules import module as _every_module

from gradbook.ops.core.checks import FLOATS
from gradbook.ops.layers.glu import glu
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.projection import matmul_dtype, project, projection
from gradbook_reference.glu import Unit

ORDINARY = (Tensor, nn.Parameter, FakeTensor)
LINEAR_FORWARD = nn.Linear.forward


def is_plain(x: object) -> TypeGuard[Tensor]:
    """Whether `x` is an ordinary float tensor: not sharded, quantised or nested."""
    return type(x) in ORDINARY and x.dtype in FLOATS and not x.is_nested  # type: ignore[attr-defined]


def has_hooks(*modules: nn.Module) -> bool:
    """Whether calling any of those modules runs a forward or backward hook, its own or a global one."""
    for module in modules:
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
        ):
            return True
    return bool(
        _every_module._global_forward_hooks
        or _every_module._global_forward_pre_hooks
        or _every_module._global_backward_hooks
        or _every_module._global_backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether a hook is registered on all modules."""
    return has_hooks()


def is_linear_stock() -> bool:
    """Whether `F.linear` is PyTorch's own. Fake quantisation replaces it."""
    return nn.functional.linear is torch._C._nn.linear


def has_linear_forward(module: nn.Module) -> bool:
    """Whether the forward of `module` is `nn.Linear`'s own."""
    return type(module).forward is LINEAR_FORWARD and "forward" not in module.__dict__ and is_linear_stock()


def describe_linear(module: nn.Module, kind: type[nn.Module] | None = None) -> Projection | None:
    """What the forward of its class, or of `kind`, computes, if it is `nn.Linear`'s on ordinary weights."""
    parameters = module._parameters
    weight = parameters.get("weight")
    if (kind or type(module)).forward is not LINEAR_FORWARD or "bias" not in parameters:
        return None
    if type(weight) not in ORDINARY or weight.dtype not in FLOATS:  # type: ignore[union-attr]
        return None
    return Projection(DENSE, weight, parameters["bias"])


def describe_plain(module: nn.Module) -> Projection | None:
    """`describe_linear`, unless a call of `module` would run more than its class's forward."""
    return None if has_hooks(module) or not has_linear_forward(module) else describe_linear(module)


def modes(x: Tensor) -> tuple[bool, torch.dtype | None]:
    """Whether gradients are on, and autocast's dtype for `x`. A call's result depends on both."""
    device = "cuda" if x.is_cuda else x.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.is_grad_enabled(), torch.get_autocast_dtype(device) if is_on else None


def needs_gradient(x: Tensor) -> bool:
    """Whether autograd will ask for the gradient of `x`. If not, plain layers gain nothing from one node."""
    return x.requires_grad and torch.is_grad_enabled()


def project_each(modules: Sequence[nn.Module], x: Tensor) -> Sequence[Tensor]:
    """Each module's output for `x`. Plain linear layers share one gradient of `x`."""
    layers = [layer for layer in map(describe_plain, modules) if layer is not None]
    if len(layers) == len(modules) and is_plain(x) and x.ndim > 0 and needs_gradient(x):
        dtype = matmul_dtype(layers, x)
        if dtype is not None:
            return project(layers, dtype, x)
    return [module(x) for module in modules]


def glu_then(down: nn.Module, gate: Tensor, up: Tensor | None, unit: Unit) -> Tensor:
    """`down(glu(gate, up))`. If `down` is a plain linear layer, backward keeps only gate and up."""
    layer = describe_plain(down)
    if layer is None:
        return down(glu(gate, up, unit))
    (y,) = projection([layer], gate, up, unit, "glu_linear")
    return y
