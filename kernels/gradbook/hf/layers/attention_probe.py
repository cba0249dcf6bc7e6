"""A dry run of a hollow attention layer, to see what lies on the way to its rotation."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.core import code, hollow, probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers.deferred_norm import DeferredNorm
from gradbook.hf.linear.describe import is_projection, projections_of


class BeforeRotation(NamedTuple):
    """The children that lie on the way to the rotation."""

    projections: tuple[str, ...] = ()  # those of one input, if there are several
    norms: tuple[str, ...] = ()  # those whose outputs go straight to the rotation, for q and for k


class _MaybeNorm(DeferredNorm):
    """The output of a child that may be a norm. `norm` is the child's name."""

    def compute(self) -> Tensor:
        return self.x if self.source is None else super().compute()


class _DryRun:
    """Plays the layer's children and its rotations, and notes how they are called."""

    def __init__(self, tables: Any) -> None:
        self.tables = tables or ()
        self.inputs: dict[str, tuple[Tensor, int]] = {}  # of the projections, in the order of their calls
        self.norms: tuple[str, ...] = ()
        self.rotation: str | None = None

    def child(self, name: str, child: Any) -> Callable[[Tensor], object]:
        def project(x: Tensor) -> Tensor:
            self.inputs.setdefault(name, (x, x._version))
            return torch.empty(*x.shape[:-1], child.out_features)

        return project if is_projection(child) else functools.partial(_MaybeNorm, name)

    def rotate(self, name: str, /, q: Any = None, k: Any = None, *args: object, **kwargs: object) -> Any:
        self.rotation = name
        if any(k is table for table in self.tables):  # it turns q alone, and k may not be projected yet
            return q
        if all(isinstance(x, DeferredNorm) and x.is_pending() for x in (q, k)):
            self.norms = q.norm, k.norm
        raise Decline("the run has reached the rotation")

    def siblings(self) -> tuple[str, ...]:
        """The projections that had the first one's input, if there were several."""
        inputs = {name: (id(x), version) for name, (x, version) in self.inputs.items()}
        first = next(iter(inputs.values()), None)
        names = tuple(name for name in inputs if inputs[name] == first)
        return names if len(names) > 1 else ()


def probe_attention(module: nn.Module, rotations: list[str]) -> tuple[BeforeRotation, str | None]:
    """What precedes the rotation, and which of those globals is called, if the run gets that far."""
    kind = stock_class(module)
    others = _other_arguments(kind.forward)
    run = _DryRun(others.get("position_embeddings"))
    swapped: dict[str, object] = {
        name: None for name in code.globals_read(kind.forward) if "attention" in name.lower()
    }
    swapped |= {name: functools.partial(run.rotate, name) for name in rotations}
    forward: Any = code.with_globals(kind.forward, swapped)
    widths = [child.in_features for child in projections_of(module).values()]
    x = torch.zeros(1, 2, widths[0] if widths else 1)
    with contextlib.suppress(Decline):
        probe.run(forward, hollow.of(module, run.child), x, **others)
    asks_for_types = code.mentions(
        kind.forward, "isinstance", "is_tensor", "type"
    )  # a `DeferredNorm` is no tensor
    return BeforeRotation(run.siblings(), () if asks_for_types else run.norms), run.rotation


def _other_arguments(forward: Callable[..., object]) -> dict[str, object]:
    """What the layer needs beside its input: None for most, and some rotary tables."""
    others = list(inspect.signature(forward).parameters.values())[2:]
    required = [p.name for p in others if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    arguments: dict[str, object] = dict.fromkeys(required)
    if any(p.name == "position_embeddings" for p in others):
        arguments["position_embeddings"] = torch.ones(2, 1, 2, 2).unbind()
    return arguments
