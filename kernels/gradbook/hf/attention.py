"""What can be saved between an attention layer's input and its rotation.

The layer's own code runs, with stand-ins for some children. The first projection of the input computes its
siblings too, so that they share one gradient. A norm on each head answers with a `DeferredNorm`, for the
rotation to take along. A stand-in that is used in any other way does what the child would have done, so the
probe here only says where they are worth trying.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf import probe
from gradbook.hf.deferred import Deferred
from gradbook.hf.norm import FusedNorm
from gradbook.hf.override import Unfusable, override_in
from gradbook.plain import can_share, has_hooks, modes, shared_projections


class Approach(NamedTuple):
    """The children that lie on the way to the rotation."""

    projections: tuple[str, ...] = ()  # those of one input, if there are several
    norms: tuple[str, ...] = ()  # those whose outputs go straight to the rotation, for q and for k


class DeferredNorm(Deferred):
    """`norm(x)`. It may be transposed: a norm does not mind the order of its leading dimensions."""

    def __init__(self, norm: Any, x: Tensor) -> None:
        self.norm, self.x, self.had_grad = norm, x, torch.is_grad_enabled()
        self.value: Tensor | None = None

    def is_pending(self) -> bool:
        """Whether the norm has yet to run, and would run now as it would have when it was called."""
        return self.value is None and self.had_grad == torch.is_grad_enabled()

    def tensor(self) -> Tensor:
        if self.value is None:
            with torch.set_grad_enabled(self.had_grad):
                self.value = self.norm.run(self.x)
        return self.value

    def transpose(self, dim0: int, dim1: int) -> Any:
        if self.is_pending() and 0 <= min(dim0, dim1) <= max(dim0, dim1) < self.x.ndim - 1:
            return DeferredNorm(self.norm, self.x.transpose(dim0, dim1))
        return self.tensor().transpose(dim0, dim1)


class _StandIn:
    """Stands for a child during one call of the layer. `answer(child, x)` is its output, or None."""

    def __init__(self, child: nn.Module, answer: Callable[[Any, Any], Any]) -> None:
        self._child, self._answer = child, answer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self._answer(self._child, args[0]) if len(args) == 1 and not kwargs else None
        return self._child(*args, **kwargs) if output is None else output


class _Siblings:
    """The projections of one input. The first to be called computes them all."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.x: Any = None
        self.outputs: dict[nn.Module, Tensor] = {}

    def answer(self, layer: nn.Module, x: Any) -> Tensor | None:
        if self.x is None and can_share(self.layers, x):
            self.x, self.state = x, (x._version, modes(x))
            self.outputs = dict(zip(self.layers, shared_projections(self.layers, x), strict=True))
        elif x is not self.x or self.state != (x._version, modes(x)):
            return None
        return self.outputs.pop(layer, None)


def fused_norm(child: Any) -> FusedNorm | None:
    """The override that a call of `child` would reach, if it would run nothing else."""
    override = override_in(getattr(child, "forward", None))
    return (
        override if isinstance(override, FusedNorm) and override.weighted and not has_hooks(child) else None
    )


def _defer(child: nn.Module, x: Any) -> DeferredNorm | None:
    norm = fused_norm(child)
    return DeferredNorm(norm, x) if norm is not None and norm.takes(x) else None


@contextlib.contextmanager
def stand_ins(module: Any, approach: Approach) -> Iterator[None]:
    """Inside, the attributes of `module` are stand-ins for those children. Its registry is untouched."""
    children, own = module._modules, vars(module)
    shadows = {name: _StandIn(children[name], _defer) for name in approach.norms if name in children}
    if torch.is_grad_enabled() and all(name in children for name in approach.projections):
        answer = _Siblings([children[name] for name in approach.projections]).answer
        shadows |= {name: _StandIn(children[name], answer) for name in approach.projections}
    own.update(shadows)
    try:
        yield
    finally:
        for name in shadows:
            own.pop(name, None)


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
        if all(isinstance(t, DeferredNorm) and t.is_pending() and t.x._version == 0 for t in (q, k)):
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
    return Approach(shared if len(shared) > 1 else (), tuple(norms))
