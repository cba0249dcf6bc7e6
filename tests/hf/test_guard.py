"""A layer is described once, and again only when it has changed."""

import copy
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

import gradbook.hf
from gradbook.hf.core import override
from gradbook.hf.linear import describe
from padded import DEVICE, pair, with_lora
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
        step(model.train())  # `Trainer` calls that at each step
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


def test_a_scale_that_becomes_a_tensor_of_the_same_value_is_trained():
    model, _, _ = pair(with_lora(tiny("llama")))
    step(model)
    scaling = layer(model).mlp.up_proj.scaling
    scaling["default"] = nn.Parameter(torch.tensor(scaling["default"], device=DEVICE))
    with pytest.warns(gradbook.hf.FusionLostWarning, match="its scale is a tensor"):
        step(model)
    assert scaling["default"].grad != 0


class OnTheClass:
    gain = 1.0


class InASlot:
    __slots__ = ("gain",)


class Gained(LlamaMLP):
    def forward(self, x):
        return super().forward(x) * self.settings.gain


@pytest.mark.parametrize("kind", [OnTheClass, InASlot])
def test_a_setting_that_is_in_no_dict_is_watched(kind, monkeypatch):
    model = tiny("llama")
    layer(model).mlp.__class__, layer(model).mlp.settings = Gained, kind()
    owner = kind if kind is OnTheClass else layer(model).mlp.settings
    owner.gain = 1.0
    gradbook.hf.patch(model)
    step(model)
    monkeypatch.setattr(owner, "gain", 2.0)
    with pytest.warns(gradbook.hf.FusionLostWarning, match="its settings.gain has changed"):
        step(model)


def test_a_lazy_layer_that_nothing_calls_is_no_obstacle():
    model, stock, _ = pair()
    layer(model).mlp.unused = nn.LazyLinear(3)
    assert_same(step(model), step(stock))


REPLACEMENTS = {
    "to": lambda model: model.to("meta"),
    "assign": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    "merge": lambda model: model.merge_and_unload(),
    "evaluation": lambda model: setattr(layer(model.eval()).mlp.up_proj.lora_A["default"], "weight", None),
}


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_weight_that_has_left_the_model_is_freed(how):
    model, _, _ = adapted()
    weight = weakref.ref(layer(model).mlp.up_proj.lora_A["default"].weight)
    REPLACEMENTS[how](model)
    assert weight() is None
