"""`patch(fp8=True)`, along a user's path."""

import copy
import io
import warnings
from unittest import mock

import pytest
import torch
import transformers

import gradbook as gb
import gradbook.hf
from gradbook.hf.linear import fp8_rule
from gradbook.lab.tape import tapes_for_graphs
from gradbook.measure.accuracy import relative_error
from gradbook.ops.linear import fp8_norm, projection
from gradbook_reference import fp8
from padded import hybrid, padded
from tiny_adapters import adapt, quantise
from tiny_models import batch, step, tiny

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")

MODELS = {
    "full": lambda: tiny("llama"),
    "biases": lambda: tiny("llama", attention_bias=True, mlp_bias=True),
    "packed": lambda: tiny("phi3"),
    "lora": lambda: adapt(tiny("llama")),
    "qlora": lambda: adapt(quantise(tiny("llama", hidden_size=64, intermediate_size=128), quant_type="nf4")),
}


def patched(kind="full", **options):
    model = MODELS[kind]()
    return model, gradbook.hf.patch(model, fp8=True, **options)


def distance(got, wanted):
    """Over all the gradients together."""
    names = [name for name in wanted if name != "loss" and wanted[name] is not None]
    return relative_error(*(torch.cat([each[name].flatten() for name in names]) for each in (got, wanted)))


def same_bits(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def details(patch):
    return {(finding.fused, finding.detail) for finding in patch.findings if finding.kind == "fp8"}


@pytest.fixture
def as_a_gpu(monkeypatch):
    """The CPU follows the rule of a card that has FP8, with limits that suit the tiny models."""
    monkeypatch.setattr(fp8_rule, "emulates", lambda device: False)
    monkeypatch.setattr(fp8_rule, "has_fp8", lambda device: True)
    monkeypatch.setattr(fp8_rule, "FEWEST_FEATURES", 32)
    monkeypatch.setattr(fp8_rule, "FEWEST_TOKENS", 8)
    monkeypatch.setattr(fp8_rule, "FEWEST_VALUES", 16 * 32)
    monkeypatch.setattr(fp8_rule, "HEAD_FEWEST_ROWS", 16)
    monkeypatch.setattr(fp8_rule, "HEAD_FEWEST_PRODUCTS", 0)


@pytest.mark.parametrize("kind", MODELS)
def test_every_projection_rounds_and_the_gradient_stays_near(kind):
    wanted = step(MODELS[kind](), batch())
    model, patch = patched(kind)
    got = step(model, batch())
    assert 0.02 < distance(got, wanted) < 0.3
    assert patch.calls["fp8"] == 2 * (4 if kind == "packed" else 7)
    assert patch.calls["mlp"] == 2 and patch.calls["head"] == 1
    assert details(patch) == {(True, "FP8 from nf4, emulated" if kind == "qlora" else "FP8, emulated")}
    same_bits(step(model, batch()), got)
    patch.undo()
    same_bits(step(model, batch()), wanted)


def test_forward_is_fp8_linear_in_each_projection_whatever_else_is_fused():
    by_hand = tiny("llama")
    for layer in by_hand.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = lambda x, layer=layer: gb.fp8_linear(x, layer.weight)
    wanted = step(by_hand, batch())
    model, patch = patched(norm=False, rope=False, mlp=False, head=False, attention=False)
    same_bits(step(model, batch()), wanted)
    assert patch.calls["fp8"] == 14
    assert relative_error(step(patched()[0], batch())["loss"], wanted["loss"]) < 1e-5


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_the_norms_cast_their_outputs(kind):
    with mock.patch.object(fp8_norm, "cast", wraps=fp8_norm.cast) as cast:
        step(patched(kind)[0], batch())
    assert cast.call_count == 2  # each layer's o_proj


@pytest.mark.parametrize(("kind", "tokens", "chunks"), [("full", 8, 1), ("full", 7, 0), ("lora", 8, 0)])
def test_a_trained_heads_gradients_use_it_on_enough_tokens(as_a_gpu, kind, tokens, chunks):
    model, patch = patched(kind)
    with mock.patch.object(fp8, "cast_both_ways", wraps=fp8.cast_both_ways) as cast, gb.backend("reference"):
        step(model.cpu(), {name: x.cpu() for name, x in batch(length=tokens).items()})
    assert cast.call_count == chunks and patch.calls["head"] == 1


def test_a_hybrids_mixer_uses_it_too():
    model = hybrid("qwen3_5_text")
    wanted = step(model, batch())
    patch = gradbook.hf.patch(model, fp8=True)
    assert 0.02 < distance(step(model, batch()), wanted) < 0.5
    assert patch.calls["fp8"] == 5 + 3 + 7 and patch.calls["delta_rule"] == 1


@pytest.mark.parametrize("kind", ["full", "lora", "qlora"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_weights_under_autocast(kind, dtype):
    model, patch = patched(kind)
    with torch.autocast("cpu", dtype):
        got = step(model, batch())
    assert all(x.dtype == torch.float32 for x in got.values()) and patch.calls["fp8"] == 14
    assert 0.02 < distance(got, step(MODELS[kind](), batch())) < 0.3


def test_adapters_can_be_merged_and_the_model_trained_on():
    model, patch = patched("lora")
    wanted = step(MODELS["lora"]().merge_and_unload().requires_grad_(), batch())
    assert 0.02 < distance(step(model.merge_and_unload().requires_grad_(), batch()), wanted) < 0.3
    assert patch.calls["fp8"] == 14


def test_it_is_off_by_default():
    model = tiny("llama")
    patch = gradbook.hf.patch(model)
    step(model, batch())
    assert "fp8" not in patch.calls and "fp8" not in str(patch)
    assert type(model.model.layers[0].mlp.up_proj) is torch.nn.Linear


def test_evaluation_and_the_state_dict_are_as_without_it():
    plain = tiny("llama").eval()
    gradbook.hf.patch(plain)
    model, patch = patched()
    step(model, batch())
    with torch.no_grad():
        same_bits(model.eval()(**batch()).logits, plain(**batch()).logits)
    assert patch.calls["fp8"] == 14
    same_bits(model.state_dict(), plain.state_dict())


def test_adapters_may_be_added_after_patching():
    model, patch = patched()
    same_bits(step(adapt(model), batch()), step(patched("lora")[0], batch()))
    assert patch.calls["fp8"] == patch.calls["adapter"] == 14


def test_a_copy_and_a_pickle_stay_in_fp8():
    model, _ = patched()
    wanted = step(model, batch())
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in copy.deepcopy(model), torch.load(file, weights_only=False):
        same_bits(step(other, batch()), wanted)


@pytest.mark.parametrize("kind", ["full", "biases", "qlora"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(kind, reentrant):
    model, _ = patched(kind)
    model.enable_input_require_grads()
    wanted = step(model, batch())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    same_bits(step(model, batch()), wanted)


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_budget_gives_the_same_bits(kind):
    model, patch = patched(kind, activation_bytes=2**30)
    wanted = step(model, batch())
    model, patch = patched(kind, activation_bytes=patch.memory.kept // 2)
    same_bits(step(model, batch()), wanted)
    assert set(patch.memory.recomputed) != {"nothing"}


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_an_mlp_in_tiles(kind, monkeypatch):
    wanted = step(patched(kind)[0], batch())
    monkeypatch.setattr(projection.tiled_mlp, "CPU_TILE", 5)
    tiles = []
    monkeypatch.setattr(
        projection, "Tiles", lambda *parts, real=projection.Tiles: tiles.append(1) or real(*parts)
    )
    model, _ = patched(kind, offload=True)
    model.gradient_checkpointing_enable()
    got = step(model, batch())
    assert tiles and relative_error(got["loss"], wanted["loss"]) < 1e-6
    assert distance(got, wanted) < 0.1


def test_packing_and_replay_and_weights_that_change_under_the_graphs():
    eager, _ = patched()
    model, patch = patched(pack=True, replay=True)
    inputs = {name: x.cpu() for name, x in padded().items()}
    with tapes_for_graphs():
        for _ in range(4):
            step(model, inputs)
        for each in eager, model:
            for weight in each.parameters():
                weight.data.mul_(2 if weight.ndim == 2 else 1)
        got, wanted = step(model, inputs), step(eager, inputs)
    assert all(finding.fused for finding in patch.step_findings), str(patch)
    assert patch.calls["fp8"] == 5 * 14
    assert relative_error(got["loss"], wanted["loss"]) < 1e-5 and distance(got, wanted) < 0.01


def test_the_compiler_is_not_left_to_multiply_in_16_bits():
    model, _ = patched(norm=False, rope=False, mlp=False)
    mlp = model.model.layers[0].mlp
    x = torch.randn(5, 32, requires_grad=True)
    compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True)
    got, wanted = (
        [y := f(x), *torch.autograd.grad(y.sum(), [x, *mlp.parameters()])] for f in (compiled, mlp)
    )
    torch.testing.assert_close(got, wanted)


def test_a_hooked_layer_is_called_and_stays_in_fp8():
    model, patch = patched()
    seen = []
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *_: seen.append(1))
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: seen.append(1))
    step(model, batch())
    assert len(seen) == 2 and patch.calls["fp8"] == 14


def test_a_router_stays_in_16_bits():
    model = tiny("qwen2_moe")
    patch = gradbook.hf.patch(model, fp8=True)
    step(model, batch())
    left = {finding.name.rpartition(".")[2] for finding in patch.findings if not finding.fused}
    assert "shared_expert_gate" in left and patch.calls["fp8"] == 14


def test_narrow_layers_and_short_batches_stay_in_16_bits_and_the_report_says_so(as_a_gpu, monkeypatch):
    plain = tiny("llama")
    gradbook.hf.patch(plain)
    model, patch = patched(strict=True)
    step(model, batch(length=8))
    assert patch.calls["fp8"] == 14
    same_bits(step(model, batch(length=7)), step(plain, batch(length=7)))
    assert patch.calls["fp8"] == 14 and "the batch is too small to gain" in str(patch)
    monkeypatch.setattr(fp8_rule, "FEWEST_FEATURES", 33)
    monkeypatch.setattr(fp8_rule, "HEAD_FEWEST_ROWS", 33)
    model, patch = patched(strict=True)
    assert "it is too small to gain" in str(patch)
    same_bits(step(model, batch()), step(plain, batch()))
    assert "fp8" not in patch.calls and not any(fused for fused, _ in details(patch))


@pytest.mark.parametrize(("features", "tokens"), [(1024, 4096), (2048, 2048), (4096, 1024), (8192, 1024)])
def test_the_fewest_tokens_for_each_width(monkeypatch, features, tokens):
    monkeypatch.setattr(fp8_rule, "has_fp8", lambda device: True)
    gpu = torch.device("cuda")
    assert fp8_rule.obstacle(gpu, features, tokens) is None
    assert "batch" in fp8_rule.obstacle(gpu, features, tokens - 1).text
    assert "features" in fp8_rule.obstacle(gpu, 1023, 2**20).text


@pytest.mark.parametrize(
    ("tokens", "features", "classes", "gains"),
    [(4096, 2048, 128256, True), (2048, 2048, 128256, False), (1024, 8192, 128256, False),
     (16384, 1024, 128256, False), (4096, 4096, 32000, False), (8192, 4096, 32000, True)],
)  # fmt: skip
def test_the_least_head(monkeypatch, tokens, features, classes, gains):
    monkeypatch.setattr(fp8_rule, "emulates", lambda device: False)
    monkeypatch.setattr(fp8_rule, "has_fp8", lambda device: True)
    head = torch.nn.Linear(features, classes, device="meta")
    assert fp8_rule.head_gains(head, torch.empty(tokens)) == gains


def test_a_card_without_fp8_warns_once_and_runs_in_16_bits(as_a_gpu, monkeypatch):
    monkeypatch.setattr(fp8_rule, "has_fp8", lambda device: False)
    plain = tiny("llama")
    gradbook.hf.patch(plain)
    model, patch = patched()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            same_bits(step(model, batch()), step(plain, batch()))
    assert ["compute capability 8.9" in str(warning.message) for warning in caught] == [True]
    assert "fp8" not in patch.calls and "compute capability 8.9" in str(patch)
    with pytest.raises(gradbook.hf.FusionLostError, match="fp8"):
        step(patched(strict=True)[0], batch())


def test_under_the_compiler_too_a_card_without_fp8_warns(monkeypatch):
    monkeypatch.setattr(fp8_rule, "emulates", lambda device: False)
    layer = patched()[0].model.layers[0].mlp.up_proj
    x = torch.randn(5, 32)
    with pytest.warns(gradbook.hf.FusionLostWarning, match="compute capability"):
        y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(y, x @ layer.weight.T)


def test_a_trainer_learns_and_saves_a_model_that_needs_no_fp8(tmp_path):
    model = tiny("llama")
    rows = [{name: x[0] for name, x in batch().items()}] * 8
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=6, learning_rate=1e-2, report_to=[], save_strategy="no"
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    patch = gradbook.hf.patch_trainer(trainer, fp8=True)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    assert patch.calls["fp8"] == 6 * 14 and after < before - 1
    trainer.save_model()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded(**{name: x[None] for name, x in rows[0].items()}).loss.item() == pytest.approx(after, 1e-4)
