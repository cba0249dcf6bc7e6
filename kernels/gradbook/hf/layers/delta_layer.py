"""Gated DeltaNet layers, as in Qwen3.5, Qwen3-Next and OLMo's hybrid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core.hub import has_foreign_forward
from gradbook.hf.core.subclass import override_of, stock_class
from gradbook.hf.layers.delta_probe import probe_delta_layer
from gradbook.hf.layers.mixer import Boundaries, FusedMixer
from gradbook.hf.layers.mixer_functions import calls_rule
from gradbook.hf.layers.mixer_probe import convolution_of
from gradbook.hf.layers.norm import FusedNorm, weight_of
from gradbook.ops.mixers.delta_layer import Filter, Norm, delta_layer, gates, without_norm
from gradbook.plain import has_hooks, is_plain


class FusedDeltaLayer(FusedMixer):
    """Takes the layer's gated norm in too. A norm that is not fused, or is hooked or wrapped, is called."""

    kind = "delta_rule"
    needs = ("seq_idx", "cu_seq_lens_q")

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.wiring, self.keywords = probe_delta_layer(module, self.facts)
        self.inputs = (*self.wiring.wide, *self.wiring.narrow)
        self.out = self.wiring.out

    @staticmethod
    def is_candidate(module: nn.Module) -> bool:
        """Whether `module` has a convolution, and its forward calls a delta rule."""
        return convolution_of(module) is not None and calls_rule(stock_class(module).forward)

    def mix(self, module: Any, projected: Sequence[Tensor], boundaries: Boundaries) -> Tensor:
        wiring = self.wiring
        wide, narrow = projected[: len(wiring.wide)], projected[len(wiring.wide) :]
        log_rate, dt_bias = getattr(module, wiring.log_rate), getattr(module, wiring.dt_bias)
        g, beta = gates(narrow, log_rate, dt_bias, wiring.heads, wiring.largest_step)
        child = module._modules[self.conv]
        conv = Filter(child.weight.squeeze(1), child.bias, wiring.activation, boundaries.conv)
        if not torch.compiler.is_compiling():
            self.record.calls["conv"] += 1
        child = module._modules[wiring.norm]
        override = self._taken_in(child)
        if override is None or override.gating is None:
            o, z = without_norm(wide, g, beta, wiring.heads, conv, boundaries.rule)
            return child(o, z).reshape(*g.shape[:2], wiring.heads.channels()[2])
        override.count(child)
        norm = Norm(weight_of(child), override.gating.eps, override.gating.activation)
        return delta_layer(wide, g, beta, wiring.heads, conv, norm, boundaries.rule)

    def _taken_in(self, child: nn.Module) -> FusedNorm | None:
        """The norm's override, if a call of the norm would be `gated_rms_norm` and nothing else."""
        override = override_of(child)
        if type(override) is not FusedNorm or override.gating is None or not override.gating.is_one_op:
            return None
        is_subclassed = type(child).forward is not getattr(type(child), "_gradbook_method", None)
        if is_subclassed or has_hooks(child) or has_foreign_forward(child):
            return None
        weight = weight_of(child)
        fits = is_plain(weight) and weight.shape == (self.wiring.heads.value_dim,)
        return override if fits and override.plan(child) is None else None

    def describe(self, module: nn.Module) -> str:
        return "causal_conv1d and gated_delta_rule, where there is no cache"
