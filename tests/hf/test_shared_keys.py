"""Layers that read an earlier layer's keys and values, under checkpoints and budgets."""

import gc
from types import MappingProxyType

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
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


@pytest.mark.parametrize(
    ("name", "reentrant"), [*((name, False) for name in SHARING), ("gemma4", True), ("gemma3n", True)]
)
def test_a_checkpoint_changes_no_gradient(name, reentrant):
    """Mistral Large 4 learns its rotary tables, so a reentrant checkpoint raises whatever its keys do."""
    model = SHARING[name]().to(DEVICE)
    patch = gradbook.hf.patch(model)
    expected = step(model, INPUTS)
    in_one_pass = patch.calls["norm"]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(model, INPUTS), expected)
    assert patch.calls["norm"] - in_one_pass > in_one_pass


def attentions(model):
    return [layer.self_attn for layer in model.get_decoder().layers]


@pytest.mark.parametrize(("name", "reentrant"), [("gemma4", True), ("mistral_large4", False)])
@pytest.mark.parametrize(
    "how",
    ["switched off", "dispatched", "in evaluation mode", pytest.param("compiled", marks=pytest.mark.slow)],
)
def test_nor_does_it_where_attention_is_not_fused_or_not_training(name, reentrant, how):
    model = SHARING[name]().to(DEVICE)
    if how == "dispatched":  # as `device_map` does over several devices
        for module in (*model.get_decoder().layers, *attentions(model)):
            add_hook_to_module(module, AlignDevicesHook(DEVICE, skip_keys=model._skip_keys_device_placement))
    options = {"rope": False, "attention": False} if how == "switched off" else {}
    gradbook.hf.patch(model, **options)
    for attention in attentions(model):
        attention.train(how != "in evaluation mode")
        if how == "compiled":
            attention.compile(backend="eager")
    expected = step(model, INPUTS)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(model, INPUTS), expected)


def test_a_forward_pass_without_gradients_gives_keys_that_need_none():
    model = SHARING["gemma4"]().to(DEVICE)
    gradbook.hf.patch(model)
    with torch.no_grad():
        shared = model(**INPUTS, return_shared_kv_states=True).shared_kv_states
    assert shared and not any(x.requires_grad for entry in shared.values() for x in entry)


@pytest.mark.parametrize("options", [{}, {"rope": False}], ids=str)
@pytest.mark.parametrize("readers_too", [False, True])
def test_two_backward_passes_through_a_reentrant_checkpoint(options, readers_too):
    model = SHARING["gemma4"]().to(DEVICE)
    expected = step(model, INPUTS)
    gradbook.hf.patch(model, norm=False, **options)  # the stock norms round float64 to float32
    model.gradient_checkpointing_enable({"use_reentrant": True})
    for layer in model.model.layers[2:]:
        layer.gradient_checkpointing = readers_too
    model.zero_grad()
    loss = model(**INPUTS).loss
    (loss / 4).backward(retain_graph=True)
    (3 * loss / 4).backward()
    assert_same({"loss": loss} | {name: p.grad for name, p in model.named_parameters()}, expected)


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


def test_a_forward_pass_under_a_budget_leaks_nothing(model):
    gradbook.hf.patch(model, activation_bytes=2**40)
    with MemoryMeter() as meter:
        model(**INPUTS)
        gc.collect()
    assert meter.live == 0


def test_a_read_only_mapping_passes_through_a_budget():
    model = tiny("llama").to(DEVICE)
    expected = step(model, INPUTS)
    gradbook.hf.patch(model, activation_bytes=least_budget(model))
    assert_same(step(model, INPUTS, notes=MappingProxyType({"source": 1})), expected)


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
