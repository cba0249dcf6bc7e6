"""Finds gated MLPs, and the gating step of mixture-of-experts layers."""

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.core import probe
from gradbook.hf.core.override import (
    MORE_INPUTS,
    Arguments,
    Decline,
    Facts,
    Keywords,
    Override,
    Stock,
    sole_input,
)
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.linear import adapter
from gradbook.hf.linear import describe as projections
from gradbook.ops.layers.glu import glu
from gradbook.plain import describe_plain, glu_then, is_plain, project_each
from gradbook_reference.glu import ACTIVATIONS, Unit, definition

_NO_GLU = "its activation is none of SwiGLU, GeGLU and SiTU-GLU"
_NO_HOOK = 'the "{}" experts offer no hook; try set_experts_implementation("grouped_mm")'


class Wiring(NamedTuple):
    inputs: tuple[str, ...]  # the projections of x, in the order of their calls: one packed, or two
    up_first: bool
    down: str
    unit: Unit


class _InTiles(threading.local):
    mlp: nn.Module | None = None


_in_tiles = _InTiles()


def tiled(mlp: nn.Module, x: Tensor) -> Any:
    """`mlp(x)`, a tile of tokens at a time. Backward then computes gate and up again."""
    _in_tiles.mlp = mlp
    try:
        return mlp(x)
    finally:
        _in_tiles.mlp = None


class FusedMLP(Override):
    """Fuses what follows the projections of x. A projection that cannot be described is called as it is."""

    kind = "mlp"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.facts.code.add_method(stock_class(module), "forward")
        self.wiring = _probe_mlp(module, self.facts)

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        x = sole_input(args, kwargs)
        reason = MORE_INPUTS if x is None else self.obstacle(module)
        if reason is not None:
            return self.decline(reason, module, stock, args, kwargs)
        adapter.adopt(module._modules.values(), self.tally)
        modules = self._children(module)
        layers = projections.describe_all(modules)
        in_tiles = not torch.compiler.is_compiling() and _in_tiles.mlp is module
        y = None if layers is None else projections.gated_mlp(modules, layers, x, self.wiring.unit, in_tiles)
        if y is None:
            return self._in_steps(module, x)
        self.count(module)
        return y

    def _children(self, module: nn.Module) -> list[Any]:
        """The projections: gate, up and down, or a packed one and down."""
        inputs, up_first, down, _ = self.wiring
        names = (*reversed(inputs), down) if up_first else (*inputs, down)
        return list(map(module._modules.get, names))

    def _in_steps(self, module: Any, x: Tensor) -> Tensor:
        """The MLP, if some of its projections have to be called. They run in the model's own order."""
        inputs, up_first, down, unit = self.wiring
        children = module._modules
        halves = project_each([children[name] for name in inputs], x)
        gate, up = (halves[0], None) if len(halves) == 1 else halves[::-1] if up_first else halves
        if is_plain(gate) and (up is None or (is_plain(up) and up.dtype == gate.dtype)):
            self.count(module)
            return glu_then(children[down], gate, up, unit)
        self.lose("its projections give sharded tensors, or two dtypes")
        return children[down](definition(gate, up, *unit))  # the projections must not run twice

    def tiled_width(self, module: Any) -> int:
        """The features of gate and up together, if `tiled` would work. Otherwise 0."""
        adapter.adopt(module._modules.values(), self.tally)
        modules = self._children(module)
        works = self.obstacle(module) is None and projections.describe_all(modules) is not None
        return 2 * modules[-1].in_features if works else 0

    def describe(self, module: Any) -> str:
        inputs, _, down, unit = self.wiring
        name = str(unit) if len(inputs) == 2 else f"packed {unit}"
        modules = self._children(module)
        if describe_plain(modules[-1]) is not None or projections.describe_all(modules) is not None:
            return f"{name} and {down}"
        return f"{name} alone: {down} is wrapped, hooked, sharded or quantised, and runs as it is"


class FusedExperts(Override):
    """transformers' batched and grouped experts call `_apply_gate` between their two matmuls."""

    kind, method = "experts", "_apply_gate"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.unit = _probe_experts(module, self.facts)
        self.facts.code.add_method(stock_class(module, self.method), self.method)

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        packed = sole_input(args, kwargs)
        if (reason := self.facts.broken(module) if is_plain(packed) else "its input is sharded") is not None:
            return self.decline(reason, module, stock, args, kwargs)
        self.count(module)
        return glu(packed, None, self.unit)

    def obstacle(self, module: Any) -> str | None:
        if (name := _implementation(module)) in ("eager", "sonicmoe"):
            return _NO_HOOK.format(name)
        return super().obstacle(module)

    def bypassed(self, module: Any) -> None:
        if not self._is_compiled():
            self.lose(_NO_HOOK.format(_implementation(module)))

    def describe(self, module: Any) -> str:
        return f"packed {self.unit}"


def _implementation(experts: Any) -> str | None:
    return getattr(getattr(experts, "config", None), "_experts_implementation", None)


def is_candidate(module: nn.Module) -> bool:
    """Whether `module` takes one input and has two or three projections."""
    count = len(_projections(module))
    return count in (2, 3) and not isinstance(module, _CONTAINERS) and probe.required_arguments(module) == 1


def is_named_so(module: nn.Module) -> bool:
    return any(word in type(module).__name__.lower() for word in ("mlp", "ffn", "feedforward"))


def is_experts(module: nn.Module) -> bool:
    """Whether `module` offers the hook, or holds a stack of experts' weights."""
    stacked = any(p is not None and p.dim() == 3 for p in module._parameters.values())
    return hasattr(type(module), "_apply_gate") or (stacked and "expert" in type(module).__name__.lower())


_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def _projections(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in module._modules.items() if hasattr(child, "out_features")}


class _Projection:
    """Stands in for a projection: logs its input, and answers with known values."""

    def __init__(
        self, name: str, width: int, log: list[tuple[str, Tensor, Tensor]], dtype: torch.dtype
    ) -> None:
        self.name, self.log, self.output = name, log, _values(width, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        self.log.append((self.name, x, self.output))
        return self.output.clone()


def _values(width: int, dtype: torch.dtype) -> Tensor:
    return probe.sample(2, 14, width, dtype=dtype, decades=(-3, 6) if dtype is torch.float32 else (-1, 1))


_TRIALS = ((True, torch.float32), (False, torch.float32), (True, torch.bfloat16), (True, torch.float16))


def _probe_mlp(module: nn.Module, facts: Facts) -> Wiring:
    widths = {name: child.out_features for name, child in _projections(module).items()}
    inner = min(child.in_features for child in _projections(module).values())
    if len(widths) == 2 and set(widths.values()) == {x.in_features for x in _projections(module).values()}:
        raise Decline("it has no gate")
    replace: dict[str, Any] = {}
    stand_in = probe.stand_in(module, facts, replace)

    def trial(widths: dict[str, int], inner: int, dtype: torch.dtype) -> Wiring | None:
        log: list[tuple[str, Tensor, Tensor]] = []
        replace.update({name: _Projection(name, width, log, dtype) for name, width in widths.items()})
        x = _values(inner, dtype)
        y = probe.run(stand_in.forward, given := x.clone())
        if sorted(name for name, _, _ in log) != sorted(widths):
            raise Decline("it does not call each projection once")
        *inputs, (down, gated, output) = log
        if any(seen is not given for _, seen, _ in inputs) or not torch.equal(given, x):
            raise Decline("it changes its input before the projections")
        probe.check_dtype(dtype, gated, y)
        if dtype is not torch.float32:
            return None
        if not probe.agree([y], [output.clone()], [output]):
            raise Decline(f"it changes the output of {down}")
        names, values = tuple(name for name, _, _ in inputs), [value for _, _, value in inputs]
        for up_first in (False, True)[: len(inputs)]:
            if unit := _which_glu(gated, values[::-1] if up_first else values, facts):
                return Wiring(names, up_first, down, unit)
        raise Decline(_NO_GLU)

    # The real widths can be large. Code that slices at a stored width needs them; chunk and multiply do not.
    def trials(widths: dict[str, int], inner: int) -> Wiring:
        return _in_every_mode(stand_in, lambda dtype: trial(widths, inner, dtype))

    try:
        widest = max(widths.values())
        wiring = trials({name: 64 if width == widest else 32 for name, width in widths.items()}, 32)
        if all(type(value) is not int for _, value in facts.values):
            return wiring
    except Decline:
        if all(type(value) is not int for _, value in facts.values):
            raise
    return trials(widths, inner)


def _probe_experts(module: Any, facts: Facts) -> Unit:
    if not hasattr(type(module), "_apply_gate"):
        raise Decline("these experts offer no hook")
    if not getattr(module, "has_gate", True):
        raise Decline("it has no gate")
    stand_in = probe.stand_in(module, facts, {})

    def trial(dtype: torch.dtype) -> Unit | None:
        packed = _values(64, dtype)
        gated = probe.run(type(module)._apply_gate, stand_in, packed.clone())
        probe.check_dtype(dtype, gated)
        if dtype is not torch.float32:
            return None
        if unit := _which_glu(gated, [packed], facts):
            return unit
        raise Decline(_NO_GLU)

    return _in_every_mode(stand_in, trial)


def _in_every_mode(stand_in: nn.Module, trial: Callable[[torch.dtype], Any]) -> Any:
    found = set()
    for stand_in.training, dtype in _TRIALS:
        found.add(trial(dtype))
    found.discard(None)
    if len(found) != 1:
        raise Decline("it differs between training and evaluation")
    return found.pop()


def _which_glu(gated: Any, inputs: list[Tensor], facts: Facts) -> Unit | None:
    gate, up = inputs if len(inputs) == 2 else (inputs[0], None)
    if gate.shape[-1] % 2 if up is None else gate.shape != up.shape:
        return None
    caps = [float(x) for _, x in facts.values if type(x) in (int, float) and 0 < x < math.inf]
    units = [Unit(name) for name in ACTIVATIONS] + [
        Unit("situ_glu", g, u) for g in caps for u in (*caps, None)
    ]
    return next((unit for unit in units if probe.agree([gated], [glu(gate, up, unit)], inputs)), None)
