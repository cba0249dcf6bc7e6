"""transformers' `Trainer`, with `patch` and with `patch_trainer`."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import gradbook as gb
import gradbook.hf
from tiny_models import VOCAB, batch, counting, error, tiny

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")


def build(model, folder, inputs=None, trainer=None, **settings):
    inputs = inputs or batch(rows=8)
    rows = [{name: x[i] for name, x in inputs.items()} for i in range(len(inputs["labels"]))]
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
    arguments = transformers.TrainingArguments(
        folder,
        optim="sgd",
        learning_rate=0.5,
        use_cpu=True,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        **defaults | settings,
    )
    metrics = {"compute_metrics": lambda found: {"mean_square": float((found.predictions**2).mean())}}
    return transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, **metrics | (trainer or {})
    )


def train(trainer):
    start = copy.deepcopy(trainer.model.state_dict())
    results = {"train_loss": trainer.train().training_loss} | trainer.evaluate()
    results = {name: torch.tensor(results[name]) for name in ("train_loss", "eval_loss", "eval_mean_square")}
    return results, {name: x - start[name] for name, x in trainer.model.state_dict().items()}


def assert_trains_alike(trainer, stock, bf16=False):
    (results, updates), (expected_results, expected_updates) = train(trainer), train(stock)
    assert_close(results, expected_results, rtol=1e-2 if bf16 else 1e-5, atol=0)
    assert error(updates, expected_updates) < (5e-2 if bf16 else 1e-4)


@pytest.mark.parametrize("bf16", [False, True])
def test_accumulation_uneven_masks_and_metrics(tmp_path, bf16):
    patch = gb.hf.patch(tiny("llama"))
    with counting() as calls:
        assert_trains_alike(*(build(m, tmp_path, bf16=bf16) for m in (patch.model, tiny("llama"))), bf16)
    assert calls == patch.calls and calls["head"] == 4 and all(finding.fused for finding in patch.findings)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_step_with_no_counted_label_changes_nothing(tmp_path, smoothing):
    inputs = batch(rows=1)
    inputs["labels"].fill_(-100)
    settings = {"per_device_train_batch_size": 1, "label_smoothing_factor": smoothing}
    trainer = build(tiny("qwen3"), tmp_path, inputs, **settings)
    patch = gb.hf.patch_trainer(trainer)
    trainer.train()
    assert patch.calls["head"] == 2 and trainer.state.log_history[0]["grad_norm"] == 0
    assert_close(trainer.model.state_dict(), tiny("qwen3").state_dict(), rtol=0, atol=0)


def with_adapters(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


@pytest.mark.parametrize(
    ("make", "bf16"),
    [
        (lambda: tiny("gemma2", final_logit_softcapping=1.5, attn_logit_softcapping=None), False),
        (lambda: with_adapters(tiny("llama")), False),
        (lambda: tiny("llama"), True),
    ],
    ids=["softcap", "lora", "bf16"],
)
def test_label_smoothing_is_fused(tmp_path, make, bf16):
    trainer, stock = (build(make(), tmp_path, label_smoothing_factor=0.2, bf16=bf16) for _ in range(2))
    patch = gb.hf.patch_trainer(trainer, strict=True)
    with counting() as calls:
        assert_trains_alike(trainer, stock, bf16)
    assert calls["head"] == patch.calls["head"] == 4


def test_undo_restores_the_trainer(tmp_path):
    trainer = build(tiny("llama"), tmp_path, label_smoothing_factor=0.2)
    before = dict(vars(trainer))
    gb.hf.patch_trainer(trainer)
    gb.hf.patch_trainer(trainer).undo()
    assert vars(trainer) == before
    with counting() as calls:
        trainer.train()
    assert not calls


def own_loss(output, labels, num_items_in_batch):
    return F.cross_entropy(output.logits.view(-1, VOCAB), labels.view(-1))


@pytest.mark.parametrize(
    "settings", [{"label_smoothing_factor": 0.2}, {"trainer": {"compute_loss_func": own_loss}}]
)
def test_a_trainer_that_keeps_the_labels_is_reported(tmp_path, settings):
    patch = gb.hf.patch(tiny("llama"))
    with pytest.warns(gb.hf.FusionLostWarning, match="without labels"):
        assert_trains_alike(*(build(m, tmp_path, **settings) for m in (patch.model, tiny("llama"))))
    assert [f.fused for f in patch.findings if f.kind == "head"] == [False] and not patch.calls["head"]


@pytest.mark.parametrize("bf16", [False, True])
def test_metrics_on_a_fused_evaluation_get_our_message(tmp_path, bf16):
    trainer = build(tiny("llama"), tmp_path, bf16=bf16)
    patch = gb.hf.patch_trainer(trainer, fuse_evaluation=True)
    with pytest.raises(gb.hf.LogitsUnavailableError, match="fuse_evaluation"):
        trainer.evaluate()
    trainer.compute_metrics = None
    expected = build(tiny("llama"), tmp_path, bf16=bf16).evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-2 if bf16 else 1e-5)
    assert patch.calls["head"] == 2


def test_a_model_made_by_model_init_is_patched(tmp_path):
    trainer = build(None, tmp_path, trainer={"model_init": lambda: tiny("llama")})
    patch = gb.hf.patch_trainer(trainer)
    trainer.train()
    assert patch.model is trainer.model and patch.calls["head"] == 4


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="must be a Trainer"):
        gb.hf.patch_trainer(tiny("llama"))
    with pytest.raises(TypeError, match="heads is no keyword"):
        gb.hf.patch_trainer(build(tiny("llama"), tmp_path), heads=False)
