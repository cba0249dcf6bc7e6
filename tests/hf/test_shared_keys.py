"""Layers that read an earlier layer's keys and values, under checkpoints and budgets."""

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import gradbook.hf
from gradbook.measure.memory import MemoryMeter
from modern_families import MODELS, SHARED_KEYS, with_tower
from padded import DEVICE
from tiny_models import assert_same, batch, step, tiny

INPUTS = batch(2, 24, DEVICE) | {"use_cache": False}


def with_replaced_keys():
    """Layer 2 stores its keys under the name of layer 0's, which layer 1 has read."""
    if not hasattr(transformers, "MistralLarge4ForConditionalGeneration"):
        pytest.skip("this transformers has no Mistral Large 4")
    text = {"num_hidden_layers": 4, "num_key_value_heads": 2, "index_topk": 64}
    text |= {"kv_source_layers": [0, 0, 2, 2], "no_rope_layers": [1, 1, 1, 1]}
    return with_tower("MistralLarge4", text, {"image_size": 8, "patch_size": 4})


SHARING = {
    "gemma4": MODELS["gemma4_text"],
    "gemma3n": lambda: tiny("gemma3n_text", **SHARED_KEYS).double(),
    "mistral_large4": with_replaced_keys,
}


@pytest.fixture(params=SHARING)
def model(request):
    return SHARING[request.param]().to(DEVICE)


def least_budget(model, **options):
    patch = gradbook.hf.patch(model, activation_bytes=2**40, **options)
    model(**INPUTS)
    return patch.memory.least


def test_a_checkpoint_gives_the_gradients_of_no_checkpoint(model):
    patch = gradbook.hf.patch(model)
    expected = step(model, INPUTS)
    in_one_pass = patch.calls["norm"]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(step(model, INPUTS), expected)
    assert patch.calls["norm"] - in_one_pass > in_one_pass


@pytest.mark.parametrize("options", [{}, {"rope": False, "attention": False}], ids=["fused", "stock"])
def test_the_least_budget_changes_no_gradient(model, options):
    least = least_budget(model, **options)
    expected = step(model, INPUTS)
    patch = gradbook.hf.patch(model, activation_bytes=least, **options)
    assert_same(step(model, INPUTS), expected)
    assert set(patch.memory.recomputed) == {"layer"}


@pytest.mark.parametrize("readers", [0, 2])
def test_the_budget_counts_the_keys(readers):
    """Gemma 4 stores them even if no layer reads them."""
    settings = SHARED_KEYS | {"num_kv_shared_layers": readers, "head_dim": 256, "num_key_value_heads": 2}
    model = tiny("gemma4_text", **settings).to(DEVICE)
    least = least_budget(model)
    gradbook.hf.patch(model, activation_bytes=least)
    with MemoryMeter() as meter:
        output = model.get_decoder()(input_ids=INPUTS["input_ids"], use_cache=False)
    assert meter.live - output.last_hidden_state.nbytes <= least


def test_a_reentrant_checkpoint_is_refused(model):
    gradbook.hf.patch(model)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(RuntimeError, match="a reentrant checkpoint loses their gradient"):
        step(model, INPUTS)


@pytest.mark.parametrize("options", [{"rope": False}, {"pack": True, "replay": True}], ids=str)
def test_it_is_refused_under_other_switches_too(options):
    model = SHARING["gemma4"]().to(DEVICE)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    gradbook.hf.patch(model, **options)
    with pytest.raises(RuntimeError, match="a reentrant checkpoint loses their gradient"):
        step(model, INPUTS)


def test_a_reentrant_checkpoint_may_hold_the_whole_decoder():
    decoder = SHARING["gemma4"]().get_decoder().to(DEVICE)
    gradbook.hf.patch(decoder)
    x = torch.randn(2, 8, 32, dtype=torch.float64, device=DEVICE, requires_grad=True)
    per_layer = decoder.get_per_layer_inputs(INPUTS["input_ids"][:, :8], None).detach()

    def run(x):
        return decoder(inputs_embeds=x, per_layer_inputs=per_layer, use_cache=False).last_hidden_state

    (expected,) = torch.autograd.grad(run(x).sin().sum(), x)
    checkpoint(run, x, use_reentrant=True).sin().sum().backward()
    torch.testing.assert_close(x.grad, expected)


def test_a_reentrant_checkpoint_runs_where_no_layer_reads_the_keys():
    model = tiny("gemma4_text", **SHARED_KEYS | {"num_kv_shared_layers": 0}).double().to(DEVICE)
    gradbook.hf.patch(model)
    expected = step(model, INPUTS)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_same(step(model, INPUTS), expected)
