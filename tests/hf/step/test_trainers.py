"""Packing and replay along a user's path: `Trainer`, TRL, DDP, and a long run on real text."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import transformers

import gradbook.hf
from padded import DEVICE, finding, padded, pair, with_lora
from site_tools import ROOT, need_modules
from tiny_models import assert_same, step, tiny, tiny_tokenizer
from trl_checks import assert_trains_alike, text

need_modules("trl")
pytestmark = [
    pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning"),
    pytest.mark.usefixtures("graphs"),
]
QUIET = {"use_cpu": DEVICE == "cpu", "save_strategy": "no", "disable_tqdm": True, "report_to": []}


def build(name, folder, **settings):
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
    data, model = datasets.Dataset.from_list([rows(i) for i in range(16)]), with_lora(tiny("llama"))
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
def test_patch_trainer_turns_both_on(name, settings, tmp_path):
    trainer, stock = (build(name, tmp_path, **settings) for _ in range(2))
    patch = gradbook.hf.patch_trainer(trainer)
    assert_trains_alike(trainer, stock)
    assert finding(patch, "pack").detail.startswith("8 of 8 steps"), str(patch)
    assert finding(patch, "replay").fused and "after 1 capture" in str(patch), str(patch)


def test_a_reference_pass_leaves_compiled_layers_padded(tmp_path):
    trainer, shapes = build("DPO", tmp_path), []
    gradbook.hf.patch_trainer(trainer)
    layer = trainer.model.get_decoder().layers[0]
    layer.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape[:2]))
    with torch.no_grad():
        trainer.model(**padded(), fused_lm_head=True)
        trainer.model.get_decoder().norm.compile(backend="eager")
        trainer.model(**padded(), fused_lm_head=True)
    assert shapes == [(1, 32), (3, 12)]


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


def curves(model, tokenizer, bf16):
    """The training loss of 300 steps on the manual, then the loss on other paragraphs after each 25th."""
    pages = [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/*.md"))]
    paragraphs = [part for page in pages for part in page.split("\n\n") if len(part) > 60]
    optimizer, choose = (
        torch.optim.AdamW(model.parameters(), 2e-5, fused=True),
        torch.Generator().manual_seed(0),
    )
    training, held_out = [], []

    def loss(rows):
        inputs = tokenizer(
            rows, padding=True, padding_side="right", truncation=True, max_length=96, return_tensors="pt"
        ).to(DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, bf16):
            return model(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)).loss

    for i in range(300):
        model.train()
        (
            value := loss([paragraphs[j] for j in torch.randint(8, len(paragraphs), (4,), generator=choose)])
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        training.append(value.detach())
        if i % 25 == 24:
            model.eval()
            with torch.no_grad():
                held_out.append(loss(paragraphs[:8]))
    return torch.stack(training + held_out)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.gpu  # tapes of this model would not fit in memory
@pytest.mark.parametrize("bf16", [False, True])
def test_300_steps_on_real_text_follow_the_stock_curve(bf16):
    """Rounding grows over 300 updates, so in bf16 the bar is the stock model's own distance from float32."""
    name = os.environ.get("GRADBOOK_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, stock, patch = pair(model, pack=True, replay=True, strict=True)
    exact = curves(copy.deepcopy(stock), tokenizer, False)
    ours = curves(model, tokenizer, bf16) / exact - 1
    assert exact[275:300].mean() < 0.9 * exact[:25].mean()
    assert finding(patch, "pack").detail.startswith("300 of 300")
    assert int(finding(patch, "replay").detail.split()[0]) > 280
    if bf16:
        theirs = curves(stock, tokenizer, True) / exact - 1
        assert ours.norm() < 1.5 * theirs.norm()
    else:
        assert ours.square().mean().sqrt() < 5e-4
