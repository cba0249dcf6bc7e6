"""Describes a model's linear layers as `Projection`s.

`describe` reads a layer as it is at that moment. It gives a `Projection` only if that leaves out nothing
which the layer's call would run.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from gradbook.hf.core.decline import REPLACED, Decline
from gradbook.hf.core.hub import has_foreign_forward
from gradbook.hf.core.subclass import override_of, stock_class
from gradbook.hf.linear.four_bit import describe_four_bit
from gradbook.ops.core.checks import FLOATS
from gradbook.ops.linear.description import Adapter, Projection
from gradbook.ops.linear.fp8 import in_fp8
from gradbook.plain import LINEAR_FORWARD, ORDINARY, describe_linear, has_hooks, is_linear_stock

# A row for each format of weights. For a layer of its own kind it gives the description, or the reason why
# there is none. For any other layer it gives None.
FORMATS: list[Callable[[nn.Module], Projection | Decline | None]] = [
    describe_linear,
    describe_four_bit,
]

SHARDED = Decline("its weights are sharded, parametrised or of a tensor subclass", passing=True)
_REPLACED_LINEAR = Decline("torch.nn.functional.linear has been replaced")
UNMERGES = Decline("PEFT is about to unmerge its disabled adapters", warns=False, passing=True)


def is_projection(module: object) -> bool:
    """Whether `module` presents itself as a linear layer, whatever wraps or quantises it.

    PEFT's wrapper of a stack of experts has those two sizes too, but its forward is the experts'.
    """
    has_sizes = all(getattr(module, name, None) is not None for name in ("in_features", "out_features"))
    return has_sizes and not hasattr(module, "parameter_name")


def projections_of(module: nn.Module) -> dict[str, Any]:
    """Those of its children that are projections, by name."""
    return {name: child for name, child in module._modules.items() if is_projection(child)}


def describe(layer: nn.Module) -> Projection | Decline:
    """What `layer(x)` computes, or why it has to be called."""
    return Decline("it has a hook") if has_hooks(layer) else describe_forward(layer)


def describe_all(modules: Sequence[nn.Module]) -> list[Projection] | None:
    """Their descriptions, if each has one."""
    if has_hooks(*modules):
        return None
    layers = []
    for module in modules:
        layer = describe_forward(module)
        if isinstance(layer, Decline):
            return None
        layers.append(layer)
    return layers


def describe_forward(layer: Any, of_class: bool = False) -> Projection | Decline:
    """`describe` for `layer.forward(x)`, or for the forward of its class. Hooks are the caller's concern."""
    if not of_class and "forward" in layer.__dict__ and has_foreign_forward(layer):
        return REPLACED
    if not is_linear_stock():
        return _REPLACED_LINEAR
    kind = type(layer)
    if kind.forward is getattr(kind, "_gradbook_method", None):
        override = override_of(layer)
        if override is not None and override.kind == "adapter":
            return describe_lora(layer, override)
        if override is not None and override.kind == "fp8":
            return describe_in_fp8(layer)
    for read in FORMATS:
        description = read(layer)
        if description is not None:
            return description
    if kind.__name__ == "ModulesToSaveWrapper" and kind.__module__ == "peft.utils.other":
        names = [] if layer.disable_adapters else layer.active_adapters
        is_copied = bool(names) and all(name in layer.modules_to_save for name in names)
        return describe(layer.modules_to_save[names[0]] if is_copied else layer.original_module)
    return _unknown(kind)


def describe_in_fp8(layer: Any) -> Projection | Decline:
    """What the model's own class of `layer` computes, but with its matmuls in FP8."""
    if not is_linear_stock():
        return _REPLACED_LINEAR
    kind = stock_class(layer)
    stored = describe_linear(layer, kind) or describe_four_bit(layer, kind)
    if isinstance(stored, Projection):
        return stored._replace(format=in_fp8(stored.format))
    return stored or _unknown(kind)


def _unknown(kind: Any) -> Decline:
    """Why a layer of that class has none of the formats."""
    if kind.forward is LINEAR_FORWARD:
        return SHARDED
    return Decline(f"{kind.__module__}.{kind.__name__} is not a linear layer with float or 4-bit weights")


def describe_lora(layer: Any, override: Any) -> Projection | Decline:
    """`describe_forward` for a layer of PEFT's, with its `FusedAdapter`."""
    reason = override.refusal or override.facts.broken(layer)
    if reason is not None:
        return reason
    is_disabled = layer.disable_adapters
    is_merged = layer.merged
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
            return Decline(f"{what} is not plain LoRA, so PEFT's own code runs")
        modules = (
            children["lora_A"]._modules[name],
            children["lora_B"]._modules[name],
            children["lora_dropout"]._modules[name],
        )
        active.append((name, modules))
        parts += modules
    if has_hooks(*parts):
        return Decline("its base layer, lora_A, lora_B or dropout has a hook")
    base = describe_forward(children["base_layer"])
    if isinstance(base, Decline):
        return base if base.passing else Decline(f"its base layer cannot be fused: {base.text}")
    adapters = base.adapters
    for name, modules in active:
        adapter = _describe_adapter(*modules, layer.scaling[name], base.format.shape(base.weight))
        if isinstance(adapter, Decline):
            return adapter
        adapters += (adapter,)
    return Projection(base.format, base.weight, base.bias, adapters)


def _describe_adapter(
    lora_a: Any, lora_b: Any, dropout: nn.Module, scale: float | Tensor, shape: tuple[int, ...]
) -> Adapter | Decline:
    """An adapter on a weight of that shape, or why it has to be called."""
    if type(dropout) not in (nn.Identity, nn.Dropout) or "forward" in dropout.__dict__:
        return Decline("its dropout has been replaced")
    for half in lora_a, lora_b:
        is_replaced = "forward" in half.__dict__ and has_foreign_forward(half)
        if is_replaced or type(half).forward is not LINEAR_FORWARD:
            return Decline("its lora_A or lora_B does not run the forward of nn.Linear")
        if type(half._parameters.get("weight")) not in ORDINARY or "bias" not in half._parameters:
            return SHARDED
    a = lora_a._parameters["weight"]
    b = lora_b._parameters["weight"]
    if a.dtype not in FLOATS or b.dtype not in FLOATS:
        return SHARDED
    if lora_a._parameters["bias"] is not None or isinstance(scale, Tensor):
        return Decline("its lora_A has a bias, or its scale is a tensor")
    rank, n_in = a.shape
    n_out, b_rank = b.shape
    if (n_out, n_in) != shape or rank != b_rank:
        return Decline("the shapes of its adapter and its base layer do not match")
    p = float(dropout.p) if type(dropout) is nn.Dropout and dropout.training else 0.0
    return Adapter(a, b, float(scale), p, lora_b._parameters["bias"])
