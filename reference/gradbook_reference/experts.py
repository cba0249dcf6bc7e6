"""A mixture of experts: y = Σₖ scores[k] · MLP_ids[k](x).

Down is linear, so the score goes in before it. The score's gradient is then a dot product over the narrow
width, and backward needs no expert's output: only x, the routes, and z, which is gate and up.

`forward` and `backward` are written once, over three modules of steps. `steps` holds those of this package,
or their Triton twins.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook_reference import glu, grouped, protocols, routing, scored_glu
from gradbook_reference.four_bit import FourBitStack, dequantise_stack
from gradbook_reference.glu import SWIGLU, Unit
from gradbook_reference.grouped import Extras, Rows
from gradbook_reference.pieces import as_rows, has_values
from gradbook_reference.precision import compute_dtype
from gradbook_reference.routing import Routes

Weight = Tensor | FourBitStack


class Layer(NamedTuple):
    """For expert e: `x @ weight[e].T + bias[e] + scale * x @ a[e].T @ b[e].T`."""

    weight: Weight  # [E, out, in]
    bias: Tensor | None = None  # [E, out]
    a: Tensor | None = None  # [E, rank, in]
    b: Tensor | None = None  # [E, out, rank]
    scale: float = 1.0


class Gradients(NamedTuple):
    """A layer's gradients, laid out as its tensors are. One that is not needed is None."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None


class LayerNeeds(NamedTuple):
    weight: bool = False
    bias: bool = False
    a: bool = False
    b: bool = False


class Needs(NamedTuple):
    """Which gradients backward computes."""

    x: bool
    scores: bool
    gate_up: LayerNeeds
    down: LayerNeeds


class Kept(NamedTuple):
    """What backward needs, beside the inputs and the routes."""

    z: Tensor  # [rows, 2 * width]
    gate_up_thin: Tensor | None  # [rows, rank]: the adapter's scale * x @ a.T
    down_thin: Tensor | None  # backward computes it again if it is missing


class Steps(NamedTuple):
    routing: protocols.Routing
    grouped: protocols.Grouped
    scored_glu: protocols.ScoredGLU


REFERENCE = Steps(routing, grouped, scored_glu)


def definition(
    x: Tensor, ids: Tensor, scores: Tensor, gate_up: Layer | Weight, down: Layer | Weight,
    unit: Unit = SWIGLU, interleaved: bool = False,
) -> Tensor:  # fmt: skip
    """y, for autograd to differentiate: one expert at a time, with the score last."""
    gate_up, down = (layer if isinstance(layer, Layer) else Layer(layer) for layer in (gate_up, down))
    tokens, ids, scores = as_rows(x), as_rows(ids), as_rows(scores)
    y = torch.zeros_like(tokens)
    count = down.weight.shape[0]
    for e in range(count):
        token, k = _slots_of(e, ids, count)
        gate, up = scored_glu.halves(_linear(tokens[token], gate_up, e), interleaved)
        h = glu.definition(gate, up, *unit)
        y = y.index_add(0, token, (scores[token, k, None] * _linear(h, down, e)).to(y.dtype))
    return y.reshape(x.shape)


def _slots_of(e: int, ids: Tensor, count: int) -> tuple[Tensor, ...]:
    """The tokens and choices that name expert e. The memory meter's ids have no values, and take turns."""
    if has_values(ids):
        return torch.where(ids == e)
    slots = torch.arange(ids.numel(), device=ids.device)[e::count]
    return slots // ids.shape[1], slots % ids.shape[1]


def _linear(x: Tensor, layer: Layer, e: int) -> Tensor:
    stack, bias, a, b, scale = layer
    if isinstance(stack, FourBitStack):
        weight = dequantise_stack(stack.select(slice(e, e + 1)), x.dtype)[0]
    else:
        weight = stack[e]
    y = F.linear(x, weight, None if bias is None else bias[e].to(x.dtype))
    if a is not None and b is not None:
        y = y + scale * F.linear(F.linear(x, a[e].to(x.dtype)), b[e].to(x.dtype))
    return y


def forward(
    x: Tensor, routes: Routes, gate_up: Layer, down: Layer, unit: Unit = SWIGLU, interleaved: bool = False,
    steps: Steps = REFERENCE,
) -> tuple[Tensor, Kept]:  # fmt: skip
    """y, in the shape and dtype of x."""
    kept = first_half(x, routes, gate_up, steps)
    y = x.new_empty(x.shape)
    thin = second_half(kept.z, routes, down, unit, interleaved, y, steps)
    return y, kept._replace(down_thin=thin)


def first_half(x: Tensor, routes: Routes, gate_up: Layer, steps: Steps) -> Kept:
    """Gate and up. Backward can do with these alone."""
    rows = Rows(as_rows(x), routes.tokens)
    thin = thin_output(rows, gate_up, routes, steps)
    z = steps.grouped.product(rows, gate_up.weight, routes, Extras(thin, gate_up.b, gate_up.bias))  # (eq: z)
    return Kept(z, thin, None)


def second_half(
    z: Tensor, routes: Routes, down: Layer, unit: Unit, interleaved: bool, y: Tensor, steps: Steps
) -> Tensor | None:
    """Fill y, and return down's `thin_output`. The score is in m, but must multiply down's bias too."""
    m = Rows(steps.scored_glu.forward(z, routes, unit, interleaved))  # (eq: scored)
    thin = thin_output(m, down, routes, steps)
    extras = Extras(thin, down.b, down.bias, routes.scores)  # (eq: down)
    rows = steps.grouped.product(m, down.weight, routes, extras)  # (eq: down, combine)
    steps.routing.combine(rows, routes, y)  # (eq: combine)
    return thin


def backward(
    dy: Tensor, x: Tensor, scores: Tensor, routes: Routes, kept: Kept, gate_up: Layer, down: Layer,
    unit: Unit, interleaved: bool, needs: Needs, steps: Steps = REFERENCE,
) -> tuple[Tensor | None, Tensor | None, Gradients, Gradients]:  # fmt: skip
    """The gradients of x, the scores and the two layers."""
    z, _, thin = kept
    x_rows, dy_rows = Rows(as_rows(x), routes.tokens), Rows(as_rows(dy), routes.tokens)
    needs_dz = needs.x or any(needs.gate_up)
    needs_thin = needs.down.b and thin is None
    needs_m = needs.down.weight or needs.down.a or needs_thin
    dx = dscores = dz = m = from_bias = None

    dthin = thin_gradient(dy_rows, down, routes, steps)
    if needs_dz or needs.scores:
        dm = input_gradient(dy_rows, dthin, down, routes, steps)  # (eq: dm)
        if needs.scores and down.bias is not None:
            bias, wide = down.bias[:, None], compute_dtype(z.dtype)
            from_bias = steps.grouped.product(dy_rows, bias, routes, dtype=wide)  # (eq: dscore-bias)
        dscores = scores.new_empty(scores.shape) if needs.scores else None
        dz = torch.empty_like(z) if needs_dz else None
        m = torch.empty_like(dm) if needs_m else None
        steps.scored_glu.backward(dm, z, routes, unit, interleaved, from_bias, dz, dscores, m)
        del dm
    elif needs_m:
        m = steps.scored_glu.forward(z, routes, unit, interleaved)
    if needs_thin and m is not None:
        thin = thin_output(Rows(m), down, routes, steps)
    inputs = LayerInputs(None if m is None else Rows(m), thin, routes.scores)
    ddown = layer_gradients(dy_rows, dthin, inputs, down, needs.down, routes, steps)
    del m, inputs
    if dz is None:
        return dx, dscores, Gradients(), ddown

    dthin = thin_gradient(Rows(dz), gate_up, routes, steps)
    inputs = LayerInputs(x_rows, kept.gate_up_thin, None)
    dgate_up = layer_gradients(Rows(dz), dthin, inputs, gate_up, needs.gate_up, routes, steps)
    if needs.x:
        dx = x.new_empty(x.shape)
        rows = input_gradient(Rows(dz), dthin, gate_up, routes, steps)  # (eq: dx)
        steps.routing.combine(rows, routes, dx)  # (eq: dx)
    return dx, dscores, dgate_up, ddown


def thin_output(x: Rows, layer: Layer, routes: Routes, steps: Steps) -> Tensor | None:
    """`scale * x @ a[e].T`, if there is an adapter. The wide product multiplies it by b."""
    if layer.a is None:
        return None
    return steps.grouped.product(x, layer.a, routes, scale=layer.scale)


def thin_gradient(dy: Rows, layer: Layer, routes: Routes, steps: Steps) -> Tensor | None:
    """The gradient of `x @ a.T`, if there is an adapter."""
    if layer.b is None:
        return None
    return steps.grouped.product(dy, layer.b, routes, transposed=True, scale=layer.scale)


def input_gradient(dy: Rows, dthin: Tensor | None, layer: Layer, routes: Routes, steps: Steps) -> Tensor:
    """`dy @ weight[e] + dthin @ a[e]`, for each row."""
    extras = Extras(dthin, None if layer.a is None else layer.a.mT)
    return steps.grouped.product(dy, layer.weight, routes, extras, transposed=True)


class LayerInputs(NamedTuple):
    """What a layer's tensors multiply."""

    x: Rows | None  # the weight and a
    thin: Tensor | None  # b
    bias_scale: Tensor | None  # the bias. None means 1.


def layer_gradients(
    dy: Rows, dthin: Tensor | None, inputs: LayerInputs, layer: Layer, needs: LayerNeeds, routes: Routes,
    steps: Steps,
) -> Gradients:  # fmt: skip
    """Each is a sum over an expert's rows, of an output's gradient times an input."""
    x, thin, bias_scale = inputs
    dweight = dbias = da = db = None
    if needs.weight and x is not None and isinstance(layer.weight, Tensor):
        dweight = steps.grouped.weight_gradient(dy, x, routes, layer.weight)
    if needs.a and x is not None and dthin is not None and layer.a is not None:
        da = steps.grouped.weight_gradient(Rows(dthin), x, routes, layer.a)
    if needs.b and thin is not None and layer.b is not None:
        db = steps.grouped.weight_gradient(dy, Rows(thin), routes, layer.b)
    if needs.bias and layer.bias is not None:  # a bias is a weight with one input
        column = torch.ones_like(routes.scores) if bias_scale is None else bias_scale
        column = column.to(dy.values.dtype)[:, None]
        dbias = steps.grouped.weight_gradient(dy, Rows(column), routes, layer.bias[..., None])[..., 0]
    return Gradients(dweight, dbias, da, db)
