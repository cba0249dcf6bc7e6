"""Finds the layers that compute RMSNorm, and which variant."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn

import gradbook as gb
from gradbook.backends import use_triton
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
from gradbook.ops.core.autocast import is_autocasting, product_dtype
from gradbook.ops.core.binding import is_tracing
from gradbook.ops.core.rebuilt import Source, remember
from gradbook.ops.layers.rms_norm import Settings
from gradbook.plain import has_hooks, is_plain

_WIDER_INPUT = "its input is wider than its weight"  # as in a model with a float32 residual stream


class Variant(NamedTuple):
    eps: float
    weight_offset: float
    round_before_weight: bool
    keeps_dtype: bool  # the output has the dtype of x, as the op's has, even if the weight is wider


class FusedNorm(Override):
    kind = "norm"
    inherent = (MORE_INPUTS, _WIDER_INPUT)
    feeds_matmuls = False  # see `norm_readers`

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.facts.code.add_method(stock_class(module), "forward")
        self.weighted = getattr(module, "weight", None) is not None
        self.variant = _probe(module, self.facts)

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        x = sole_input(args, kwargs)
        reason = MORE_INPUTS if x is None else self.refusal(module, x)
        return self.run(module, x) if reason is None else self.decline(reason, module, stock, args, kwargs)

    def refusal(self, module: nn.Module, x: Any) -> str | None:
        """Why `run` is not what the layer would compute for `x` just now, if it is not."""
        if not is_plain(x):
            return "its input is no ordinary tensor"
        weight = weight_of(module)
        if not self.weighted:
            return self.obstacle(module) if weight is None else "it has been given a weight"
        if not is_plain(weight) or weight.shape != x.shape[-1:]:
            return "its weight is sharded, or does not match its input"
        if not (self.variant.keeps_dtype or weight.dtype == x.dtype or is_autocasting(x)):
            is_wider = x.dtype.itemsize > weight.dtype.itemsize
            return _WIDER_INPUT if is_wider else "its weight has another dtype than its input"
        return self.obstacle(module)

    def run(self, module: nn.Module, x: torch.Tensor) -> torch.Tensor:
        self.count(module)
        (eps, offset, rounds, _), weight = self.variant, weight_of(module)
        # A hook may read y, or free the weight, as FSDP's do.
        alone = not is_tracing() and not has_hooks(module)
        dtype = product_dtype(x) if alone and self.feeds_matmuls and x.dtype == torch.float32 else None
        y = gb.rms_norm(x, weight, eps, weight_offset=offset, round_before_weight=rounds, out_dtype=dtype)
        if alone:
            settings = Settings(use_triton(x), eps, offset, rounds)
            settings = settings if dtype is None else settings.writing(dtype, x)
            remember(y, Source((x,) if weight is None else (x, weight), settings.normalise))
        return y

    def describe(self, module: Any) -> str:
        eps, offset, rounds, _ = self.variant
        options = (
            [f"eps={eps:g}"] + ["weight_offset=1"] * bool(offset) + ["round_before_weight=True"] * rounds
        )
        takes_more = len(inspect.signature(type(module).forward).parameters) > 2  # such as an optional gate
        return f"rms_norm({', '.join(options)})" + " where it is given one input, not more" * takes_more


def weight_of(module: nn.Module) -> Any:
    stored = module._parameters.get("weight")  # much quicker than a module's attribute
    return getattr(module, "weight", None) if stored is None else stored


def is_candidate(module: nn.Module) -> bool:
    """Whether `module` is worth a probe: it is shaped like a norm, or it is named like one."""
    if any(name != "parametrizations" for name in module._modules):
        return False
    shapes = [p.dim() for p in module._parameters.values() if p is not None]
    return is_named_so(module) or (shapes == [1] and "weight" in module._parameters)


def is_named_so(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def _probe(module: nn.Module, facts: Facts) -> Variant:
    if isinstance(module, nn.LayerNorm | nn.GroupNorm) and type(module).forward.__module__.startswith(
        "torch."
    ):
        raise Decline("it is not an RMSNorm")
    if probe.required_arguments(module) != 1:
        raise Decline("it takes more than one input")
    # A parametrised weight is computed by each read, which may draw random numbers or update a buffer.
    if "parametrizations" in module._modules:
        raise Decline("its weight is parametrised")
    real: Any = getattr(module, "weight", None)
    if real is not None and (real.dim() != 1 or len(real) == 0):
        raise Decline(f"its weight has shape {list(real.shape)}")
    width = len(real) if real is not None else (getattr(module, "normalized_shape", None) or [48])[-1]
    replace: dict[str, Any] = {}
    stand_in = probe.stand_in(module, facts, replace)

    def theirs(x: torch.Tensor, weight: torch.Tensor | None) -> Any:
        if real is not None:
            replace["weight"] = weight
        y = probe.run(stand_in.forward, x)
        if not isinstance(y, torch.Tensor) or y.shape != x.shape:
            raise Decline("it is not an RMSNorm")
        return y

    def weight(dtype: torch.dtype) -> Any:
        return None if real is None else probe.sample(width, dtype=dtype)

    # A constant row of size c gives c / sqrt(c² + eps) times the gain, which is eps itself when c is tiny.
    ones = torch.ones(1, 1, width, dtype=torch.float32)
    gain, tiny = (theirs(c * ones, ones[0, 0]).flatten()[0].item() for c in (1e6, 1e-12))
    if not (gain > 0 and tiny > 0):
        raise Decline("it is not an RMSNorm")
    eps = float(f"{max((1e-12 * gain / tiny) ** 2 - 1e-24, 0):.5e}")
    eps = next((x for _, x in facts.values if type(x) is float and abs(x - eps) <= 1e-5 * eps), eps)
    offset = float(gain > 1.5 and real is not None)

    for stand_in.training, rows in ((True, (2, 6)), (False, (1, 4, 3)), (True, (12,))):
        x, w = probe.sample(*rows, width, decades=(-6, 6)), weight(torch.float32)
        ours = gb.rms_norm(x, w, eps, weight_offset=offset)
        if not probe.agree([theirs(x, w)], [ours], [x] if w is None else [x, w]):
            raise Decline("it is not an RMSNorm")

    # Where it rounds shows only in 16 bits. So would a branch on the dtype.
    for dtype in (torch.float16, torch.bfloat16):
        x, w = probe.sample(1, 1024 // width + 4, width, dtype=dtype, decades=(-3, 1)), weight(dtype)
        y = theirs(x, w)
        first, last = (
            gb.rms_norm(x, w, eps, weight_offset=offset, round_before_weight=r) for r in (True, False)
        )
        if y.dtype != dtype or not torch.allclose(y, last, rtol=2**-5, atol=2**-5):
            raise Decline(f"it is not an RMSNorm in {dtype}")
    rounds = bool((y == first).sum() > (y == last).sum())
    try:
        keeps_dtype = theirs(x, weight(torch.float32)).dtype == x.dtype
    except Decline:
        keeps_dtype = False
    return Variant(eps, offset, rounds, keeps_dtype)
