"""A dry run of an attention layer, with no weights, to see what lies on the way to its rotation."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core import code, probe
from gradbook.hf.core.override import Decline
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers.attention_call import BeforeRotation, DeferredNorm


class _Deferred(DeferredNorm):
    """The output of a child that may be a norm. `norm` is the child's name."""

    def compute(self) -> Tensor:
        self.value = self.x if self.source is None else super().compute()
        return self.value


def probe_attention(module: nn.Module, rotations: list[str]) -> tuple[BeforeRotation, str | None]:
    """What precedes the rotation, and which of those globals is called, if the run gets that far."""
    widths = (getattr(child, "in_features", 0) for child in module.children())
    x = torch.zeros(1, 2, next(filter(None, widths), 1))
    inputs: dict[str, tuple[Tensor, int]] = {}  # of the projections, in the order of their calls
    norms: list[str] = []
    called: list[str] = []

    def stand_in(name: str, child: Any) -> Callable[[Tensor], Any]:
        def project(given: Tensor) -> Tensor:
            inputs.setdefault(name, (given, given._version))
            return torch.empty(*given.shape[:-1], child.out_features)

        return project if hasattr(child, "out_features") else lambda given: _Deferred(name, given)

    def rotation(name: str) -> Callable[..., None]:
        def stop(q: Any = None, k: Any = None, *args: Any, **kwargs: Any) -> None:
            called.append(name)
            if all(isinstance(t, DeferredNorm) and t.is_pending() for t in (q, k)):
                norms.extend(t.norm for t in (q, k))
            raise Decline

        return stop

    stock = stock_class(module).forward
    attention = dict.fromkeys(name for name in code.globals_read(stock) if "attention" in name.lower())
    forward = code.with_globals(stock, attention | {name: rotation(name) for name in rotations})
    layer = probe.shallow_copy(module)
    vars(layer).update(_parameters={}, _buffers={})
    layer._modules.update({name: stand_in(name, m) for name, m in module._modules.items() if m is not None})
    others = list(inspect.signature(stock).parameters.values())[2:]
    required = [p.name for p in others if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords: dict[str, Any] = dict.fromkeys(required)
    if any(p.name == "position_embeddings" for p in others):
        keywords["position_embeddings"] = torch.ones(2, 1, 2, 2).unbind()
    with contextlib.suppress(Decline):
        probe.run(forward, layer, x, **keywords)  # type: ignore[arg-type]
    seen = [(name, id(given), version) for name, (given, version) in inputs.items()]
    shared = tuple(name for name, *which in seen if tuple(which) == seen[0][1:])
    if code.mentions(stock, "isinstance", "is_tensor", "type"):  # a `DeferredNorm` would answer wrongly
        norms.clear()
    return BeforeRotation(shared if len(shared) > 1 else (), tuple(norms)), next(iter(called), None)
