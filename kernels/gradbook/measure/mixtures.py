"""The catalogue's entries for `experts` and `clamped_swiglu`."""

from collections.abc import Callable

import torch
from torch import Tensor

import gradbook as gb
from gradbook_reference import experts, glu
from gradbook_reference.experts import Layer
from gradbook_reference.four_bit import FourBitStack

Function = Callable[..., Tensor]

_INPUTS = ("x", "expert_ids", "scores", "gate_up_stack", "down_stack")
_CODES = ("gate_up_codes", "gate_up_scales", "down_codes", "down_exponents")
_EXTRAS = (
    "gate_up_biases",
    "gate_up_a_stack",
    "lora_b_as_in_peft",
    "down_biases",
    "down_a_stack",
    "down_b_stack",
)


def clamped(gate: Tensor, up: Tensor) -> Tensor:
    return glu.definition(gate, up, *glu.clamped())


def eager_clamped(gate: Tensor, up: Tensor) -> Tensor:
    """As a model computes it, rounding after each step."""
    gate = gate.clamp(max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1)


def _adapted(
    x: Tensor, ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, *extras: Tensor
) -> Tensor:
    gate_up_bias, gate_up_a, gate_up_b, down_bias, down_a, down_b = extras
    gate_up_b = gate_up_b.permute(2, 0, 1)
    return gb.experts(
        x, ids, scores, gate_up, down, gate_up_bias=gate_up_bias, down_bias=down_bias, interleaved=True,
        activation="geglu", gate_up_lora=(gate_up_a, gate_up_b), down_lora=(down_a, down_b), lora_scale=0.5,
    )  # fmt: skip


def _adapted_definition(
    x: Tensor, ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, *extras: Tensor
) -> Tensor:
    gate_up_bias, gate_up_a, gate_up_b, down_bias, down_a, down_b = extras
    gate_up_b = gate_up_b.permute(2, 0, 1)
    first = Layer(gate_up, gate_up_bias, gate_up_a, gate_up_b, 0.5)
    second = Layer(down, down_bias, down_a, down_b, 0.5)
    return experts.definition(x, ids, scores, first, second, glu.Unit("geglu"), interleaved=True)


def _four_bit(function: Function) -> Function:
    def call(x: Tensor, ids: Tensor, scores: Tensor, *codes: Tensor) -> Tensor:
        gate_up, gate_up_scales, down, down_scales = codes
        stacks = FourBitStack(gate_up, gate_up_scales, "nf4"), FourBitStack(down, down_scales, "mxfp4")
        return function(x, ids, scores, *stacks)

    return call


# Name, inputs, ours, definition and baseline. In a model's dtype, the definition is a model's own loop.
ENTRIES: list[tuple[str, tuple[str, ...], Function, Function, Function]] = [
    ("experts: plain", _INPUTS, gb.experts, experts.definition, experts.definition),
    ("experts: biases, LoRA", (*_INPUTS, *_EXTRAS), _adapted, _adapted_definition, _adapted_definition),
    (
        "experts: NF4, MXFP4",
        (*_INPUTS[:3], *_CODES),
        _four_bit(gb.experts),
        _four_bit(experts.definition),
        _four_bit(experts.definition),
    ),
]
