"""`fp8=True`: which linear layers multiply in FP8, and the override that marks them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gradbook.hf.core.decline import MORE_INPUTS, Decline
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock, sole_input
from gradbook.hf.core.record import note_compiled
from gradbook.hf.linear import fp8_rule, run
from gradbook.hf.linear.adapter import FusedAdapter
from gradbook.hf.linear.describe import describe_in_fp8
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.projection import matmul_dtype
from gradbook.plain import is_plain

_ROUTER = Decline("it may be a router, whose choices FP8 would change")
_MISFIT = Decline("its input is sharded, or does not fit its weights")


class Fp8Layer(Override):
    """Serves a linear layer that is called alone. An MLP, an attention layer or LoRA may take it in."""

    kind = switch = "fp8"

    def make_plan(self, module: nn.Module) -> Projection | Decline:
        return describe_in_fp8(module)

    def enter(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        """It is never left to the compiler, which would multiply in 16 bits."""
        if torch.compiler.is_compiling():
            note_compiled(self.record.key, self.kind)
        else:
            self.visits += 1
        return self.call(module, stock, args, kwargs)

    def call(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        if not fp8_rule.is_learning(module):
            return stock(module, *args, **kwargs)
        layer = self.plan(module)
        if isinstance(layer, Decline):
            return self.decline(layer, module, stock, args, kwargs)
        x = sole_input(args, kwargs)
        if x is None:
            return self.decline(MORE_INPUTS, module, stock, args, kwargs)
        dtype = matmul_dtype([layer], x) if is_plain(x) and x.ndim > 0 else None
        if dtype is None:
            return self.decline(_MISFIT, module, stock, args, kwargs)
        (y,) = run.outputs([module], [layer], dtype, x)
        return y

    def state(self, module: nn.Module) -> tuple[bool, str]:
        reason = self.history.latest
        if reason is None and self.history.used == 0:
            foreseen = fp8_rule.foreseen(module)
            reason = None if foreseen is None else foreseen.text
        if reason is not None:
            return False, reason
        return (True, f"{self.describe(module)}; compiled") if self.is_compiled() else super().state(module)

    def describe(self, module: Any) -> str:
        layer = describe_in_fp8(module)
        label = "FP8" if isinstance(layer, Decline) else layer.format.label
        return f"{label}, emulated" if module.weight.is_cpu else label


def fp8_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, Fp8Layer | Decline]]:
    """The linear layers of the model's numbered blocks, which leaves out its head. Some get no override."""
    left_out: set[nn.Module] = set()
    for name, module in model.named_modules():
        if FusedAdapter.is_candidate(module):
            left_out |= {*module.modules()} - {module.get_base_layer()}  # type: ignore[operator]
        path = [step for step in name.split(".") if step != "base_layer"]
        if module in left_out or not isinstance(module, nn.Linear) or not any(map(str.isdigit, path)):
            continue
        layer = describe_in_fp8(module)
        if "router" in name or path[-1].rpartition("_")[2] == "gate":
            yield name, module, _ROUTER
        elif isinstance(layer, Decline) and not layer.passing:
            yield name, module, layer
        else:
            yield name, module, Fp8Layer(module)
