"""Finds the norms whose output goes to matmuls alone. Under autocast they write it in 16 bits at once.

The layer that holds a norm is run with stand-ins for its children. That norm answers with a token that is no
tensor, so any use of it but handing it to attention or to the MLP raises.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from gradbook.hf.core import probe
from gradbook.hf.core.override import Decline, Override
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers.norm import FusedNorm, is_named_so


def mark_norms(model: nn.Module, fused: Mapping[nn.Module, Override]) -> None:
    """Set `feeds_matmuls` on those overrides. A norm that several layers share is left alone."""
    children = [child for module in model.modules() for child in module.children() if child in fused]
    for layer in model.modules() if len(children) == len(set(children)) else ():
        readers = {
            name: fused[m].kind for name, m in layer.named_children() if _only_projects(m, fused.get(m))
        }
        for name, child in layer.named_children() if readers else ():
            if isinstance(norm := fused.get(child), FusedNorm):
                norm.feeds_matmuls = _is_only_read(layer, name, readers)


def _only_projects(module: nn.Module, override: Override | None) -> bool:
    if getattr(override, "kind", None) == "rope":
        return all(hasattr(child, "out_features") or is_named_so(child) for child in module.children())
    return getattr(override, "kind", None) == "mlp"


def _is_only_read(layer: nn.Module, norm: str, readers: Mapping[str, str]) -> bool:
    x, token, reads = torch.zeros(1, 2, 8), object(), []

    def stand_in(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(given is token for given in (*args, *kwargs.values())):
                reads.append(name)
            return token if name == norm else (x, None) if readers.get(name) == "rope" else x

        return call

    copy = probe.shallow_copy(layer)
    vars(copy).update(_parameters={}, _buffers={}, gradient_checkpointing=False)
    copy._modules.update({name: stand_in(name) for name, _ in layer.named_children()})
    with contextlib.suppress(Decline):
        output = probe.run(stock_class(layer).forward, copy, x)
        return isinstance(output, torch.Tensor) and len(reads) == 1 and reads[0] in readers
    return False
