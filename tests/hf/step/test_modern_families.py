"""Sinks, caps, per-layer embeddings, routers' logits and vision towers: packed and replayed, as stock."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers

import gradbook.hf
from gradbook.hf.step import batch
from gradbook.hf.step.busy import Trained
from modern_families import IMAGE, MODELS, SLIDING, gemma3, qwen3_5, qwen3_vl, with_tower
from padded import DEVICE, finding, flattened, padded, pair, with_lora
from tiny_models import assert_same, step, tiny

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")


def text(lengths=(12, 7, 9), **options):
    inputs = padded(lengths, **options)
    return {name: x.masked_fill(x == IMAGE, 3) for name, x in inputs.items()}


def assert_packed_and_replayed(model, batches, checkpointing=None, **kwargs):
    norm = model.dtype == torch.float32  # the stock norms round float64 to float32
    model, stock, patch = pair(model, norm=norm, pack=True, replay=True, strict=True)
    if checkpointing is not None:  # the stock model has none, since a checkpoint can make it wrong
        model.gradient_checkpointing_enable(checkpointing)
    for inputs in batches:
        assert_same(step(model, inputs, **kwargs), step(stock, inputs, **kwargs))
    assert finding(patch, "pack").detail.startswith(f"{len(batches)} of {len(batches)} steps")
    assert finding(patch, "replay").fused, finding(patch, "replay").detail
    assert patch.calls["attention"] + patch.calls["delta_rule"] >= 2 * len(batches)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("name", MODELS)
def test_text(name):
    batches = [text(), text(left=True, seed=1), text((3, 12, 10), seed=2)]
    assert_packed_and_replayed(MODELS[name](), batches)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("name", ["gemma2", "gemma4_text", "gemma3", "gemma4"])
def test_flattened_rows(name):
    assert_packed_and_replayed(MODELS[name](), [flattened(text(seed=i)) for i in range(3)], use_cache=False)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_shared_keys_under_lora_and_checkpointing(reentrant):
    model = with_lora(MODELS["gemma4_text"]())
    assert_packed_and_replayed(model, [text(seed=i) for i in range(3)], {"use_reentrant": reentrant})


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize(
    ("function", "length", "packs"), [("sdpa", 5, True), ("sdpa", 12, False), ("eager", 5, False)]
)
def test_masks_that_are_none_have_no_window_and_only_sdpa_is_causal(function, length, packs):
    model = tiny("gemma3_text", use_cache=False, **SLIDING)
    model.set_attn_implementation(function)
    model, stock, patch = pair(model, pack=True, replay=True)
    inputs = text((length, length), width=length) | {"attention_mask": dict.fromkeys(SLIDING["layer_types"])}
    with pytest.warns(match="a mask is None") if function == "eager" else contextlib.nullcontext():
        for _ in range(3):
            assert_same(step(model, inputs), step(stock, inputs))
    assert finding(patch, "pack").fused == finding(patch, "replay").fused == packs


def test_each_of_an_outer_models_masks_is_read_once():
    model, _, patch = pair(MODELS["gemma3"](), pack=True)
    with mock.patch.object(batch, "spans_of", wraps=batch.spans_of) as spans_of:
        step(model, flattened(text()), use_cache=False)
    masks = [call.args[0] for call in spans_of.call_args_list]
    assert finding(patch, "pack").fused and len(masks) == len(set(masks)) == 2


def with_images(inputs, places):
    """Four image tokens in each of those rows, from that position."""
    for row, start in places:
        inputs["input_ids"][row, start : start + 4] = IMAGE
        inputs["labels"][row, start : start + 4] = -100
    return (inputs["input_ids"] == IMAGE).long()


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("make", [qwen3_vl, qwen3_5])
def test_images_with_three_axes_of_positions(make):
    batches = []
    for seed, places in enumerate([[(0, 2)], [(0, 5), (2, 1)], [(1, 1), (2, 3)]]):
        inputs = text(seed=seed)
        inputs["mm_token_type_ids"] = with_images(inputs, places)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * len(places), device=DEVICE)
        inputs["pixel_values"] = torch.randn(16 * len(places), 3 * 2 * 2 * 2, device=DEVICE)
        batches.append(inputs)
    assert_packed_and_replayed(make(), batches)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize(("name", "axes"), [("Cosmos3Edge", 3), ("Qwen2VL", 3), ("Qwen2VL", 4)])
def test_a_row_with_several_axes_is_split_where_the_stock_model_splits_it(name, axes):
    """Cosmos3 Edge's mask reads the first of three axes in transformers 5.17. Qwen2-VL's needs a fourth."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    model = with_tower(name, {"rope_parameters": rope}, {"depth": 1})
    batches = [flattened(text(seed=i)) for i in range(3)]
    for inputs in batches:
        inputs["position_ids"] = inputs["position_ids"].expand(axes, -1, -1)
    model, stock, patch = pair(model, pack=True, replay=True, strict=True)
    for inputs in batches:
        assert_same(step(model, inputs, use_cache=False), step(stock, inputs, use_cache=False))
    assert finding(patch, "pack").fused and finding(patch, "replay").fused


def test_an_image_whose_tokens_see_each_other_is_not_packed():
    model, stock, patch = pair(gemma3(), pack=True)
    inputs = text()
    inputs["token_type_ids"] = with_images(inputs, [(0, 2)])
    inputs["pixel_values"] = torch.randn(1, 3, 8, 8, device=DEVICE)
    assert_same(step(model, inputs), step(stock, inputs))
    assert finding(patch, "pack")[2:] == (False, "a mask is not causal, as among the tokens of an image")
    inputs = text() | {"token_type_ids": torch.zeros_like(inputs["token_type_ids"])}
    assert_same(step(model, inputs), step(stock, inputs))
    assert finding(patch, "pack").fused


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize(("name", "is_flat"), [("qwen3_moe", False), ("gpt_oss", False), ("mixtral", True)])
def test_the_balancing_loss_counts_no_padding_and_no_filler(name, is_flat):
    model = tiny(name, router_aux_loss_coef=1.0, use_cache=False)
    batches = [flattened(text(seed=i)) if is_flat else text(seed=i) for i in range(4)]
    assert_packed_and_replayed(model, batches, output_router_logits=True)


def test_a_loss_on_the_paddings_router_logits_raises():
    model, _, _ = pair(tiny("qwen3_moe", output_router_logits=True), pack=True)
    output = model(**text())
    with pytest.raises(RuntimeError, match="depends on padded positions"):
        (output.loss + output.router_logits[0].logsumexp(-1).square().mean()).backward()


def test_dropout_that_is_set_later_stops_packing():
    model, stock, patch = pair(pack=True)
    step(model, text())
    for each in model, stock:
        each.model.layers[1].self_attn.attention_dropout = 0.5
    with pytest.warns(gradbook.hf.FusionLostWarning, match="its attention has dropout"):
        assert_same(step(model, text()), step(stock, text()))
    assert not finding(patch, "pack").fused


def test_packing_needs_the_op():
    model, stock, patch = pair(pack=True, attention=False)
    with pytest.warns(gradbook.hf.FusionLostWarning, match="attention, which is switched off"):
        assert_same(step(model, text()), step(stock, text()))
    assert patch.calls["attention"] == 0


@pytest.mark.parametrize(
    ("config", "tokens", "replays"),
    [
        (transformers.Qwen3MoeConfig(num_hidden_layers=2), 8192, False),
        (transformers.Qwen3Config(hidden_size=1024, intermediate_size=3072, num_hidden_layers=2), 2048, True),
    ],
    ids=["Qwen3-30B-A3B", "Qwen3-0.6B"],
)
def test_large_trained_layers_are_not_replayed(config, tokens, replays):
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(copy.deepcopy(config)).layers
    assert (Trained.of(layers.modules(), 2).obstacle(tokens) is None) == replays
    assert Trained.of(layers.requires_grad_(False).modules(), 2).obstacle(tokens) is None


@pytest.mark.parametrize(
    "name",
    [
        "gemma4_text",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "gpt_oss",
                "gemma2",
                "gemma3",
                "gemma4",
                "qwen3_moe",
                "qwen3_5_text",
                "qwen3_next",
                "lfm2",
            )
        ),
    ],
)
def test_the_probe_passes_at_a_real_models_size(name):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name))
    found = finding(gradbook.hf.patch(model.train(), pack=True), "pack")
    assert found.fused, found.detail
