"""The gated unit of a mixture of experts."""

from typing import Any

import torch
from torch import nn

from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.facts import Facts
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock, sole_input
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers import units
from gradbook.ops.layers.glu import glu
from gradbook.plain import is_plain
from gradbook_reference.glu import Unit

_SHARDED = Decline("its input is sharded")


class FusedExperts(Override):
    """transformers' batched and grouped experts call `_apply_gate` between their two matmuls."""

    kind = "experts"
    switch = "mlp"
    method = "_apply_gate"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.unit = _probe(module, self.facts)
        self.facts.code.add_method(stock_class(module, self.method), self.method)

    @staticmethod
    def is_candidate(module: nn.Module) -> bool:
        """Whether `module` offers the hook, or holds a stack of experts' weights."""
        is_stacked = any(x is not None and x.dim() == 3 for x in module._parameters.values())
        is_named_so = "expert" in type(module).__name__.lower()
        return hasattr(type(module), "_apply_gate") or (is_stacked and is_named_so)

    def make_plan(self, module: nn.Module) -> Decline | None:
        return self.facts.broken(module)

    def call(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        packed = sole_input(args, kwargs)
        reason = self.plan(module) if is_plain(packed) else _SHARDED
        if reason is not None:
            return self.decline(reason, module, stock, args, kwargs)
        self.count(module)
        return glu(packed, None, self.unit)

    def obstacle(self, module: nn.Module) -> Decline | None:
        if implementation(module) in ("eager", "sonicmoe"):
            return _no_hook(module)
        return super().obstacle(module)

    def bypassed(self, module: nn.Module) -> None:
        if not self.is_compiled():
            self.lose(_no_hook(module))

    def describe(self, module: nn.Module) -> str:
        return f"packed {self.unit}"


def implementation(module: nn.Module) -> str | None:
    """The name of the function that runs the experts, in the config that `module` holds."""
    return getattr(getattr(module, "config", None), "_experts_implementation", None)


def _no_hook(experts: nn.Module) -> Decline:
    name = implementation(experts)
    return Decline(f'the "{name}" experts offer no hook; try set_experts_implementation("grouped_mm")')


def _probe(module: Any, facts: Facts) -> Unit:
    if not hasattr(type(module), "_apply_gate"):
        raise Decline("these experts offer no hook")
    if not getattr(module, "has_gate", True):
        raise Decline("it has no gate")
    spy = facts.spy(module, {})

    def trial(dtype: torch.dtype) -> Unit | None:
        packed = units.sample(64, dtype)
        gated = probe.run(type(module)._apply_gate, spy, packed.clone())
        probe.check_dtype(dtype, gated)
        if dtype is not torch.float32:
            return None
        unit = units.which(gated, [packed], facts)
        if unit is None:
            raise Decline(units.UNKNOWN)
        return unit

    return units.in_every_mode(spy, trial)
