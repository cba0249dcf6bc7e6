"""Layers that are nearly what an op computes must be left alone, whatever they are called."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import gradbook as gb
import gradbook.hf
from tiny_models import assert_same, counting, step, tiny


def unit(x, eps=1e-6):
    return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.formula = nn.Parameter(torch.ones(16)), formula

    def forward(self, x):
        return self.formula(x, self.weight, self.training)


class MLP(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.b, self.a, self.c = nn.Linear(8, 24), nn.Linear(8, 24), nn.Linear(24, 8)
        self.formula = formula

    def forward(self, x):
        b = self.b(x)
        return self.c(self.formula(self.a(x), b, self.training))


def finding(layer):
    (only,) = gb.hf.patch(nn.Sequential(layer)).findings
    return only


@pytest.mark.parametrize(
    ("formula", "detail"),
    [
        (lambda x, w, _: unit(x.float(), 3e-4).mul(w.float()).to(x.dtype), "rms_norm(eps=0.0003)"),
        (lambda x, w, _: (unit(x.float()) * (1 + w.float())).to(x.dtype), "weight_offset=1"),
        (lambda x, w, _: unit(x.float()).to(x.dtype) * w, "round_before_weight=True"),
    ],
)
def test_a_norms_variant_is_measured(formula, detail):
    found = finding(RMSNorm(formula))
    assert found.fused and detail in found.detail


NEARLY_NORMS = {
    "centred": lambda x, w, _: unit(x - x.mean(-1, keepdim=True)) * w,
    "eps outside the root": lambda x, w, _: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * w,
    "half an offset": lambda x, w, _: unit(x) * (w + 0.5),
    "squared weight": lambda x, w, _: unit(x) * w * w,
    "slightly scaled": lambda x, w, _: unit(x) * w * 1.0005,
    "in groups": lambda x, w, _: unit(x.unflatten(-1, (2, 8))).flatten(-2) * w,
    "distant clamp": lambda x, w, _: unit(x.clamp(max=1e20)) * w,
    "float16 clamp": lambda x, w, _: unit(x.clamp(max=6e4) if x.dtype == torch.float16 else x) * w,
    "frozen statistic": lambda x, w, _: (
        x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + 1e-6) * w
    ),
    "frozen weight": lambda x, w, _: unit(x) * w.detach(),
    "rare dropout": lambda x, w, training: F.dropout(unit(x) * w, 1e-9, training),
    "other in evaluation": lambda x, w, training: unit(x) * w * (1 if training else 2),
}


@pytest.mark.parametrize("name", NEARLY_NORMS)
def test_nearly_a_norm(name):
    assert not finding(RMSNorm(NEARLY_NORMS[name])).fused


@pytest.mark.parametrize(
    ("formula", "activation"),
    [
        (lambda g, u, _: u * g * torch.sigmoid(g), "swiglu"),
        (lambda g, u, _: F.silu(u) * g, "swiglu"),
        (lambda g, u, _: F.gelu(g, approximate="tanh") * u, "geglu"),
        (lambda g, u, _: F.gelu(g) * u, "geglu_exact"),
        (
            lambda g, u, _: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
            "situ_glu(gate_cap=4.0, up_cap=25.0)",
        ),
    ],
)
def test_an_mlps_wiring_and_activation_are_measured(formula, activation):
    mlp, x = MLP(formula), 5 * torch.randn(3, 8)
    expected = mlp(x)
    assert finding(mlp).detail == f"{activation} and c"
    assert_close(mlp(x), expected)


class SiTU(nn.Module):
    def __init__(self, cap):
        super().__init__()
        self.cap = cap

    def forward(self, g, u, training):
        return self.cap * torch.tanh(g / self.cap) * torch.sigmoid(g) * u


def test_caps_are_measured():
    mlp, x = MLP(SiTU(3)), 5 * torch.randn(3, 8)
    expected = mlp(x)
    assert finding(mlp).detail == "situ_glu(gate_cap=3.0, up_cap=None) and c"
    assert_close(mlp(x), expected)


NEARLY_GLUS = {
    "quick gelu": lambda g, u, _: g * torch.sigmoid(1.702 * g) * u,
    "relu": lambda g, u, _: F.relu(g) * u,
    "distant clamp": lambda g, u, _: F.silu(g.clamp(max=1e20)) * u,
    "distant softcap": lambda g, u, _: F.silu(g) * 1e5 * torch.tanh(u / 1e5),
    "shifted up": lambda g, u, _: F.silu(g) * (u + 1e-3),
    "frozen gate": lambda g, u, _: F.silu(g).detach() * u,
    "rounded": lambda g, u, _: (F.silu(g) * u).bfloat16().to(g.dtype),
    "widened": lambda g, u, _: (F.silu(g) * u).float(),
    "dropout": lambda g, u, training: F.dropout(F.silu(g) * u, 0.1, training),
}


@pytest.mark.parametrize("name", NEARLY_GLUS)
def test_nearly_a_glu(name):
    assert not finding(MLP(NEARLY_GLUS[name]).eval()).fused


@pytest.mark.parametrize(
    "record", [lambda self, x: self.log.append(x), lambda self, x: setattr(self, "log", x)]
)
def test_a_layer_with_a_side_effect(record):
    class LoggingNorm(nn.RMSNorm):
        def forward(self, x):
            record(self, x)
            return super().forward(x)

    norm = LoggingNorm(8)
    norm.log = []
    assert not finding(norm).fused
    assert norm.log == []


def test_layers_of_one_class_are_judged_apart():
    model = tiny("llama")
    model.model.layers[1].input_layernorm.variance_epsilon = 0.5
    model.model.layers[1].mlp.act_fn = nn.ReLU()
    expected = step(model)
    gb.hf.patch(model)
    with counting() as calls:
        assert_same(step(model), expected)
    assert (calls["norm"], calls["mlp"]) == (5, 1)


def test_a_rotation_the_other_way_is_left_alone(monkeypatch):
    stock = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: stock(q, k, cos, -sin))
    model = tiny("llama")
    expected = step(model)
    patch = gb.hf.patch(model)
    assert_same(step(model), expected)
    assert [f.fused for f in patch.findings if f.kind == "rope"] == [False, False]


def test_probes_disturb_nothing():
    model = tiny("seed_oss", residual_dropout=0.5).eval()
    model.model.layers[0].train()
    modes = [module.training for module in model.modules()]
    weights, rng = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    assert "dropout" in str(gb.hf.patch(model))
    assert torch.equal(torch.get_rng_state(), rng)
    assert [module.training for module in model.modules()] == modes
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_probes_need_no_weights_and_ignore_the_callers_modes():
    expected = gb.hf.patch(tiny("gemma2")).findings
    model = tiny("gemma2").to("meta", torch.bfloat16)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), gb.backend("triton"):
        assert gb.hf.patch(model).findings == expected


def double(module, args, output):
    return 2 * output


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def parametrise(module):
    torch.nn.utils.parametrize.register_parametrization(module, "weight", Doubled())


def wrap_forward(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


CHANGES = {
    "eps": lambda m: setattr(m.model.norm, "eps", 0.5),
    "norm hook": lambda m: m.model.norm.register_forward_hook(double),
    "norm parametrised": lambda m: parametrise(m.model.norm),
    "activation": lambda m: setattr(m.model.layers[0].mlp, "act_fn", nn.Tanh()),
    "activation hook": lambda m: m.model.layers[0].mlp.act_fn.register_forward_hook(double),
    "gate hook": lambda m: m.model.layers[0].mlp.gate_proj.register_forward_hook(double),
    "down hook": lambda m: m.model.layers[0].mlp.down_proj.register_forward_hook(double),
    "down parametrised": lambda m: parametrise(m.model.layers[0].mlp.down_proj),
    "down wrapped": lambda m: wrap_forward(m.model.layers[0].mlp.down_proj),
    "head hook": lambda m: m.lm_head.register_forward_hook(double),
    "head pre-hook": lambda m: m.lm_head.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "head backward hook": lambda m: m.lm_head.register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)),
    "head parametrised": lambda m: parametrise(m.lm_head),
    "head wrapped": lambda m: wrap_forward(m.lm_head),
    "head in a container": lambda m: setattr(m, "lm_head", nn.Sequential(m.lm_head, nn.Tanh())),
    "softcap": lambda m: setattr(m.config, "final_logit_softcapping", 0.5),
    "loss": lambda m: setattr(m, "loss_function", lambda logits, *_, **__: logits.square().mean()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching_is_never_bypassed(name):
    stock, patched = (tiny("gemma2", num_hidden_layers=1) for _ in range(2))
    gb.hf.patch(patched)
    before = step(patched)
    for model in (stock, patched):
        CHANGES[name](model)
    expected = step(stock)
    assert_same(step(patched), expected)
    assert not torch.allclose(
        expected["model.embed_tokens.weight"], before["model.embed_tokens.weight"], 1e-3
    )


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k)),
        (modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x * self.weight),
    ],
)
def test_code_replaced_after_patching_is_never_bypassed(monkeypatch, owner, name, replacement):
    stock, patched = tiny("llama"), tiny("llama")
    patch = gb.hf.patch(patched)
    monkeypatch.setattr(owner, name, replacement)
    assert_same(step(patched), step(stock))
    assert "has been replaced" in str(patch)


def test_probes_run_on_one_thread_and_leave_the_count_alone():
    seen = []

    def formula(x, weight, training):
        seen.append(torch.get_num_threads())
        return unit(x) * weight

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        gb.hf.patch(nn.Sequential(RMSNorm(formula)))
        assert set(seen) == {1} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
