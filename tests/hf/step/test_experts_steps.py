"""Packing and replay, with LoRA on experts and with 4-bit ones."""

import copy

import pytest
import torch

import gradbook.hf
from padded import DEVICE, finding, padded, pair, with_lora
from tiny_experts import with_expert_lora
from tiny_models import assert_same, error, step, tiny

pytestmark = [
    pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning"),
    pytest.mark.usefixtures("graphs"),
]


def in_4_bits(folder):
    tiny("qwen3_moe").save_pretrained(folder)
    return with_expert_lora(gradbook.hf.load_in_4bit(folder, dtype=torch.float32))


MODELS = {
    "target_parameters": lambda folder: with_expert_lora("qwen3_moe"),
    "all-linear": lambda folder: with_lora(tiny("mixtral")),
    "in 4 bits": in_4_bits,
}


@pytest.mark.parametrize("case", MODELS)
def test_a_packed_and_replayed_step_is_the_stock_one(case, tmp_path):
    model = MODELS[case](tmp_path).to(DEVICE)
    stock = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    patch = gradbook.hf.patch(model, pack=True, replay=True, strict=True)
    for seed in range(4):
        assert_same(step(model, padded(seed=seed)), step(stock, padded(seed=seed)))
        with torch.no_grad():
            for parameter in (*model.parameters(), *stock.parameters()):
                if parameter.requires_grad:
                    parameter *= 1.1
    assert finding(patch, "pack").fused and finding(patch, "replay").fused, str(patch)
    assert "LoRA on experts" in str(patch) and patch.calls["experts"]


def test_a_router_that_samples_differs_from_stock_only_in_its_draws(monkeypatch):
    """PhiMoE draws a token's experts by the token's place in the batch, which packing changes."""
    model, stock, patch = pair(tiny("phimoe", router_jitter_noise=0.3), pack=True, strict=True)
    assert model(**padded()).loss != model(**padded()).loss  # packed, it still samples
    likeliest = step(copy.deepcopy(stock).eval(), padded())

    def same_for_each_token(x):
        return x.copy_(torch.logspace(-1, 1, x.shape[-1]).expand_as(x))

    monkeypatch.setattr(torch.Tensor, "exponential_", same_for_each_token)
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda x: x)
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)
    expected = step(stock, padded())
    assert error(expected, likeliest) > 0.1  # these draws do choose other experts
    assert_same(step(model, padded()), expected)
    assert finding(patch, "pack").fused and patch.calls["experts"]
