"""LFM2's short convolution: one third of a projection gates the convolution of the other two's product."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import is_named
from gradbook.hf.layers.mixer import Boundaries, FusedMixer
from gradbook.hf.layers.mixer_probe import Layer, Trial, convolution_of
from gradbook.hf.linear.describe import projections_of
from gradbook.ops.mixers.delta_layer import Filter, convolve_rows

_OTHER = "it is not a gated short convolution"


def _short_conv(projected: Tensor, conv: Filter) -> Tensor:
    before, after, x = projected.chunk(3, -1)
    return after * convolve_rows(before * x, *conv)


class FusedShortConv(FusedMixer):
    kind = "conv"
    needs = ("seq_idx",)

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        layer = Layer(module, self.facts, {})
        trial = layer.run()
        self.inputs = tuple(trial.projected)
        self.out = trial.out
        self.activation = trial.activation()
        if trial.projected[self.inputs[0]].shape[-1] != 3 * len(trial.weight):
            raise Decline(_OTHER)

        def ours(trial: Trial) -> Tensor:
            conv = Filter(trial.weight.squeeze(1), trial.bias, self.activation, None)
            return _short_conv(trial.projected[self.inputs[0]], conv)

        layer.check(ours, trial, _OTHER)
        self.keywords = trial.keywords()

    @staticmethod
    def is_candidate(module: nn.Module) -> bool:
        """Whether `module` is a convolution and two projections, and nothing else."""
        has_three = len(module._modules) == 3 and not module._parameters and len(projections_of(module)) == 2
        return has_three and convolution_of(module) is not None and probe.required_arguments(module) == 1

    @staticmethod
    def is_expected(module: nn.Module) -> bool:
        return is_named(module, "conv")

    def mix(self, module: Any, projected: Sequence[Tensor], boundaries: Boundaries) -> Tensor:
        child = module._modules[self.conv]
        conv = Filter(child.weight.squeeze(1), child.bias, self.activation, boundaries.conv)
        return _short_conv(projected[0], conv)

    def describe(self, module: nn.Module) -> str:
        return "causal_conv1d, where there is no cache"
