"""Hybrid models are packed and replayed, with the stock model's loss and gradients."""

import contextlib
import copy

import pytest
import torch
import transformers

import gradbook.hf
from hybrids import FAMILIES, collated, hybrid, mixer_of, packages_installed
from padded import DEVICE, finding, flattened, padded, pair, shapes_seen, with_lora
from site_tools import ROOT, need_modules
from tiny_adapters import adapt, quantise
from tiny_models import assert_same, batch, step

pytestmark = pytest.mark.usefixtures("graphs")
LENGTHS = [(12, 7, 9), (3, 12, 1), (12, 2, 12), (5, 12, 6)]


def assert_packed_and_replayed(patch, steps):
    assert finding(patch, "pack").detail.startswith(f"{steps} of {steps} steps"), str(patch)
    assert finding(patch, "replay").fused, str(patch)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5_moe_text"])
def test_padded_rows(family):
    model, stock, patch = pair(hybrid(family, use_cache=True), pack=True, replay=True, strict=True)
    for seed, lengths in enumerate(LENGTHS):
        inputs = padded(lengths, seed=seed)
        with shapes_seen() as shapes:
            got = step(model, inputs)
        assert all(rows == 1 for rows, _ in shapes)
        assert_same(got, step(stock, inputs))
    assert_packed_and_replayed(patch, len(LENGTHS))
    assert patch.calls["conv"] > 0


@pytest.mark.parametrize("four_bit", [False, True], ids=["lora", "qlora"])
def test_adapters_with_checkpoints(four_bit):
    targets = ["in_proj_qkv", "in_proj_z", "out_proj"]
    model = adapt(quantise(hybrid().cpu(), DEVICE), targets) if four_bit else with_lora(hybrid())
    model.gradient_checkpointing_enable()
    model, stock, patch = pair(model, pack=True, replay=True, strict=True)
    for seed, lengths in enumerate(LENGTHS):
        assert_same(step(model, padded(lengths, seed=seed)), step(stock, padded(lengths, seed=seed)))
    assert_packed_and_replayed(patch, len(LENGTHS))


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_flattened_row_with_its_boundaries(family):
    with packages_installed(hybrid(family)):
        model, stock, patch = pair(hybrid(family), pack=True, replay=True, strict=True)
        for lengths in LENGTHS:
            assert_same(step(model, collated(lengths)), step(stock, collated(lengths)))
    assert_packed_and_replayed(patch, len(LENGTHS))


@pytest.mark.filterwarnings("ignore::gradbook.hf.FusionLostWarning")
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
@pytest.mark.parametrize(
    "make",
    [
        lambda lengths: padded(lengths, left=True),
        lambda lengths: flattened(padded(lengths)),
        lambda lengths: collated(lengths) | {"seq_idx": None},
    ],
    ids=["left padding", "positions alone", "no seq_idx"],
)
def test_where_the_stock_layer_carries_its_state_on_so_does_ours(family, make):
    with packages_installed(hybrid(family)):
        model, stock, patch = pair(hybrid(family), pack=True, replay=True)
        for lengths in (12, 7, 9), (7, 9, 12), (9, 12, 7):
            assert_same(step(model, make(lengths)), step(stock, make(lengths)))
    assert patch.calls["conv"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_left_padding_is_packed_where_it_leaves_no_trace(family):
    model, stock, patch = pair(
        with_lora(hybrid(family, conv_bias=False)), pack=True, replay=True, strict=True
    )
    for seed, lengths in enumerate(LENGTHS):
        inputs = padded(lengths, left=True, seed=seed)
        assert_same(step(model, inputs), step(stock, inputs))
    assert_packed_and_replayed(patch, len(LENGTHS))


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("owner", ["conv1d", "in_proj_qkv", "an adapter"])
def test_a_bias_carries_left_padding_into_the_state(owner):
    model = hybrid()
    if owner == "an adapter":
        model = with_lora(model, lora_bias=True)
    else:
        layer = mixer_of(model).get_submodule(owner)
        layer.bias = torch.nn.Parameter(torch.randn_like(layer.weight.flatten(1)[:, 0]))
    model, stock, patch = pair(model, pack=True)
    assert_same(step(model, padded(left=True)), step(stock, padded(left=True)))
    assert finding(patch, "pack").detail == "left padding passes through its recurrent layers"
    assert patch.calls["delta_rule"] == 1


def sparse(family):
    """Its attention picks 12 keys for a query, and those of a group that is not yet whole."""
    settings = {
        "indexer_budget": 12,
        "indexer_compress_ratio": 2,
        "indexer_head_dim": 16,
        "indexer_n_heads": 2,
    }
    return hybrid(family, layer_types=["linear_attention", "indexed_attention"], **settings)


@pytest.mark.parametrize("family", ["qwen4_text", "qwen4_moe_text"])
def test_sparse_attention_packs_while_it_picks_every_key(family):
    with packages_installed(sparse(family)):
        model, stock, patch = pair(sparse(family), pack=True, replay=True, strict=True)
        for lengths in LENGTHS:
            for inputs in padded(lengths, width=16), collated(lengths):
                assert_same(step(model, inputs), step(stock, inputs))
    assert_packed_and_replayed(patch, 2 * len(LENGTHS))
    assert patch.calls["attention"] == patch.calls["delta_rule"] == 2 * len(LENGTHS)


def test_a_sequence_beyond_the_budget_of_sparse_attention_is_not_packed():
    with packages_installed(sparse("qwen4_text")):
        model, stock, patch = pair(sparse("qwen4_text"), pack=True, replay=True)
        for inputs in padded((3, 14), width=14), collated((3, 14)), batch(2, 14, DEVICE):
            assert_same(step(model, inputs), step(stock, inputs))
    assert (
        finding(patch, "pack").detail
        == "a sequence is longer than the 12 keys that its sparse attention picks"
    )


def sft_trainer(model, folder, padding_free):
    """For 200 steps on the manual's paragraphs, a character to a token."""
    import datasets
    import trl
    from tokenizers import Tokenizer, models

    characters = Tokenizer(models.BPE({chr(32 + i): i for i in range(96)}, [], unk_token="~"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters, pad_token="\x7f", eos_token="`"
    )
    pages = [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/*.md"))]
    paragraphs = [part for page in pages for part in page.split("\n\n") if part[:1].isalpha()]
    data = datasets.Dataset.from_list(
        [{"text": part[: 30 + i * 37 % 90]} for i, part in enumerate(paragraphs)]
    )
    config = trl.SFTConfig(
        folder, per_device_train_batch_size=4, max_steps=200, learning_rate=5e-4, logging_steps=1, bf16=False,
        padding_free=padding_free, max_length=None, gradient_checkpointing=False, use_cpu=DEVICE == "cpu",
        save_strategy="no", disable_tqdm=True, report_to=[],
    )  # fmt: skip
    return trl.SFTTrainer(model, args=config, train_dataset=data, processing_class=tokenizer)


def losses(trainer):
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


@pytest.mark.slow
@pytest.mark.parametrize("padding_free", [False, True], ids=["padded", "padding-free"])
def test_200_steps_of_real_text_follow_the_stock_curve(padding_free, tmp_path):
    """The stock model needs its packages to keep the sequences of a padding-free row apart."""
    need_modules("trl")
    model = hybrid(num_hidden_layers=3, layer_types=["linear_attention"] * 2 + ["full_attention"])
    with packages_installed(model) if padding_free else contextlib.nullcontext():
        expected = losses(sft_trainer(copy.deepcopy(model), tmp_path, padding_free))
        trainer = sft_trainer(model, tmp_path, padding_free)
        patch = gradbook.hf.patch_trainer(trainer, strict=True)
        got = losses(trainer)
    assert len(got) == 200 and got[-20:].mean() < 0.8 * got[0]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=0)
    assert_packed_and_replayed(patch, 200)
    assert patch.calls["delta_rule"] > 0
