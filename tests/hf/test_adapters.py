"""PEFT's LoRA under the patch, on float and on 4-bit weights. Each test asserts that our ops ran."""

import copy
import pickle
import sys
from collections import Counter
from functools import partial
from unittest import mock

import bitsandbytes as bnb
import peft
import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import gradbook as gb
import gradbook.hf
from gradbook.backends import use_triton
from gradbook.hf import FusionLostError, FusionLostWarning
from gradbook.hf.linear import describe
from gradbook.hf.linear.four_bit import describe_four_bit
from gradbook.ops.linear.projection import project
from tiny_adapters import SEVEN, adapt, config, quantise, shake
from tiny_models import VOCAB, assert_same, batch, error, step, tiny
from watch import Watch

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")

BF16 = torch.bfloat16


def pair(model):
    """The model as it is, a patched copy, and the patch."""
    ours = copy.deepcopy(model)
    return model, ours, gb.hf.patch(ours)


def details(patch):
    return {(f.fused, f.detail) for f in patch.findings if f.kind == "adapter"}


@pytest.mark.parametrize(
    ("family", "targets", "settings", "calls"),
    [
        ("llama", SEVEN, {}, 14),
        ("llama", ["q_proj", "v_proj"], {"r": 1}, 4),
        ("llama", ["up_proj"], {"r": 80, "use_rslora": True}, 2),
        ("llama", ["down_proj"], {"layers_to_transform": [1]}, 1),
        ("qwen3", SEVEN, {"rank_pattern": {"k_proj": 3, "up_proj": 20}, "alpha_pattern": {"v_proj": 50}}, 14),
        ("qwen2", SEVEN, {"bias": "all"}, 14),
        ("qwen2", ["q_proj", "k_proj"], {"lora_bias": True}, 4),
        ("phi3", ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"], {}, 8),
        ("llama", ["v_proj"], {"modules_to_save": ["lm_head", "norm"]}, 2),
        ("gemma2", [*SEVEN, "lm_head"], {"r": 5}, 15),
        ("gpt_neox", ["query_key_value", "dense_4h_to_h"], {}, 4),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_the_loss_and_gradients_are_pefts(family, targets, settings, calls):
    stock, model, patch = pair(adapt(tiny(family), targets, **settings))
    assert_same(step(model), step(stock))
    assert (patch.calls["adapter"], patch.calls["head"]) == (calls, 1)
    assert details(patch) == {(True, "LoRA")}
    assert model.state_dict().keys() == stock.state_dict().keys()
    patch.undo()
    assert_same(step(model), step(stock))
    assert [type(m) for m in model.modules()] == [type(m) for m in stock.modules()]


@pytest.mark.parametrize(("family", "head"), [("llama", False), ("gpt_neox", True)])
def test_adapters_that_are_added_after_patching(family, head):
    targets = SEVEN if family == "llama" else ["dense", "dense_4h_to_h"]
    patch = gb.hf.patch(base := tiny(family), head=head)
    model = adapt(base, targets)
    assert all("added after patching" in detail for _, detail in details(patch))
    assert_same(step(model), step(adapt(tiny(family), targets)))
    assert patch.calls["adapter"] == 2 * len(targets)
    assert details(patch) == {(True, "LoRA")}
    assert_same(step(pickle.loads(pickle.dumps(model))), step(model))
    model.merge_and_unload()
    assert not details(patch)


def test_adapters_switched_stacked_disabled_and_merged_between_steps():
    model = adapt(tiny("llama"))
    model.add_adapter("other", config(["k_proj", "down_proj", "o_proj"], r=3, lora_alpha=20))
    stock, model, patch = pair(shake(model).train())
    model.enable_input_require_grads(), stock.enable_input_require_grads()
    for change, calls in [
        (lambda m: m.set_adapter("other"), 6),
        (lambda m: m.base_model.set_adapter(["default", "other"]), 14),
        (lambda m: m.base_model.disable_adapter_layers(), 0),
        (lambda m: m.base_model.enable_adapter_layers(), 14),
        (lambda m: m.merge_adapter(), 0),
        (lambda m: m.base_model.disable_adapter_layers(), 0),  # which unmerges at the next call
        (lambda m: m.base_model.enable_adapter_layers(), 14),
    ]:
        change(stock), change(model)
        before = patch.calls["adapter"]
        assert_same(step(model), step(stock))
        assert patch.calls["adapter"] - before == calls
        assert any(fused for fused, _ in details(patch)) == (calls > 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (config(use_dora=True), "DoRA"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "ia3.layer.Linear is not LoRA"),
        (config(["embed_tokens"]), "Embedding is not LoRA"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_other_methods_run_pefts_code_and_say_so(settings, words):
    stock, model, patch = pair(shake(peft.get_peft_model(tiny("llama"), settings)))
    assert_same(step(model), step(stock))
    ((fused, detail),) = details(patch)
    assert not fused and words in detail and patch.calls["adapter"] == 0
    gb.hf.patch(base := tiny("llama"), strict=True)
    with pytest.raises(FusionLostError, match=words):
        step(peft.get_peft_model(base, settings))


def test_8_bit_weights_run_pefts_code_and_say_so():
    model = tiny("llama")
    for layer in model.model.layers:
        old = layer.self_attn.q_proj
        layer.self_attn.q_proj = bnb.nn.Linear8bitLt(*old.weight.shape[::-1], False, has_fp16_weights=False)
        layer.self_attn.q_proj.load_state_dict(old.state_dict())
    model.is_loaded_in_8bit = True
    model = adapt(model.to("cpu"), ["q_proj"])
    expected, patch = step(model), gb.hf.patch(model)
    assert error(step(model), expected) < 1e-2  # a rounding of its input to int8 may fall the other way
    ((fused, detail),) = details(patch)
    assert not fused and "Linear8bitLt" in detail


@pytest.mark.parametrize("child", ["base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default"])
def test_a_hook_inside_a_layer_still_runs(child):
    stock, model, patch = pair(adapt(tiny("llama")))
    for m in stock, model:
        layer = m.get_decoder().layers[0].mlp.up_proj.get_submodule(child)
        layer.register_forward_hook(lambda module, args, y: 2 * y)
    with pytest.warns(FusionLostWarning, match="adapter is not fused.*hook"):
        assert_same(step(model), step(stock))
    assert patch.calls["adapter"] == 13


def test_an_adapter_of_the_wrong_shape_gets_pefts_own_error():
    patch = gb.hf.patch(model := adapt(tiny("llama")))
    model.get_decoder().layers[0].mlp.up_proj.lora_B["default"] = torch.nn.Linear(8, 500, bias=False)
    assert "do not match" in str(patch)
    with pytest.warns(FusionLostWarning), pytest.raises(RuntimeError, match="must match the size"):
        step(model)


def test_selective_checkpointing_that_keeps_every_matmul():
    stock, model, patch = pair(adapt(tiny("llama")))
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_same(step(model), step(stock))
    assert patch.calls["adapter"] == 28


def test_a_changed_forward_of_pefts_is_not_trusted(monkeypatch):
    forward = peft.tuners.lora.Linear.forward
    stock, model, _ = pair(adapt(tiny("llama")))
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: 1.1 * forward(self, x))
    with pytest.warns(FusionLostWarning, match="has been replaced"):
        assert_same(step(model), step(stock))
    assert "does not compute plain LoRA" in str(gb.hf.patch(model))


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}], ids=["lora", "modules_to_save"])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_the_head_makes_no_logits(settings):
    stock = adapt(tiny("llama"), ["q_proj"] if settings else ["lm_head"], **settings)
    model, inputs = copy.deepcopy(stock), batch(6, 50)
    patch = gb.hf.patch(model, head_options={"workspace_bytes": 2**16})
    with Watch() as watch:
        got = step(model, inputs)
    assert_same(got, step(stock, inputs))
    assert patch.calls["head"] == 1 and any("lm_head" in name for name in got)
    assert not {(300, VOCAB), (6, 50, VOCAB), (VOCAB, 32 + 8)} & set(watch.results)
    hidden, ids = model.get_decoder()(inputs["input_ids"]).last_hidden_state, inputs["input_ids"]
    expected = stock(ids).logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    torch.testing.assert_close(gb.hf.model_head(model).logprobs(hidden, ids), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropouts_masks(reentrant):
    model = adapt(tiny("llama"), lora_dropout=0.3)
    patch, without = gb.hf.patch(model), step(adapt(tiny("llama")))
    expected = step(model)
    assert error(expected, without) > 0.05 and patch.calls["adapter"] == 14
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_same(step(model), expected)
    with pytest.warns(FusionLostWarning, match="evaluation mode"):
        assert_same(step(model.eval()), without)


@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_does_not_repeat_the_last_matmul(lora):
    model = adapt(tiny("llama")) if lora else tiny("llama")
    gb.hf.patch(model)
    expected = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with Watch() as watch:
        assert_same(step(model), expected)
    mlp = model.get_decoder().layers[1].mlp
    # Forward, the recomputation and dx
    assert [watch.matmuls.count(layer.weight.data_ptr()) for layer in (mlp.up_proj, mlp.down_proj)] == [3, 2]


def test_the_units_output_and_expanded_weights_are_not_kept():
    model = adapt(quantise(tiny("llama", intermediate_size=72), quant_type="nf4"))
    gb.hf.patch(model)
    mlp, saved = model.get_decoder().layers[0].mlp, []
    x = torch.randn(1, 7, mlp.up_proj.in_features, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        mlp(x)
    assert [shape[-2] for shape in saved if shape[-1] == 72 and shape[0] != 8] == [7, 7]  # gate and up
    assert (72, x.shape[-1]) not in saved


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
def test_4_bit_weights(device, kind, nested):
    def build():
        base = quantise(tiny("qwen2"), device, quant_type=kind, compress_statistics=nested)
        return adapt(base, ["q_proj", "v_proj", "o_proj", "down_proj"])

    patch = gb.hf.patch(model := build())
    assert_same(step(model), step(build()))
    assert patch.calls["adapter"] == 8 and details(patch) == {(True, f"LoRA on {kind}")}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("kind", "shape", "block", "storage"),
    [("nf4", (300, 128), 64, torch.uint8), ("fp4", (37, 51), 128, torch.uint8), ("nf4", (64, 96), 256, BF16)],
)
def test_a_weight_expands_as_bitsandbytes_expands_it(device, kind, shape, block, storage, nested):
    layer = bnb.nn.Linear4bit(*shape[::-1], False)
    settings = {
        "blocksize": block,
        "compress_statistics": nested,
        "quant_type": kind,
        "quant_storage": storage,
    }
    layer.weight = bnb.nn.Params4bit(torch.randn(shape), requires_grad=False, **settings).to(device)
    ours = describe_four_bit(layer).format.dequantise(torch.float32, use_triton(layer.weight))
    theirs = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("how", ["autocast", "plain", "qlora"])
def test_bf16_gradients_are_as_accurate_as_pefts(device, how):
    def build(dtype):
        base = tiny("llama").to(BF16)
        if (
            how == "qlora"
        ):  # with float32 norms and embeddings, as `prepare_model_for_kbit_training` leaves them
            return adapt(quantise(base.float(), device, dtype, quant_type="nf4"))
        return adapt(base.to(dtype)).to(device)

    def distance(model):
        with torch.autocast(device.type, BF16, enabled=how != "plain"):
            got = step(model, inputs)
        assert all(x.dtype == torch.float32 for x in got.values())
        return torch.stack([(got[name] - x).norm() / x.norm() for name, x in exact.items()]).mean()

    inputs = batch(4, 32, device)
    exact, patch = step(build(torch.float32), inputs), gb.hf.patch(model := build(BF16))
    assert distance(model) <= 1.1 * distance(build(BF16))
    assert patch.calls["adapter"] == 14


@pytest.mark.parametrize("fuse_compiled", [False, True])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_torch_compile(fuse_compiled):
    stock = adapt(tiny("llama", num_hidden_layers=1), ["v_proj", "down_proj", "lm_head"])
    model, targets = copy.deepcopy(stock), []
    patch = gb.hf.patch(model, fuse_compiled=fuse_compiled)

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    model.compile(backend=backend, fullgraph=True)
    assert_same(step(model), step(stock))
    assert sum("gradbook.projection" in target for target in targets) == 3 * fuse_compiled
    assert patch.calls["head"] == 1


@pytest.mark.parametrize("how", ["compiled", "selective"])
def test_4_bit_weights_and_two_adapters_run_inside_the_custom_op(how):
    def build():
        base = quantise(tiny("llama", num_hidden_layers=1, use_cache=False), quant_type="nf4")
        model = adapt(base, lora_bias=True)
        model.add_adapter("other", config(["k_proj", "down_proj"], r=3, lora_alpha=20))
        model.base_model.set_adapter(["default", "other"])
        return shake(model).train()

    model, ops = build(), Counter()
    gb.hf.patch(model, fuse_compiled=True)

    def policy(ctx, op, *args, **kwargs):
        ops[str(op)] += not ctx.is_recompute
        return CheckpointPolicy.PREFER_RECOMPUTE

    def backend(graph, inputs):
        ops.update(str(node.target) for node in graph.graph.nodes)
        return graph

    if how == "compiled":
        torch.compiler.reset()
        model.get_decoder().layers[0].compile(backend=backend, fullgraph=True)
    else:
        contexts = partial(create_selective_checkpoint_contexts, policy)
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_same(step(model), step(build()))
    assert ops["gradbook.projection.default"] == (6 if how == "compiled" else 7)


@pytest.mark.parametrize("four_bit", [False, True])
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_a_description_stays_true_while_its_parameters_are_trained(four_bit):
    base = tiny("qwen2")
    model = adapt(quantise(base, quant_type="nf4") if four_bit else base, ["q_proj"], lora_bias=True)
    layer = model.get_decoder().layers[0].self_attn.q_proj
    patch = gb.hf.patch(model)
    description = describe.describe(layer)
    patch.undo()
    x = torch.randn(3, layer.in_features)
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.5)
    for _ in range(2):
        (y,) = project([description], x.dtype, x)
        got, want = ((out, *torch.autograd.grad(out.square().sum(), trained)) for out in (y, layer(x)))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        layer(x).square().mean().backward()
        optimizer.step()


def test_a_selective_checkpoint_can_cache_the_matmuls_of_plain_projections():
    stock, model, _ = pair(tiny("llama", num_hidden_layers=1))
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    with Watch() as watch:
        got = step(model)
    assert_same(got, step(stock))
    layer = model.get_decoder().layers[0]
    cached = layer.self_attn.q_proj, layer.self_attn.o_proj, layer.mlp.up_proj
    assert [watch.matmuls.count(linear.weight.data_ptr()) for linear in cached] == [2, 2, 2]  # y and dx


def test_few_python_calls_serve_a_layer():
    """An eager step waits for the host, so this number is its speed."""
    launch = pytest.importorskip("gradbook.runtime.launch")
    model = adapt(tiny("llama", num_hidden_layers=1).to(BF16))
    gb.hf.patch(model)
    mlp, calls = model.get_decoder().layers[0].mlp, []
    x = torch.randn(1, 5, mlp.up_proj.in_features, dtype=BF16, requires_grad=True)

    def note(frame, event, arg):
        if event == "call" and frame.f_globals["__name__"].startswith("gradbook"):
            calls.append(frame.f_code.co_qualname)

    with gb.backend("interpret"), launch.redirect(launch.Card("sm90", 132, 32), lambda *args, **kwargs: None):
        mlp(x).sum().backward()  # which fills the caches
        sys.setprofile(note)
        try:
            mlp(x).sum().backward()
        finally:
            sys.setprofile(None)
    assert 0 < len(calls) <= 175, Counter(calls).most_common(10)


@pytest.mark.parametrize("four_bit", [False, True])
def test_the_ways_of_a_large_checkpointed_model_are_as_accurate_as_pefts(
    kernel_device, monkeypatch, four_bit
):
    from gradbook.fused import lora, lora_product

    def build(dtype):
        base = tiny("llama", use_cache=False).to(BF16)
        if four_bit:
            base = quantise(base.float(), kernel_device, dtype, quant_type="nf4")
        model = adapt(base if four_bit else base.to(dtype)).to(kernel_device)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def distance(model):
        with torch.autocast(kernel_device.type, BF16):
            got = step(model, inputs)
        return torch.stack([(got[name] - x).norm() / x.norm() for name, x in exact.items()]).mean()

    if not lora_product.is_tuned(torch.empty(0, dtype=BF16, device=kernel_device)):
        pytest.skip("cuBLAS is faster on this card")
    monkeypatch.setattr(lora_product, "_gains", lambda *shapes: True)
    monkeypatch.setattr("gradbook.ops.linear.held._THIN", 1)
    monkeypatch.setattr(lora_product, "product", product := mock.Mock(wraps=lora_product.product))
    monkeypatch.setattr(lora, "glu_shrink", unit := mock.Mock(wraps=lora.glu_shrink))
    inputs = batch(2, 32, kernel_device)
    exact = step(build(torch.float32), inputs)
    assert distance(gb.hf.patch(build(BF16)).model) <= 1.1 * distance(build(BF16))
    assert (product.call_count, unit.call_count) == (2 * (7 + 6), 2)  # down_proj is not recomputed
