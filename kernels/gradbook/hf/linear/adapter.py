"""PEFT's layers. LoRA is fused; every other kind runs PEFT's own code, and the report says so."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from gradbook.hf.core import hollow, probe
from gradbook.hf.core.decline import Decline, crashed
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock
from gradbook.hf.core.record import Record
from gradbook.hf.core.subclass import override_of, stock_class
from gradbook.hf.linear import run
from gradbook.hf.linear.describe import UNMERGES, describe_forward, describe_lora
from gradbook.hf.linear.stack_adapter import NOT_A_STACK, StackAdapter
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.projection import matmul_dtype
from gradbook.plain import is_plain

_LORA = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")
_IDLE = "its adapters are disabled, merged or inactive, so only its base layer runs"
_LATE = "it was added after patching, and has not run yet; if it has, patch again"
_MORE_INPUTS = Decline("it is given more than an input, such as adapter_names")
_MISFIT = Decline("its input is sharded, or does not fit its weights")


class FusedAdapter(Override):
    """Serves a LoRA layer that is called alone. An MLP, an attention layer or the head may take it in."""

    kind = switch = "adapter"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        kind = stock_class(module)
        self.facts.code.add_method(kind, "forward", deep=False)
        self.refusal = _probe(kind, kind.forward)

    @staticmethod
    def is_candidate(module: nn.Module) -> bool:
        """Whether `module` is a layer of any of PEFT's methods."""
        return hasattr(type(module), "get_base_layer") and hasattr(type(module), "adapter_layer_names")

    def make_plan(self, module: nn.Module) -> Projection | Decline:
        return describe_lora(module, self)

    def call(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        layer = self.plan(module)
        if layer is UNMERGES or (isinstance(layer, Projection) and not layer.adapters):
            return stock(module, *args, **kwargs)  # nothing is lost
        if isinstance(layer, Decline):
            return self.decline(layer, module, stock, args, kwargs)
        if len(args) != 1 or kwargs:
            return self.decline(_MORE_INPUTS, module, stock, args, kwargs)
        (x,) = args
        if not is_plain(x) or x.ndim == 0:
            return self.decline(_MISFIT, module, stock, args, kwargs)
        if run.is_generating(module, [layer], x):
            return stock(module, x)
        dtype = matmul_dtype([layer], x)
        if dtype is None:
            return self.decline(_MISFIT, module, stock, args, kwargs)
        (y,) = run.outputs([module], [layer], dtype, x)
        return y

    def obstacle(self, module: nn.Module) -> Decline | None:
        layer = describe_lora(module, self)
        return layer if isinstance(layer, Decline) and not layer.passing else None

    def describe(self, module: nn.Module) -> str:
        base = describe_forward(module.base_layer, of_class=True)
        if isinstance(base, Decline) or base.format.is_dense:
            return "LoRA"
        return f"LoRA on {base.format.label}"


def _is_idle(layer: Any) -> bool:
    """Whether a LoRA layer adds nothing to its base layer just now."""
    return layer.disable_adapters or layer.merged or layer.lora_A.keys().isdisjoint(layer.active_adapters)


def override_for(module: nn.Module) -> Override:
    """The override for that layer of PEFT's."""
    return StackAdapter(module) if StackAdapter.is_candidate(module) else FusedAdapter(module)


def adopt(modules: Iterable[nn.Module | None], record: Record, late: bool = True) -> None:
    """Patch those of `modules` that are PEFT's and are new. PEFT may add them after the model is patched."""
    if not record.adapters or torch.compiler.is_compiling():
        return
    for module in modules:
        if module is not None and override_of(module) is None and FusedAdapter.is_candidate(module):
            override = override_for(module)
            override.install(module, record)
            if late:
                override.reported = None  # no report has shown its obstacle, so it warns


def state_of(module: nn.Module) -> tuple[bool, str]:
    """For the report: whether that layer of PEFT's is fused, and the op or the reason why not."""
    override = override_of(module)
    if override is None:
        return False, NOT_A_STACK.text if StackAdapter.is_candidate(module) else _LATE
    if override.obstacle(module) is None and _is_idle(module):
        return False, _IDLE
    return override.state(module)


@functools.cache
def _probe(kind: type, forward: Stock) -> Decline | None:
    """Why `forward` is not the sum of a base layer and its scaled adapters, if it is not."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    name = f"{owner.__module__}.{owner.__name__}"
    if name not in _LORA:
        return Decline(
            f"{name} is not LoRA on a linear layer with float or 4-bit weights, so PEFT's own code runs"
        )
    with probe.isolated(), torch.no_grad():  # this may be inside a checkpoint, which counts what is saved
        layer = _with_two_adapters(owner)
        x = torch.randn(2, 3, 8)
        expected = layer.base_layer(x)
        for adapter in "one", "two":
            expected += layer.scaling[adapter] * layer.lora_B[adapter](layer.lora_A[adapter](x.tanh()))
        try:
            if torch.allclose(forward(layer, x), expected, atol=1e-5):
                return None
        except Exception as error:  # another version of PEFT may need more of a layer than this one has
            return crashed(error)
    return Decline(f"the forward of {name} does not compute plain LoRA")


def _with_two_adapters(kind: type) -> Any:
    """A small layer of that class, which has a third adapter that is not active."""
    scales = {"one": 0.7, "two": 3.0, "idle": 1.0}
    layer = hollow.blank(kind)
    layer.base_layer = nn.Linear(8, 6)
    layer.lora_A = nn.ModuleDict({name: nn.Linear(8, 2, bias=False) for name in scales})
    layer.lora_B = nn.ModuleDict({name: nn.Linear(2, 6) for name in scales})
    layer.lora_dropout = nn.ModuleDict({name: nn.Tanh() for name in scales})  # shows where dropout acts
    vars(layer).update(
        scaling=scales,
        _active_adapter=["one", "two"],
        _disable_adapters=False,
        merged_adapters=[],
        lora_variant={},
        use_dora=dict.fromkeys(scales, False),
    )
    return layer
