"""Finds the norms whose output goes to matmuls alone. Under autocast they write it in 16 bits at once.

The layer that holds a norm is run hollow. That norm answers with a token that is no tensor, so any use of it
but handing it to attention or to the MLP raises.
"""

import contextlib
from collections.abc import Callable, Mapping

import torch
from torch import nn

from gradbook.hf.core import code, hollow, probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Override
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers.attention import FusedAttention
from gradbook.hf.layers.mlp import FusedMLP
from gradbook.hf.layers.norm import FusedNorm
from gradbook.hf.linear.describe import is_projection


def mark_norms(model: nn.Module, fused: Mapping[nn.Module, Override], fp8: bool) -> None:
    """Set `feeds_matmuls` and `feeds_fp8` on them. If several layers share a module, none is marked."""
    children = [child for module in model.modules() for child in module.children() if child in fused]
    if len(children) != len(set(children)):
        return
    for layer in model.modules():
        readers = {name: fused[m] for name, m in layer.named_children() if _only_projects(m, fused.get(m))}
        for name, child in layer.named_children():
            norm = fused.get(child)
            if isinstance(norm, FusedNorm):
                norm.feeds_matmuls = bool(readers) and _is_only_read(layer, name, readers)
                norm.feeds_fp8 = fp8 and norm.feeds_matmuls


def _only_projects(module: nn.Module, override: Override | None) -> bool:
    if isinstance(override, FusedAttention):
        return all(is_projection(child) or FusedNorm.is_expected(child) for child in module.children())
    return isinstance(override, FusedMLP)


def _is_only_read(layer: nn.Module, norm: str, readers: Mapping[str, Override]) -> bool:
    x = torch.zeros(1, 2, 8)
    token = object()
    reads = []

    def child(name: str, _: nn.Module) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            if any(given is token for given in (*args, *kwargs.values())):
                reads.append(name)
            if name == norm:
                return token
            return (x, None) if isinstance(readers.get(name), FusedAttention) else x

        return call

    if code.of(stock_class(layer)).state is not None:  # a dry run would write there
        return False
    with contextlib.suppress(Decline):
        output = probe.run(stock_class(layer).forward, hollow.of(layer, child), x)
        return isinstance(output, torch.Tensor) and len(reads) == 1 and reads[0] in readers
    return False
