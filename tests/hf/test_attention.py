"""The stand-ins on the way to the rotation: they save work where they can, and change nothing."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

import gradbook as gb
import gradbook.hf
from gradbook.hf.core.subclass import override_of
from gradbook.hf.layers.norm import FusedNorm
from gradbook.hf.linear import run
from gradbook.ops.core.rebuilt import Source, remember
from modern_families import SHARED_KEYS
from tiny_models import assert_same, batch, step, tiny
from watch import Watch


def nodes(y):
    """The names of the autograd nodes behind `y`."""
    seen, waiting = set(), [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.name() for node in seen]


@pytest.mark.parametrize(
    ("model_type", "settings", "switches", "joined"),
    [
        ("qwen3", {"attention_bias": True}, {}, 1),
        ("gemma3_text", {}, {}, 1),
        ("qwen3", {}, {"norm": False}, 0),
        ("olmo2", {}, {}, 0),  # its norms span all heads
        ("glm4_moe", {"use_qk_norm": True}, {}, 0),  # half of each head turns
        ("olmo", {"clip_qkv": 0.5}, {}, 0),  # it clamps q, k and v in place
    ],
)
def test_what_is_joined(model_type, settings, switches, joined):
    model = tiny(model_type, num_hidden_layers=1, **settings)
    expected = step(model)
    patch = gb.hf.patch(model, **switches)
    assert_same(step(model), expected)
    names = nodes(model(**batch()).loss)
    assert (names.count("RMSNormRoPEBackward"), names.count("_ProjectionBackward")) == (joined, 3)
    assert ("takes in q_norm and k_norm" in str(patch)) == (joined or model_type == "glm4_moe")


@pytest.mark.parametrize("child", ["q_proj", "v_proj", "q_norm", "k_norm"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_hook_on_a_child_runs_once(child, when):
    model = tiny("qwen3", num_hidden_layers=1)
    plain, hook = copy.deepcopy(model), mock.Mock(side_effect=lambda module, args, y: y.flip(-1))
    patch = gb.hf.patch(model) if when == "after" else None
    for each in model, plain:
        getattr(each.model.layers[0].self_attn, child).register_forward_hook(hook)
    patch = patch or gb.hf.patch(model)
    assert_same(step(model), step(plain))
    assert hook.call_count == 2
    assert ("takes in" in str(patch)) == child.endswith("proj")


def is_linear(layer):
    return isinstance(layer, nn.Linear)


class Attention(nn.Module):
    """Like Qwen3's until `twist` is set, which the probe has then not seen."""

    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(8, 8), nn.Linear(8, 8)
        self.q_norm, self.k_norm = Qwen3RMSNorm(4), Qwen3RMSNorm(4)
        self.twist = None

    def forward(self, x, position_embeddings):
        twist, x = self.twist, x + 0
        if twist == "a checkpoint":
            q = checkpoint(lambda x: self.q(x), x, use_reentrant=False).view(1, -1, 2, 4)
        else:
            q = self.q(x.clone() if twist == "another input" else x).view(1, -1, 2, 4)
        if twist == "a skipped projection":
            return q
        if twist == "a child's type and attributes":
            self.k.factor = 2 if is_linear(self.k) else 3
            q = q + self._modules["k"].factor
        if twist == "another thread":
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(self.k, x).result().grad_fn.name() != "_ProjectionBackward"
        if twist == "a changed input":
            x.mul_(2)
        with torch.set_grad_enabled(twist != "a projection without gradients"):
            k = self.k(x).view(1, -1, 2, 4)
        if twist == "a second call":
            k = k + self.k(x).view(1, -1, 2, 4).mul_(3)
        with torch.set_grad_enabled(twist != "a norm without gradients"):
            given, normed = q, self.q_norm(q)
        q, k = normed.transpose(1, 2), self.k_norm(k).transpose(1, 2)
        if twist == "a change before the transpose's use":
            normed.mul_(2)
        if twist == "a norm's input changed":
            given.detach().zero_()
        if twist == "an autograd function":
            q = checkpoint(torch.sin, q, use_reentrant=True)
        if twist == "no rotation":
            return q
        if twist == "a norm's output changed in place":
            q *= 2
            k.neg_()
        extra = torch.cat([q, 2 - k]).sum() if twist == "a norm's output used twice" else 0
        if twist == "an error":
            raise KeyError
        if twist == "keywords":
            return sum(apply_rotary_pos_emb(q=q, k=k, cos=position_embeddings[0], sin=position_embeddings[1]))
        return sum(apply_rotary_pos_emb(q, k, *position_embeddings)) + extra


@pytest.mark.parametrize(
    "twist",
    [
        None,
        "another input",
        "a changed input",
        "a projection without gradients",
        "a second call",
        "a norm without gradients",
        "a norm's output changed in place",
        "a norm's output used twice",
        "a change before the transpose's use",
        "a checkpoint",
        "a child's type and attributes",
        "another thread",
        "no rotation",
        "a skipped projection",
        "keywords",
        "two epsilons",
    ],
)
def test_any_other_use_gets_what_the_child_would_give(twist):
    plain = Attention()
    for layer in plain.q, plain.k:
        layer.weight.requires_grad_(twist != "a changed input")  # or autograd would refuse the change
    plain.k_norm.variance_epsilon = 0.5 if twist == "two epsilons" else 1e-6
    patched = copy.deepcopy(plain)
    gb.hf.patch(patched)
    x, tables, results = torch.randn(1, 3, 8, requires_grad=True), torch.randn(2, 1, 3, 4).unbind(), []
    for layer in plain, patched:
        layer.twist = twist
        y = layer(x, tables)
        leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
        results.append((y, torch.autograd.grad(y.square().sum(), leaves, allow_unused=True)))
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert twist or {"RMSNormRoPEBackward", "_ProjectionBackward"} <= set(nodes(y))


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize(("twist", "calls"), [(None, 1), ("a skipped projection", 0)])
def test_a_hook_on_a_parameter_runs_only_for_a_gradient(name, twist, calls):
    layer, hook = Attention(), mock.Mock(side_effect=torch.neg)
    gb.hf.patch(layer)
    layer.twist = twist
    getattr(layer.k, name).register_hook(hook)
    layer(torch.ones(1, 3, 8, requires_grad=True), torch.ones(2, 1, 3, 4).unbind()).sum().backward()
    assert hook.call_count == calls


def test_the_probe_sees_an_input_that_changes_between_projections():
    layer = Attention()
    layer.twist = "a changed input"
    layer.q.requires_grad_(False)
    gb.hf.patch(layer)
    y = layer(torch.ones(1, 3, 8, requires_grad=True), torch.ones(2, 1, 3, 4).unbind())
    y.sum().backward()
    assert nodes(y).count("_ProjectionBackward") == 0  # each is alone


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("twist", "message"),
    [("a norm's input changed", "changed a norm's input in place"), ("an autograd function", "norm=False")],
)
def test_a_use_that_cannot_be_served_is_named(twist, message):
    layer = Attention()
    gb.hf.patch(layer)
    layer.twist = twist
    with pytest.raises(RuntimeError, match=message):
        layer(torch.ones(1, 3, 8, requires_grad=True), torch.ones(2, 1, 3, 4).unbind())


def test_a_layer_that_does_not_rotate_gets_real_tensors():
    seen = []

    def attention(module, q, k, *args, **kwargs):
        seen.extend([type(q), type(k)])
        return transformers.AttentionInterface()["sdpa"](module, q, k, *args, **kwargs)

    transformers.AttentionInterface.register("watched", attention)
    model = tiny("exaone4", layer_types=["sliding_attention", "full_attention"], sliding_window=4)
    model.config._attn_implementation = "watched"
    expected = step(model)
    gb.hf.patch(model)
    assert_same(step(model), expected)
    assert set(seen) == {torch.Tensor}
    assert nodes(model(**batch()).loss).count("RMSNormRoPEBackward") == 1


def test_an_error_leaves_no_stand_in_behind():
    layer = Attention()
    gb.hf.patch(layer)
    layer.twist = "an error"
    with pytest.raises(KeyError):
        layer(torch.ones(1, 3, 8, requires_grad=True), None)
    assert layer.k is layer._modules["k"] and layer.k_norm is layer._modules["k_norm"]


def test_threads_may_share_a_model():
    model = tiny("qwen3", use_cache=False).eval()
    batches = [batch(seed=seed)["input_ids"] for seed in range(24)]
    expected = [model(ids).logits for ids in batches]
    gb.hf.patch(model)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda ids: model(ids).logits, batches)), expected, rtol=1e-4, atol=1e-5)
    assert type(model.model.layers[0].self_attn.q_proj) is nn.Linear


class Centred(FusedNorm):
    """Another kind of norm, written as a subclass: it subtracts the mean first."""

    def run(self, module, x):
        y = self.centre(x, module.weight)
        remember(y, Source((x, module.weight), self.centre))
        return y

    @staticmethod
    def centre(x, weight):
        return torch.nn.functional.layer_norm(x, weight.shape, weight)


def test_another_kind_of_norm_is_neither_rotated_nor_rebuilt_as_an_rms_norm():
    stock = tiny("qwen3", num_hidden_layers=1)
    model = copy.deepcopy(stock)
    gb.hf.patch(model)
    for name in "input_layernorm", "self_attn.q_norm", "self_attn.k_norm":
        theirs, ours = (each.model.layers[0].get_submodule(name) for each in (stock, model))
        theirs.forward = partial(Centred.centre, weight=theirs.weight)
        override_of(ours).__class__ = Centred
    assert_same(step(model), step(stock))


def test_a_checkpoint_does_not_repeat_a_lone_projection():
    model = tiny("llama", num_hidden_layers=1)
    gb.hf.patch(model)
    attention = model.model.layers[0].self_attn
    x = torch.randn(1, 3, attention.q_proj.in_features, requires_grad=True)
    tables = model.model.rotary_emb(x, torch.arange(3)[None])
    with Watch() as watch:
        y = checkpoint(lambda x: attention(x, tables, None)[0], x, use_reentrant=False)
        y.sum().backward()
    assert watch.matmuls.count(attention.o_proj.weight.data_ptr()) == 2  # y and dx


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "glm4_moe_lite"])
def test_a_rotation_that_regroups_its_pairs_or_takes_a_complex_table(device, family):
    model = tiny(family, num_key_value_heads=2).to(device)
    stock = copy.deepcopy(model)
    patch = gb.hf.patch(model)
    assert_same(step(model), step(stock))
    assert patch.calls["rope"] == 2


def test_projections_are_shared_though_q_is_rotated_before_k_is_made():
    def build():
        return tiny("gemma4_text", **SHARED_KEYS).double()

    gb.hf.patch(model := build())
    with mock.patch.object(run, "outputs", wraps=run.outputs) as outputs:
        assert_same(step(model), step(build()))
    together = [call.args[0] for call in outputs.call_args_list if len(call.args[0]) > 1]
    owners = [layer.self_attn for layer in model.model.layers[:2]]  # the others reuse their keys and values
    assert together == [[each.q_proj, each.k_proj, each.v_proj] for each in owners]
