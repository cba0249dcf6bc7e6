"""The entries of norms, RoPE, gated units, experts and linear layers."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import gradbook as gb
from gradbook.measure import eager, mixtures
from gradbook.measure.catalogue.entry import Benchmark, Function, Op
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Adapter, Projection
from gradbook.ops.linear.projection import projection as our_projection
from gradbook_reference import (
    fp8_linear,
    glu,
    lora_linear,
    projection,
    rms_norm,
    rms_norm_rope,
    rope,
    tiled_mlp,
)
from gradbook_reference.projection import Layer

Arguments = tuple[list[Layer], Tensor, Tensor | None, glu.Unit | None]  # of `projection.definition`


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return rms_norm.definition(x, weight, residual=residual), x + residual


def _projected(function: Function) -> Function:
    return lambda gate, up, weight: F.linear(function(gate, up), weight)


def layer_ops() -> list[Op]:
    def unit(activation: str) -> Function:
        return partial(glu.definition, activation=activation)

    # Forward moves x and y, and backward x, dy and dx.
    norm = Benchmark(5, ("x",), [(16384, 4096), (65536, 896), (524288, 128), (8192, 16384)])
    # Forward moves two inputs and two outputs. Backward moves the sum, two upstream gradients and one dx.
    add_norm = Benchmark(8, ("x", "x"), [(16384, 4096)])
    rotary = Benchmark(4, ("q", "k"), [(16384, (32 + 8) * 128)])
    # Forward reads two tensors and writes one. Backward reads three and writes two.
    gated = Benchmark(8, ("up",), [(16384, 14336)])
    return [
        Op("rms_norm", ("x", "gain"), gb.rms_norm, rms_norm.definition, eager.rms_norm, norm),
        Op("add_rms_norm", ("x", "x", "gain"), gb.add_rms_norm, _add_norm, eager.add_rms_norm, add_norm),
        Op("rope", ("q", "k", "table", "table"), gb.rope, rope.definition, eager.rope, rotary),
        Op(
            "rms_norm_rope",
            ("q", "k", "head_gain", "head_gain", "table", "table"),
            gb.rms_norm_rope,
            partial(rms_norm_rope.definition, v=rms_norm_rope.Variant()),
            eager.rms_norm_rope,
            rotary._replace(passes=5),
        ),
        Op("swiglu", ("gate", "up"), gb.swiglu, unit("swiglu"), eager.swiglu, gated),
        Op("geglu: tanh", ("gate", "up"), gb.geglu, unit("geglu"), eager.geglu, gated),
        Op(
            "geglu: exact",
            ("gate", "up"),
            partial(gb.geglu, approximate="none"),
            unit("geglu_exact"),
            partial(eager.geglu, approximate="none"),
        ),
        Op("situ_glu", ("packed",), gb.situ_glu, unit("situ_glu"), eager.situ_glu, gated),
        Op(
            "clamped_swiglu",
            ("gate", "up"),
            gb.clamped_swiglu,
            mixtures.clamped,
            mixtures.eager_clamped,
            gated,
        ),
        *[Op(*entry, has_matmuls=True) for entry in mixtures.ENTRIES],
        Op(
            "glu_linear",
            ("gate", "up", "down"),
            gb.glu_linear,
            _projected(unit("swiglu")),
            _projected(eager.swiglu),
            has_matmuls=True,
        ),
        Op(
            "tiled_mlp",
            ("x", "widening", "widening", "down"),
            gb.tiled_mlp,
            tiled_mlp.definition,
            eager.mlp,
            Benchmark(None, ("x",), [(32768, 4096, 14336)]),
            has_matmuls=True,
            is_for_long=True,
        ),
        Op(
            "lora_linear",
            ("x", "square", "lora_a", "lora_b"),
            partial(gb.lora_linear, scale=2.0),
            partial(lora_linear.definition, scale=2.0),
            eager.lora_linear,
            Benchmark(None, ("x",), [(16384, 4096)]),
            has_matmuls=True,
        ),
        Op(
            "fp8_linear",
            ("x", "square", "gain"),
            gb.fp8_linear,
            fp8_linear.definition,
            F.linear,
            has_matmuls=True,
            is_fp8=True,
        ),
    ]


def projection_ops() -> list[Op]:
    """The projection as the patch calls it."""

    def shared(x: Tensor, q: Tensor, a: Tensor, b: Tensor, k: Tensor, bias: Tensor) -> Arguments:
        return [Layer(q, None, a, b, 2.0), Layer(k, bias)], x, None, None

    def gated(gate: Tensor, up: Tensor, down: Tensor, a: Tensor, b: Tensor) -> Arguments:
        return [Layer(down, None, a, b, 2.0)], gate, up, glu.SWIGLU

    def described(layer: Layer) -> Projection:
        weight, bias, a, b, scale = layer
        return Projection(DENSE, weight, bias, () if a is None or b is None else (Adapter(a, b, scale),))

    def entry(name: str, inputs: tuple[str, ...], arrange: Callable[..., Arguments]) -> Op:
        def ours(*tensors: Tensor) -> tuple[Tensor, ...]:
            layers, x, up, unit = arrange(*tensors)
            return our_projection([described(layer) for layer in layers], x, up, unit)

        def definition(*tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(projection.definition(*arrange(*tensors)))

        def plain(*tensors: Tensor) -> tuple[Tensor, ...]:
            layers, x, up, _ = arrange(*tensors)
            return tuple(projection.definition(layers, x if up is None else eager.swiglu(x, up)))

        return Op(f"projection: {name}", inputs, ours, definition, plain, has_matmuls=True)

    return [
        entry("one input", ("x", "square", "lora_a", "lora_b", "square", "gain"), shared),
        entry("gated unit", ("gate", "up", "down", "lora_down", "lora_b"), gated),
    ]
