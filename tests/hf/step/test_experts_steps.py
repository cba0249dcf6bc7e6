"""Packing and replay, with LoRA on experts and with 4-bit ones."""

import copy

import pytest
import torch

import gradbook.hf
from padded import DEVICE, finding, padded, with_lora
from tiny_experts import with_expert_lora
from tiny_models import assert_same, step, tiny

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
