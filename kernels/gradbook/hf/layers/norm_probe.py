"""Finds whether a layer computes RMSNorm, and in which variant."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.facts import Facts

_OTHER = "it is not an RMSNorm"


class Variant(NamedTuple):
    eps: float
    weight_offset: float
    round_before_weight: bool
    keeps_dtype: bool  # the output has the dtype of x, as the op's has, even if the weight is wider


class _Layer:
    """The layer's own code, with a weight that the probe chooses."""

    def __init__(self, module: nn.Module, facts: Facts) -> None:
        weight = getattr(module, "weight", None)
        if weight is not None and (weight.dim() != 1 or len(weight) == 0):
            raise Decline(f"its weight has shape {list(weight.shape)}")
        self.weighted = weight is not None
        self.width = (
            len(weight) if weight is not None else (getattr(module, "normalized_shape", None) or [48])[-1]
        )
        self._given: dict[str, Tensor | None] = {}
        self.spy = facts.spy(module, self._given)

    def __call__(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if self.weighted:
            self._given["weight"] = weight
        y = probe.run(self.spy.forward, x)
        if not isinstance(y, Tensor) or y.shape != x.shape:
            raise Decline(_OTHER)
        return y

    def weight(self, dtype: torch.dtype) -> Tensor | None:
        return probe.sample(self.width, dtype=dtype) if self.weighted else None


def probe_norm(module: nn.Module, facts: Facts) -> Variant:
    """The variant that `module` computes, or else `Decline`."""
    is_pytorchs = type(module).forward.__module__.startswith("torch.")
    if isinstance(module, nn.LayerNorm | nn.GroupNorm) and is_pytorchs:
        raise Decline(_OTHER)
    if probe.required_arguments(module) != 1:
        raise Decline("it takes more than one input")
    if "parametrizations" in module._modules:  # each read computes it, and may draw random numbers
        raise Decline("its weight is parametrised")
    layer = _Layer(module, facts)
    eps, offset = _eps_and_offset(layer, facts)
    for training, rows in (True, (2, 6)), (False, (1, 4, 3)), (True, (12,)):
        layer.spy.training = training
        x = probe.sample(*rows, layer.width, decades=(-6, 6))
        weight = layer.weight(torch.float32)
        ours = gb.rms_norm(x, weight, eps, weight_offset=offset)
        if not probe.agree([layer(x, weight)], [ours], [x] if weight is None else [x, weight]):
            raise Decline(_OTHER)
    _rounds_before_weight(
        layer, eps, offset, torch.float16
    )  # for its check, since code may branch on the dtype
    return Variant(
        eps, offset, _rounds_before_weight(layer, eps, offset, torch.bfloat16), _keeps_dtype(layer)
    )


def _eps_and_offset(layer: _Layer, facts: Facts) -> tuple[float, float]:
    """A constant row of size c gives c / sqrt(c² + eps) times the gain, which shows eps when c is tiny."""
    ones = torch.ones(1, 1, layer.width, dtype=torch.float32)
    gain, tiny = (layer(c * ones, ones[0, 0]).flatten()[0].item() for c in (1e6, 1e-12))
    if not (gain > 0 and tiny > 0):
        raise Decline(_OTHER)
    measured = float(f"{max((1e-12 * gain / tiny) ** 2 - 1e-24, 0):.5e}")
    stored = [x for _, x in facts.values if type(x) is float and abs(x - measured) <= 1e-5 * measured]
    return stored[0] if stored else measured, float(gain > 1.5 and layer.weighted)


def _rounds_before_weight(layer: _Layer, eps: float, offset: float, dtype: torch.dtype) -> bool:
    """Where a norm rounds shows only in 16 bits."""
    x = probe.sample(1, 1024 // layer.width + 4, layer.width, dtype=dtype, decades=(-3, 1))
    weight = layer.weight(dtype)
    y = layer(x, weight)
    before = gb.rms_norm(x, weight, eps, weight_offset=offset, round_before_weight=True)
    after = gb.rms_norm(x, weight, eps, weight_offset=offset, round_before_weight=False)
    if y.dtype != dtype or not torch.allclose(y, after, rtol=2**-5, atol=2**-5):
        raise Decline(f"{_OTHER} in {dtype}")
    return bool((y == before).sum() > (y == after).sum())


def _keeps_dtype(layer: _Layer) -> bool:
    x = probe.sample(1, 4, layer.width, dtype=torch.bfloat16)
    try:
        return layer(x, layer.weight(torch.float32)).dtype == x.dtype
    except Decline:
        return False
