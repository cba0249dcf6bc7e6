"""SmolLM2-135M from `from_pretrained`, on real text. A model that does not load is a failure."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
import transformers

import gradbook as gb
import gradbook.hf
from model_table import TOLERANCE
from site_tools import ROOT, need_modules
from tiny_models import counting, error, step

NAME = os.environ.get("GRADBOOK_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ONE_PASS = {"norm": 61, "rope": 30, "mlp": 30}

pytestmark = [pytest.mark.network, pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")]


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def test_one_step():
    model, tokenizer = load(), transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer("The gradient of a sum is the sum of the gradients.", return_tensors="pt").input_ids
    inputs = {"input_ids": ids, "labels": ids}
    # The oracle takes its softmax in float64: PyTorch's float32 one is the less exact on confident rows.
    exact = copy.copy(model.train())
    exact.loss_function = lambda logits, labels, **_: F.cross_entropy(logits[0, :-1].double(), labels[0, 1:])
    expected = step(exact, inputs)
    patch = gb.hf.patch(model.eval())
    with counting() as calls:
        assert error(step(model.train(), inputs), expected) < TOLERANCE
    assert calls == patch.calls == {**ONE_PASS, "head": 1}


def build(name, folder, bf16):
    import datasets
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer((ROOT / "LICENSE").read_text(encoding="utf-8")).input_ids
    rows = [{"input_ids": ids[i : i + 24], "labels": ids[i : i + 24]} for i in range(0, 9 * 24, 24)]
    data = datasets.Dataset.from_list(rows)
    trainer, arguments = (
        (transformers.Trainer, transformers.TrainingArguments)
        if name == "Trainer"
        else (trl.SFTTrainer, trl.SFTConfig)
    )
    settings = arguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=4,
        optim="sgd",
        learning_rate=0.02,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        logging_steps=1,
        bf16=bf16,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    datasets = {"train_dataset": data.select(range(8)), "eval_dataset": data.select([8])}
    return trainer(load(), settings, processing_class=tokenizer, **datasets)


def losses(trainer):
    log = trainer.state.log_history
    return [entry[name] for entry in log for name in ("loss", "eval_loss") if name in entry]


def generate(trainer):
    prompt = trainer.processing_class("Permission is hereby granted", return_tensors="pt")
    return trainer.model.eval().generate(**prompt.to(trainer.args.device), max_new_tokens=3, do_sample=False)


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer"])
def test_training_evaluation_generation_and_a_resume(tmp_path, name, bf16):
    need_modules("trl")
    stock, trainer = (build(name, tmp_path / which, bf16) for which in ("stock", "patched"))
    patch, evaluates_fused = gb.hf.patch_trainer(trainer, strict=True), name == "SFTTrainer"
    stock.train()
    trainer.train()
    expected = pytest.approx(losses(stock), rel=2e-2 if bf16 else 1e-4)
    assert losses(trainer) == expected and len(losses(stock)) == 6
    assert torch.equal(generate(trainer), generate(stock))
    passes = 4 + 2 + 3
    assert patch.calls == {kind: n * passes for kind, n in ONE_PASS.items()} | {
        "head": 4 + 2 * evaluates_fused
    }

    resumed = build(name, tmp_path / "patched", bf16)
    patch = gb.hf.patch_trainer(resumed, strict=True)
    resumed.train(resume_from_checkpoint=str(tmp_path / "patched" / "checkpoint-2"))
    assert losses(resumed) == expected
    assert patch.calls == {kind: n * 3 for kind, n in ONE_PASS.items()} | {"head": 2 + evaluates_fused}
    print(name, "bf16" * bf16, "stock", losses(stock), "patched", losses(trainer), "resumed", losses(resumed))


def test_the_example_on_the_trl_page(tmp_path, monkeypatch):
    need_modules("trl")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/trl.md").read_text(encoding="utf-8")
    example, names = page.split("```python\n")[1].split("```")[0], {}
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", NAME), names)
    assert all(finding.fused for finding in names["patch"].findings)
