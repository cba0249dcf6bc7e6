"""A mixture of experts, whose weights are stacked.

transformers picks the experts' function by a name in their config, each time that they are called. Patched
experts have a config of their own, which names ours. So the op also runs inside whatever has wrapped their
forward, as expert parallelism and accelerate do, and no other model sees a change.
"""

import contextlib
import copy
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.core import library
from gradbook.hf.core.context import context
from gradbook.hf.core.decline import REPLACED, Decline
from gradbook.hf.core.hub import has_foreign_forward
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock
from gradbook.hf.core.record import Record
from gradbook.hf.core.subclass import override_of
from gradbook.hf.layers.experts_probe import dispatch_of, probe_experts
from gradbook.hf.linear.quantised_stack import QuantisedStack, is_of_experts
from gradbook.hf.linear.stack_adapter import STACKS, Offer, watch_for_wrappers
from gradbook.ops.experts.experts import mixture
from gradbook.ops.experts.stack import Stack
from gradbook.plain import ORDINARY, is_plain, modes
from gradbook_reference.four_bit import FourBitStack

NAME = "gradbook"  # in transformers' `ExpertsInterface`
_ARGUMENTS = Decline("it is not given just its input, the ids and the scores, by position")
_SHARDED = Decline("its input or its weights are sharded, of a tensor subclass, or on several devices")


_DEQUANTISED_BYTES = 2**28  # the most of a 4-bit stack that the op holds as floats


class ExpertsCost(NamedTuple):
    """What the memory budget cannot tell from the tensors that a call saves.

    Attributes:
        work: The multiplications of gate and up.
        scratch_bytes: What backward holds for a moment, beyond the gradients of the saved tensors.
    """

    work: int
    scratch_bytes: int


def _cost(slots: int, gate_up: Stack, down: Stack, itemsize: int) -> ExpertsCost:
    _, hidden, width = down.weight.shape
    scratch_bytes = slots * (hidden + width) * itemsize
    for stack in gate_up, down:
        tensors = [stack.weight, *(x for adapter in stack.adapters for x in (adapter.a, adapter.b))]
        # Each gradient is whole before autograd adds it to an earlier one.
        scratch_bytes += sum(x.nbytes for x in tensors if isinstance(x, Tensor) and x.requires_grad)
    if isinstance(down.weight, FourBitStack):
        scratch_bytes += min(_DEQUANTISED_BYTES, math.prod(gate_up.weight.shape) * itemsize)
    return ExpertsCost(slots * 2 * width * hidden, scratch_bytes)


class _SteeredConfig:
    """The model's config. Where that names one of `functions`, this names ours."""

    def __init__(self, config: Any, functions: tuple[str | None, ...]) -> None:
        vars(self).update(_config=config, _functions=functions)

    @property
    def _experts_implementation(self) -> str | None:
        name = self._config._experts_implementation
        return NAME if name in self._functions else name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._config, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SteeredConfig":
        return _SteeredConfig(copy.deepcopy(self._config, memo), self._functions)

    def __reduce__(self) -> Any:
        """A pickle holds the model's config, since the layer is probed again when it is loaded."""
        return operator.getitem, ([self._config], 0)


def _own_config(module: Any) -> Any:
    config = getattr(module, "config", None)
    return config._config if isinstance(config, _SteeredConfig) else config


def implementation(module: nn.Module) -> str | None:
    """The name of the function that runs the experts, in the model's config."""
    return getattr(_own_config(module), "_experts_implementation", None)


def holds_stacks(module: nn.Module) -> bool:
    """Whether `module` goes through the interface, or holds a stack of experts' weights."""
    is_stacked = any(x is not None and x.dim() == 3 for x in module._parameters.values())
    return hasattr(type(module), "_apply_gate") or (is_stacked and is_of_experts(module))


def _experts_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    override = override_of(module)
    if override is None:
        raise ValueError(f'the "{NAME}" experts cannot be chosen by name; call gradbook.hf.patch(model)')
    return Override.enter(override, module, override.wiring.functions[implementation(module)], args, kwargs)


class FusedExperts(Override):
    """Runs the op on float or 4-bit stacks, with the adapters that PEFT's wrappers offer."""

    kind = "experts"
    switch = "mlp"
    may_be_wrapped = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.wiring = probe_experts(module, self.facts)
        self.interface = dispatch_of(module).interface

    @staticmethod
    def is_candidate(module: nn.Module) -> bool:
        """The last two kinds are never fused, and are candidates so that the report says so."""
        are_rows = "num_experts" in vars(module) and any(type(x) is nn.Embedding for x in module.children())
        is_block = are_rows and not hasattr(module, "get_input_embeddings")  # as in Doge, and no whole model
        return holds_stacks(module) or type(module).__name__.endswith("Experts") or is_block

    def install(self, module: Any, record: Record) -> None:
        self.interface[NAME] = _experts_forward
        module.config = _SteeredConfig(_own_config(module), tuple(self.wiring.functions))
        watch_for_wrappers()
        super().install(module, record)

    def remove(self, module: Any) -> None:
        super().remove(module)
        module.config = _own_config(module)

    def enter(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        """The module's own forward, which leads to `_experts_forward`."""
        return stock(module, *args, **kwargs)

    def detour(self, module: Any) -> Decline | None:
        """Why a call of `module` may not reach the op."""
        name = implementation(module)
        if name not in self.wiring.functions:
            return Decline(
                f'the "{name}" experts run their own code; try set_experts_implementation("grouped_mm")'
            )
        if not isinstance(module.config, _SteeredConfig):
            return Decline("its config has been replaced")
        if has_foreign_forward(module) and library.custom_callable(module.forward) is not None:
            return REPLACED
        return None

    def obstacle(self, module: nn.Module) -> Decline | None:
        return self.detour(module) or self.facts.broken(module)

    def make_plan(self, module: nn.Module) -> Decline | None:
        return self.facts.broken(module)

    def call(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        offers = [] if torch.compiler.is_compiling() else [x for x in context.offers if x.experts is module]
        for offer in offers:
            offer.taken = True
        current = self.interface.get(implementation(module), stock)
        reason = self.plan(module) if current is stock else Decline("its function has been replaced")
        stacks = reason or self._stacks(module, offers, args, kwargs)
        if isinstance(stacks, Decline):
            return self._decline_with(offers, stacks, module, current, args, kwargs)
        self.count(module)
        for offer in offers:
            override_of(offer.wrapper).count(offer.wrapper)
        x, ids, scores = args
        gate_up, down = stacks
        _, autocast = modes(x)
        dtype = autocast or getattr(module, STACKS[0]).dtype
        if not torch.compiler.is_compiling() and context.expert_costs is not None:
            context.expert_costs.append(_cost(ids.numel(), gate_up, down, dtype.itemsize))
        y = mixture(x.to(dtype), ids, scores, gate_up, down, self.wiring.unit, self.wiring.interleaved)
        return y.to(x.dtype)

    def _decline_with(
        self,
        offers: list[Offer],
        reason: Decline,
        module: nn.Module,
        stock: Stock,
        args: Arguments,
        kwargs: Keywords,
    ) -> Any:
        """`decline`, with the adapters added to the weights as PEFT would."""
        with contextlib.ExitStack() as stack:
            for offer in offers:
                override_of(offer.wrapper).lose(reason)
                stack.enter_context(offer.merged())
            return self.decline(reason, module, stock, args, kwargs)

    def _stacks(
        self, module: nn.Module, offers: list[Offer], args: Arguments, kwargs: Keywords
    ) -> tuple[Stack, Stack] | Decline:
        """gate_up and down, or why the op cannot serve this call."""
        if len(args) != 3 or kwargs:
            return _ARGUMENTS
        x, ids, scores = args
        if not is_plain(x) or not is_plain(scores) or type(ids) not in ORDINARY:
            return _SHARDED
        gate_up, down = (self._stack(module, name, offers, x.device) for name in STACKS)
        return _SHARDED if gate_up is None or down is None else (gate_up, down)

    def _stack(self, module: nn.Module, name: str, offers: list[Offer], device: torch.device) -> Stack | None:
        """That weight as [experts, out, in], with its bias and adapters. None if the op cannot read it."""
        transposed = self.wiring.transposed
        stored = getattr(module, name)
        bias = getattr(module, f"{name}_bias") if self.wiring.has_bias else None
        if stored.device != device or not (bias is None or is_plain(bias)):
            return None
        weight: Tensor | FourBitStack
        if (
            isinstance(stored, QuantisedStack)
            and stored.transposed == transposed
            and not stored.requires_grad
        ):
            weight = stored.stack
        elif is_plain(stored):
            weight = stored.mT if transposed else stored
        else:
            return None
        mine = [offer for offer in offers if offer.wrapper.parameter_name == name]
        return Stack(weight, bias, tuple(each.adapter(transposed) for x in mine for each in x.factors))

    def describe(self, module: nn.Module) -> str:
        unit, interleaved, transposed, has_bias, _ = self.wiring
        stored = module._parameters.get(STACKS[0])
        traits = {"interleaved": interleaved, "transposed": transposed, "with biases": has_bias}
        notes = [name for name, holds in traits.items() if holds]
        if isinstance(stored, QuantisedStack):
            notes.append(f"in {stored.kind}")
        return ", ".join([f"experts of {unit}", *notes])
