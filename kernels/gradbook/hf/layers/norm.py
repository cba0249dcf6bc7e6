"""RMSNorm layers, with or without a gate."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.backends import use_triton
from gradbook.hf.core import probe
from gradbook.hf.core.decline import MORE_INPUTS, Decline
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock, is_named, sole_input
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers.norm_gate import Gating, argument_names, probe_gate
from gradbook.hf.layers.norm_probe import Variant, probe_norm
from gradbook.hf.linear import fp8_rule
from gradbook.ops.core.autocast import is_autocasting, product_dtype
from gradbook.ops.core.binding import is_tracing
from gradbook.ops.core.rebuilt import Source, remember
from gradbook.ops.layers.rms_norm import Inputs, Settings
from gradbook.ops.linear.fp8_norm import RMS_NORM_AND_CAST, can_cast
from gradbook.plain import has_hooks, is_plain

# As in a model with a float32 residual stream, whose own code always does so.
_WIDER_INPUT = Decline("its input is wider than its weight", warns=False)
_UNFIT_WEIGHT = Decline("its weight is sharded, or does not match its input")


class FusedNorm(Override):
    """Runs `rms_norm` or `gated_rms_norm`, in the variant that the probe found.

    Attributes:
        variant: What it computes from one input. None if it needs a gate.
        gating: What it computes from two. None if it takes no gate, or the probe does not know its use.
        feeds_matmuls: Whether only matmuls read its output, as `norm_readers` finds.
        feeds_fp8: Whether those may be in FP8.
    """

    kind = switch = "norm"
    feeds_matmuls = False
    feeds_fp8 = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.facts.code.add_method(stock_class(module), "forward")
        self.weighted = getattr(module, "weight", None) is not None
        self.variant: Variant | None = None
        self.gating: Gating | None = None
        if len(argument_names(module)) < 2:
            self.variant = probe_norm(module, self.facts)
            return
        with contextlib.suppress(Decline):  # a gate may be optional, and a second input need not be a gate
            self.variant = probe_norm(module, self.facts)
        try:
            with probe.declining():
                self.gating = probe_gate(module, self.facts)
        except Decline:
            if self.variant is None:
                raise

    @staticmethod
    def is_candidate(module: nn.Module) -> bool:
        """Whether `module` is shaped like a norm, or is named like one."""
        if any(name != "parametrizations" for name in module._modules):
            return False
        shapes = [x.dim() for x in module._parameters.values() if x is not None]
        return FusedNorm.is_expected(module) or (shapes == [1] and "weight" in module._parameters)

    @staticmethod
    def is_expected(module: nn.Module) -> bool:
        return is_named(module, "norm")

    def options(self) -> Keywords:
        return {"feeds_matmuls": self.feeds_matmuls, "feeds_fp8": self.feeds_fp8}

    def call(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        if self.gating is not None:
            given = dict(zip(self.gating.names, args, strict=False)) | kwargs
            x: Any = given.get(self.gating.names[0])
            gate = given.get(self.gating.names[1])
            if len(args) + len(kwargs) == 2 and gate is not None:
                reason = self._gated_refusal(module, x, gate)
                if reason is not None:
                    return self.decline(reason, module, stock, args, kwargs)
                self.count(module)
                return self.gating.run(x, gate, weight_of(module))
        x = sole_input(args, kwargs)
        reason = MORE_INPUTS if x is None else self.refusal(module, x)
        return self.run(module, x) if reason is None else self.decline(reason, module, stock, args, kwargs)

    def _gated_refusal(self, module: nn.Module, x: object, gate: object) -> Decline | None:
        if not is_plain(x) or not is_plain(gate) or gate.shape != x.shape:
            return Decline("its input and its gate are not ordinary tensors of one shape")
        weight = weight_of(module)
        if not is_plain(weight) or weight.shape != x.shape[-1:]:
            return _UNFIT_WEIGHT
        return self.plan(module)

    def refusal(self, module: nn.Module, x: object) -> Decline | None:
        """Why `run` is not what the layer would compute for `x` just now, if it is not."""
        if self.variant is None:
            return Decline("it is given no gate")
        if not is_plain(x):
            return Decline("its input is no ordinary tensor")
        weight = weight_of(module)
        if not self.weighted:
            return self.plan(module) if weight is None else Decline("it has been given a weight")
        if not is_plain(weight) or weight.shape != x.shape[-1:]:
            return _UNFIT_WEIGHT
        if not (self.variant.keeps_dtype or weight.dtype == x.dtype or is_autocasting(x)):
            is_wider = x.dtype.itemsize > weight.dtype.itemsize
            return _WIDER_INPUT if is_wider else Decline("its weight has another dtype than its input")
        return self.plan(module)

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        assert self.variant is not None
        self.count(module)
        eps, offset, rounds, _ = self.variant
        weight = weight_of(module)
        # A hook may read y, or free the weight, as FSDP's do.
        alone = not is_tracing() and not has_hooks(module)
        dtype = product_dtype(x) if alone and self.feeds_matmuls and x.dtype == torch.float32 else None
        settings = Settings(use_triton(x), eps, offset, rounds)
        settings = settings if dtype is None else settings.writing(dtype, x)
        if alone and self.feeds_fp8 and fp8_rule.is_likely(module, x) and can_cast(x, weight):
            y = RMS_NORM_AND_CAST(settings, Inputs(x, None, weight)).y
        else:
            y = gb.rms_norm(x, weight, eps, weight_offset=offset, round_before_weight=rounds, out_dtype=dtype)
        if alone:
            remember(y, Source((x,) if weight is None else (x, weight), settings.normalise))
        return y

    def describe(self, module: nn.Module) -> str:
        if self.gating is not None:
            return str(self.gating)
        assert self.variant is not None
        options = [f"eps={self.variant.eps:g}"]
        if self.variant.weight_offset:
            options.append("weight_offset=1")
        if self.variant.round_before_weight:
            options.append("round_before_weight=True")
        name = f"rms_norm({', '.join(options)})"
        takes_more = len(inspect.signature(type(module).forward).parameters) > 2
        return f"{name} where it is given one input, not more" if takes_more else name


def weight_of(module: nn.Module) -> Any:
    stored = module._parameters.get("weight")  # much quicker than a module's attribute
    return getattr(module, "weight", None) if stored is None else stored
