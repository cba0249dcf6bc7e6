"""The entries of attention, the delta rule and the layer around it."""

from functools import partial

import gradbook as gb
from gradbook.measure import attention as attention_baselines
from gradbook.measure import delta_rule as delta_baselines
from gradbook.measure import hybrid
from gradbook.measure.catalogue.entry import Benchmark, Op
from gradbook_reference import (
    attention,
    causal_conv1d,
    delta_rule,
    gated_rms_norm,
)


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


def mixer_ops() -> list[Op]:
    return [*_attention(), *_delta_rule(), *_around_the_delta_rule()]
