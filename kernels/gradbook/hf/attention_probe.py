"""A dry run of an attention layer, with no weights, to see what lies on the way to its rotation."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf import probe
from gradbook.hf.attention import Approach, DeferredNorm
from gradbook.hf.override import Unfusable


class _Name(NamedTuple):
    """Stands for a norm in the probe."""

    name: str

    def run(self, x: Tensor) -> Tensor:
        return x


def probe_approach(module: nn.Module, forward_with: Callable[[Callable[..., Any]], Any]) -> Approach:
    """Run the layer's code, without its weights, as far as the rotation.

    `forward_with(rotation)` is that code, with `rotation` in place of its own.
    """
    widths = (getattr(child, "in_features", 0) for child in module.children())
    x = torch.zeros(1, 2, next(filter(None, widths), 1))
    inputs: dict[str, tuple[Tensor, int]] = {}  # of the projections, in the order of their calls
    norms: list[str] = []

    def imitation(name: str, child: Any) -> Callable[[Tensor], Any]:
        def project(given: Tensor) -> Tensor:
            inputs.setdefault(name, (given, given._version))
            return torch.empty(*given.shape[:-1], child.out_features)

        return project if hasattr(child, "out_features") else lambda given: DeferredNorm(_Name(name), given)

    def rotation(q: Any, k: Any, *args: Any, **kwargs: Any) -> None:
        if all(isinstance(t, DeferredNorm) and t.is_pending() for t in (q, k)):
            norms.extend(t.norm.name for t in (q, k))
        raise Unfusable

    twin = probe.shallow_copy(module)
    vars(twin).update(_parameters={}, _buffers={})
    twin._modules.update({name: imitation(name, m) for name, m in module._modules.items() if m is not None})
    others = list(inspect.signature(type(module).forward).parameters.values())[2:]
    required = [p.name for p in others if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords: dict[str, Any] = dict.fromkeys(required)
    if any(p.name == "position_embeddings" for p in others):
        keywords["position_embeddings"] = torch.ones(2, 1, 2, 2).unbind()
    with contextlib.suppress(Unfusable):
        probe.run(forward_with(rotation), twin, x, **keywords)
    seen = [(name, id(given), version) for name, (given, version) in inputs.items()]
    shared = tuple(name for name, *which in seen if tuple(which) == seen[0][1:])
    names = inspect.unwrap(type(module).forward).__code__.co_names
    asks_for_types = any(name in names for name in ("isinstance", "is_tensor", "type"))
    return Approach(shared if len(shared) > 1 else (), () if asks_for_types else tuple(norms))
