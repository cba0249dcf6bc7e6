"""A run that the site's calculator says will fit, loaded and trained on the least card that it names."""

import math

import pytest
import torch

import gradbook as gb
import gradbook.hf
from gradbook.bench import models, recipes
from gradbook.bench.allocator import GIB, capped
from gradbook_reference import step_memory
from step_shapes import GEMMA4_12B, run_of, shapes_of

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def train(recipe, folder, device):
    """Four steps of QLoRA. From the second on, the gradients lie beside the activations."""
    peft = pytest.importorskip("peft")
    recipes.save_zeros(recipe, folder)
    model = gb.hf.load_in_4bit(str(folder), dtype=torch.bfloat16, device_map={"": device})
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **recipe.lora())).train()
    gb.hf.patch(model, activation_bytes="auto", pack=True, replay=True)
    optimizer = gb.optim.AdamW([x for x in model.parameters() if x.requires_grad])
    batch = {name: x.to(device) for name, x in recipes.batches(recipe, 1)[0].items()}
    for _ in range(4):
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
    return loss.item()


@pytest.mark.parametrize(
    ("options", "tokens", "filled"),
    [(recipes.LARGE, 3072, 0.8), (GEMMA4_12B, 4608, 0.8), (models.QWEN3_5, 12288, 0.7)],
    ids=["llama-8b", "gemma-12b", "qwen3.5-4b"],
)
def test_the_least_card_is_enough(options, tokens, filled, tmp_path):
    pytest.importorskip("bitsandbytes")
    recipe, (model, family) = recipes.Recipe(options, 1, tokens, four_bit=True), shapes_of(options)
    step = step_memory.step(model, run_of(recipe, moment_bits=16), 0, family)
    cap = step.card - step_memory.CUDA_BYTES
    if torch.cuda.mem_get_info()[0] < cap:
        pytest.skip(f"it needs {cap / GIB:.1f} GiB of free GPU memory")
    with capped(cap, "cuda"):
        torch.cuda.reset_peak_memory_stats()
        loss = train(recipe, tmp_path, "cuda")
    assert loss == pytest.approx(math.log(model.vocab), rel=1e-3)  # every weight is 0
    assert torch.cuda.max_memory_allocated() > filled * cap, "a much smaller card would do"
