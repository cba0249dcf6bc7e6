"""The report says what ran, and a lost fusion is never silent."""

import types
import warnings

import pytest
import torch
import transformers
from transformers.models.gemma import modeling_gemma
from transformers.models.llama import modeling_llama

import gradbook as gb
import gradbook.hf
from tiny_models import assert_same, batch, counting, step, tiny

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")


def fused(patch, kind):
    return [finding.fused for finding in patch.findings if finding.kind == kind]


@pytest.mark.parametrize(
    ("model_type", "calls"),
    [
        ("qwen3", {"norm": 9, "rope": 2, "mlp": 2, "head": 1}),
        ("mixtral", {"norm": 5, "rope": 2, "experts": 2, "head": 1}),
    ],
)
def test_calls_are_counted_and_shown(model_type, calls):
    patch = gb.hf.patch(tiny(model_type), strict=True)
    assert not patch.calls and "calls" not in str(patch)
    with counting() as ops:
        step(patch.model)
    assert patch.calls == calls and ops.total() == patch.calls.total()
    shown = ", ".join(f"{kind} {count}" for kind, count in calls.items())
    assert str(patch).splitlines()[-1].split(maxsplit=2) == ["fused", "calls", shown]
    assert not gb.hf.patch(patch.model).calls


def doubled(self, x):
    return 2 * x


def replace_norms(model):
    for layer in model.model.layers:
        layer.input_layernorm.forward = types.MethodType(doubled, layer.input_layernorm)


LOSSES = {
    "another library has replaced its forward": ("norm", replace_norms),
    "variance_epsilon has changed": ("norm", lambda m: setattr(m.model.norm, "variance_epsilon", 0.5)),
    "act_fn has a hook": (
        "mlp",
        lambda m: m.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None),
    ),
    "lm_head has a hook": ("head", lambda m: m.lm_head.register_forward_hook(lambda *_: None)),
}


@pytest.mark.parametrize("cause", LOSSES)
def test_a_lost_fusion_warns_once_or_raises(cause):
    (kind, change), stock = LOSSES[cause], tiny("llama")
    patch, strict = gb.hf.patch(tiny("llama")), gb.hf.patch(tiny("llama"), strict=True)
    for model in stock, patch.model, strict.model:
        step(model)
        change(model)
    with pytest.warns(gb.hf.FusionLostWarning, match=f"gradbook.*{kind}.*{cause}") as caught:
        for _ in range(2):
            assert_same(step(patch.model), step(stock))
    assert len(caught) == 1 and not all(fused(patch, kind)) and cause in str(patch)
    for _ in range(2):
        with pytest.raises(gb.hf.FusionLostError, match=cause):
            step(strict.model)


def test_what_was_never_fused_is_reported_and_does_not_warn():
    model = tiny("llama")
    model.lm_head.register_forward_hook(lambda *_: None)
    patch = gb.hf.patch(model, strict=True)
    step(model)
    assert fused(patch, "head") == [False]


def test_only_training_through_the_logits_loses_the_head():
    patch = gb.hf.patch(tiny("llama"))
    logits = patch.model(batch()["input_ids"]).logits
    assert fused(patch, "head") == [False] and "has not run" in str(patch)
    with pytest.warns(gb.hf.FusionLostWarning, match="without labels"):
        logits.sum().backward()
    step(patch.model)
    assert fused(patch, "head") == [True]


def test_training_in_evaluation_mode_is_reported():
    patch = gb.hf.patch(tiny("llama").eval())
    loss = patch.model(**batch()).loss
    with pytest.warns(gb.hf.FusionLostWarning, match=r"call model\.train\(\)"):
        loss.backward()
    step(patch.model.train())
    assert fused(patch, "head") == [True]


def test_experts_that_run_another_function():
    from transformers.integrations import moe

    patch = gb.hf.patch(tiny("mixtral"))
    patch.model.config._experts_implementation_internal = "sonicmoe"
    assert fused(patch, "experts") == [False, False]
    moe.ALL_EXPERTS_FUNCTIONS["fused elsewhere"] = lambda self, x, *_: x
    patch.model.config._experts_implementation_internal = "fused elsewhere"
    try:
        with pytest.warns(gb.hf.FusionLostWarning, match='"fused elsewhere" experts'):
            step(patch.model)
    finally:
        del moe.ALL_EXPERTS_FUNCTIONS["fused elsewhere"]
    assert fused(patch, "experts") == [False, False] and not patch.calls["experts"]


@pytest.mark.parametrize("interleave", [False, True])
def test_deepseeks_rope_is_fused_in_both_layouts(interleave):
    model = tiny("deepseek_v3", rope_interleave=interleave, num_key_value_heads=2, head_dim=8)
    patch = gb.hf.patch(model, strict=True)
    step(model)
    assert fused(patch, "rope") == [True, True] and patch.calls["rope"] == 2


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("qwen4_text", {"num_hidden_layers": 4}, "is called in a way that the op does not take"),
    ],
)
def test_a_call_that_was_never_fusable_is_reported_without_a_warning(model_type, settings, reason):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    model = tiny(model_type, use_cache=False, **settings)
    expected = step(model)
    patch = gb.hf.patch(model, strict=True)
    assert_same(step(model), expected)
    assert any(reason in finding.detail and not finding.fused for finding in patch.findings)


@pytest.mark.parametrize(
    ("model_type", "autocast", "reason"),
    [("mamba", False, "its input is wider than its weight"), ("zaya", True, "is called in a way")],
)
def test_a_models_own_mix_of_dtypes_is_reported_without_a_warning(model_type, autocast, reason):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    model = tiny(model_type, use_cache=False, num_experts_per_tok=1)
    patch = gb.hf.patch(model if autocast else model.bfloat16(), strict=True)
    with torch.autocast("cpu", enabled=autocast):
        step(model)
    assert any(reason in finding.detail and not finding.fused for finding in patch.findings)


def test_rotary_tables_that_come_to_need_a_gradient_warn():
    stock, model = tiny("llama"), gb.hf.patch(tiny("llama")).model
    for each in stock, model:
        each.model.rotary_emb.register_forward_hook(lambda _, x, y: tuple(t.requires_grad_() for t in y))
    with pytest.warns(gb.hf.FusionLostWarning, match="apply_rotary_pos_emb is given tensors"):
        assert_same(step(model), step(stock))


def test_the_report_is_ascii():
    patch = gb.hf.patch(tiny("qwen3"), activation_bytes=2**20)
    step(patch.model)
    assert b"2 x model.layers.*.mlp" in str(patch).encode("ascii")


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_layers_are_not_called_fused(whole):
    torch._dynamo.reset()
    patch = gb.hf.patch(tiny("llama", use_cache=False), strict=True)
    for module in [patch.model] if whole else patch.model.model.layers:
        module.compile(backend="aot_eager", fullgraph=True)
    step(patch.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(patch.model)
    assert patch.calls == ({"head": 2} if whole else {"norm": 2, "head": 2})
    assert (fused(patch, "norm"), fused(patch, "mlp")) == ([False] * 4 + [not whole], [False] * 2)
    assert fused(patch, "head") == [True] and "left to the compiler" in str(patch)


def turn_the_other_way(x):
    first, second = x.chunk(2, -1)
    return torch.cat((second, -first), -1)


HELPERS = {
    "rotate_half": ("llama", modeling_llama, turn_the_other_way),
    "forward": ("llama", transformers.activations.SiLUActivation, lambda self, x: x.tanh()),
    "silu": ("llama", torch.nn.functional, lambda x: x.tanh()),
    "_norm": ("gemma", modeling_gemma.GemmaRMSNorm, lambda self, x: x.tanh()),
}


@pytest.mark.parametrize("name", HELPERS)
def test_a_replaced_helper_is_never_bypassed(monkeypatch, name):
    model_type, owner, replacement = HELPERS[name]
    before, earlier = step(tiny(model_type)), gb.hf.patch(tiny(model_type))
    monkeypatch.setattr(owner, name, replacement)
    expected = step(tiny(model_type))
    assert not torch.isclose(expected["loss"], before["loss"], rtol=1e-5)
    assert_same(step(gb.hf.patch(tiny(model_type), strict=True).model), expected)
    with pytest.warns(gb.hf.FusionLostWarning, match=f"{name} has been replaced"):
        assert_same(step(earlier.model), expected)


def test_a_helper_replaced_on_one_layer_is_never_bypassed():
    stock, patched = tiny("gemma"), gb.hf.patch(tiny("gemma")).model
    for model in stock, patched:
        model.model.norm._norm = torch.tanh
    with warnings.catch_warnings(action="ignore"):
        assert_same(step(patched), step(stock))
