"""The patch runs `gb.attention` in calls that are not packed, wherever PyTorch has no fast kernel."""

import pytest
import torch
import transformers

import gradbook.hf
from padded import DEVICE, flattened, padded, pair, with_lora
from tiny_models import assert_same, batch, step, tiny

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")

SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "use_cache": False}
# Each family's settings, its attention function, and how many of its two layers need the op.
FAMILIES = {
    "gpt_oss": (SLIDING, "eager", 2),
    "gemma2": (SLIDING | {"attn_logit_softcapping": 0.5}, "eager", 2),
    "gemma3_text": (SLIDING, "sdpa", 1),
    "gemma4_text": (SLIDING | {"global_head_dim": 320}, "sdpa", 2),
    "mistral": (SLIDING, "sdpa", 2),
}


def family(name, **more):
    settings, function, _ = FAMILIES[name]
    model = tiny(name, **settings | more)
    model.set_attn_implementation(function)
    return model


def attention_findings(patch):
    return [(f.fused, f.detail) for f in patch.findings if f.kind == "attention"]


@pytest.mark.parametrize("name", FAMILIES)
def test_whole_rows(name):
    model, stock, patch = pair(family(name))
    inputs = batch(length=12, device=DEVICE)
    assert_same(step(model, inputs), step(stock, inputs))
    assert patch.calls["attention"] == FAMILIES[name][2]


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("name", ["gpt_oss", "gemma2", "gemma4_text"])
def test_padded_positions_keep_the_stock_output(name, left):
    model, stock, patch = pair(family(name))
    inputs = padded(left=left)
    assert_same(step(model, inputs), step(stock, inputs))
    del inputs["labels"]
    torch.testing.assert_close(model.model(**inputs)[0], stock.model(**inputs)[0], rtol=1e-4, atol=1e-5)
    assert patch.calls["attention"] >= 2


@pytest.mark.parametrize("model", [lambda: family("gemma3_text"), lambda: tiny("llama", use_cache=False)])
def test_a_flattened_row(model):
    model, stock, patch = pair(model())
    assert_same(step(model, flattened(padded())), step(stock, flattened(padded())))
    assert patch.calls["attention"] == 2 and "cu_seqlens" in attention_findings(patch)[0][1]


def test_pytorch_keeps_plain_causal_rows():
    model, _, patch = pair("llama")
    step(model, batch(device=DEVICE))
    step(model, padded())
    assert patch.calls["attention"] == 0 and not attention_findings(patch)


def test_the_report_says_that_padding_keeps_a_window_in_pytorch():
    model, _, patch = pair(family("mistral"))
    step(model, padded(left=True))
    assert {fused for fused, _ in attention_findings(patch)} == {False} and "see pack" in str(patch)


def test_the_report_names_the_options():
    model, _, patch = pair(family("gpt_oss"))
    step(model)
    assert attention_findings(patch) == [(True, "attention(window, sinks)"), (True, "attention(sinks)")]
    assert "attention 2" in str(patch)


@pytest.mark.parametrize(("options", "calls"), [({"attention": False}, 0), ({"rope": False}, 2)])
def test_its_switch_is_its_own(options, calls):
    model, stock, patch = pair(family("gpt_oss"), **options)
    assert_same(step(model), step(stock))
    assert patch.calls["attention"] == calls


@pytest.mark.parametrize("reentrant", [False, True])
def test_adapters_and_checkpointing(reentrant):
    model, stock, patch = pair(family("gemma2"))
    for each in model, stock:
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(with_lora(model), padded()), step(with_lora(stock), padded()))
    assert patch.calls["attention"] == 4


def test_generation():
    model, stock, _ = pair(family("gpt_oss", use_cache=True).eval())
    ids = batch(device=DEVICE)["input_ids"]
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours, theirs = (torch.stack(each.generate(ids, **options).logits) for each in (model, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_the_weights_are_still_returned():
    model, stock, patch = pair(family("gpt_oss").eval())
    ours, theirs = (m(batch(device=DEVICE)["input_ids"], output_attentions=True) for m in (model, stock))
    torch.testing.assert_close(ours.attentions, theirs.attentions, rtol=1e-4, atol=1e-5)
    assert len(ours.attentions) == 2 and patch.calls["attention"] == 0


def test_a_hook_still_sees_the_weights():
    model, _, _ = pair(family("gpt_oss"))
    seen = []
    model.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: seen.append(output[1]))
    with pytest.warns(gradbook.hf.FusionLostWarning, match="may read the attention weights"):
        step(model)
    assert seen[0].shape == (2, 2, 8, 8)


def test_dropout_runs_the_models_own_code():
    model, stock, patch = pair(family("gemma2", attention_dropout=0.3))
    assert_same(step(model), step(stock))
    assert patch.calls["attention"] == 0
    assert attention_findings(patch) == 2 * [(False, "its attention has dropout")]


def test_a_replaced_helper_is_not_bypassed(monkeypatch):
    model, stock, patch = pair(family("gemma2"))
    step(model)
    source = transformers.models.gemma2.modeling_gemma2
    repeat = source.repeat_kv
    monkeypatch.setattr(source, "repeat_kv", lambda x, n: 2 * repeat(x, n))
    with pytest.warns(gradbook.hf.FusionLostWarning, match="not library code"):
        assert_same(step(model), step(stock))
    assert patch.calls["attention"] == 2


def prefix(mask):
    mask[..., 2:5, 2:5] = 0


def bias(mask):
    mask[..., 6, 3] = -1.5


def hole(mask):
    mask[..., 4:7, 1] = torch.finfo(mask.dtype).min


def another_window(mask):
    mask.masked_fill_(torch.ones_like(mask).tril(-3) == 1, torch.finfo(mask.dtype).min)


@pytest.mark.parametrize("change", [prefix, bias, hole, another_window])
def test_a_callers_own_mask_is_obeyed(change):
    model, stock, patch = pair(family("gpt_oss"))
    mask = torch.full((2, 1, 8, 8), torch.finfo(torch.float32).min, device=DEVICE).triu(1)
    inputs = batch(device=DEVICE) | {"attention_mask": mask}
    assert_same(step(model, inputs), step(stock, inputs))
    change(mask)  # in place, after it has been read
    assert_same(step(model, inputs), step(stock, inputs))
    assert patch.calls["attention"] == 4


def test_a_mask_of_integers_is_a_bias():
    model, stock, _ = pair(family("gpt_oss"))
    mask = torch.full((2, 1, 8, 8), -3, device=DEVICE).triu(1)
    inputs = batch(device=DEVICE) | {"attention_mask": mask}
    assert_same(step(model, inputs), step(stock, inputs))


def two_sequences():
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool, device=DEVICE).tril()
    mask[..., 4:, :4] = False
    return mask


def test_a_mask_that_is_rewritten_in_inference_mode_is_read_again():
    model, stock, patch = pair(tiny("llama").eval())
    ids = batch(rows=1, device=DEVICE)["input_ids"]
    with torch.inference_mode():
        mask = two_sequences()
        model(ids, attention_mask=mask)
        mask[..., 6:, :6] = False
        ours, theirs = (each(ids, attention_mask=mask).logits for each in (model, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert patch.calls["attention"] == 4


def test_one_mask_serves_inference_and_then_training():
    model, stock, patch = pair("llama")
    inputs = batch(rows=1, device=DEVICE) | {"attention_mask": two_sequences()}
    with torch.inference_mode():
        model(**inputs)
    assert_same(step(model, inputs), step(stock, inputs))
    assert patch.calls["attention"] == 4


def test_a_function_that_ignores_the_cap_is_followed():
    """As SDPA does in some versions of transformers. Others refuse the cap."""
    from gradbook.hf.layers.attention_terms import terms_of

    layer = family("gemma2").model.layers[0].self_attn
    qkv = torch.empty(1, 2, 8, 16), torch.empty(1, 1, 8, 16), torch.empty(1, 1, 8, 16)
    keywords = {"scaling": 0.25, "softcap": 50.0}
    for name, terms in ("gemma2", {"softcap": 50.0}), ("llama", {}):
        source = getattr(getattr(transformers.models, name), f"modeling_{name}")
        assert terms_of(source.eager_attention_forward, layer, qkv, torch.float32, keywords) == terms
