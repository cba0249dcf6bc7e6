"""When an op may stand in for a module: only if nothing that the module's call would run is skipped."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules import module as _every_module

import gradbook as gb
from gradbook.ops.autocast import is_autocasting
from gradbook.ops.checks import FLOATS
from gradbook.ops.projections import projections

_ORDINARY = (Tensor, nn.Parameter, FakeTensor)
_LINEAR_FORWARD = nn.Linear.forward


def is_plain(x: Any) -> bool:
    """Whether `x` is an ordinary float tensor: not sharded, quantised or nested."""
    return type(x) in _ORDINARY and x.dtype in FLOATS and not x.is_nested


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs a forward or backward hook, its own or a global one."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
    )


def has_global_hooks() -> bool:
    """Whether a hook is registered on all modules."""
    return bool(
        _every_module._global_forward_hooks
        or _every_module._global_forward_pre_hooks
        or _every_module._global_backward_hooks
        or _every_module._global_backward_pre_hooks
    )


def has_linear_forward(module: nn.Module) -> bool:
    """Whether the forward of `module` is `nn.Linear`'s own."""
    return type(module).forward is _LINEAR_FORWARD and "forward" not in module.__dict__


def is_plain_linear(module: Any) -> bool:
    """Whether `module(x)` is `F.linear(x, module.weight, module.bias)` on stored parameters, and no more."""
    return (
        has_linear_forward(module)
        and not has_hooks(module)
        and is_plain(module._parameters.get("weight"))
        and "bias" in module._parameters
    )


def modes(x: Tensor) -> tuple[bool, torch.dtype | None]:
    """Whether gradients are on, and autocast's dtype for `x`: a call depends on these too."""
    return torch.is_grad_enabled(), torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else None


def can_share(layers: Sequence[Any], x: Any) -> bool:
    """Whether `shared_projections` may stand in for calling each layer on `x`, and x needs a gradient."""
    return (
        not torch.compiler.is_compiling()
        and is_plain(x)
        and x.requires_grad
        and torch.is_grad_enabled()
        and all(map(is_plain_linear, layers))
    )


def shared_projections(layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Each plain linear layer's output for `x`, with one gradient of `x` for them all."""
    return projections(x, [layer._parameters[name] for layer in layers for name in ("weight", "bias")])


def project(layers: Sequence[Any], x: Any) -> Sequence[Any]:
    """Each layer's output for `x`."""
    return shared_projections(layers, x) if can_share(layers, x) else [layer(x) for layer in layers]


class Unit(NamedTuple):
    """A gated unit, by the keywords of `glu_linear`."""

    activation: str
    gate_cap: float = 4.0
    up_cap: float | None = 25.0

    def __str__(self) -> str:
        caps = f"(gate_cap={self.gate_cap}, up_cap={self.up_cap})"
        return self.activation + caps * (self.activation == "situ_glu")


def glu(gate: Tensor, up: Tensor | None, unit: Unit) -> Tensor:
    """The unit's own op."""
    if unit.activation == "swiglu":
        return gb.swiglu(gate, up)
    if unit.activation == "situ_glu":
        return gb.situ_glu(gate, up, gate_cap=unit.gate_cap, up_cap=unit.up_cap)
    return gb.geglu(gate, up, approximate="tanh" if unit.activation == "geglu" else "none")


def glu_then(down: Any, gate: Tensor, up: Tensor | None, unit: Unit) -> Tensor:
    """`down(glu(gate, up))`. If `down` is a plain linear layer, backward keeps only gate and up."""
    if not is_plain_linear(down):
        return down(glu(gate, up, unit))
    activation, gate_cap, up_cap = unit
    weight, bias = down._parameters["weight"], down._parameters["bias"]
    return gb.glu_linear(gate, up, weight, bias, activation=activation, gate_cap=gate_cap, up_cap=up_cap)
