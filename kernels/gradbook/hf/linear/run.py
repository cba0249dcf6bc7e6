"""Runs described layers through the projection op, in place of calling them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradbook.hf.core.subclass import KEY
from gradbook.hf.linear import fp8_rule
from gradbook.ops.core.autocast import product_dtype
from gradbook.ops.core.binding import is_checkpointing_selectively
from gradbook.ops.linear.description import Projection, joined
from gradbook.ops.linear.projection import (
    are_plain,
    default_tile,
    matmul_dtype,
    project,
    project_in_tiles,
    project_mlp,
)
from gradbook.plain import is_plain, needs_gradient
from gradbook_reference.glu import Unit

_FEW_TOKENS = 64


def is_generating(module: nn.Module, layers: Sequence[Projection], x: Tensor) -> bool:
    """Whether these are a few tokens in evaluation, for a format whose own code is faster with those."""
    if module.training or torch.is_grad_enabled():
        return False
    return x.shape[:-1].numel() <= _FEW_TOKENS and any(layer.format.generates_faster for layer in layers)


def _count(modules: Sequence[nn.Module], layers: Sequence[Projection]) -> bool:
    """Note that their adapters run. Returns whether any of the layers is marked for FP8."""
    is_marked = False
    for module, layer in zip(modules, layers, strict=True):
        is_marked = is_marked or layer.format.is_fp8
        override = module.__dict__.get(KEY) if layer.adapters else None
        if override is not None:
            override.count(module)
    return is_marked


def outputs(
    modules: Sequence[nn.Module], layers: Sequence[Projection], dtype: torch.dtype, x: Tensor
) -> Sequence[Tensor]:
    """Each module's output for `x`, from its description."""
    if _count(modules, layers):
        width = sum([layer.format.shape(layer.weight)[0] for layer in layers])
        layers = fp8_rule.chosen(modules, layers, x, width)
    ys = project(layers, dtype, x)
    if x.dtype == dtype:
        return ys
    pairs = zip(ys, layers, strict=True)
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
    return None if dtype is None else outputs(modules, layers, dtype, x)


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
    if _count(modules, layers):
        layers = fp8_rule.chosen(modules, layers, x, features)
    if in_tiles:
        y = project_in_tiles(layers, dtype, x, unit, default_tile(x))
    else:
        y = project_mlp(layers, dtype, x, unit)
    if x.dtype != dtype and down.format.keeps_dtype and any(layer.format.keeps_dtype for layer in inputs):
        return y.to(x.dtype)
    return y


def low_rank_term(head: nn.Module, layer: Projection, hidden: Tensor) -> tuple[Tensor, Tensor] | None:
    """s and B, for which the adapters of a head add s·Bᵀ to its logits. None if it has none."""
    if not layer.adapters:
        return None
    _count([head], [layer])
    dtype = product_dtype(hidden)
    b, scale = joined(layer.adapters)
    shrunk = [
        F.linear(F.dropout(hidden.to(adapter.a.dtype), adapter.dropout), adapter.a)
        for adapter in layer.adapters
    ]
    return (scale * torch.cat(shrunk, -1)).to(dtype), b.to(dtype)
