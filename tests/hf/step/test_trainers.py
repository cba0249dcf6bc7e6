"""Packing and replay along a user's path: `Trainer`, TRL, DDP, and a long run on real text."""

import copy
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import gradbook.hf
from gradbook.hf.core.subclass import override_of
from gradbook.hf.step import loan, proof
from modern_families import MODELS
from padded import DEVICE, finding, padded, pair, shapes_seen, with_lora
from site_tools import ROOT, need_modules
from tiny_models import assert_same, step, tiny, tiny_tokenizer
from trl_checks import assert_trains_alike, text

need_modules("trl")
pytestmark = [
    pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning"),
    pytest.mark.usefixtures("graphs"),
]
QUIET = {"use_cpu": DEVICE == "cpu", "save_strategy": "no", "disable_tqdm": True, "report_to": []}


def build(name, folder, lora=None, model=None, **settings):
    import datasets
    import trl

    rows = {
        "Trainer": lambda i: dict.fromkeys(
            ("input_ids", "labels"), tiny_tokenizer()(text(i, 3 + i % 4)).input_ids
        ),
        "SFT": lambda i: {"prompt": text(i, 2), "completion": text(i + 9, 1 + i % 4)},
        "DPO": lambda i: {
            "prompt": text(i, 2),
            "chosen": text(i + 9, 1 + i % 3),
            "rejected": text(i + 20, 2),
        },
    }[name]
    data = datasets.Dataset.from_list([rows(i) for i in range(16)])
    if model is None:
        model = with_lora(tiny("llama"), **lora or {})
    arguments = transformers.TrainingArguments if name == "Trainer" else getattr(trl, f"{name}Config")
    config = arguments(
        folder, per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=4, optim="sgd",
        learning_rate=0.05, logging_steps=1, eval_strategy="steps", eval_steps=2, bf16=False,
        gradient_checkpointing=True, **QUIET, **settings,
    )  # fmt: skip
    sets = {
        "train_dataset": data,
        "eval_dataset": data.select(range(4)),
        "processing_class": tiny_tokenizer(),
    }
    if name == "Trainer":
        return transformers.Trainer(
            model, config, transformers.DataCollatorForSeq2Seq(tiny_tokenizer()), **sets
        )
    return getattr(trl, f"{name}Trainer")(model, args=config, **sets)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Trainer", {"label_smoothing_factor": 0.1, "neftune_noise_alpha": 5.0}),
        ("SFT", {}),
        ("SFT", {"padding_free": True, "max_length": None}),
        ("DPO", {}),
    ],
    ids=str,
)
@mock.patch.object(loan, "LEAST_BYTES", 0)
def test_patch_trainer_turns_both_on(name, settings, tmp_path):
    trainer, stock = (build(name, tmp_path, **settings) for _ in range(2))
    patch = gradbook.hf.patch_trainer(trainer)
    assert_trains_alike(trainer, stock)
    assert finding(patch, "pack").detail.startswith("8 of 8 steps"), str(patch)
    assert finding(patch, "replay").fused and "after 1 capture" in str(patch), str(patch)
    assert override_of(trainer.model.get_decoder()).replay._lends  # no trainer keeps a gradient


@pytest.mark.parametrize(
    "family",
    [
        "gpt_oss",
        "gemma3",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("gemma2", "gemma4_text", "gemma4", "qwen3_vl")
        ),
    ],
)
def test_every_step_of_a_modern_family_is_packed(family, tmp_path):
    trainer, stock = (build("SFT", tmp_path, model=MODELS[family]()) for _ in range(2))
    patch = gradbook.hf.patch_trainer(trainer, norm=trainer.model.dtype == torch.float32)
    assert_trains_alike(trainer, stock)
    assert finding(patch, "pack").detail.startswith("8 of 8 steps"), str(patch)
    assert finding(patch, "replay").fused and patch.calls["attention"] >= 16, str(patch)


def test_a_reference_pass_leaves_compiled_layers_padded(tmp_path):
    trainer = build("DPO", tmp_path)
    gradbook.hf.patch_trainer(trainer)
    with torch.no_grad(), shapes_seen() as packed:
        trainer.model(**padded(), fused_lm_head=True)
    trainer.model.get_decoder().norm.compile(backend="eager")
    with torch.no_grad(), shapes_seen() as as_stock:
        trainer.model(**padded(), fused_lm_head=True)
    assert (packed, as_stock) == ({(1, 32)}, {(3, 12)})


def test_a_reference_pass_that_switches_adapters_off_is_not_probed_again(tmp_path):
    trainer = build("DPO", tmp_path, lora={"modules_to_save": ["embed_tokens", "lm_head"]})
    patch = gradbook.hf.patch_trainer(trainer)
    with mock.patch.object(proof, "Trial", wraps=proof.Trial) as trial:
        trainer.train()
    assert trial.call_count == 1 and finding(patch, "replay").fused


class EveryPosition(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        output = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        loss = output.logits.logsumexp(-1).square().mean()
        return (loss, output) if return_outputs else loss


def test_a_compute_loss_over_every_position_trains_as_stock(tmp_path):
    trainer, stock = (build("Trainer", tmp_path) for _ in range(2))
    trainer.__class__ = stock.__class__ = EveryPosition
    gradbook.hf.patch_trainer(trainer, head=False)
    with pytest.warns(gradbook.hf.FusionLostWarning, match="called without labels"):
        assert_trains_alike(trainer, stock)


def test_a_resumed_run_is_packed_and_replayed_too(tmp_path):
    stock = build("SFT", tmp_path)
    stock.args.save_strategy, stock.args.save_steps = "steps", 1
    stock.train()
    trainer = build("SFT", tmp_path)
    patch = gradbook.hf.patch_trainer(trainer, strict=True)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same(trainer.model.state_dict(), stock.model.state_dict())
    assert finding(patch, "pack").detail.startswith("6 of 6") and finding(patch, "replay").fused


def test_ddp_reduces_replayed_gradients(tmp_path):
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        model, stock, patch = pair(pack=True, replay=True)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

        def doubled(state, bucket):
            (future := torch.futures.Future()).set_result(bucket.buffer().mul_(2))
            return future

        wrapped.register_comm_hook(None, doubled)
        for seed in range(5):
            got, expected = step(wrapped, padded(seed=seed)), step(stock, padded(seed=seed))
            assert_same(
                {n.removeprefix("module."): x / (1 + (n != "loss")) for n, x in got.items()}, expected
            )
        assert finding(patch, "replay").fused, str(patch)
    finally:
        dist.destroy_process_group()


def real_model():
    """SmolLM2 with pack and replay, its stock copy, the patch, 300 batches of the manual, and one more."""
    name = os.environ.get("GRADBOOK_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    pages = [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/*.md"))]
    paragraphs = [part for page in pages for part in page.split("\n\n") if len(part) > 60]

    def encode(numbers):
        rows = [paragraphs[i] for i in numbers]
        inputs = tokenizer(rows, padding=True, truncation=True, max_length=96, return_tensors="pt").to(DEVICE)
        return {**inputs, "labels": inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)}

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batches = list(map(encode, torch.randint(8, len(paragraphs), (300, 4))))
    return *pair(model, pack=True, replay=True, strict=True), batches, encode(range(8))


def curve(model, batches, held_out, bf16, before_update=lambda inputs, loss: None):
    """Each step's loss, then the held-out loss after each 25th."""
    optimizer, training, evaluated = torch.optim.AdamW(model.parameters(), 2e-5, fused=True), [], []
    for i, inputs in enumerate(batches):
        with torch.autocast(DEVICE, torch.bfloat16, bf16):
            loss = model.train()(**inputs).loss
        loss.backward()
        before_update(inputs, loss)
        optimizer.step()
        optimizer.zero_grad()
        training.append(loss.detach())
        if i % 25 == 24:
            with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, bf16):
                evaluated.append(model.eval()(**held_out).loss)
    return torch.stack(training + evaluated)


def assert_packed_and_replayed(patch):
    assert finding(patch, "pack").detail.startswith("300 of 300")
    assert int(finding(patch, "replay").detail.split()[0]) > 280


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.gpu  # tapes of this model would not fit in memory
def test_300_steps_on_real_text_follow_the_stock_curve():
    """Rounding grows over 300 updates, so the bar is the stock model's own distance from float32."""
    model, stock, patch, *data = real_model()
    exact = curve(copy.deepcopy(stock), *data, False)
    ours, theirs = (curve(each, *data, True) / exact - 1 for each in (model, stock))
    assert exact[275:300].mean() < 0.9 * exact[:25].mean()
    assert ours.norm() < 1.5 * theirs.norm()
    assert_packed_and_replayed(patch)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.gpu
def test_each_of_300_steps_is_the_stock_models_step_from_the_same_weights():
    """In float32. Two runs with weights of their own drift apart, even if both are of the stock model."""
    model, stock, patch, *data = real_model()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        theirs.data = ours.data

    def compare(inputs, loss):
        expected = stock.train()(**inputs).loss
        want = torch.cat([x.flatten() for x in torch.autograd.grad(expected, list(stock.parameters()))])
        got = torch.cat([x.grad.flatten() for x in model.parameters()])
        assert abs(loss / expected - 1) < 1e-5 and (got - want).norm() < 1e-3 * want.norm()

    losses = curve(model, *data, False, compare)
    assert losses[275:300].mean() < 0.9 * losses[:25].mean()
    assert_packed_and_replayed(patch)


@pytest.mark.parametrize("has_adapters", [False, True])
def test_fp8_is_left_off_where_a_policy_is_compared_with_its_reference(has_adapters, tmp_path):
    import trl

    trainer = build("DPO", tmp_path)
    if not has_adapters:
        data = {"train_dataset": trainer.train_dataset, "eval_dataset": trainer.eval_dataset}
        models = tiny("llama"), tiny("llama")
        trainer = trl.DPOTrainer(*models, trainer.args, processing_class=tiny_tokenizer(), **data)
    with pytest.raises(gradbook.hf.FusionLostError, match="fp8 is left off"):
        gradbook.hf.patch_trainer(trainer, fp8=True, strict=True)
    with pytest.warns(gradbook.hf.FusionLostWarning, match="fp8 is left off"):
        patch = gradbook.hf.patch_trainer(trainer, fp8=True)
    trainer.train()
    assert patch.calls["head"] and "fp8" not in str(patch)
    if not has_adapters:
        assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), rel=1e-3)
