"""PEFT's LoRA on a stack of experts, with no merged copy of the stack.

PEFT wraps the experts once for each parameter that it adapts. Its wrapper adds B·A to that parameter for the
length of a call. Ours leaves the parameter alone, and offers A and B to the experts' override.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from gradbook.hf.core import hollow, probe
from gradbook.hf.core.context import context
from gradbook.hf.core.decline import REPLACED, Decline, crashed
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock
from gradbook.hf.core.subclass import attach, override_of, stock_class
from gradbook.hf.linear.describe import SHARDED, UNMERGES
from gradbook.ops.linear.description import Adapter
from gradbook.plain import is_plain

STACKS = ("gate_up_proj", "down_proj")  # their names in transformers' `ExpertsInterface`
NOT_A_STACK = Decline("it adapts no weight of fused experts, so PEFT's own code runs", warns=False)
_WRAPPER = "peft.tuners.lora.layer.ParamWrapper"
_METHODS = ("forward", "_activate_lora", "get_delta_factors", "get_delta_weight")
_MIXED = Decline("it is given adapter_names")


class Factors(NamedTuple):
    """One adapter, as PEFT stores it.

    Attributes:
        a: [experts · rank, in], with the expert slowest.
        b: [out, rank · experts], with the expert fastest.
        transposed: Whether PEFT takes the parameter for [experts, in, out].
    """

    a: Tensor
    b: Tensor
    scale: float
    experts: int
    transposed: bool

    def adapter(self, transposed: bool) -> Adapter:
        """Views of both, for a parameter that is in fact [experts, in, out] if `transposed`."""
        a = self.a.unflatten(0, (self.experts, -1))
        b = self.b.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return Adapter(a, b, self.scale) if transposed == self.transposed else Adapter(b.mT, a.mT, self.scale)


@dataclass
class Offer:
    """A wrapper's adapters, on their way down to the experts. Whoever applies them sets `taken`."""

    wrapper: Any
    experts: nn.Module
    factors: tuple[Factors, ...]
    taken: bool = False

    def merged(self) -> Any:
        """A context in which the parameter includes the adapters, as in PEFT's own call."""
        return self.wrapper._activate_lora(self.wrapper.active_adapters)


class StackAdapter(Override):
    """Serves PEFT's `ParamWrapper`."""

    kind = switch = "adapter"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        for name in _METHODS:
            self.facts.code.add_attribute(stock_class(module), name)

    @staticmethod
    def is_candidate(module: nn.Module) -> bool:
        return hasattr(type(module), "get_base_layer") and "parameter_name" in vars(module)

    def make_plan(self, module: Any) -> tuple[Factors, ...] | Decline:
        override = override_of(module.get_base_layer())
        if override is None or override.kind != "experts" or module.parameter_name not in STACKS:
            return NOT_A_STACK
        kind = stock_class(module)
        reason = self.facts.broken(module) or _probe(kind, *(getattr(kind, name, None) for name in _METHODS))
        if reason is not None:
            return reason
        if any(name in vars(module) for name in _METHODS[1:]):
            return REPLACED
        if module.num_experts == 1:
            return Decline("there is only one expert, whose adapter PEFT lays out differently")
        if module.disable_adapters and module.merged:
            return UNMERGES
        factors = () if module.disable_adapters or module.merged else _factors(module)
        return factors if all(is_plain(each.a) and is_plain(each.b) for each in factors) else SHARDED

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        if torch.compiler.is_compiling():
            return stock(module, *args, **kwargs)
        factors = self.plan(module)
        if factors is UNMERGES or factors == ():
            return stock(module, *args, **kwargs)  # nothing is lost
        if isinstance(factors, Decline):
            return self.decline(factors, module, stock, args, kwargs)
        if "adapter_names" in kwargs:
            return self.decline(_MIXED, module, stock, args, kwargs)
        experts = module.get_base_layer()
        reason = override_of(experts).detour(experts)
        if reason is None:
            offer = Offer(module, experts, factors)
            with context.having("offers", (*context.offers, offer)):
                y = module.base_layer(*args, **kwargs)
            if offer.taken:
                return y
        return self.decline(reason or REPLACED, module, stock, args, kwargs)

    def obstacle(self, module: Any) -> Decline | None:
        factors = self.make_plan(module)
        if isinstance(factors, Decline) and not factors.passing:
            return factors
        experts = module.get_base_layer()
        return override_of(experts).obstacle(experts)

    def is_compiled(self) -> bool:
        return not self.record.fuse_compiled and super().is_compiled()

    def describe(self, module: nn.Module) -> str:
        return "LoRA on experts"


def _factors(wrapper: Any) -> tuple[Factors, ...]:
    """Those of its active adapters. A name may be listed twice, and then counts twice."""
    return tuple(
        Factors(
            wrapper.lora_A[name].weight,
            wrapper.lora_B[name].weight,
            float(wrapper.scaling[name]),
            wrapper.num_experts,
            not wrapper._did_swap_in_out_features,
        )
        for name in wrapper.active_adapters
        if name in wrapper.lora_A
    )


@functools.cache
def watch_for_wrappers() -> None:
    """From now on, serve each wrapper that PEFT puts around patched experts.

    Nothing of ours runs just above a wrapper, and a checkpoint must not meet PEFT's code in forward and ours
    in backward. So a wrapper is taken over as it is made.
    """
    register_module_module_registration_hook(_adopt)


def _adopt(module: nn.Module, name: str, child: nn.Module | None) -> None:
    below = override_of(child) if name == "base_layer" and child is not None else None
    if below is None or not (below.kind == "experts" or isinstance(below, StackAdapter)):
        return
    if below.record.adapters and override_of(module) is None and StackAdapter.is_candidate(module):
        override = StackAdapter(module)
        override.record = below.record
        attach(module, override)  # `install` would read the wrapper, which is not whole yet


def exact_matmuls() -> Any:
    """A context for a probe. `set_float32_matmul_precision` lets oneDNN round a CPU's float32 operands."""
    return torch.backends.mkldnn.flags(enabled=False)


class _Shows(nn.Module):
    """In place of the experts: it gives its weight, as the wrapper has left that."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x: None) -> Tensor:
        return self.weight.clone()


@functools.cache
def _probe(kind: type, *methods: Callable[..., Any] | None) -> Decline | None:
    """Why a wrapper of that class does not add what `Factors` says, if it does not."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    if f"{owner.__module__}.{owner.__name__}" != _WRAPPER:
        return Decline(f"{owner.__module__}.{owner.__name__} is not LoRA, so PEFT's own code runs")
    # This may be inside a checkpoint, which counts what is saved.
    with probe.isolated(), torch.no_grad(), exact_matmuls():
        try:
            for transposed in False, True:
                for active in ["one"], ["one", "two"]:
                    if not _adds_its_factors(kind, transposed, active):
                        return Decline(f"the forward of {_WRAPPER} does not compute plain LoRA")
        except Exception as error:  # another version of PEFT may need more of a layer than this one has
            return crashed(error)
    return None


def _adds_its_factors(kind: type, transposed: bool, active: list[str]) -> bool:
    """Tries a small wrapper, in which no two sizes are equal."""
    experts, rank, n_out, n_in = 3, 2, 5, 7
    scales = {"one": 0.7, "two": 3.0}
    weight = torch.randn(experts, n_out, n_in)
    wrapper = hollow.blank(kind)
    wrapper.base_layer = _Shows(weight.mT.clone() if transposed else weight.clone())
    wrapper.lora_A = nn.ModuleDict({name: nn.Linear(n_in, rank * experts, bias=False) for name in scales})
    wrapper.lora_B = nn.ModuleDict({name: nn.Linear(rank * experts, n_out, bias=False) for name in scales})
    vars(wrapper).update(
        parameter_name="weight",
        num_experts=experts,
        scaling=scales,
        _did_swap_in_out_features=not transposed,
        _active_adapter=active,
        _disable_adapters=False,
        merged_adapters=[],
    )
    for factors in _factors(wrapper):
        adapter = factors.adapter(transposed)
        weight += adapter.scale * adapter.b @ adapter.a
    with wrapper._activate_lora(active):
        merged = wrapper.base_layer(None)
    expected = weight.mT if transposed else weight
    return all(torch.allclose(x, expected, atol=1e-5) for x in (merged, wrapper.forward(None)))
