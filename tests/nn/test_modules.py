import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradbook as gb
from gradbook_reference.glu import ACTIVATIONS, definition

LOSSES = [(gb.nn.CrossEntropyLoss, gb.cross_entropy), (gb.nn.LinearCrossEntropyLoss, gb.linear_cross_entropy)]


def results(output, *inputs):
    upstream = torch.linspace(-1, 2, output.numel(), device=output.device).view_as(output)
    return output, *torch.autograd.grad(output, inputs, upstream)


def test_rms_norm_replaces_torchs(device):
    theirs, ours = nn.RMSNorm(12, eps=1e-2, device=device), gb.nn.RMSNorm(12, 1e-2, device=device)
    nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 12, device=device, requires_grad=True)
    assert_close(results(ours(x), x, ours.weight), results(theirs(x), x, theirs.weight))


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm_starts_with_a_gain_of_one(offset):
    norm = gb.nn.RMSNorm(4, weight_offset=offset, device="meta", dtype=torch.float64).to_empty(device="cpu")
    norm.reset_parameters()
    x = torch.ones(4, dtype=torch.float64)
    assert norm.weight.dtype == torch.float64
    assert_close(norm(x), x, rtol=1e-6, atol=0)


def test_rms_norm_can_round_as_llama_does():
    norm = gb.nn.RMSNorm(64, round_before_weight=True, dtype=torch.bfloat16)
    nn.init.normal_(norm.weight)
    x = torch.randn(4, 64).bfloat16()
    assert torch.equal(norm(x), norm.weight * F.rms_norm(x.float(), [64], eps=1e-6).bfloat16())


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_tables_make_attention_relative(device, interleaved):
    rotary = gb.nn.RotaryEmbedding(8, 100.0, interleaved=interleaved)
    q, k = torch.randn(2, 1, 1, 3, 8, device=device)

    def scores(*positions):
        q_out, k_out = gb.rope(q, k, *rotary(torch.tensor(positions, device=device)), interleaved=interleaved)
        return q_out @ k_out.mT

    assert_close(scores(0, 1, 2), scores(7, 8, 9))
    assert not torch.allclose(scores(0, 1, 2), scores(0, 2, 4))


def test_rotary_angles_stay_in_float32():
    positions = torch.tensor([[256, 257]])
    with torch.autocast("cpu", torch.bfloat16):
        cos, sin = gb.nn.RotaryEmbedding(4, 100.0, dtype=torch.bfloat16).bfloat16()(positions)
    angle = positions[..., None] * torch.tensor([1, 0.1, 1, 0.1])
    assert_close((cos, sin), (angle.cos(), angle.sin()))


def test_rotary_loads_stored_frequencies_only_if_they_are_its_own():
    stored = {"inv_freq": torch.tensor([1.0, 0.1]).bfloat16()}
    gb.nn.RotaryEmbedding(4, 100.0).load_state_dict(stored)
    with pytest.raises(RuntimeError, match="other frequencies"):
        gb.nn.RotaryEmbedding(4).load_state_dict(stored)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_mlp(device, activation):
    mlp = gb.nn.GatedMLP(6, 10, activation, bias=True, device=device)
    x = (4 * torch.randn(2, 3, 6, device=device)).requires_grad_()
    expected = mlp.down_proj(definition(mlp.gate_proj(x), mlp.up_proj(x), activation))
    assert_close(results(mlp(x), x, *mlp.parameters()), results(expected, x, *mlp.parameters()))


def test_gated_mlp_keeps_only_gate_and_up():
    mlp, saved = gb.nn.GatedMLP(6, 10), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        mlp(torch.randn(7, 6, requires_grad=True))
    assert [x.shape for x in saved].count((7, 10)) == 2


def test_gated_mlp_never_bypasses_a_hook():
    mlp, x = gb.nn.GatedMLP(6, 10), torch.randn(3, 6)
    expected = 2 * mlp(x)
    mlp.down_proj.register_forward_hook(lambda module, args, output: 2 * output)
    assert_close(mlp(x), expected)


@pytest.mark.parametrize("model_type", ["llama", "phi3", "gemma"])
def test_modules_replace_those_of_transformers(model_type):
    pytest.importorskip("transformers")
    from tiny_models import tiny

    body, gemma = tiny(model_type).model, model_type == "gemma"
    mlp = gb.nn.GatedMLP(32, 48, "geglu" if gemma else "swiglu")
    norm = gb.nn.RMSNorm(32, body.config.rms_norm_eps, weight_offset=float(gemma))
    x, positions = torch.randn(1, 5, 32), torch.arange(5)[None]
    for ours, theirs in [(mlp, body.layers[0].mlp), (norm, body.norm)]:
        ours.load_state_dict(theirs.state_dict())
        assert_close(ours(x), theirs(x))
    rotary = gb.nn.RotaryEmbedding(16)
    rotary.load_state_dict(body.rotary_emb.state_dict())
    assert_close(rotary(positions), body.rotary_emb(x, positions))


def test_cross_entropy_loss_replaces_torchs(device):
    theirs = nn.CrossEntropyLoss(torch.rand(7), label_smoothing=0.1).to(device)
    ours = gb.nn.CrossEntropyLoss(class_weights=torch.ones(7), label_smoothing=0.1).to(device)
    ours.load_state_dict(theirs.state_dict())
    z, target = (
        torch.randn(3, 7, device=device, requires_grad=True),
        torch.tensor([1, -100, 6], device=device),
    )
    assert_close(results(ours(z, target), z), results(theirs(z, target), z))


def test_linear_cross_entropy_loss(device):
    loss = gb.nn.LinearCrossEntropyLoss(reduction="sum", logit_scale=0.5)
    inputs = h, w, b = [torch.randn(s, device=device, requires_grad=True) for s in [(3, 8), (7, 8), (7,)]]
    target, weights = torch.tensor([1, -100, 6], device=device), torch.rand(3, device=device)
    expected = F.cross_entropy(0.5 * F.linear(h, w, b), target, reduction="none") @ weights
    assert_close(results(loss(h, w, target, b, token_weights=weights), *inputs), results(expected, *inputs))
    assert not loss.state_dict()


@pytest.mark.parametrize(("module", "op"), LOSSES)
def test_a_loss_module_has_every_keyword_of_its_op(module, op):
    keywords = {
        p.name: p.default for p in inspect.signature(op).parameters.values() if p.kind is p.KEYWORD_ONLY
    }
    for operand in ("bias", "low_rank"):  # arguments of `forward`
        keywords.pop(operand, None)
    assert type(module().options) is dict
    assert module().options == keywords


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_options_follow_the_module(clone):
    loss = clone(gb.nn.LinearCrossEntropyLoss(class_weights=torch.ones(3))).double()
    assert loss.options["class_weights"].dtype == torch.float64
    loss.load_state_dict({"class_weights": torch.full([3], 2.0)}, assign=True)
    loss.reduction = "sum"
    assert loss.options["class_weights"].tolist() == [2, 2, 2]
    assert loss.options["reduction"] == loss.reduction == "sum"


def test_a_loss_module_uses_the_buffers_that_it_holds_now():
    loss = gb.nn.CrossEntropyLoss(class_weights=torch.ones(3), reduction="sum")
    inputs = torch.zeros(1, 3), torch.tensor([0])
    plain = loss(*inputs)
    assert torch.func.functional_call(loss, {"class_weights": torch.full([3], 2.0)}, inputs) == 2 * plain
    replica = loss._replicate_for_data_parallel()
    replica.class_weights = torch.zeros(3)
    assert (replica(*inputs), loss(*inputs)) == (0, plain)


@pytest.mark.parametrize("hooked", [False, True])
def test_an_activation_that_was_changed_to_an_unknown_one_raises(hooked):
    mlp = gb.nn.GatedMLP(4, 8)
    mlp.activation = "reglu"
    if hooked:
        mlp.down_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="activation is 'reglu'"):
        mlp(torch.ones(2, 4))


def test_modules_compile_as_one_graph():
    norm, mlp, loss = gb.nn.RMSNorm(8), gb.nn.GatedMLP(8, 12), gb.nn.LinearCrossEntropyLoss(z_loss=0.1)
    x, weight, target = torch.randn(3, 8), torch.randn(5, 8), torch.tensor([0, 4, 2])

    def model():
        return loss(mlp(norm(x)), weight, target)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(results(compiled(), norm.weight), results(model(), norm.weight))


def test_repr_shows_what_is_not_the_default():
    assert repr(gb.nn.RMSNorm(8, weight_offset=1)) == "RMSNorm(8, eps=1e-06, weight_offset=1.0)"
    assert repr(gb.nn.RotaryEmbedding(8)) == "RotaryEmbedding(8, base=10000.0)"
    assert "activation='geglu'" in repr(gb.nn.GatedMLP(2, 4, "geglu"))
    loss = gb.nn.CrossEntropyLoss(class_weights=torch.ones(3), softcap=30.0)
    assert repr(loss) == "CrossEntropyLoss(class_weights=tensor[3], softcap=30.0)"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gb.nn.RMSNorm(0), "dim is 0"),
        (lambda: gb.nn.RMSNorm(4, -1.0), "eps is -1"),
        (lambda: gb.nn.RotaryEmbedding(7), "must be even"),
        (lambda: gb.nn.GatedMLP(4, 8, "relu"), "activation is 'relu'"),
        (lambda: gb.nn.CrossEntropyLoss(reduction="average"), "reduction is 'average'"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
