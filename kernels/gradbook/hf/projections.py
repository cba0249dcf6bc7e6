"""One description of a projection, for q, k and v, o, gate and up, down, and the head.

`describe` reads a layer as it is at that moment, so adapters may be switched, merged or disabled between
calls. It gives a `Projection` only if nothing that the layer's call would run is left out.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradbook as gb
from gradbook.hf.hub import has_foreign_forward
from gradbook.hf.override import REPLACED
from gradbook.hf.quantised import describe_four_bit, is_four_bit
from gradbook.hf.subclass import override_of
from gradbook.ops.adapted import Adapter, Projection, adapted, joined
from gradbook.ops.adapted_tiles import adapted_tiles
from gradbook.ops.autocast import is_autocasting, product_dtype
from gradbook.ops.binding import _is_checkpointing_selectively, is_tracing
from gradbook.ops.tiled_mlp import default_tile
from gradbook.plain import _LINEAR_FORWARD, Unit, has_hooks, is_plain
from gradbook_reference.four_bit import FourBit

SHARDED = "its weights are sharded, parametrised or of a tensor subclass"
UNMERGES = "PEFT is about to unmerge its disabled adapters"
PASSING = (SHARDED, UNMERGES)  # reasons that may no longer hold once the layer is called
_FEW_TOKENS = 64


def describe(layer: Any) -> Projection | str:
    """What `layer(x)` computes, or why it has to be called."""
    if has_hooks(layer):
        return "it has a hook"
    return REPLACED if "forward" in layer.__dict__ and has_foreign_forward(layer) else describe_forward(layer)


def is_described(layer: Any) -> bool:
    """Whether `describe` gives a `Projection`."""
    return not isinstance(describe(layer), str)


def describe_forward(layer: Any) -> Projection | str:
    """The same for the `forward` of its class. The layer's hooks are the caller's concern."""
    kind = type(layer)
    if kind.forward is _LINEAR_FORWARD:
        weight = layer._parameters.get("weight")
        if not is_plain(weight) or "bias" not in layer._parameters:
            return SHARDED
        return Projection(weight, layer._parameters["bias"])
    if (
        getattr(override := override_of(layer), "kind", None) == "adapter"
        and kind.forward is kind._gradbook_method
    ):
        return describe_lora(layer, override)
    if kind.__name__ == "ModulesToSaveWrapper" and kind.__module__ == "peft.utils.other":
        names = [] if layer.disable_adapters else layer.active_adapters
        is_copied = bool(names) and all(name in layer.modules_to_save for name in names)
        return describe(layer.modules_to_save[names[0]] if is_copied else layer.original_module)
    if is_four_bit(layer):
        return describe_four_bit(layer)
    return f"{kind.__module__}.{kind.__name__} is not a linear layer with float or 4-bit weights"


def active_adapters(layer: Any) -> list[str]:
    """The names of the adapters that a LoRA layer adds to its base layer just now."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer._modules["lora_A"]._modules]


def describe_lora(layer: Any, override: Any) -> Projection | str:
    """`describe_forward` for a layer of PEFT's, with its `FusedAdapter`."""
    if (reason := override.refusal or override.facts.broken(layer)) is not None:
        return reason
    if layer.merged and layer.disable_adapters:
        return UNMERGES
    children, names = layer._modules, active_adapters(layer)
    for name in names:
        if (variant := layer.lora_variant.get(name)) is not None:
            what = "DoRA" if layer.use_dora.get(name) else type(variant).__name__
            return f"{what} is not plain LoRA, so PEFT's own code runs"
    if isinstance(base := describe(children["base_layer"]), str):
        return base if base is SHARDED else f"its base layer cannot be fused: {base}"
    bias, adapters = base.bias, list(base.adapters)
    for name in names:
        a, b = describe(children["lora_A"]._modules[name]), describe(children["lora_B"]._modules[name])
        if isinstance(a, str) or isinstance(b, str):
            reason = a if isinstance(a, str) else b
            return SHARDED if reason is SHARDED else f"its lora_A or lora_B cannot be fused: {reason}"
        dropout, scale = children["lora_dropout"]._modules[name], layer.scaling[name]
        if (
            type(dropout) not in (nn.Identity, nn.Dropout)
            or has_hooks(dropout)
            or "forward" in dropout.__dict__
        ):
            return "its dropout has been replaced, or has a hook"
        if isinstance(a.weight, FourBit) or isinstance(b.weight, FourBit) or a.adapters or b.adapters:
            return "its lora_A or lora_B is itself quantised or adapted"
        if a.bias is not None or isinstance(scale, Tensor):
            return "its lora_A has a bias, or its scale is a tensor"
        if (b.weight.shape[0], a.weight.shape[1]) != base.weight.shape or b.weight.shape[1] != a.weight.shape[
            0
        ]:
            return "the shapes of its adapter and its base layer do not match"
        p = float(dropout.p) if type(dropout) is nn.Dropout and dropout.training else 0.0
        adapters.append(Adapter(a.weight, b.weight, float(scale), p))
        if b.bias is not None:
            term = (scale * b.bias).to(base.weight.dtype if isinstance(base.weight, Tensor) else b.bias.dtype)
            bias = term if bias is None else bias + term
    return Projection(base.weight, bias, adapters, base.dtype)


def is_recorded() -> bool:
    """Whether the compiler or a selective checkpoint is watching. Either needs whole custom ops."""
    return is_tracing() or _is_checkpointing_selectively()


def is_generating(module: nn.Module, layers: Sequence[Projection], x: Any) -> bool:
    """Whether these are a few tokens for 4-bit weights. bitsandbytes multiplies those without expanding."""
    if module.training or torch.is_grad_enabled() or not is_plain(x):
        return False
    return x.shape[:-1].numel() <= _FEW_TOKENS and any(isinstance(p.weight, FourBit) for p in layers)


def matmul_dtype(layers: Sequence[Projection], x: Any, width: int | None = None) -> torch.dtype | None:
    """The dtype of all those layers' matmuls. None if they differ, or if a layer would refuse `x`."""
    if not is_plain(x) or x.ndim == 0:
        return None
    given, device, width = product_dtype(x), x.device, width or x.shape[-1]
    dtypes = set()
    for weight, _, adapters, compute_dtype in layers:
        if isinstance(weight, FourBit):
            stored = weight.packed
            dtypes.add(given if compute_dtype in (None, given) or is_autocasting(x) else compute_dtype)
        else:
            stored = weight
            dtypes.update((given, given if weight.dtype == given else product_dtype(weight)))
        if (
            weight.shape[1] != width
            or stored.device != device
            or (adapters and adapters[0].a.device != device)
        ):
            return None
    return dtypes.pop() if len(dtypes) == 1 else None


def _count(modules: Sequence[Any], layers: Sequence[Projection]) -> None:
    for module, layer in zip(modules, layers, strict=True):
        if layer.adapters and (override := override_of(module)) is not None:
            override.count(module)


def run(modules: Sequence[Any], layers: Sequence[Projection], dtype: torch.dtype, x: Tensor) -> list[Tensor]:
    """Each module's output for `x`, from its description."""
    _count(modules, layers)
    outputs = zip(adapted(layers, dtype, x), layers, strict=True)
    return [y.to(x.dtype) if isinstance(layer.weight, FourBit) else y for y, layer in outputs]


def _together(modules: Sequence[Any], x: Any) -> list[Projection] | None:
    """Their descriptions, if each has one, and any has an adapter or a 4-bit weight."""
    if all(type(module) is nn.Linear for module in modules) or is_recorded():
        return None
    layers = [layer for module in modules if not isinstance(layer := describe(module), str)]
    if len(layers) < len(modules) or is_generating(modules[0], layers, x):
        return None
    return layers if any(layer.adapters or isinstance(layer.weight, FourBit) for layer in layers) else None


def shared(modules: Sequence[Any], x: Any) -> list[Tensor] | None:
    """Each module's output, with one pass over `x` for all their adapters; or None, to call them instead."""
    if (layers := _together(modules, x)) is None or (dtype := matmul_dtype(layers, x)) is None:
        return None
    if any(adapter.b._backward_hooks for layer in layers for adapter in layer.adapters):
        return None  # if the model went on to skip that layer, the hook would be handed None
    return run(modules, layers, dtype, x)


def gated_mlp(modules: Sequence[Any], x: Any, up_first: bool, unit: Unit, in_tiles: bool) -> Tensor | None:
    """A whole MLP, from the projections of x and then the last. None as for `shared`."""
    layers: Any = list(map(describe, modules)) if in_tiles else _together(modules, x)
    if layers is None or any(isinstance(layer, str) for layer in layers):
        return None
    *inputs, down = layers
    dtype, width = matmul_dtype(inputs, x), down.weight.shape[1]
    fits = all(layer.weight.shape[0] * len(inputs) == 2 * width for layer in inputs)
    if dtype is None or not fits or dtype != matmul_dtype([down], x, width):
        return None
    _count(modules, layers)
    if not in_tiles:
        gate, up = (*adapted(inputs, dtype, x), None)[:2]
        (y,) = adapted([down], dtype, *((up, gate) if up_first else (gate, up)), unit)  # type: ignore[arg-type]
    elif any(p.adapters or p.bias is not None or isinstance(p.weight, FourBit) for p in layers):
        y = adapted_tiles(layers, dtype, x, up_first, unit, default_tile(x))
    else:
        weights: list[Any] = [layer.weight for layer in inputs[:: -1 if up_first else 1]] + [None]
        y = gb.tiled_mlp(x, weights[0], weights[1], down.weight, **unit._asdict())
    widens = isinstance(down.weight, FourBit) and any(isinstance(layer.weight, FourBit) for layer in inputs)
    return y.to(x.dtype) if widens else y


def head_operands(head: Any, layer: Projection, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Hidden states and a weight whose product is the head's: x·Wᵀ + s·Bᵀ is [x | s] · [W | B]ᵀ."""
    weight: Any = layer.weight
    if not layer.adapters:
        return hidden, weight
    _count([head], [layer])
    dtype, (b, scale) = product_dtype(hidden), joined(layer.adapters)
    shrunk = [F.linear(F.dropout(hidden.to(a.dtype), p), a) for a, _, _, p in layer.adapters]
    spare = (0, -b.shape[1] % 8)  # the head's matmuls need rows that start every 16 bytes
    s, b = (F.pad(part.to(dtype), spare) for part in (scale * torch.cat(shrunk, -1), b))
    return torch.cat([hidden.to(dtype), s], -1), torch.cat([weight.to(dtype), b], 1)
