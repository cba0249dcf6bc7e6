"""Joins the mixture's forward and backward to autograd and to the compiler."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.ops.core.autocast import AutocastOff
from gradbook.ops.core.binding import Flags, Op, Tensors, as_stored, is_tracing, top_hooks
from gradbook_reference import experts
from gradbook_reference.experts import Kept, Layer, LayerNeeds, Needs, Steps
from gradbook_reference.four_bit import FourBitStack
from gradbook_reference.glu import Unit
from gradbook_reference.pieces import as_rows, has_values
from gradbook_reference.routing import Routes, empty_routes


class Settings(NamedTuple):
    fused: bool
    halfway: bool  # forward stops after gate and up, and leaves y unwritten
    unit: Unit
    interleaved: bool
    gate_up_kind: str | None  # of a 4-bit stack
    gate_up_lora_scale: float
    down_kind: str | None
    down_lora_scale: float


class Inputs(NamedTuple):
    x: Tensor
    scores: Tensor
    gate_up: Tensor
    gate_up_bias: Tensor | None
    gate_up_a: Tensor | None
    gate_up_b: Tensor | None
    down: Tensor
    down_bias: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None
    gate_up_scales: Tensor | None
    down_scales: Tensor | None
    ids: Tensor | None  # backward has the routes instead


class Outputs(NamedTuple):
    y: Tensor
    kept: Kept
    routes: Routes


class Saved(NamedTuple):
    inputs: Inputs
    kept: Kept
    routes: Routes


def run(
    fused: bool, x: Tensor, ids: Tensor, scores: Tensor, gate_up: Layer, down: Layer, unit: Unit,
    interleaved: bool,
) -> Tensor:  # fmt: skip
    """y, from checked arguments.

    A checkpoint's recomputation stops once its last tensor is saved, and a `Function` saves after its
    forward. So under saved-tensor hooks a call leaves autograd halfway, and a recomputation never reaches the
    unit or down.
    """
    gate_up_weight, gate_up_scales, gate_up_kind = _parts(gate_up.weight)
    down_weight, down_scales, down_kind = _parts(down.weight)
    halfway = not is_tracing() and top_hooks() is not None
    settings = Settings(fused, halfway, unit, interleaved, gate_up_kind, gate_up.scale, down_kind, down.scale)
    inputs = Inputs(
        x, scores, gate_up_weight, gate_up.bias, gate_up.a, gate_up.b, down_weight, down.bias, down.a, down.b,
        gate_up_scales, down_scales, ids,
    )  # fmt: skip
    if not halfway:
        return EXPERTS(settings, inputs).y
    inputs = Inputs(*as_stored(inputs))
    y, kept, routes = EXPERTS(settings, inputs)
    with torch.no_grad(), AutocastOff():
        experts.second_half(kept.z, routes, _layers(settings, inputs)[1], unit, interleaved, y, _steps(fused))
    return y


def _parts(weight: Tensor | FourBitStack) -> tuple[Tensor, Tensor | None, str | None]:
    return (weight, None, None) if isinstance(weight, Tensor) else (weight.packed, weight.scales, weight.kind)


def _whole(weight: Tensor, scales: Tensor | None, kind: str | None) -> Tensor | FourBitStack:
    return weight if scales is None or kind is None else FourBitStack(weight, scales, kind)


def _layers(s: Settings, t: Inputs) -> tuple[Layer, Layer]:
    gate_up = _whole(t.gate_up, t.gate_up_scales, s.gate_up_kind)
    down = _whole(t.down, t.down_scales, s.down_kind)
    return (
        Layer(gate_up, t.gate_up_bias, t.gate_up_a, t.gate_up_b, s.gate_up_lora_scale),
        Layer(down, t.down_bias, t.down_a, t.down_b, s.down_lora_scale),
    )


def _steps(fused: bool) -> Steps:
    code = implementation(fused)
    return Steps(code.routing, code.grouped, code.scored_glu)


def _check_ids(ids: Tensor, valid: Tensor, count: int) -> None:
    """On a GPU the check is a device-side assert."""
    needs = f"an expert from 0 to {count - 1}, or {count} for a slot that adds nothing"
    if ids.is_cuda:
        torch._assert_async(valid, f"gradbook: each id of experts must be {needs}")
    elif has_values(ids) and not valid.tolist():  # a recording of the ops would refuse `item`
        bad = ids[(ids < 0) | (ids > count)]
        raise ValueError(f"experts: ids holds {int(bad[0])}, but each id must be {needs}")


class _Experts(Op[Settings, Inputs, Outputs, Saved]):
    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        assert inputs.ids is not None
        steps, count = _steps(s.fused), inputs.down.shape[0]
        routes, valid = steps.routing.route(as_rows(inputs.ids), as_rows(inputs.scores), count)
        _check_ids(inputs.ids, valid, count)
        x, (gate_up, down) = inputs.x, _layers(s, inputs)
        with AutocastOff():
            if s.halfway:
                return Outputs(x.new_empty(x.shape), experts.first_half(x, routes, gate_up, steps), routes)
            return Outputs(*experts.forward(x, routes, gate_up, down, s.unit, s.interleaved, steps), routes)

    def save(self, inputs: Inputs, outputs: Outputs) -> Saved:
        return Saved(inputs._replace(ids=None), outputs.kept, outputs.routes)

    def backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        # A saved-tensor hook may have changed their strides.
        routes = Routes(*[x.contiguous() for x in saved.routes])
        kept = saved.kept._replace(z=saved.kept.z.contiguous())
        wanted = Needs(needs.x, needs.scores, LayerNeeds(*needs[2:6]), LayerNeeds(*needs[6:10]))
        with AutocastOff():
            dx, dscores, dgate_up, ddown = experts.backward(
                grad.y, saved.inputs.x, saved.inputs.scores, routes, kept, *_layers(s, saved.inputs), s.unit,
                s.interleaved, wanted, _steps(s.fused),
            )  # fmt: skip
        return dx, dscores, *dgate_up, *ddown

    def fake_forward(self, s: Any, inputs: Inputs) -> Outputs:
        x, rows = inputs.x, inputs.scores.numel()
        thin = [
            None if a is None else x.new_empty(rows, a.shape[1]) for a in (inputs.gate_up_a, inputs.down_a)
        ]
        kept = Kept(x.new_empty(rows, inputs.gate_up.shape[1]), *thin)
        routes = empty_routes(as_rows(inputs.scores), inputs.down.shape[0])
        return Outputs(x.new_empty(x.shape), kept, routes)

    def fake_backward(self, s: Any, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        x, scores, *stacks = saved.inputs[:10]
        gradients: list[Tensor | None] = [x.new_empty(x.shape), scores.new_empty(scores.shape)]
        gradients += [None if stack is None else torch.empty_like(stack) for stack in stacks]
        return [gradient if need else None for gradient, need in zip(gradients, needs, strict=False)]


EXPERTS = _Experts("experts", Settings, Inputs, Outputs, Saved)
