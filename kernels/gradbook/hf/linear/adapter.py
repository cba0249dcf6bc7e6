"""PEFT's layers. LoRA is fused; every other kind runs PEFT's own code, and the report says so."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from gradbook.hf.core import probe
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock
from gradbook.hf.core.record import Tally
from gradbook.hf.core.subclass import override_of, stock_class
from gradbook.hf.linear import describe as projections
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.projection import matmul_dtype
from gradbook.plain import is_plain

_LORA = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")
_IDLE = "its adapters are disabled, merged or inactive, so only its base layer runs"
_MORE_INPUTS = "it is given more than an input, such as adapter_names"
_MISFIT = "its input is sharded, or does not fit its weights"
_LATE = "it was added after patching, and has not run yet; if it has, patch again"


class FusedAdapter(Override):
    """Serves a LoRA layer that is called alone. An MLP, an attention layer or the head may take it in."""

    kind = "adapter"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        kind = stock_class(module)
        self.facts.code.add_method(kind, "forward", deep=False)
        self.refusal = _probe(kind, kind.forward)

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        layer = projections.describe_lora(module, self)
        if layer is projections.UNMERGES or (isinstance(layer, Projection) and not layer.adapters):
            return stock(module, *args, **kwargs)  # nothing is lost
        if isinstance(layer, str):
            return self.decline(layer, module, stock, args, kwargs)
        if len(args) != 1 or kwargs:
            return self.decline(_MORE_INPUTS, module, stock, args, kwargs)
        (x,) = args
        if not is_plain(x) or x.ndim == 0:
            return self.decline(_MISFIT, module, stock, args, kwargs)
        if projections.is_generating(module, [layer], x):
            return stock(module, x)
        dtype = matmul_dtype([layer], x)
        if dtype is None:
            return self.decline(_MISFIT, module, stock, args, kwargs)
        (y,) = projections.run([module], [layer], dtype, x)
        return y

    def obstacle(self, module: Any) -> str | None:
        layer = projections.describe_lora(module, self)
        return layer if isinstance(layer, str) and layer not in projections.PASSING else None

    def state(self, module: Any) -> tuple[bool, str]:
        if self.obstacle(module) is None and _is_idle(module):
            return False, _IDLE
        return super().state(module)

    def describe(self, module: Any) -> str:
        base = projections.describe_forward(module.base_layer, of_class=True)
        if isinstance(base, str) or base.format.is_dense:
            return "lora_linear"
        return f"lora_linear on {base.format.label}"


def _is_idle(layer: Any) -> bool:
    """Whether a LoRA layer adds nothing to its base layer just now."""
    return layer.disable_adapters or layer.merged or layer.lora_A.keys().isdisjoint(layer.active_adapters)


def is_candidate(module: Any) -> bool:
    """Whether `module` is a layer of any of PEFT's methods."""
    return hasattr(type(module), "get_base_layer") and hasattr(type(module), "adapter_layer_names")


def adopt(modules: Iterable[Any], tally: Tally, late: bool = True) -> None:
    """Patch those of `modules` that are PEFT's and are new. PEFT may add them after the model is patched."""
    if not tally.adapters or torch.compiler.is_compiling():
        return
    for module in modules:
        if module is not None and override_of(module) is None and is_candidate(module):
            override = FusedAdapter(module)
            override.install(module, tally, tally.fuse_compiled)
            if late:
                override._known = None  # no report has shown its obstacle, so it warns


def state_of(module: nn.Module) -> tuple[bool, str]:
    """For the report: whether that layer of PEFT's is fused, and the op or the reason why not."""
    return (False, _LATE) if (override := override_of(module)) is None else override.state(module)


@functools.cache
def _probe(kind: Any, forward: Any) -> str | None:
    """Why `forward` is not the sum of a base layer and its scaled adapters, if it is not."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    if (name := f"{owner.__module__}.{owner.__name__}") not in _LORA:
        return f"{name} is not LoRA on a linear layer with float or 4-bit weights, so PEFT's own code runs"
    with (
        probe.isolated(),
        torch.no_grad(),
    ):  # no_grad: this may be inside a checkpoint, which counts what is saved
        layer, scales, x = object.__new__(owner), {"one": 0.7, "two": 3.0, "idle": 1.0}, torch.randn(2, 3, 8)
        nn.Module.__init__(layer)
        layer.base_layer = nn.Linear(8, 6)
        layer.lora_A = nn.ModuleDict({name: nn.Linear(8, 2, bias=False) for name in scales})
        layer.lora_B = nn.ModuleDict({name: nn.Linear(2, 6) for name in scales})
        layer.lora_dropout = nn.ModuleDict({name: nn.Tanh() for name in scales})  # shows where dropout acts
        vars(layer).update(scaling=scales, _active_adapter=["one", "two"], _disable_adapters=False)
        vars(layer).update(merged_adapters=[], lora_variant={}, use_dora=dict.fromkeys(scales, False))
        terms = [scales[name] * layer.lora_B[name](layer.lora_A[name](x.tanh())) for name in ("one", "two")]
        try:
            if torch.allclose(forward(layer, x.clone()), sum(terms, layer.base_layer(x)), atol=1e-5):
                return None
        except Exception as error:  # another version of PEFT may need more of a layer than this one has
            return probe.crashed(error)
    return f"the forward of {name} does not compute plain LoRA"
