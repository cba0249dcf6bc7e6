"""Whole models, patched against unpatched."""

import copy

import pytest
import torch
from torch.testing import assert_close

import gradbook as gb
import gradbook.hf
from model_table import KNOWN_UNBUILDABLE, MODEL_TYPES, TOLERANCE, Unbuildable, try_model
from tiny_models import assert_same, batch, counting, error, step, tiny

# The norms in a layer, and settings that bring out what is special about the family.
FAMILIES = {
    "llama": (2, {"mlp_bias": True}),
    "mistral": (2, {}),
    "mixtral": (2, {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "qwen2": (2, {"tie_word_embeddings": True}),
    "qwen3": (4, {}),
    "qwen3_moe": (4, {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "gemma": (2, {}),
    "gemma2": (4, {"final_logit_softcapping": 1.5}),
    "gemma3_text": (6, {}),
    "phi3": (2, {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}),
    "olmo2": (4, {}),
    "granite": (2, {"logits_scaling": 3.0}),
    "glm4": (4, {}),
}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_layer_is_fused_and_the_step_is_the_same(model_type, device):
    norms, settings = FAMILIES[model_type]
    model = tiny(model_type, num_hidden_layers=1, **copy.deepcopy(settings)).to(device)
    expected = step(model)
    patch = gb.hf.patch(model)
    with counting() as calls:
        assert_same(step(model), expected)
    activation = "experts" if "output_router_logits" in settings else "mlp"
    del calls["attention"]  # whether it is needed depends on transformers' version, and has its own tests
    assert calls == {"norm": norms + 1, "rope": 1, activation: 1, "head": 1}
    assert all(finding.fused for finding in patch.findings)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "olmo2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_to_float32_as_the_stock_model_is(model_type, autocast):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = tiny(model_type).bfloat16().float().to(device)
    exact = step(model)
    if not autocast:
        model.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        stock = step(model)
        gb.hf.patch(model)
        with counting() as calls:
            patched = step(model)
    assert (calls["rope"], calls["mlp"], calls["head"], calls["norm"]) == (2, 2, 1, 9)
    assert {name: x.dtype for name, x in patched.items()} == {name: x.dtype for name, x in stock.items()}
    assert error(patched, exact) < 1.5 * error(stock, exact)


def test_a_rotation_that_takes_one_tensor_at_a_time(device):
    model = tiny("gemma4_text", num_hidden_layers=1).to(device)
    expected = step(model)
    gb.hf.patch(model, norm=False, mlp=False, head=False)
    with counting() as calls:
        assert_same(step(model), expected)
    assert calls == {"rope": 2, "attention": 1}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    model, ids = tiny("qwen3").eval(), batch()["input_ids"]
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, attention_mask=mask, cache_implementation=cache, **settings)
    gb.hf.patch(model)
    got = model.generate(ids, attention_mask=mask, cache_implementation=cache, **settings)
    assert_close((got.sequences, got.logits), (expected.sequences, expected.logits))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_causal_lm_is_changed(model_type):
    try:
        result = try_model(model_type)
    except Unbuildable as reason:
        assert model_type in KNOWN_UNBUILDABLE, reason
        pytest.skip(f"cannot be built tiny: {reason}")
    assert result.error < TOLERANCE
    assert not result.idle()
