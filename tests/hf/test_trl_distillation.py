"""The real TRL: its distillation trainer logs and learns the same with our head as with its own."""

import functools
import importlib
import inspect
from unittest import mock

import peft
import pytest
import torch

import gradbook as gb
from gradbook.hf.trainers import trl_distil
from site_tools import need_modules
from tiny_models import VOCAB, tiny, tiny_tokenizer
from trl_checks import assert_trains_alike, head_findings, text

need_modules("trl")
datasets, trl = map(importlib.import_module, ("datasets", "trl"))

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")


@pytest.fixture
def distiller(tmp_path):
    def build(teachers=None, lora=False, padding=0, **settings):
        def model(family, seed, **config):
            made = tiny(family, vocab_size=VOCAB + padding, **config)
            if padding:
                made.config.unpadded_vocab_size = VOCAB
            torch.manual_seed(seed)
            with torch.no_grad():
                made.lm_head.weight.add_(torch.randn_like(made.lm_head.weight) / 20)
            return made

        arguments = trl.DistillationConfig(
            tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=2, optim="sgd",
            learning_rate=0.3, use_cpu=not torch.cuda.is_available(), save_strategy="no", logging_steps=1,
            disable_tqdm=True, max_completion_length=4, temperature=0.7,
            **{"bf16": False, "gradient_checkpointing": False} | settings,
        )  # fmt: skip
        rows = [{"prompt": text(i, 2 + i % 3)} for i in range(16)]
        teacher = model("llama", 1)
        if teachers:
            rows = [row | {"teacher_id": teachers[i % 2]} for i, row in enumerate(rows)]
            teacher = dict(zip(teachers, (teacher, model("qwen3", 2)), strict=True))
        data, student = (
            datasets.Dataset.from_list(rows),
            model("gemma2", 3, final_logit_softcapping=3.0, attn_logit_softcapping=None),
        )
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False) if lora else None
        return trl.DistillationTrainer(
            student, teacher, args=arguments, train_dataset=data, eval_dataset=data.select(range(4)),
            processing_class=tiny_tokenizer(), peft_config=adapter,
        )  # fmt: skip

    return build


def spying_on_the_divergence():
    function = trl.trainer.distillation_trainer.ChunkedDivergenceFunction
    return mock.patch.object(function, "apply", wraps=function.apply)


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.0},
        {"beta": 1.0, "lora": True},
        {"beta": 0.3, "teachers": ("maths", "code")},
        pytest.param({"beta": 0.5, "bf16": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_loss_gradients_and_metrics_are_the_unpatched_trainers(distiller, settings):
    if "teachers" in settings and "teacher_models" not in inspect.getsource(trl.DistillationTrainer):
        pytest.skip("this TRL takes one teacher")
    trainer, stock = distiller(**settings), distiller(**settings)
    # The student samples its own text. In bf16, layers that round otherwise would sample other tokens.
    layers = dict.fromkeys(("norm", "rope", "mlp"), not settings.get("bf16"))
    patch = gb.hf.patch_trainer(trainer, strict=True, **layers)
    with spying_on_the_divergence() as theirs:
        assert_trains_alike(trainer, stock, settings.get("bf16", False))
    assert theirs.call_count == patch.calls["head"] > 0  # each ran in one of the two trainers
    assert "entropy" in trainer.state.log_history[0]
    assert all(finding.fused for finding in patch.findings)
    assert len(head_findings(patch)) == 1 + len(settings.get("teachers", [None]))


def test_undo_gives_trl_its_head_back(distiller):
    trainer = distiller()
    before = set(vars(trainer))
    gb.hf.patch_trainer(trainer)
    patch = gb.hf.patch_trainer(trainer)
    patch.undo()
    assert set(vars(trainer)) == before
    with spying_on_the_divergence() as theirs:
        trainer.evaluate()
    assert theirs.called and not patch.calls


def test_only_the_rows_below_vocab_size_are_scored(distiller):
    if "vocab_size" not in inspect.signature(seam()).parameters:
        pytest.skip("this TRL has no vocab_size")
    trainer, stock = distiller(padding=32, beta=0.3), distiller(padding=32, beta=0.3)
    patch = gb.hf.patch_trainer(trainer, strict=True, pack=False, replay=False)
    with spying_on_the_divergence() as theirs:
        assert_trains_alike(trainer, stock)
    assert theirs.call_count == patch.calls["head"] > 0
    assert theirs.call_args.args[-1] == VOCAB < len(theirs.call_args.args[1])


def seam():
    return getattr(trl.trainer.distillation_trainer, trl_distil.NAME)


def add_boost(monkeypatch, **default):
    """Give TRL's function a new argument, `boost`, by which it multiplies its loss."""
    stock = seam()

    def boosted(*args, boost=1.0, **kwargs):
        loss, *others = stock(*args, **kwargs)
        return boost * loss, *others

    boost = inspect.Parameter("boost", inspect.Parameter.KEYWORD_ONLY, **default)
    boosted.__signature__ = inspect.Signature([*inspect.signature(stock).parameters.values(), boost])
    monkeypatch.setattr(trl.trainer.distillation_trainer, trl_distil.NAME, boosted)


def test_an_unknown_argument_declines_only_the_calls_that_set_it(distiller, monkeypatch):
    def loss(**keywords):
        """The trainer's own loss, of a trainer that adds `keywords` to each call of the function."""
        passed.clear()
        passed.update(keywords)
        torch.manual_seed(0)
        return trainer.evaluate()["eval_loss"]

    def compute_loss(*args, **kwargs):
        with mock.patch.object(module, trl_distil.NAME, functools.partial(seam(), **passed)):
            return stock(*args, **kwargs)

    add_boost(monkeypatch, default=1.0)
    trainer, module, passed = distiller(), trl.trainer.distillation_trainer, {}
    stock = getattr(trainer, trl_distil.METHOD)
    setattr(trainer, trl_distil.METHOD, compute_loss)
    expected = loss()
    patch = gb.hf.patch_trainer(trainer)
    assert loss() == pytest.approx(expected, rel=1e-5)
    calls = patch.calls["head"]

    with pytest.warns(gb.hf.FusionLostWarning, match="sets boost"):
        assert loss(boost=2.0) == pytest.approx(2 * expected, rel=1e-5)
    assert patch.calls["head"] == calls > 0
    assert all("sets boost" in finding.detail for finding in head_findings(patch))

    assert loss(boost=1.0) == pytest.approx(expected, rel=1e-5)
    assert patch.calls["head"] == 2 * calls and all(finding.fused for finding in head_findings(patch))


@pytest.mark.parametrize("cause", ["something else", "needs the unknown argument boost"])
def test_an_unknown_divergence_stays(distiller, monkeypatch, cause):
    trainer, stock = distiller(), seam()

    @functools.wraps(stock)
    def doubled(*args, **kwargs):
        loss, *others = stock(*args, **kwargs)
        return 2 * loss, *others

    if cause == "something else":
        monkeypatch.setattr(trl.trainer.distillation_trainer, trl_distil.NAME, doubled)
    else:
        add_boost(monkeypatch)
    with pytest.raises(gb.hf.FusionLostError, match=cause):
        gb.hf.patch_trainer(trainer, strict=True)
    with pytest.warns(gb.hf.FusionLostWarning, match=cause):
        patch = gb.hf.patch_trainer(trainer)
    trainer.evaluate()
    assert cause in head_findings(patch)[0].detail and not patch.calls["head"]
