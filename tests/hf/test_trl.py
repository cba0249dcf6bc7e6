"""The real TRL: each trainer logs and learns the same with our head as with its own."""

import copy
import importlib
import inspect
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers

import gradbook as gb
import gradbook.hf
from gradbook.hf.trainers import trl_head
from site_tools import ROOT, need_modules, run
from tiny_models import VOCAB, assert_same, batch, counting, tiny, tiny_tokenizer
from trl_checks import assert_trains_alike, head_findings, text

need_modules("trl")
datasets, trl, _ = map(importlib.import_module, ("datasets", "trl", "trl.trainer.utils"))

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")


ROWS = {
    "SFT": lambda i: {"prompt": text(i, 2 + i % 3), "completion": text(i + 9, 3 + i % 4)},
    "DPO": lambda i: {"prompt": text(i, 3), "chosen": text(i + 9, 2 + i % 3), "rejected": text(i + 20, 4)},
    "KTO": lambda i: {"prompt": text(i, 3), "completion": text(i + 9, 2 + i % 3), "label": i % 2 == 0},
    "GRPO": lambda i: {"prompt": text(i, 2 + i % 3)},
    "RLOO": lambda i: {"prompt": text(i, 2 + i % 3)},
}
ONLINE = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1, "temperature": 0.7}


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


@pytest.fixture
def build(tmp_path):
    def build(name, model="gemma2", lora=False, kind=None, **settings):
        tiny(model, final_logit_softcapping=3.0, attn_logit_softcapping=None).save_pretrained(
            tmp_path / model
        )
        online = name in ("GRPO", "RLOO")
        defaults = {"bf16": False, "gradient_checkpointing": False} | (ONLINE if online else {})
        arguments = getattr(trl, f"{name}Config")(
            tmp_path,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            max_steps=2,
            optim="sgd",
            learning_rate=0.3,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
            model_init_kwargs={"dtype": "float32"},
            **defaults | settings,
        )
        data = datasets.Dataset.from_list([ROWS[name](i) for i in range(16)])
        # In these rows no label nearly ties with another class, so rounding cannot change the accuracy.
        extras = {"reward_funcs": reward} if online else {"eval_dataset": data.select(range(12, 16))}
        if lora:
            extras["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        torch.manual_seed(0)
        return (kind or getattr(trl, f"{name}Trainer"))(
            str(tmp_path / model),
            args=arguments,
            train_dataset=data,
            processing_class=tiny_tokenizer(),
            **extras,
        )

    return build


def spying_on_trl():
    function = trl.trainer.utils._ChunkedLogProbFunction
    return mock.patch.object(function, "apply", wraps=function.apply)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, {}) for name in ROWS],
        ("SFT", {"model": "qwen3", "lora": True, "gradient_checkpointing": True}),
        ("SFT", {"model": "llama", "bf16": True}),
        ("SFT", {"loss_type": "dft"}),
        ("DPO", {"model": "llama", "bf16": True}),
        ("DPO", {"lora": True}),
    ],
    ids=str,
)
def test_loss_gradients_and_metrics_are_the_unpatched_trainers(build, name, settings):
    trainer, stock = build(name, **settings), build(name, **settings)
    patch = gb.hf.patch_trainer(trainer, strict=True)
    with spying_on_trl() as theirs:
        assert_trains_alike(trainer, stock, settings.get("bf16", False))
    assert theirs.call_count == patch.calls["head"] > 0  # each ran in one of the two trainers
    assert all(finding.fused for finding in patch.findings)
    assert len(head_findings(patch)) == 1 + (getattr(trainer, "ref_model", None) is not None)


def sft_step(trainer, loss):
    inputs = batch(device=trainer.args.device)
    trainer.model.train().zero_grad()
    loss(trainer.model(**inputs, fused_lm_head=True)).backward()
    return {name: p.grad for name, p in trainer.model.named_parameters()}


@pytest.mark.parametrize(
    ("loss", "recomputes"),
    [
        (lambda out: -out.log_probs.sum() / 7, 0),
        (lambda out: out.log_probs.square().sum(), 1),
        (lambda out: -out.log_probs.sum() - out.entropy.sum(), 1),
    ],
    ids=["sum", "weighted", "entropy bonus"],
)
def test_sft_recomputes_its_logits_only_for_another_loss_than_the_sum(build, loss, recomputes):
    trainer = build("SFT")
    patch = gb.hf.patch_trainer(trainer)
    with counting() as calls:  # which counts the recomputing ops
        assert_same(sft_step(trainer, loss), sft_step(build("SFT"), loss))
    assert (patch.calls["head"], calls["head"]) == (1, recomputes)


def test_a_batch_with_no_counted_label_has_zero_gradients(build):
    trainer = build("SFT")
    patch, inputs = gb.hf.patch_trainer(trainer), batch(device=trainer.args.device)
    inputs["labels"].fill_(-100)
    trainer.model.train()(**inputs, fused_lm_head=True, num_items_in_batch=0).loss.backward()
    assert patch.calls["head"] == 1 and not any(p.grad.any() for p in trainer.model.parameters())


@pytest.mark.parametrize("name", ["GRPO", "SFT"])
def test_score_ids(build, name):
    if "score_ids" not in inspect.signature(trl.trainer.utils._ChunkedLogProbFunction.forward).parameters:
        pytest.skip("this TRL has no score_ids")

    def step(trainer):
        inputs = batch(device=trainer.args.device)
        ids = inputs["input_ids"][..., None] % torch.tensor([90, 7, 7, 3], device=trainer.args.device) - 1
        out = trainer.model.train()(**inputs, score_ids=ids, fused_lm_head=True)
        (out.score_log_probs.square().sum() - out.log_probs.sum() - out.entropy.sum()).backward()
        values = {name: out[name].detach() for name in ("log_probs", "entropy", "score_log_probs")}
        return values | {name: p.grad for name, p in trainer.model.named_parameters()}

    trainer = build(name)
    patch = gb.hf.patch_trainer(trainer, strict=True)
    with spying_on_trl() as theirs:
        got = step(trainer)
    assert (patch.calls["head"], theirs.call_count) == (1, 0)
    assert_same(got, step(build(name)))


@pytest.mark.parametrize(("name", "scores"), [("SFT", False), ("GRPO", False), ("GRPO", True)])
def test_only_the_rows_below_vocab_size_are_scored(build, name, scores):
    if "vocab_size" not in trl_head.seam_signature().parameters:
        pytest.skip("this TRL has no vocab_size")

    def padded(folder, args, **keywords):
        model = tiny("phi", vocab_size=VOCAB + 32)  # its head has a bias
        model.config.unpadded_vocab_size = VOCAB
        args.model_init_kwargs = None
        return getattr(trl, f"{name}Trainer")(model, args=args, **keywords)

    def step(trainer):
        inputs = batch(device=trainer.args.device)
        if scores:
            inputs["score_ids"] = inputs["input_ids"][..., None] - 1
        out = trainer.model.train()(**inputs, fused_lm_head=True)
        (out.score_log_probs if scores else out.log_probs).sum().backward()
        values = {name: out[name].detach() for name in ("log_probs", "entropy")}
        return values | {name: p.grad for name, p in trainer.model.named_parameters()}

    settings = {"kind": padded} | ({"beta": 0.0} if name == "GRPO" else {})  # no reference model
    trainer = build(name, **settings)
    patch = gb.hf.patch_trainer(trainer, strict=True, pack=False, replay=False)
    with spying_on_trl() as theirs:
        got = step(trainer)
    assert (patch.calls["head"], theirs.call_count) == (1, 0)
    assert_same(got, step(build(name, **settings)))
    for gradient in got["lm_head.weight"], got["lm_head.bias"]:
        assert gradient[:VOCAB].all() and not gradient[VOCAB:].any()


@pytest.fixture
def next_release(monkeypatch):
    """A TRL whose head has a new argument, `boost`, in the middle. Its forward passes `release.boost`."""
    utils, release = trl.trainer.utils, SimpleNamespace(boost=1.0)
    stock = utils._ChunkedLogProbFunction
    parameters = list(inspect.signature(stock.forward).parameters.values())
    parameters.insert(7, inspect.Parameter("boost", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=1.0))

    class Boosted:
        forward = mock.Mock(__signature__=inspect.Signature(parameters))

        @staticmethod
        def apply(*args):
            log_probs, *others = stock.apply(*args[:6], *args[7:])
            return args[6] * log_probs, *others

    def apply(*args):
        return utils._ChunkedLogProbFunction.apply(*args[:6], release.boost, *args[6:])

    source = inspect.getsource(utils.add_fused_lm_head).replace("_ChunkedLogProbFunction.apply", "_boosted")
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", Boosted)
    monkeypatch.setattr(utils, "_boosted", apply, raising=False)
    changed = {}
    exec(source, vars(utils), changed)
    monkeypatch.setattr(utils.add_fused_lm_head, "__code__", changed["add_fused_lm_head"].__code__)
    return release


@pytest.mark.parametrize("boost", [2.0, torch.tensor(2.0)], ids=["number", "tensor"])
def test_an_unknown_argument_declines_only_the_calls_that_set_it(build, next_release, boost):
    def loss(out):
        return -out.log_probs.sum()

    trainer = build("SFT")
    expected = sft_step(build("SFT"), loss)
    patch = gb.hf.patch_trainer(trainer, pack=False, replay=False)
    assert_same(sft_step(trainer, loss), expected)
    assert patch.calls["head"] == 1

    next_release.boost = boost
    with pytest.warns(gb.hf.FusionLostWarning, match="sets boost"):
        assert_same(sft_step(trainer, loss), {name: 2 * x for name, x in expected.items()})
    assert patch.calls["head"] == 1 and "sets boost" in head_findings(patch)[0].detail

    next_release.boost = 1
    assert_same(sft_step(trainer, loss), expected)
    assert patch.calls["head"] == 2 and head_findings(patch)[0].fused


def test_an_unknown_argument_that_is_always_set_is_named_when_patching(build, next_release):
    next_release.boost = 2.0
    with pytest.raises(gb.hf.FusionLostError, match="sets boost"):
        gb.hf.patch_trainer(build("SFT"), strict=True)


def test_undo_and_patching_again(build):
    trainer, function = build("DPO", bf16=True), trl.trainer.utils._ChunkedLogProbFunction
    models = trainer.model, trainer.ref_model
    before = [(type(model), dict(vars(model))) for model in models]
    gb.hf.patch_trainer(trainer)
    gb.hf.patch_trainer(trainer).undo()
    assert [(type(model), vars(model)) for model in models] == before
    for _ in range(2):  # the first run leaves accelerate's wrapper around ours
        patch = gb.hf.patch_trainer(trainer, strict=True)
        with spying_on_trl() as theirs:
            trainer.train()
        assert (patch.calls["head"], theirs.call_count) == (8, 0)
    assert trl.trainer.utils._ChunkedLogProbFunction is function
    patch.undo()
    with counting() as calls:
        trainer.train()
    assert not calls


@pytest.mark.parametrize("lora", [False, True])
def test_patch_alone_names_patch_trainer(build, lora):
    trainer = build("SFT", lora=lora)
    patch = gb.hf.patch(trainer.model)
    with pytest.warns(gb.hf.FusionLostWarning, match="patch_trainer") as caught:
        trainer.train()
    assert sum(w.category is gb.hf.FusionLostWarning for w in caught) == 1
    assert not head_findings(patch)[0].fused and not patch.calls["head"]


def test_an_option_that_we_do_not_serve_is_named(build):
    trainer = build("DPO", use_weighting=True)
    patch = gb.hf.patch_trainer(trainer)
    with pytest.warns(gb.hf.FusionLostWarning, match="log_sum_sq_probs"):
        assert_trains_alike(trainer, build("DPO", use_weighting=True))
    assert not patch.calls["head"] and not any(finding.fused for finding in head_findings(patch))


def test_sft_with_label_smoothing_makes_no_logits_in_training(build):
    trainer, stock = (build("SFT", label_smoothing_factor=0.1) for _ in range(2))
    gb.hf.patch_trainer(trainer, strict=True)
    with mock.patch.object(gb, "linear_cross_entropy", wraps=gb.linear_cross_entropy) as op:
        assert_trains_alike(trainer, stock)
    assert [call.kwargs["label_smoothing"] for call in op.call_args_list] == [0.1] * 4


def another_seam(change):
    stock = trl.trainer.utils._ChunkedLogProbFunction

    class Changed:
        forward = stock.forward if change == "values" else lambda ctx, hidden, weight, targets, top_p: None

        @staticmethod
        def apply(*args):
            return stock.apply(*args[:4], 2 * args[4], *args[5:])

    return Changed


@pytest.mark.parametrize(
    ("change", "cause"), [("values", "something else"), ("arguments", "top_p"), ("version", "major version")]
)
def test_an_unknown_trl_keeps_its_head(build, monkeypatch, change, cause):
    if change == "version":
        monkeypatch.setattr(trl, "__version__", "2.0.0")
    else:
        monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", another_seam(change))
    trainer = build("SFT")
    with pytest.raises(gb.hf.FusionLostError, match=cause):
        gb.hf.patch_trainer(trainer, strict=True)
    with pytest.warns(gb.hf.FusionLostWarning, match=cause):
        patch = gb.hf.patch_trainer(trainer)
    assert_trains_alike(trainer, build("SFT"))
    assert cause in head_findings(patch)[0].detail and not patch.calls["head"] and patch.calls["norm"]


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("older", ["1.17.1", "1.20.0"])
def test_an_older_release(tmp_path, older):
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, f"trl=={older}")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    version = run(sys.executable, "-c", "import trl; print(trl.__version__)", env=environment)
    assert version.strip() == older
    files = Path(__file__), Path(__file__).with_name("test_trl_distillation.py")
    run(sys.executable, "-m", "pytest", "-q", *files, cwd=ROOT, env=environment)


def test_a_model_that_was_patched_before_the_trainer_was_built(build):
    def patched_first(name, args, **keywords):
        args.model_init_kwargs = None
        model = gb.hf.patch(transformers.AutoModelForCausalLM.from_pretrained(name)).model
        return trl.DPOTrainer(model, copy.deepcopy(model), args=args, **keywords)

    trainer = build("DPO", kind=patched_first)
    patch = gb.hf.patch_trainer(trainer, strict=True)
    assert_trains_alike(trainer, build("DPO"))
    assert patch.calls["head"] == 10 and all(finding.fused for finding in patch.findings)
