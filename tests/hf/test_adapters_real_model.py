"""SmolLM2-135M follows PEFT's loss curve on real text, and its adapter loads without gradbook."""

import os
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import gradbook as gb
import gradbook.hf
from site_tools import ROOT

NAME = os.environ.get("GRADBOOK_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
STEPS, LENGTH = 100, 16

pytestmark = [
    pytest.mark.slow,
    pytest.mark.network,
    pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning"),
]

WITHOUT_GRADBOOK = """
import sys
sys.modules["gradbook"] = None
import peft, torch, transformers
name, folder = sys.argv[1:]
ids, options = torch.load(f"{folder}/inputs.pt", weights_only=False)
base = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
model = peft.PeftModel.from_pretrained(base, folder)
print(model.train()(input_ids=ids, labels=ids).loss.item())
"""


def train(rows, options, patched):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, **options)
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, config).train()
    patch = gb.hf.patch(model) if patched else None
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4), []
    for ids in rows:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, patch, torch.tensor(losses)


@pytest.mark.parametrize("four_bit", [False, True], ids=["lora", "qlora"])
def test_a_hundred_steps(four_bit, tmp_path):
    options = {"dtype": torch.float32, "device_map": "cpu"}
    if four_bit:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    text = transformers.AutoTokenizer.from_pretrained(NAME)((ROOT / "LICENSE").read_text(encoding="utf-8"))
    ids, starts = torch.tensor([text.input_ids]), torch.Generator().manual_seed(0)
    rows = [ids[:, i : i + LENGTH] for i in torch.randint(ids.shape[1] - LENGTH, (STEPS,), generator=starts)]

    expected = train(rows, options, patched=False)[2]
    model, patch, losses = train(rows, options, patched=True)
    first, last, gap = losses[:10].mean(), losses[-10:].mean(), (losses - expected).abs().max()
    print(f"the loss fell from {first:.3f} to {last:.3f}, within {gap:.1e} of PEFT's")
    assert patch.calls["adapter"] == STEPS * 7 * 30 and all(finding.fused for finding in patch.findings)
    assert last < 0.7 * first
    torch.testing.assert_close(losses, expected, rtol=0, atol=0.01)

    model.save_pretrained(tmp_path)
    torch.save((rows[0], options), tmp_path / "inputs.pt")
    ours = model(input_ids=rows[0], labels=rows[0]).loss.item()
    theirs = subprocess.check_output([sys.executable, "-c", WITHOUT_GRADBOOK, NAME, tmp_path], text=True)
    assert float(theirs.split()[-1]) == pytest.approx(ours, abs=1e-3)


def test_the_example_on_the_adapters_page():
    page = (ROOT / "docs/adapters.md").read_text(encoding="utf-8")
    example, names = page.split("```python\n")[1].split("```")[0], {}
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", NAME), names)
    findings = names["patch"].findings
    assert all(finding.fused for finding in findings)
    assert sum(finding.kind == "adapter" for finding in findings) == 7 * 30
