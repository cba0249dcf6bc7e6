"""Gated DeltaNet layers, LFM2's convolution and gated norms under the patch."""

import copy
import inspect
import pickle
import re
import sys
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import gradbook as gb
import gradbook.hf
from gradbook.hf import FusionLostError, FusionLostWarning
from gradbook.hf.layers.mixer_probe import Layer
from hybrids import DELTA, FAMILIES, collated, hybrid, mixer_of, packages_installed
from padded import DEVICE, padded, pair, with_lora
from tiny_adapters import adapt, quantise
from tiny_models import assert_same, batch, error, step, tiny

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")
QWEN_TARGETS = ["in_proj_qkv", "in_proj_z", "out_proj"]


def mixer_calls(patch):
    return patch.calls["conv"], patch.calls["delta_rule"]


def line_of(patch, kind="delta_rule"):
    (found,) = [finding for finding in patch.findings if finding.kind == kind]
    return found


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5_moe_text", "qwen4_text"])
def test_the_whole_layer_is_fused(family):
    model, stock, patch = pair(hybrid(family, use_cache=True, output_gate_type="sigmoid"))
    for inputs in padded(), padded(left=True):
        assert_same(step(model, inputs), step(stock, inputs))
    assert mixer_calls(patch) == (2, 0 if family == "lfm2" else 2)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_the_kernels_run_it(kernel_device, family):
    model, stock, patch = pair(hybrid(family))
    assert_same(step(model), step(stock))
    assert patch.calls["conv"] == 1


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_one_probe_serves_all_the_layers(family):
    model = hybrid(family, num_hidden_layers=3, layer_types=[hybrid(family).config.layer_types[0]] * 3)
    with mock.patch.object(Layer, "check", autospec=True, side_effect=Layer.check) as check:
        patch = gradbook.hf.patch(model)
    assert check.call_count == 1
    assert sum(each.fused for each in patch.findings if each.kind in ("conv", "delta_rule")) == 3


def test_the_switch():
    model, stock, patch = pair(hybrid(), linear_attention=False)
    assert_same(step(model), step(stock))
    assert mixer_calls(patch) == (0, 0)
    assert line_of_norm(patch).detail == "gated_rms_norm(eps=1e-06, activation='silu')"


def line_of_norm(patch):
    return next(finding for finding in patch.findings if finding.name.endswith("linear_attn.norm"))


class Copies(TorchDispatchMode):
    """The sizes of the tensors that are copied or joined, outside the kernels and the rule."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_ours = not any(re.search("triton|delta_rule", frame.f_code.co_filename) for frame in frames())
        if is_ours and op.overloadpacket.__name__ in (
            "cat",
            "clone",
            "copy_",
            "_to_copy",
            "stack",
            "add",
            "zeros",
        ):
            self.sizes.append(result.numel())
        return result


def frames():
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


@pytest.mark.parametrize("family", DELTA)
def test_nothing_wide_is_copied_in_either_pass(kernel_device, family):
    model, _, _ = pair(hybrid(family))
    tokens = 20
    x = torch.randn(1, tokens, 32, device=DEVICE, requires_grad=True)
    with Copies() as copies:
        y = mixer_of(model)(x)
        torch.autograd.grad(y, [x, *mixer_of(model).parameters()], torch.empty_like(y).normal_())
    assert copies.sizes
    assert max(copies.sizes) < tokens * 32


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_with_lora(family, checkpoints):
    model = with_lora(hybrid(family))
    if checkpoints:
        model.gradient_checkpointing_enable()
    model, stock, patch = pair(model)
    assert_same(step(model, padded()), step(stock, padded()))
    assert patch.calls["conv"] == 1 + checkpoints
    adapters = [each for each in patch.findings if re.search(r"0\.(linear_attn|conv)\.\w*proj", each.name)]
    assert {(each.kind, each.fused) for each in adapters} == {("adapter", True)}


def test_the_projections_of_the_input_are_one_node():
    model, _, _ = pair(adapt(hybrid(), QWEN_TARGETS))
    x = torch.randn(1, 5, 32, device=DEVICE, requires_grad=True)
    y = mixer_of(model)(x)
    nodes, readers = [y.grad_fn], set()
    for node in nodes:  # it grows meanwhile
        for earlier, _ in node.next_functions:
            readers |= {node} if getattr(earlier, "variable", None) is x else set()
            nodes += [] if earlier is None else [earlier]
    assert len(readers) == 1


def test_four_bit_weights_under_a_budget():
    model, stock, patch = pair(adapt(quantise(hybrid().cpu(), DEVICE), QWEN_TARGETS), activation_bytes=25_000)
    assert_same(step(model, padded()), step(stock, padded()))
    assert patch.calls["delta_rule"] == 2, "it was recomputed"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_in_16_bits_it_is_as_near_to_float32_as_stock(family, autocast):
    exact = step(hybrid(family), padded())
    model, stock, patch = pair(hybrid(family) if autocast else hybrid(family).bfloat16())
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        assert error(step(model, padded()), exact) < 2 * error(step(stock, padded()), exact)
    assert patch.calls["conv"] == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_callers_boundaries_with_the_packages(family):
    with packages_installed(hybrid(family)):
        model, stock, patch = pair(hybrid(family))
        inputs = collated((5, 1, 7))
        assert_same(step(model, inputs), step(stock, inputs))
        for name in "seq_idx", "cu_seq_lens_q":
            assert_same(step(model, inputs | {name: None}), step(stock, inputs | {name: None}))
        assert error(step(stock, inputs | {"seq_idx": None}), step(stock, inputs)) > 0.01
        rows = batch(2, 6, DEVICE) | {
            "seq_idx": torch.tensor([[0, 0, 1, 1, 1, 2], [2, 2, 2, 2, 0, 0]], device=DEVICE)
        }
        assert_same(step(model, rows), step(stock, rows))
    assert patch.calls["conv"] == 4


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_callers_boundaries_without_them(family):
    """Older versions of transformers then ignore boundaries, and so must we. Newer ones refuse them."""
    model, stock, patch = pair(hybrid(family))
    inputs = collated((5, 7))
    got = step(model, inputs)
    try:
        expected = step(stock, inputs)
    except ValueError:
        with packages_installed(stock):
            expected = step(stock, inputs)
    assert_same(got, expected)
    assert patch.calls["conv"] == 1


def test_a_keyword_that_only_fla_knows_runs_the_models_own_code():
    with packages_installed(hybrid()):
        model, _, _ = pair(hybrid(), strict=True)
        with pytest.raises(FusionLostError, match="the call has scale"):
            step(model, scale=0.5)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_generation_after_training(family):
    model, stock, patch = pair(hybrid(family, use_cache=True), strict=True)
    for each in model, stock:
        step(each)
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert patch.calls["conv"] == 1, "the config's cache does not stop a training step's ops"
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    got, expected = (
        each.eval().generate(batch(device=DEVICE)["input_ids"], **options) for each in (model, stock)
    )
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert patch.calls["conv"] == 1


def test_a_training_step_fills_a_cache_only_if_it_is_asked_to():
    model, stock, _ = pair(hybrid(use_cache=True))
    ids = batch(device=DEVICE)["input_ids"]

    def continued(model, **options):
        cache = model(ids[:, :5], **options).past_key_values
        return model(ids[:, 5:], past_key_values=cache).logits

    with pytest.raises(RuntimeError, match="call the model with use_cache=True"):
        continued(model)
    with pytest.warns(FusionLostWarning, match="it has a cache to fill"):
        torch.testing.assert_close(continued(model, use_cache=True), continued(stock), rtol=1e-4, atol=1e-4)


def test_a_cache_that_a_models_own_forward_brings_is_read():
    model, stock, _ = pair(hybrid(use_cache=True))
    ids = batch(device=DEVICE)["input_ids"]
    for each in model, stock:
        with torch.no_grad():
            cache = each(ids).past_key_values
        (name,) = {"cache", "past_key_values"} & inspect.signature(each.model.forward).parameters.keys()
        bring = {name: cache}
        each.model.register_forward_pre_hook(
            lambda _, args, kwargs, bring=bring: (args, kwargs | bring), with_kwargs=True
        )
    with pytest.warns(FusionLostWarning, match="it has a cache to fill"):
        torch.testing.assert_close(model(ids).logits, stock(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", DELTA)
def test_a_hooked_norm_is_called(family):
    model, stock, patch = pair(hybrid(family))
    for each in model, stock:
        norm = next(child for name, child in mixer_of(each).named_children() if "norm" in name)
        norm.register_forward_hook(lambda module, args, y: y * args[1].cos())
    assert_same(step(model), step(stock))
    assert patch.calls["delta_rule"] == 1


def test_copies_and_pickles():
    model, stock, _ = pair(hybrid())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(step(twin), step(stock))
        assert mixer_of(twin)._gradbook.history.used == 1


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2"])
def test_under_the_compiler_the_ops_still_run(family):
    model, stock, patch = pair(hybrid(family))
    graphs = []
    torch._dynamo.reset()
    mixer_of(model).compile(backend=lambda graph, inputs: graphs.append(graph.code) or graph, fullgraph=True)
    assert_same(step(model, padded()), step(stock, padded()))
    assert ("causal_conv1d" if family == "lfm2" else "gated_delta_layer") in graphs[0]
    assert line_of(patch, "conv" if family == "lfm2" else "delta_rule").fused


EDITS = {
    "beta = b.sigmoid()": "beta = b.tanh()",
    "use_qk_l2norm_in_kernel=True": "use_qk_l2norm_in_kernel=False",
    "z = self.in_proj_z(hidden_states)": "z = self.in_proj_z(hidden_states).clamp(max=1e4)",
    "b = self.in_proj_b(hidden_states)": "b = self.in_proj_b(hidden_states * 2)",
    "query, key, value = torch.split": "key, query, value = torch.split",
    "hidden_states = apply_mask_to_padding_states(hidden_states, attention_mask)": "pass",
    "out_proj(core_attn_out)": "out_proj(core_attn_out * (2 if self.layer_idx == 1 else 1))",
    "return output": "return output * 1.001",
}


@pytest.mark.parametrize("line", [None, *EDITS])
def test_a_layer_that_computes_something_else_is_left_alone(line):
    model = hybrid()
    kind = type(mixer_of(model))
    source = "if True:\n" + inspect.getsource(inspect.unwrap(kind.forward))
    assert line is None or line in source
    scope = dict(vars(sys.modules[kind.__module__]))
    exec(source if line is None else source.replace(line, EDITS[line]), scope)
    mixer_of(model).__class__ = type("Renamed", (kind,), {"forward": scope["forward"]})
    assert line_of(gradbook.hf.patch(model)).fused == (line is None)


def test_a_change_after_patching_is_noticed():
    model, stock, _ = pair(hybrid("olmo_hybrid"))
    step(model)
    for each in model, stock:
        mixer_of(each).allow_neg_eigval = not mixer_of(each).allow_neg_eigval
    with pytest.warns(FusionLostWarning, match="allow_neg_eigval has changed"):
        assert_same(step(model), step(stock))


def test_a_users_own_rule_is_left_alone():
    model = hybrid()
    source = sys.modules[type(mixer_of(model)).__module__]
    plain = source.torch_chunk_gated_delta_rule

    def rule(q, k, v, g, beta, use_qk_l2norm_in_kernel, **options):
        return plain(q, k, v.clamp(max=1e4), g, beta, use_qk_l2norm_in_kernel=True)

    with mock.patch.object(source, "torch_chunk_gated_delta_rule", rule):
        assert line_of(gradbook.hf.patch(model)).detail == "its delta rule is not transformers' own"


@pytest.mark.parametrize(
    ("family", "sizes", "op"),
    [
        ("mamba2", {"num_heads": 4}, "swiglu, then rms_norm"),
        ("nemotron_h", {"n_groups": 2, "mamba_num_heads": 4}, "in 2 groups"),
        ("kimi_linear", {"linear_num_heads": 2, "linear_head_dim": 8}, "activation='sigmoid'"),
        ("falcon_h1", {"mamba_d_ssm": 64, "mamba_rms_norm": True, "mamba_n_groups": 2}, "in 2 groups"),
    ],
)
def test_the_gated_norms_of_other_families(family, sizes, op):
    model, stock, patch = pair(tiny(family, use_cache=False, **sizes))
    assert_same(step(model), step(stock))
    gated = [finding for finding in patch.findings if op in finding.detail]
    assert gated
    assert all(finding.fused for finding in gated)


class GeluGatedNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))
        self.eps = 1e-6

    def forward(self, x, gate):
        return F.rms_norm(x, (8,), self.weight, self.eps) * F.gelu(gate)


def test_a_norm_with_another_gate_is_left_alone():
    (finding,) = gradbook.hf.patch(GeluGatedNorm()).findings
    assert not finding.fused


@pytest.mark.parametrize("is_hooked", [False, True])
def test_our_module_loads_qwens_layer(device, is_hooked):
    theirs = mixer_of(hybrid()).to(device)
    ours = gb.nn.GatedDeltaNet(32, 2, 4, 16, 8, device=device)
    ours.load_state_dict(theirs.state_dict())
    if is_hooked:
        ours.norm.register_forward_hook(lambda *args: None)
    x, dy = torch.randn(2, 1, 12, 32, device=device)

    def results(layer, y):
        y.backward(dy)
        return {"y": y.detach()} | {name: parameter.grad for name, parameter in layer.named_parameters()}

    packed = ours(x, torch.tensor([0, 5, 5, 12], dtype=torch.int32, device=device))
    apart = torch.cat([theirs(piece) for piece in x.split([5, 7], 1)], 1)
    assert_same(results(ours, packed), results(theirs, apart))


def test_our_own_layer_refuses_an_adapter_on_its_convolution():
    layer = gb.nn.GatedDeltaNet(16, key_heads=1, key_dim=4)
    peft.inject_adapter_in_model(peft.LoraConfig(r=12, target_modules=["conv1d"]), layer)
    with pytest.raises(TypeError, match="an adapter on it would do nothing"):
        layer(torch.ones(1, 5, 16))
