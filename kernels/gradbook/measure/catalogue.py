"""Every public op, and the patch's own nodes. An entry brings contract tests and a `gradbook verify` row.

With a `Benchmark`, it also brings its `gradbook bench` rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import gradbook as gb
from gradbook.measure import accuracy, eager, hybrid, mixtures
from gradbook.measure import attention as attention_baselines
from gradbook.measure import delta_rule as delta_baselines
from gradbook.measure.inputs import Size
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Adapter, Projection
from gradbook.ops.linear.projection import projection as our_projection
from gradbook_reference import (
    attention,
    causal_conv1d,
    cross_entropy,
    delta_rule,
    divergence,
    fp8_linear,
    gated_rms_norm,
    glu,
    linear_cross_entropy,
    logsumexp,
    lora_linear,
    projection,
    rms_norm,
    rms_norm_rope,
    rope,
    soft_targets,
    sparse,
    tiled_mlp,
    token_stats,
)
from gradbook_reference.projection import Layer

Function = Callable[..., Any]
Arguments = tuple[list[Layer], Tensor, Tensor | None, glu.Unit | None]  # of `projection.definition`


_HEAD = ("x", "weight", "target")


class Benchmark(NamedTuple):
    """How an op is timed.

    Attributes:
        passes: How often forward and backward together must move `tokens × width` elements to or from HBM.
            It sets the floor. An op that is bound by its matmuls has None, and gets no floor.
        upstream: The kind of each output's gradient, or "loss" for a scalar.
        shapes: `(tokens, width)`, or `(tokens, hidden, intermediate or vocab)`.
        scale: The standard deviation of the first input.
    """

    passes: int | None
    upstream: tuple[str, ...]
    shapes: Sequence[tuple[int, ...]]
    suite: str = "layers"
    scale: float = 1.0


class Op(NamedTuple):
    """An op, or a variant of one if its name is "op: variant". Its three functions take the same tensors.

    Attributes:
        inputs: The kind of each tensor, from `inputs.shapes`.
        definition: The formula, for autograd to differentiate in float64.
        eager: The baseline: the code that the op replaces in a model.
        is_loss: Its outputs are float32, or float64 for float64 inputs.
        has_matmuls: It follows autocast, and rounds the operands of matmuls as well as its results.
        path: For the plain loss, the path whose three error limits apply.
        potential: A penalty whose gradient the op adds, though the loss does not include its value.
        make: Inputs for `gradbook verify`, in place of random ones.
        unforced: `ours`, without insisting on the fast path or on precompute. Those do not take float16.
        is_fp8: It rounds its operands to FP8, so it has steps, an error of some percent, and casts to hold.
        is_for_long: It saves memory only on a long sequence.
    """

    name: str
    inputs: tuple[str, ...]
    ours: Function
    definition: Function
    eager: Function
    bench: Benchmark | None = None
    is_loss: bool = False
    has_matmuls: bool = False
    path: str | None = None
    potential: Function | None = None
    make: Callable[[Size], list[Tensor]] | None = None
    unforced: Function | None = None
    is_for_long: bool = False
    is_fp8: bool = False

    @property
    def function_name(self) -> str:
        """The name without the variant."""
        return self.name.partition(":")[0]


def with_options(loss: Function, tensors: Sequence[str], **options: Any) -> Function:
    """`loss` as a function of tensors alone. Those after the target become the keywords `tensors`."""

    def call(hidden: Tensor, weight: Tensor, target: Tensor, *others: Tensor) -> Tensor:
        return loss(hidden, weight, target, **dict(zip(tensors, others, strict=True)), **options)

    return call


def _loss(name: str, *tensors: str, ours: dict[str, str] | None = None, **options: Any) -> Op:
    """`tensors` names the options that are tensors, and `ours` are keywords for gradbook alone."""
    fused, ours = partial(with_options, gb.linear_cross_entropy, tensors, **options), ours or {}
    return Op(
        f"linear_cross_entropy: {name}",
        (*_HEAD, *tensors),
        fused(**ours),
        with_options(linear_cross_entropy.definition, tensors, **options),
        with_options(eager.linear_cross_entropy, tensors, **options),
        is_loss=True,
        has_matmuls=True,
        unforced=fused(**{key: "auto" if x in ("fast", "precompute") else x for key, x in ours.items()}),
    )


def _plain_loss(name: str, path: str, schedule: str) -> Op:
    return _loss(name, ours={"path": path, "schedule": schedule})._replace(path=path)


def _confident(s: Size) -> list[Tensor]:
    rows = accuracy.confident(s.tokens, s.hidden, s.vocab, device=torch.get_default_device())
    return [rows.hidden.float().requires_grad_(), rows.weight.float().requires_grad_(), rows.target]


def _l2warp(strength: float) -> Op:
    def potential(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return strength / 2 * (hidden @ weight.T).amax(-1).square().mean()

    return _loss("l2warp", l2warp=strength)._replace(potential=potential)


def _all_stats(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    return _differentiable(token_stats.definition(hidden @ weight.T, target))


def _our_stats(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    return _differentiable(gb.linear_token_stats(hidden, weight, target))


def _differentiable(stats: gb.TokenStats) -> tuple[Tensor, ...]:
    return stats.logprob, stats.logsumexp, stats.entropy, stats.mean_logit, stats.max_logit


def _causal_mean(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    total, count = gb.causal_lm_loss(hidden[None], weight, labels[None])
    return total / count


def _shifted(loss: Function) -> Function:
    return lambda hidden, weight, labels: loss(hidden[:-1], weight, labels[1:])


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return rms_norm.definition(x, weight, residual=residual), x + residual


def _projected(function: Function) -> Function:
    return lambda gate, up, weight: F.linear(function(gate, up), weight)


def _layers() -> list[Op]:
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


def _around_the_delta_rule() -> list[Op]:
    # The convolution moves x and y, then x, dy and dx. The gate is read in both passes, and has a gradient.
    conv = Benchmark(5, ("channels",), [(16384, 8192)])
    norm = Benchmark(8, ("x",), [(16384 * 32, 128)])
    return [
        Op(
            "causal_conv1d",
            ("channels", "filter"),
            partial(gb.causal_conv1d, activation="silu"),
            partial(causal_conv1d.definition, activation="silu"),
            hybrid.eager_causal_conv1d,
            conv,
        ),
        Op(
            "causal_conv1d: packed",
            ("channels", "filter", "gain"),
            hybrid.packed(gb.causal_conv1d),
            hybrid.packed(causal_conv1d.definition),
            hybrid.packed(hybrid.eager_packed_conv1d),
        ),
        Op(
            "gated_rms_norm",
            ("x", "x", "gain"),
            gb.gated_rms_norm,
            gated_rms_norm.definition,
            hybrid.eager_gated_rms_norm,
            norm,
        ),
        Op(
            "gated_delta_layer",
            ("qkv", "queries", "log_decays", "steps", "qkv_filter", "head_gain"),
            hybrid.our_layer,
            hybrid.layer_definition,
            hybrid.eager_layer,
            has_matmuls=True,
        ),
    ]


def _attention() -> list[Op]:
    qkv = "queries", "keys", "keys"
    ours, definition, plain = gb.attention, attention.definition, attention_baselines.eager
    full = attention_baselines.with_every_option
    return [
        Op("attention", qkv, ours, definition, plain, has_matmuls=True),
        Op("attention: packed", (*qkv, "sinks"), full(ours), full(definition), full(plain), has_matmuls=True),
    ]


def _delta_rule() -> list[Op]:
    inputs = "keys", "keys", "queries", "log_decays", "steps"
    rules = gb.gated_delta_rule, delta_rule.definition, delta_baselines.eager
    ours, definition, plain = (partial(rule, normalize_qk=True) for rule in rules)
    packed = delta_baselines.packed
    return [
        Op("gated_delta_rule", inputs, ours, definition, plain, has_matmuls=True),
        Op(
            "gated_delta_rule: packed",
            inputs,
            packed(ours),
            packed(definition),
            packed(plain),
            has_matmuls=True,
        ),
    ]


def _projections() -> list[Op]:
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


def _losses() -> list[Op]:
    loss, fast = partial(Op, is_loss=True), {"path": "fast"}
    head = partial(loss, has_matmuls=True)
    # The logits are read twice, and their gradient is written.
    rows = Benchmark(3, ("per_token",), [(8192, 128256)], suite="rows")
    return [
        loss(
            "cross_entropy",
            ("logits", "target"),
            gb.cross_entropy,
            cross_entropy.definition,
            eager.cross_entropy,
            rows._replace(upstream=("loss",), scale=3),
        ),
        loss("logsumexp", ("logits",), gb.logsumexp, logsumexp.definition, eager.logsumexp, rows),
        _plain_loss("fast path", "fast", "precompute"),
        _plain_loss("general path", "general", "precompute"),
        _plain_loss("recompute, fast", "fast", "recompute"),
        _plain_loss("recompute, general", "general", "recompute"),
        _plain_loss("confident rows, fast", "fast", "precompute")._replace(make=_confident),
        _loss("bias, scale, softcap", "bias", ours=fast, logit_scale=0.7, softcap=5.0),
        _loss("z-loss, token weights", "token_weights", ours=fast, z_loss=0.05),
        _loss("smoothing, class weights", "class_weights", label_smoothing=0.1),
        _loss("excluded class", excluded_class=0),
        _l2warp(0.02),
        head(
            "linear_logprobs", _HEAD, gb.linear_logprobs, lambda *x: _all_stats(*x)[0], eager.linear_logprobs
        ),
        head("linear_token_stats", _HEAD, _our_stats, _all_stats, _all_stats),
        head(
            "causal_lm_loss",
            _HEAD,
            _causal_mean,
            _shifted(linear_cross_entropy.definition),
            _shifted(eager.linear_cross_entropy),
        ),
    ]


def _divergence(name: str, **options: Any) -> Op:
    def masked(loss: Function) -> Function:
        return lambda *tensors: loss(*tensors[:4], mask=tensors[4] != -100, **options)

    ours, formula, plain = map(masked, (gb.linear_divergence, divergence.definition, eager.linear_divergence))
    inputs = ("x", "weight", "teacher_x", "teacher_weight", "target")
    return Op(f"linear_divergence: {name}", inputs, ours, formula, plain, is_loss=True, has_matmuls=True)


def _distillation() -> list[Op]:
    head = partial(Op, is_loss=True, has_matmuls=True)
    return [
        _divergence("forward KL"),
        _divergence("reverse KL", beta=1.0),
        _divergence("JSD, per token", beta=0.3, reduction="none"),
        head(
            "linear_soft_cross_entropy",
            ("x", "weight", "ids", "probs"),
            gb.linear_soft_cross_entropy,
            sparse.definition,
            eager.linear_soft_cross_entropy,
        ),
        head(
            "linear_logprobs: K ids",
            ("x", "weight", "ids"),
            gb.linear_logprobs,
            sparse.logprobs_definition,
            eager.linear_logprobs_at,
        ),
        Op(
            "cross_entropy: probabilities",
            ("logits", "soft_target"),
            gb.cross_entropy,
            soft_targets.definition,
            eager.cross_entropy,
            is_loss=True,
        ),
    ]


def ops() -> list[Op]:
    """Every entry."""
    return [
        *_layers(),
        *_projections(),
        *_losses(),
        *_distillation(),
        *_attention(),
        *_delta_rule(),
        *_around_the_delta_rule(),
    ]
