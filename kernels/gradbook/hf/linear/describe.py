"""Describes a model's linear layers as `Projection`s, and runs those in place of the layers.

`describe` reads a layer as it is at that moment, so adapters may be switched, merged or disabled between
calls. It gives a `Projection` only if that leaves out nothing which the layer's call would run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradbook.hf.core.hub import has_foreign_forward
from gradbook.hf.core.override import REPLACED, Override
from gradbook.hf.core.subclass import override_of
from gradbook.hf.linear.four_bit import describe_four_bit
from gradbook.ops.core.autocast import product_dtype
from gradbook.ops.core.binding import is_checkpointing_selectively
from gradbook.ops.core.checks import FLOATS
from gradbook.ops.linear.description import Adapter, Projection, joined
from gradbook.ops.linear.projection import are_plain, default_tile, matmul_dtype, project, project_in_tiles
from gradbook.plain import LINEAR_FORWARD, ORDINARY, describe_linear, has_hooks, is_plain, needs_gradient
from gradbook_reference.glu import Unit

# A row for each format of weights. For a layer of its own kind it gives the description, or the reason why
# there is none. For any other layer it gives None.
FORMATS: list[Callable[[nn.Module], Projection | str | None]] = [
    describe_linear,
    describe_four_bit,
]

SHARDED = "its weights are sharded, parametrised or of a tensor subclass"
UNMERGES = "PEFT is about to unmerge its disabled adapters"
PASSING = (SHARDED, UNMERGES)  # reasons that may no longer hold once the layer is called
_FEW_TOKENS = 64


# Describing


def describe(layer: nn.Module) -> Projection | str:
    """What `layer(x)` computes, or why it has to be called."""
    return "it has a hook" if has_hooks(layer) else describe_forward(layer)


def describe_all(modules: Sequence[nn.Module]) -> list[Projection] | None:
    """Their descriptions, if each has one."""
    if has_hooks(*modules):
        return None
    layers = []
    for module in modules:
        layer = describe_forward(module)
        if isinstance(layer, str):
            return None
        layers.append(layer)
    return layers


def describe_forward(layer: Any, of_class: bool = False) -> Projection | str:
    """`describe` for `layer.forward(x)`, or for the forward of its class. Hooks are the caller's concern."""
    if not of_class and "forward" in layer.__dict__ and has_foreign_forward(layer):
        return REPLACED
    kind = type(layer)
    if kind.forward is getattr(kind, "_gradbook_method", None):
        override = override_of(layer)
        if override is not None and override.kind == "adapter":
            return describe_lora(layer, override)
    for read in FORMATS:
        description = read(layer)
        if description is not None:
            return description
    if kind.forward is LINEAR_FORWARD:
        return SHARDED
    if kind.__name__ == "ModulesToSaveWrapper" and kind.__module__ == "peft.utils.other":
        names = [] if layer.disable_adapters else layer.active_adapters
        is_copied = bool(names) and all(name in layer.modules_to_save for name in names)
        return describe(layer.modules_to_save[names[0]] if is_copied else layer.original_module)
    return f"{kind.__module__}.{kind.__name__} is not a linear layer with float or 4-bit weights"


def describe_lora(layer: Any, override: Any) -> Projection | str:
    """`describe_forward` for a layer of PEFT's, with its `FusedAdapter`."""
    reason = override.refusal or override.facts.broken(layer)
    if reason is not None:
        return reason
    is_disabled, is_merged = layer.disable_adapters, layer.merged
    if is_disabled and is_merged:
        return UNMERGES
    children = layer._modules
    parts = [children["base_layer"]]
    active = []  # a name may be listed twice, and then counts twice
    for name in () if is_disabled or is_merged else layer.active_adapters:
        if name not in children["lora_A"]._modules:
            continue
        variant = layer.lora_variant.get(name)
        if variant is not None:
            what = "DoRA" if layer.use_dora.get(name) else type(variant).__name__
            return f"{what} is not plain LoRA, so PEFT's own code runs"
        modules = (
            children["lora_A"]._modules[name],
            children["lora_B"]._modules[name],
            children["lora_dropout"]._modules[name],
        )
        active.append((name, modules))
        parts += modules
    if has_hooks(*parts):
        return "its base layer, lora_A, lora_B or dropout has a hook"
    base = describe_forward(children["base_layer"])
    if isinstance(base, str):
        return base if base is SHARDED else f"its base layer cannot be fused: {base}"
    adapters = base.adapters
    for name, modules in active:
        adapter = _describe_adapter(*modules, layer.scaling[name], base.format.shape(base.weight))
        if isinstance(adapter, str):
            return adapter
        adapters += (adapter,)
    return Projection(base.format, base.weight, base.bias, adapters)


def _describe_adapter(
    lora_a: Any, lora_b: Any, dropout: nn.Module, scale: float | Tensor, shape: tuple[int, ...]
) -> Adapter | str:
    """An adapter on a weight of that shape, or why it has to be called."""
    if type(dropout) not in (nn.Identity, nn.Dropout) or "forward" in dropout.__dict__:
        return "its dropout has been replaced"
    for half in lora_a, lora_b:
        is_replaced = "forward" in half.__dict__ and has_foreign_forward(half)
        if is_replaced or type(half).forward is not LINEAR_FORWARD:
            return "its lora_A or lora_B does not run the forward of nn.Linear"
        if type(half._parameters.get("weight")) not in ORDINARY or "bias" not in half._parameters:
            return SHARDED
    a, b = lora_a._parameters["weight"], lora_b._parameters["weight"]
    if a.dtype not in FLOATS or b.dtype not in FLOATS:
        return SHARDED
    if lora_a._parameters["bias"] is not None or isinstance(scale, Tensor):
        return "its lora_A has a bias, or its scale is a tensor"
    rank, n_in = a.shape
    n_out, b_rank = b.shape
    if (n_out, n_in) != shape or rank != b_rank:
        return "the shapes of its adapter and its base layer do not match"
    p = float(dropout.p) if type(dropout) is nn.Dropout and dropout.training else 0.0
    return Adapter(a, b, float(scale), p, lora_b._parameters["bias"])


# Running


def is_generating(module: nn.Module, layers: Sequence[Projection], x: Tensor) -> bool:
    """Whether these are a few tokens in evaluation, for a format whose own code is faster with those."""
    if module.training or torch.is_grad_enabled():
        return False
    return x.shape[:-1].numel() <= _FEW_TOKENS and any(layer.format.generates_faster for layer in layers)


def _count(modules: Sequence[nn.Module], layers: Sequence[Projection]) -> None:
    for module, layer in zip(modules, layers, strict=True):
        override: Override | None = override_of(module) if layer.adapters else None
        if override is not None:
            override.count(module)


def run(
    modules: Sequence[nn.Module], layers: Sequence[Projection], dtype: torch.dtype, x: Tensor
) -> Sequence[Tensor]:
    """Each module's output for `x`, from its description."""
    _count(modules, layers)
    outputs = project(layers, dtype, x)
    if x.dtype == dtype:
        return outputs
    pairs = zip(outputs, layers, strict=True)
    return [y.to(x.dtype) if layer.format.keeps_dtype else y for y, layer in pairs]


def _are_better_called(module: nn.Module, layers: Sequence[Projection], x: Tensor) -> bool:
    """Whether those layers, of which `module` is one, gain nothing from running together."""
    if are_plain(layers):
        # Under a selective checkpoint the node cannot skip its last matmul, as a call of the layer can.
        return not needs_gradient(x) or (len(layers) == 1 and is_checkpointing_selectively())
    if not module.training and is_generating(module, layers, x):
        return True
    # Inside a custom op, a plain layer's matmul would be hidden from the checkpoint's policy.
    return is_checkpointing_selectively()


def shared(modules: Sequence[nn.Module], layers: Sequence[Projection], x: object) -> Sequence[Tensor] | None:
    """Each module's output, from one autograd node. None if the modules should be called instead."""
    if not is_plain(x) or x.ndim == 0 or _are_better_called(modules[0], layers, x):
        return None
    dtype = matmul_dtype(layers, x)
    return None if dtype is None else run(modules, layers, dtype, x)


def gated_mlp(
    modules: Sequence[nn.Module], layers: Sequence[Projection], x: object, unit: Unit, in_tiles: bool
) -> Tensor | None:
    """A whole MLP, from gate, up and down, or from a packed projection and down. None as for `shared`."""
    if not is_plain(x) or x.ndim == 0 or (not in_tiles and _are_better_called(modules[0], layers, x)):
        return None
    *inputs, down = layers
    features = down.format.shape(down.weight)[1]
    for layer in inputs:
        if layer.format.shape(layer.weight)[0] * len(inputs) != 2 * features:
            return None
    dtype = matmul_dtype(inputs, x)
    if dtype is None or dtype != matmul_dtype([down], x, features):
        return None
    _count(modules, layers)
    if in_tiles:
        y = project_in_tiles(layers, dtype, x, unit, default_tile(x))
    else:
        gate, *up = project(inputs, dtype, x)
        (y,) = project([down], dtype, gate, up[0] if up else None, unit)
    if x.dtype != dtype and down.format.keeps_dtype and any(layer.format.keeps_dtype for layer in inputs):
        return y.to(x.dtype)
    return y


def head_operands(head: nn.Module, layer: Projection, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Hidden states and a weight whose product is a dense head's: x·Wᵀ + s·Bᵀ is [x | s] · [W | B]ᵀ."""
    weight = layer.weight
    assert weight is not None
    if not layer.adapters:
        return hidden, weight
    _count([head], [layer])
    dtype = product_dtype(hidden)
    b, scale = joined(layer.adapters)
    shrunk = [
        F.linear(F.dropout(hidden.to(adapter.a.dtype), adapter.dropout), adapter.a)
        for adapter in layer.adapters
    ]
    spare = (0, -b.shape[1] % 8)  # the head's matmuls need rows that start every 16 bytes
    s = F.pad((scale * torch.cat(shrunk, -1)).to(dtype), spare)
    b = F.pad(b.to(dtype), spare)
    return torch.cat([hidden.to(dtype), s], -1), torch.cat([weight.to(dtype), b], 1)
