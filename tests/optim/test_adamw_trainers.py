"""AdamW in transformers' `Trainer` and TRL's, with the patch, a resume and `activation_bytes="auto"`."""

import gc

import pytest
import torch

transformers = pytest.importorskip("transformers")

import gradbook as gb  # noqa: E402
import gradbook.hf  # noqa: E402
from gradbook.hf.memory import free_memory  # noqa: E402
from gradbook.optim import state  # noqa: E402
from gradbook_reference import step_memory  # noqa: E402
from gradbook_reference.budget import Decoder  # noqa: E402
from optimizers import assert_same_bits, each_form, everything, masters, run, weights  # noqa: E402
from site_tools import need_modules  # noqa: E402
from tiny_models import batch, tiny, tiny_tokenizer  # noqa: E402
from trl_checks import text  # noqa: E402


def build(kind, folder, optimizer, dtype=torch.bfloat16, **settings):
    settings |= {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"warmup_steps": 1, "weight_decay": 0.1, "use_cpu": True, "disable_tqdm": True}
    model = tiny("llama").bfloat16().to(dtype)
    if kind == "Trainer":
        inputs = batch(rows=16)
        rows = [{name: x[i] for name, x in inputs.items()} for i in range(16)]
        arguments = transformers.TrainingArguments(folder, **settings)
        return transformers.Trainer(model, arguments, train_dataset=rows, optimizer_cls_and_kwargs=optimizer)
    need_modules("trl")
    import datasets
    import trl

    arguments = getattr(trl, f"{kind}Config")(folder, bf16=False, gradient_checkpointing=False, **settings)
    common = {"args": arguments, "processing_class": tiny_tokenizer()}
    if kind == "SFT":
        data = datasets.Dataset.from_list([{"text": text(i, 5 + i % 3)} for i in range(16)])
        return trl.SFTTrainer(model, train_dataset=data, optimizer_cls_and_kwargs=optimizer, **common)
    rows = [{"prompt": text(i, 3), "chosen": text(i + 9, 3), "rejected": text(i + 20, 4)} for i in range(16)]
    reference = tiny("llama").to(dtype)
    trainer = trl.DPOTrainer(model, reference, train_dataset=datasets.Dataset.from_list(rows), **common)
    trainer.optimizer_cls_and_kwargs = optimizer  # its constructor has no such argument
    return trainer


@pytest.mark.parametrize(("kind", "bits"), [("Trainer", 16), ("Trainer", 8), ("SFT", 16), ("DPO", 8)])
def test_a_resumed_trainer_has_the_bits_of_an_unbroken_one(kind, bits, tmp_path):
    def trained(**how):
        ours = gb.optim.AdamW, {"lr": 1e-4, "moment_bits": bits, "max_grad_norm": 0.5}
        trainer = build(kind, tmp_path, ours, max_grad_norm=0, save_steps=2)
        patch = gradbook.hf.patch_trainer(trainer)
        trainer.train(**how)
        assert patch.calls["head"] and type(trainer.optimizer.optimizer) is gb.optim.AdamW
        return everything(trainer.optimizer.optimizer)

    unbroken = trained()
    assert all(x["step"] == 4 and ("scales" in x) == (bits == 8) for x in unbroken)
    assert_same_bits(trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), unbroken)


def test_a_trainer_of_bfloat16_weights_goes_where_one_of_float32_weights_does(tmp_path):
    def moved(kind, dtype):
        trainer = build("Trainer", tmp_path, (kind, {"lr": 1e-5}), dtype, save_strategy="no")
        start = masters(trainer.create_optimizer())
        trainer.train()
        return masters(trainer.optimizer.optimizer) - start

    truth = moved(torch.optim.AdamW, torch.float32)
    ours, plain = (moved(kind, torch.bfloat16) for kind in (gb.optim.AdamW, torch.optim.AdamW))
    assert ours @ truth / (truth @ truth) == pytest.approx(1, abs=0.02)
    assert plain @ truth / (truth @ truth) < 0.5


def test_a_trainer_resumes_a_checkpoint_of_its_default_optimizer(tmp_path):
    build("Trainer", tmp_path, None, save_steps=2, learning_rate=1e-4).train()
    trainer = build("Trainer", tmp_path, (gb.optim.AdamW, {"lr": 1e-4}), save_strategy="no")
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert all(x["step"] == 4 and x["remainder"].any() for x in everything(trainer.optimizer.optimizer))


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_auto_leaves_room_for_exactly_the_state_that_is_to_come(dtype, bits):
    params = weights(dtype=dtype)
    gradients = sum(p.nbytes for p in params)
    assert free_memory.unallocated_bytes(params) == 3 * gradients
    first = gb.optim.AdamW(params, moment_bits=bits)
    foreseen = free_memory.unallocated_bytes(params) - gradients
    saved = run(first, 1).state_dict()
    assert foreseen == sum(getattr(x, "nbytes", 0) for its in saved["state"].values() for x in its.values())
    assert free_memory.unallocated_bytes(params) == 0

    del first
    gc.collect()
    resumed = gb.optim.AdamW(params, moment_bits=bits)
    assert free_memory.unallocated_bytes(params) == foreseen
    resumed.load_state_dict(saved)
    assert free_memory.unallocated_bytes(params) == 0


@each_form
@pytest.mark.parametrize(("training", "dtype"), [("bf16", torch.bfloat16), ("mixed", torch.float32)])
def test_the_calculator_knows_the_state(training, dtype, bits):
    step = step_memory.step(Decoder(), step_memory.Run(training, 4096, 4096, moment_bits=bits), 80 * 2**30)
    everything_in_one = torch.empty(step.weights // dtype.itemsize, dtype=dtype, device="meta")
    assert step.optimizer == state.bytes_for(everything_in_one, bits) - 4
