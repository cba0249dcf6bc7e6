"""Stacked experts, patched against unpatched, with and without LoRA."""

import copy
import io
import re
import types
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from torch.testing import assert_close
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import gradbook as gb
import gradbook.hf
from gradbook.hf.core import probe
from gradbook.hf.layers.experts import FusedExperts
from model_table import MODEL_TYPES, NEEDS, TOLERANCE, build
from tiny_adapters import adapt, config, shake
from tiny_experts import STACKS, experts_of, with_expert_lora
from tiny_models import assert_same, batch, error, step, tiny

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")


def details(patch, kind):
    return {finding.detail for finding in patch.findings if finding.kind == kind}


def patched_with_stock(model, **options):
    stock = copy.deepcopy(model)
    return gb.hf.patch(model, **options), stock


FAMILIES = {
    "qwen3_moe": ({}, "experts of swiglu"),
    "mixtral": ({"hidden_act": "gelu_pytorch_tanh"}, "experts of geglu"),
    # Its stacks are square, and most of its activations are beyond the limit.
    "gpt_oss": ({"intermediate_size": 32, "hidden_size": 32}, "interleaved, transposed, with biases"),
    "gemma4_text": (
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
        "experts of geglu",
    ),
    "deepseek_v4": ({"swiglu_limit": 0.3}, "clamped_swiglu(limit=0.3"),
}
SETTINGS = NEEDS | {  # with which each has experts
    "doge": {"is_moe": True, "num_experts": 16, "num_experts_per_tok": 2},
    "gemma4": FAMILIES["gemma4_text"][0],
    "gemma4_text": FAMILIES["gemma4_text"][0],
    "dots3_note_text": {"num_key_value_heads": 2, "num_hidden_layers": 2},
    "qwen4_exp": {"num_hidden_layers": 2},
    "qwen4_exp_text": {"num_hidden_layers": 2},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_is_the_stock_one(family, device):
    settings, described = FAMILIES[family]
    model = tiny(family, num_hidden_layers=1, **settings).to(device)
    if family == "gpt_oss":
        experts_of(model)[0].limit = 0.3
    patch, stock = patched_with_stock(model)
    assert_same(step(model), step(stock))
    (detail,) = details(patch, "experts")
    assert described in detail and patch.calls["experts"] == 1


@pytest.mark.parametrize("name", ["eager", "batched_mm"])
def test_each_of_transformers_functions_is_served(name):
    patch, stock = patched_with_stock(tiny("mixtral"))
    for model in patch.model, stock:
        model.set_experts_implementation(name)
    assert_same(step(patch.model), step(stock))
    assert patch.calls["experts"] == 2


@pytest.mark.parametrize(
    ("family", "reason"),
    [("nemotron_h", "no gate"), *((name, "ExpertsInterface") for name in ("llama4_text", "dbrx", "doge"))],
)
def test_other_experts_say_why_they_are_not_fused(family, reason):
    (detail,) = details(gb.hf.patch(tiny(family, **SETTINGS.get(family, {}))), "experts")
    assert reason in detail


def defines_experts(family):
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(family)
    sources = (file.read_text(encoding="utf-8") for file in folder.glob("modeling_*.py"))
    return any(re.search(r"^class \w+(Experts?|MoE|MoeBlock|Router)\(", x, re.MULTILINE) for x in sources)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*filter(defines_experts, MODEL_TYPES)])
def test_every_family_with_experts_matches_stock_or_says_why_not(family):
    """The families come from transformers' source, so one that the patch overlooks fails here."""
    if family == "dots3_note":
        pytest.skip("its audio tower cannot be built tiny; dots3_note_text is its decoder")
    if family == "doge" and transformers.__version__.startswith("5.17."):
        pytest.skip("with experts, this version's own forward raises")
    model, _, expected = build(family, SETTINGS.get(family, {}))
    patch = gb.hf.patch(model)
    assert error(step(model), expected) < TOLERANCE
    findings = [finding for finding in patch.findings if finding.kind == "experts"]
    assert findings and all(finding.detail for finding in findings)
    assert patch.calls["experts"] == sum(finding.fused for finding in findings)


def test_only_that_model_changes_and_undo_restores_it():
    model = tiny("mixtral")
    name = model.config._experts_implementation
    other = type(model)(model.config)
    patch = gb.hf.patch(model)
    step(other)
    assert model.config._experts_implementation == name and not patch.calls
    patch.undo()
    assert all(experts.config is model.config for experts in experts_of(model))
    step(model)


def test_the_op_runs_inside_another_librarys_forward():
    model = with_expert_lora("mixtral")
    for experts in experts_of(model):
        add_hook_to_module(experts, ModelHook())
    expected = step(model)
    patch = gb.hf.patch(model)
    assert_same(step(model), expected)
    assert (patch.calls["experts"], patch.calls["adapter"]) == (2, 6)


def gated(function):
    def _apply_gate(self, packed):
        return function(*packed.chunk(2, -1))

    return _apply_gate


GATES = {
    "a far clamp of the gate alone": lambda g, u: F.silu(g.clamp(max=1e9)) * u,
    "a clamp after the activation": lambda g, u: F.silu(g).clamp(max=7) * u.clamp(-7, 7),
    "two limits": lambda g, u: F.silu(g.clamp(max=7)) * u.clamp(-8, 8),
    "a gate clamped on both sides": lambda g, u: F.silu(g.clamp(-7, 7)) * u.clamp(-7, 7),
    "up before gate": lambda g, u: F.silu(u) * g,
    "dropout": lambda g, u: F.dropout(F.silu(g) * u, 1e-9),
}


@pytest.mark.parametrize("case", GATES)
def test_another_unit_is_left_alone(case, monkeypatch):
    monkeypatch.setattr(MixtralExperts, "_apply_gate", gated(GATES[case]))
    patch, stock = patched_with_stock(tiny("mixtral", num_hidden_layers=1))
    assert_same(step(patch.model), step(stock))
    assert [finding.fused for finding in patch.findings if finding.kind == "experts"] == [False]


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4"])
def test_the_verdict_does_not_depend_on_the_probes_samples(family):
    experts = experts_of(tiny(family, num_hidden_layers=1, swiglu_limit=0.3))[0]
    for seed in range(10):
        with probe.isolated():
            torch.manual_seed(seed)
            assert {"eager", "grouped_mm", "batched_mm"} <= FusedExperts(experts).wiring.functions.keys()


def test_a_far_clamp_is_found(monkeypatch):
    gate = gated(lambda g, u: F.silu(g.clamp(max=1e4)) * u.clamp(-1e4, 1e4))
    monkeypatch.setattr(MixtralExperts, "_apply_gate", gate)
    (detail,) = details(gb.hf.patch(tiny("mixtral")), "experts")
    assert "limit=10000.0" in detail


def test_the_layout_is_what_the_code_does_and_not_what_it_says():
    model = tiny("gpt_oss", num_hidden_layers=1, intermediate_size=32, hidden_size=32)
    model.set_experts_implementation("eager")
    (experts,) = experts_of(model)
    experts.is_concatenated = True
    patch, stock = patched_with_stock(model)
    assert_same(step(model), step(stock))
    assert patch.calls["experts"] == 1
    experts.is_transposed = False  # the eager code does not read this
    patch = gb.hf.patch(model)
    assert_same(step(model), step(stock))
    assert not patch.calls["experts"]


CHANGES = {
    "its limit has changed": lambda experts: setattr(experts, "limit", 0.2),
    "its _apply_gate has been replaced": lambda experts: setattr(
        experts, "_apply_gate", types.MethodType(lambda *args: 2 * GptOssExperts._apply_gate(*args), experts)
    ),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_after_patching_keeps_the_adapters(cause):
    patch, stock = patched_with_stock(with_expert_lora("gpt_oss"))
    for model in patch.model, stock:
        step(model)
        CHANGES[cause](experts_of(model)[0])
    with pytest.warns(gb.hf.FusionLostWarning, match=cause):
        assert_same(step(patch.model), step(stock))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("order", ["before", pytest.param("after", marks=pytest.mark.slow)])
def test_lora_makes_no_merged_copy(family, order, device):
    stock = with_expert_lora(family).to(device)
    model = tiny(family)
    patch = gb.hf.patch(model) if order == "before" else None
    model = with_expert_lora(model).to(device)
    model.gradient_checkpointing_enable()
    patch = patch or gb.hf.patch(model)
    assert_same(step(model), step(stock))
    assert (patch.calls["experts"], patch.calls["adapter"]) == (4, 12)  # each layer runs twice
    assert details(patch, "adapter") == {"LoRA", "LoRA on experts"}
    assert model.state_dict().keys() == stock.state_dict().keys()
    merges = []
    for each in model, stock:
        with torch.profiler.profile() as profile:
            step(each)
        merges.append(sum(event.count for event in profile.key_averages() if event.key == "aten::baddbmm"))
    assert merges[0] == 0 < merges[1]


@pytest.mark.parametrize("stacks", [STACKS[:1], STACKS[1:], [*STACKS, "experts.down_proj_bias"]])
def test_lora_on_some_parameters(stacks):
    patch, stock = patched_with_stock(with_expert_lora("gpt_oss", stacks))
    assert_same(step(patch.model), step(stock))
    assert patch.calls["experts"] == 2


def test_with_adapters_switched_off_the_op_gets_pefts_merged_weights():
    patch, stock = patched_with_stock(with_expert_lora("qwen3_moe"), adapter=False)
    for _ in range(2):
        assert_same(step(patch.model), step(stock))
    assert (patch.calls["experts"], patch.calls["adapter"]) == (4, 0)


def test_all_linear_reaches_the_experts():
    patch, stock = patched_with_stock(adapt(tiny("qwen3_moe"), "all-linear", r=3), strict=True)
    assert_same(step(patch.model), step(stock))
    assert "LoRA on experts" in details(patch, "adapter") and patch.calls["adapter"] == 2 * (4 + 2)


def test_lora_under_autocast_is_as_close_to_float32_as_pefts(device):
    model = with_expert_lora(tiny("qwen3_moe", num_experts_per_tok=4).bfloat16()).to(device)
    exact = step(copy.deepcopy(model).float())
    patch, stock = patched_with_stock(model)
    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = step(model), step(stock)
    assert patch.calls["experts"] == 2
    assert error(ours, exact) < 1.5 * error(theirs, exact)


def test_several_disabled_and_merged_adapters():
    model = with_expert_lora("qwen3_moe")
    patch = gb.hf.patch(model)
    stock = with_expert_lora("qwen3_moe")
    for each in model, stock:
        torch.manual_seed(2)
        each.add_adapter("other", config(["q_proj"], target_parameters=STACKS, r=5, use_rslora=True))
        shake(each)

    def both(change):
        logits = []
        for each in model, stock:
            change(each)
            logits.append(each(input_ids=batch()["input_ids"]).logits)
        assert_close(*logits, atol=1e-4, rtol=1e-4)
        return logits[0]

    seen = [both(lambda m: m.set_adapter("other"))]
    seen.append(both(lambda m: m.base_model.set_adapter(["default", "other"])))
    assert_same(step(model), step(stock))
    seen.append(both(lambda m: m.base_model.disable_adapter_layers()))
    both(lambda m: m.base_model.enable_adapter_layers())
    assert_close(both(lambda m: m.merge_adapter()), seen[1], atol=1e-4, rtol=1e-4)
    assert_close(both(lambda m: m.base_model.disable_adapter_layers()), seen[2], atol=1e-4, rtol=1e-4)
    assert patch.calls["experts"] == 2 * 7
    assert not any(torch.allclose(seen[i - 1], seen[i], atol=1e-2) for i in range(3))


def test_merging_and_unloading_leaves_fused_experts():
    patch, stock = patched_with_stock(with_expert_lora("gpt_oss"))
    merged = patch.model.merge_and_unload().eval()
    ids = batch()["input_ids"]
    assert_close(merged(ids).logits, stock.eval()(ids).logits, atol=1e-4, rtol=1e-4)
    assert patch.calls["experts"] == 2


def test_an_adapter_is_saved_and_loaded_as_pefts(tmp_path):
    patch, stock = patched_with_stock(with_expert_lora("qwen3_moe"))
    patch.model.save_pretrained(tmp_path)
    base = tiny("qwen3_moe")
    late = gb.hf.patch(base)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True, low_cpu_mem_usage=True)
    assert_same(step(loaded.train()), step(stock))
    assert late.calls["adapter"] == 6


def test_copies_and_pickles():
    patch, stock = patched_with_stock(with_expert_lora("gpt_oss"))
    file = io.BytesIO()
    torch.save(patch, file)
    assert b"gradbook.hf.layers" not in file.getvalue()
    file.seek(0)
    for other in copy.deepcopy(patch), torch.load(file, weights_only=False):
        assert_same(step(other.model), step(stock))
        assert (other.calls["experts"], other.calls["adapter"]) == (2, 6)
        assert experts_of(other.model)[0].config._config is other.model.config
    assert not patch.calls


def test_generation():
    patch, stock = patched_with_stock(with_expert_lora("qwen3_moe").eval())
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (m.generate(batch()["input_ids"], **settings).logits for m in (patch.model, stock))
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert patch.calls["experts"] == 6


@pytest.mark.parametrize("fuse_compiled", [False, True])
def test_under_the_compiler(fuse_compiled):
    patch, stock = patched_with_stock(tiny("mixtral", num_hidden_layers=1), fuse_compiled=fuse_compiled)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    patch.model.model.layers[0].mlp.compile(backend=backend, fullgraph=True)
    assert_same(step(patch.model), step(stock))
    assert ("gradbook.experts" in "".join(graphs)) == fuse_compiled


def test_the_budget_knows_the_experts_work_and_scratch(monkeypatch):
    from gradbook.hf.memory.forward_pass import ForwardPass

    added = []
    add = ForwardPass.add
    monkeypatch.setattr(ForwardPass, "add", lambda *args: added.append(args[2:]) or add(*args))
    patch, stock = patched_with_stock(with_expert_lora("qwen3_moe"), activation_bytes=10**9)
    step(patch.model)
    cost, _, workspace = added[-1]
    experts = experts_of(stock)[0]
    slots = batch()["input_ids"].numel() * stock.config.num_experts_per_tok
    assert cost.work[1] == slots * experts.gate_up_proj[0].numel()
    assert workspace >= 2 * cost.kept[0] + slots * stock.config.hidden_size * 4
    roomy = patch.memory
    for limit, level in (roomy.kept - 1, "mlp"), (roomy.least, "layer"):
        patch = gb.hf.patch(patch.model, activation_bytes=limit)
        assert_same(step(patch.model), step(stock))
        assert level in patch.memory.recomputed and patch.memory.kept <= limit
