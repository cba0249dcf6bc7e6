"""A small mixture of experts follows the stock loss curve under `SFTTrainer`, on real text."""

import subprocess
import sys

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import gradbook as gb
import gradbook.hf
from site_tools import ROOT
from tiny_experts import STACKS

STEPS = 100

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")]

WITHOUT_GRADBOOK = """
import sys
sys.modules["gradbook"] = None
import peft, torch, transformers
base, adapter = sys.argv[1:]
model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
ids = torch.load(f"{adapter}/ids.pt")
print(model(input_ids=ids, labels=ids).loss.item())
"""


@pytest.fixture(scope="module")
def lines():
    text = (ROOT / "LICENSE").read_text(encoding="utf-8")
    return [line.strip() for line in text.splitlines() if len(line.split()) > 4]


@pytest.fixture(scope="module")
def base(lines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(lines, 512, special_tokens=["<pad>", "</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, pad_token="<pad>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    counts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=512, initializer_range=0.1, **sizes, **counts)
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    return folder


def train(base, lines, folder, four_bit, patched):
    load = gb.hf.load_in_4bit if four_bit else transformers.AutoModelForCausalLM.from_pretrained
    model = load(base, dtype=torch.float32, device_map="cpu")
    torch.manual_seed(0)
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], target_parameters=STACKS
    )
    arguments = trl.SFTConfig(
        folder,
        max_steps=STEPS,
        learning_rate=3e-3,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict({"text": lines})
    trainer = trl.SFTTrainer(model, arguments, train_dataset=data, peft_config=lora)
    for parameter in trainer.model.parameters():  # TRL rounds a 4-bit model's adapters to bfloat16
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    patch = gb.hf.patch_trainer(trainer) if patched else None
    trainer.train()
    return trainer, patch, torch.tensor([log["loss"] for log in trainer.state.log_history if "loss" in log])


@pytest.mark.parametrize("four_bit", [False, True], ids=["float", "4-bit"])
def test_a_hundred_steps(base, lines, four_bit, tmp_path):
    *_, expected = train(base, lines, tmp_path, four_bit, patched=False)
    trainer, patch, losses = train(base, lines, tmp_path, four_bit, patched=True)
    first, last, gap = losses[:10].mean(), losses[-10:].mean(), (losses - expected).abs().max()
    print(f"the loss fell from {first:.3f} to {last:.3f}, within {gap:.1e} of the stock one\n{patch}")
    assert len(losses) == STEPS and last < first - 1
    torch.testing.assert_close(losses, expected, rtol=0, atol=0.01)
    assert all(x.fused for x in [*patch.findings, *patch.step_findings] if x.kind != "replay"), str(patch)
    assert patch.calls["experts"] >= 2 * STEPS and patch.calls["adapter"] >= 8 * STEPS

    trainer.save_model(tmp_path)
    ids = trainer.processing_class(lines[0], return_tensors="pt").input_ids
    torch.save(ids, tmp_path / "ids.pt")
    ours = trainer.model.eval()(input_ids=ids, labels=ids, output_router_logits=False).loss.item()
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_GRADBOOK, base, tmp_path], text=True)
    theirs = float(output.split()[-1])
    if four_bit:  # that base is in floats, so it only has to have learnt as well
        assert theirs < first - 1
    else:
        assert theirs == pytest.approx(ours, abs=1e-4)
