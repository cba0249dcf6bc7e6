"""A layer is described once, and again only when it has changed."""

import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import gradbook.hf
from gradbook.hf.core import override
from gradbook.hf.linear import describe
from padded import pair, with_lora
from tiny_models import assert_same, step, tiny


def adapted():
    model, stock, patch = pair(with_lora(tiny("qwen3", num_hidden_layers=1)), strict=True)
    step(model)
    return model, stock, patch


def layer(model):
    return model.get_decoder().layers[0]


def test_an_unchanged_layer_is_not_described_again():
    model, _, patch = adapted()
    with mock.patch.object(describe, "describe_lora", side_effect=AssertionError):
        step(model)
    assert patch.calls["adapter"] == 14


def with_an_equal_weight(projection):
    weight = projection.lora_B["default"].weight
    projection.lora_B["default"].weight = nn.Parameter(weight.detach().clone())


CHANGES = {
    "scale": lambda projection: projection.scaling.update(default=7.0),
    "an equal weight": with_an_equal_weight,
    "merged": lambda projection: projection.merge(),
    "disabled": lambda projection: projection.enable_adapters(False),
    "dropout": lambda projection: projection.lora_dropout.update({"default": nn.Dropout(1.0)}),
    "bias": lambda p: setattr(p.base_layer, "bias", nn.Parameter(torch.ones_like(p.base_layer.weight[:, 0]))),
}


@pytest.mark.parametrize("name", ["self_attn.k_proj", "self_attn.o_proj", "mlp.down_proj"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_a_hook_makes_in_the_middle_of_a_step_is_seen(change, name):
    model, stock, _ = adapted()
    for each in model, stock:
        layer(each).register_forward_pre_hook(lambda module, _: CHANGES[change](module.get_submodule(name)))
    assert_same(step(model), step(stock))


def test_a_layer_that_keeps_changing_seldom_gets_a_new_guard():
    model, _, _ = adapted()
    with mock.patch.object(override, "Guard", wraps=override.Guard) as guard:
        for scale in range(32):
            layer(model).mlp.up_proj.scaling["default"] = scale / 7
            step(model)
    assert guard.call_count == 2


def test_a_weight_that_to_replaces_is_freed():
    model = tiny("llama")
    gradbook.hf.patch(model)
    step(model)
    weight = weakref.ref(layer(model).mlp.up_proj.weight)
    model.to("meta")
    assert weight() is None
