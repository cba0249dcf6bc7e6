"""A user's code, wherever it is put in, is never taken for a library's."""

import types
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, and_masks, sliding_window_overlay
from transformers.models.llama import modeling_llama

from gradbook.hf import FusionLostWarning
from padded import DEVICE, padded, pair
from tiny_models import assert_same, batch, step, tiny

pytestmark = pytest.mark.usefixtures("graphs")
BOTH = {"pack": True, "replay": True}


def assert_stock_with_a_warning(model, stock, cause, inputs=None):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            assert_same(step(model, inputs or padded()), step(stock, inputs or padded()))
    assert [w for w in caught if w.category is FusionLostWarning and cause in str(w.message)]


@pytest.mark.parametrize("kind", [modeling_llama.LlamaMLP, modeling_llama.LlamaRMSNorm])
def test_a_layer_that_appends_a_loss_to_an_outside_list_is_not_fused(kind):
    class Appending(kind):
        def forward(self, x):
            y = super().forward(x)
            losses.append(y.square().mean())
            return y

    def gradients(model):
        (model(**padded()).loss + losses.pop()).backward()
        return {name: p.grad for name, p in model.named_parameters()}

    losses, model = [], tiny("llama")
    next(module for module in model.modules() if type(module) is kind).__class__ = Appending
    model, stock, patch = pair(model)
    assert losses == [] and "it also uses losses" in str(patch)
    assert_same(gradients(model), gradients(stock))


def test_a_registered_mask():
    sdpa = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]

    def local(mask_function, **kwargs):
        rule = and_masks(mask_function, sliding_window_overlay(16))
        return sdpa(mask_function=rule, **kwargs | {"allow_is_causal_skip": False})

    with mock.patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, sdpa=local):
        assert_stock_with_a_warning(*pair(**BOTH)[:2], "the mask function", padded((40, 30), 40))


def test_registered_experts():
    def with_capacity(self, x, index, weights):
        rank = F.one_hot(index, self.num_experts).sum(1).cumsum(0).gather(1, index)
        kept = rank <= index.numel() // self.num_experts
        return ALL_EXPERTS_FUNCTIONS["batched_mm"](self, x, index, weights * kept)

    with mock.patch.dict(ALL_EXPERTS_FUNCTIONS._global_mapping, capacity=with_capacity):
        model = tiny("mixtral")
        model.config._experts_implementation = "capacity"
        assert_stock_with_a_warning(*pair(model, **BOTH)[:2], "its experts function")


def test_an_object_in_place_of_a_function():
    class Scheduled:
        def __call__(self, q, k, cos, sin):
            return 3 * q, k

    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", Scheduled()):
        assert_stock_with_a_warning(*pair(**BOTH)[:2], "runs Scheduled")


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


def from_a_users_kernels_py():
    module = types.ModuleType("kernels")
    exec("import torch\nclass Gain(torch.nn.Module):\n    def forward(self, x): return 2 * x", vars(module))
    return module.Gain()


@pytest.mark.parametrize(
    ("name", "make"), [("Rounding", lambda: Rounding.apply), ("Gain", from_a_users_kernels_py)]
)
def test_an_activation_that_looks_like_a_librarys(name, make):
    model = tiny("llama")
    del model.model.layers[0].mlp.act_fn
    model.model.layers[0].mlp.act_fn = make()
    assert_stock_with_a_warning(*pair(model, **BOTH)[:2], f"runs {name}")


class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        y = function(*args, **kwargs or {})
        return y / 2 if function is F.scaled_dot_product_attention else y


def halved_linear(x, weight, bias=None, stock=F.linear):
    return stock(x * 0.5, weight, bias)


@pytest.mark.parametrize(
    ("cause", "change"),
    [("function mode", Halving), ("halved_linear", lambda: mock.patch.object(F, "linear", halved_linear))],
)
def test_a_change_to_torch_after_the_capture(cause, change):
    model, stock, _ = pair(**BOTH)
    for _ in range(3):
        step(model, batch(2, 32, DEVICE))
    with change():
        assert_stock_with_a_warning(model, stock, cause, batch(2, 32, DEVICE))
