"""`load_in_4bit`, against a stock model that holds the same values in floats."""

import copy
import io
import json
import weakref

import bitsandbytes as bnb
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import gradbook as gb
import gradbook.hf
from gradbook.hf.linear.quantised_stack import QuantisedStack
from model_table import NEEDS
from tiny_adapters import config, shake
from tiny_experts import STACKS, experts_of, save_in_mxfp4, with_expert_lora
from tiny_models import assert_same, batch, step, tiny

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTHS = {"hidden_size": 64, "moe_intermediate_size": 128}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {name: tmp_path_factory.mktemp(name) for name in ("nf4", "mxfp4")}
    tiny("qwen3_moe", **WIDTHS).save_pretrained(found["nf4"])
    save_in_mxfp4(found["mxfp4"])
    return found


def load(folder, **keywords):
    return gb.hf.load_in_4bit(folder, dtype=torch.float32, **keywords).train()


def in_floats(model):
    """A copy whose experts are ordinary parameters."""
    model = copy.deepcopy(model)
    for experts in experts_of(model):
        for name in "gate_up_proj", "down_proj":
            weight = getattr(experts, name).dequantise().contiguous()
            setattr(experts, name, torch.nn.Parameter(weight, requires_grad=False))
    return model


def test_nf4_is_bitsandbytes_own(folders):
    model = load(folders["nf4"])
    original = tiny("qwen3_moe", **WIDTHS).to(DEVICE)
    assert type(model.model.layers[0].self_attn.q_proj) is bnb.nn.Linear4bit
    for ours, theirs in zip(experts_of(model), experts_of(original), strict=True):
        for name in "gate_up_proj", "down_proj":
            packed, state = bnb.functional.quantize_4bit(getattr(theirs, name).data, quant_type="nf4")
            expected = bnb.functional.dequantize_4bit(packed, state)
            assert ((getattr(ours, name) - expected).abs() > 1e-6).float().mean() < 1e-3  # ties may differ
    assert model.get_memory_footprint() < 0.3 * original.get_memory_footprint()


def test_mxfp4_stays_as_it_was_published(folders):
    stored = safetensors.torch.load_file(folders["mxfp4"] / "model.safetensors")
    model = gb.hf.load_in_4bit(folders["mxfp4"], dtype="bfloat16").cpu()
    stacks = {name: x for name, x in model.named_parameters() if isinstance(x, QuantisedStack)}
    assert len(stacks) == 4
    for name, weight in stacks.items():
        blocks, scales = stored[f"{name}_blocks"], stored[f"{name}_scales"]
        assert torch.equal(weight.packed.view_as(blocks), blocks) and torch.equal(weight.scales, scales)
        assert torch.equal(weight.dequantise(), convert_moe_packed_tensors(blocks, scales).cpu())
        assert torch.equal(model.get_parameter(f"{name}_bias"), stored[f"{name}_bias"].bfloat16())


def test_no_more_than_a_layer_is_ever_in_16_bits(folders):
    class Peak(TorchDispatchMode):
        """The most bytes that were alive at once in 16-bit tensors with the experts' widths."""

        def __init__(self):
            super().__init__()
            self.alive, self.most = weakref.WeakSet(), 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            x = op(*args, **(kwargs or {}))
            is_float = type(x) is torch.Tensor and x.dtype == torch.bfloat16 and not x.is_meta
            if is_float and x.shape[-2:] in [(128, 64), (256, 64), (64, 128)]:
                self.alive.add(x.untyped_storage())
                self.most = max(self.most, sum(storage.nbytes() for storage in self.alive))
            return x

    with Peak() as peak:
        model = gb.hf.load_in_4bit(folders["nf4"], dtype=torch.bfloat16)
    layer = sum(2 * x.numel() for x in experts_of(model)[0].parameters())
    assert layer / 2 < peak.most <= layer


@pytest.mark.parametrize("kind", ["nf4", "mxfp4"])
def test_lora_is_right_with_and_without_the_patch(folders, kind):
    base = load(folders[kind])
    expected = step(with_expert_lora(in_floats(base)))
    model = with_expert_lora(peft.prepare_model_for_kbit_training(base))
    assert_same(step(model), expected)
    patch = gb.hf.patch(model, strict=True)
    assert_same(step(model), expected)
    assert patch.calls["experts"] >= 2 and f"in {kind}" in str(patch)
    assert all(isinstance(experts.down_proj, QuantisedStack) for experts in experts_of(model))


@pytest.mark.parametrize("kind", ["nf4", "mxfp4"])
@pytest.mark.parametrize("how", ["eager", "grouped_mm", "batched_mm", "patched"])
def test_generation(folders, kind, how):
    model = load(folders[kind], experts_implementation=None if how == "patched" else how).eval()
    stock = in_floats(model)
    if how == "patched":
        gb.hf.patch(model, strict=True)
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with torch.inference_mode():
        ours, theirs = (m.generate(batch(device=DEVICE)["input_ids"], **settings) for m in (model, stock))
    assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama4_text", "nemotron_h", "llama"])
def test_models_whose_experts_are_not_fused_or_that_have_none(family, tmp_path):
    original = tiny(family)
    original.save_pretrained(tmp_path)
    model = load(tmp_path)
    stacks = [name for name, x in original.named_parameters() if x.ndim == 3 and "experts" in name]
    assert all(isinstance(model.get_parameter(name), QuantisedStack) for name in stacks)
    assert bool(stacks) == (family != "llama")
    loss = model(**batch(device=DEVICE)).loss
    assert_close(loss, model.dequantize()(**batch(device=DEVICE)).loss, atol=1e-3, rtol=1e-3)
    assert not any(isinstance(x, QuantisedStack) for x in model.parameters())


def test_the_text_model_of_a_checkpoint_with_vision(tmp_path):
    text = tiny("qwen3_5_moe_text").config
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5MoeConfig(text_config=text.to_dict(), vision_config=vision)
    original = transformers.Qwen3_5MoeForConditionalGeneration(config).to(DEVICE)
    original.save_pretrained(tmp_path)
    for ours, theirs in zip(experts_of(load(tmp_path)), experts_of(original), strict=True):
        assert isinstance(ours.down_proj, QuantisedStack)
        assert (ours.down_proj - theirs.down_proj).norm() < 0.15 * theirs.down_proj.norm()


def test_experts_that_stay_in_floats_are_told_of(tmp_path):
    tiny("dbrx", **NEEDS.get("dbrx", {})).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="DbrxExpertGLU.* stays in floats"):
        load(tmp_path)


@pytest.mark.parametrize("fuse_compiled", [False, True])
def test_under_the_compiler(folders, fuse_compiled):
    model = load(folders["nf4"])
    gb.hf.patch(model, fuse_compiled=fuse_compiled)
    block = model.model.layers[0].mlp
    x = torch.randn(2, 5, WIDTHS["hidden_size"], device=DEVICE, requires_grad=True)
    torch.compiler.reset()
    results = [f(x) for f in (torch.compile(block, backend="aot_eager"), block)]
    assert_close(*[(y, *torch.autograd.grad(y.square().sum(), x)) for y in results], atol=1e-4, rtol=1e-4)


def test_the_adapter_loads_on_a_stock_model(folders, tmp_path):
    model = with_expert_lora(load(folders["nf4"]))
    gb.hf.patch(model)
    model.save_pretrained(tmp_path)
    assert "gradbook" not in (tmp_path / "adapter_config.json").read_text()
    loaded = peft.PeftModel.from_pretrained(in_floats(load(folders["nf4"])), tmp_path, is_trainable=True)
    assert_same(step(loaded.train()), step(model))


def test_what_would_lose_the_weights_is_refused(folders, tmp_path):
    model = load(folders["nf4"])
    with pytest.raises(ValueError, match="cannot be saved"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(RuntimeError, match="cannot be written to"):
        experts_of(model)[0].down_proj.data[0] = 0
    with pytest.raises(RuntimeError, match="cannot be written to"):
        torch._foreach_mul_([experts_of(model)[0].down_proj], 2)


@pytest.mark.parametrize("merge", ["merge_adapter", "merge_and_unload"])
def test_a_refused_merge_changes_nothing(folders, merge):
    model = copy.deepcopy(with_expert_lora(load(folders["nf4"]))).eval()
    ids = batch()["input_ids"].to(model.device)
    layers, logits = list(model.modules()), model(ids).logits
    with pytest.raises(RuntimeError, match="To merge an adapter"):
        getattr(model, merge)()
    assert list(model.modules()) == layers and torch.equal(model(ids).logits, logits)


def test_adapters_beside_the_experts_merge(folders):
    model = with_expert_lora(load(folders["nf4"]), stacks=None)
    model.merge_adapter()
    assert all(layer.merged_adapters for layer in model.get_layer_status())


def test_an_adapter_that_transformers_added_is_saved(folders, tmp_path):
    model = load(folders["nf4"])
    model.add_adapter(config(["q_proj"], target_parameters=STACKS))
    shake(model)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(in_floats(load(folders["nf4"])), tmp_path, is_trainable=True)
    ids = batch()["input_ids"].to(model.device)
    assert_close(loaded.train()(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["nf4", "mxfp4"])
def test_any_view_can_be_read_and_none_can_be_written_to(folders, kind):
    weight = experts_of(load(folders[kind]))[0].down_proj
    values = weight.dequantise()
    views = [lambda w: w[:, 1], torch.flatten, lambda w: w.permute(2, 0, 1)[1:], lambda w: w.unbind(1)[2]]
    for view in views:
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert torch.equal(view(weight), view(values))
                assert torch.equal(view(weight).clone().mul_(2), 2 * view(values))
                with pytest.raises(RuntimeError, match="cannot be written to"):
                    view(weight).zero_()
    x = torch.ones(values.numel(), device=values.device, requires_grad=True)
    (x @ weight.flatten()).backward()
    assert torch.equal(x.grad, values.flatten())
    weight.requires_grad_().grad = torch.ones_like(values)  # as with PEFT's `modules_to_save`
    with pytest.raises(RuntimeError, match="cannot be written to"):
        gb.optim.AdamW([weight]).step()


def test_a_copy_by_to_has_its_own_weights(folders):
    weight = experts_of(load(folders["nf4"]))[0].down_proj
    values, kept = weight.dequantise(), weight.to(weight.device, copy=True)
    weight.packed.zero_()
    assert torch.equal(kept.dequantise(), values)


def test_casts_copies_and_pickles_keep_4_bits(folders):
    model = load(folders["mxfp4"])
    experts = experts_of(model)[0]
    values = experts.down_proj.dequantise()
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    restored = copy.deepcopy(experts)
    restored.down_proj.packed.zero_()
    state = io.BytesIO()
    torch.save(experts.state_dict(), state)
    state.seek(0)
    restored.load_state_dict(torch.load(state, weights_only=True))
    unpickled = experts_of(torch.load(file, weights_only=False))[0]
    for other in restored, unpickled, copy.deepcopy(experts).bfloat16():
        assert isinstance(other.down_proj, QuantisedStack)
        assert torch.equal(other.down_proj.dequantise().float(), values)
    assert experts.to("meta").down_proj.packed.is_meta


def test_the_budget_does_not_count_the_packed_weights(folders):
    base = load(folders["nf4"])
    kept = []
    for model in with_expert_lora(in_floats(base)), with_expert_lora(base):
        patch = gb.hf.patch(model, activation_bytes=10**9)
        step(model)
        kept.append(patch.memory.kept)
    assert kept[0] == kept[1]


def test_keywords_reach_the_config_and_bitsandbytes(folders):
    linear = transformers.BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=["lm_head", "model.layers.1.mlp.experts"]
    )
    model = load(folders["nf4"], quantization_config=linear, use_cache=False, attn_implementation="eager")
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")
    assert model.model.layers[0].self_attn.q_proj.weight.quant_type == "fp4"
    assert [isinstance(x.down_proj, QuantisedStack) for x in experts_of(model)] == [True, False]


@pytest.mark.parametrize("fault", ["missing scales", "another method"])
def test_a_bad_checkpoint_is_refused(tmp_path, fault):
    tensors = save_in_mxfp4(tmp_path)
    if fault == "missing scales":
        del tensors["model.layers.1.mlp.experts.down_proj_scales"]
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    else:
        config = json.loads((tmp_path / "config.json").read_text())
        config["quantization_config"]["quant_method"] = "gptq"
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj|quantised with gptq"):
        load(tmp_path)
