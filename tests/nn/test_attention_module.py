import copy
import io

import pytest
import torch
from torch.testing import assert_close

import gradbook as gb

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SMALL = {"num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 8, "attn_implementation": "eager"}


def results(layer, out, x):
    names, parameters = zip(*sorted(layer.named_parameters()), strict=True)
    upstream = torch.linspace(-1, 2, out.numel(), device=out.device).view_as(out)
    gradients = torch.autograd.grad(out, (x, *parameters), upstream)
    return dict(zip(("out", "x", *names), (out, *gradients), strict=True))


@pytest.mark.parametrize(
    ("family", "theirs", "ours"),
    [
        ("llama", {}, {}),
        ("qwen3", {}, {"qk_norm": True}),
        ("gpt_oss", {"num_local_experts": 4}, {"bias": True, "sinks": True, "window": 3}),
    ],
)
def test_it_replaces_a_models_attention(device, family, theirs, ours):
    config = transformers.AutoConfig.for_model(family, **SIZES, **SMALL, **theirs, initializer_range=0.3)
    model = transformers.AutoModel.from_config(config).to(device)
    stock, layer = model.layers[0].self_attn, gb.nn.Attention(32, 4, 2, 16, device=device, **ours)
    layer.load_state_dict(stock.state_dict())
    x = torch.randn(2, 7, 32, device=device, requires_grad=True)
    tables = model.rotary_emb(x, torch.arange(7, device=device)[None])
    sees = torch.ones(7, 7, dtype=torch.bool, device=device).tril().triu(1 - ours.get("window", 7))
    want = stock(x, position_embeddings=tables, attention_mask=torch.where(sees, 0, -torch.inf)[None, None])[
        0
    ]
    stretched = [torch.cat([table, table], -1) for table in tables] if family == "gpt_oss" else None
    got = layer(x, stretched)
    assert_close(results(layer, got, x), results(stock, want, x), rtol=1e-4, atol=1e-4)


def test_a_packed_row_is_its_sequences_alone(device):
    layer = gb.nn.Attention(
        16, 2, 1, qk_norm=True, sinks=True, softcap=2.0, device=device, dtype=torch.float64
    )
    x = torch.randn(1, 9, 16, device=device, dtype=torch.float64, requires_grad=True)
    packed = layer(x, cu_seqlens=torch.tensor([0, 4, 4, 9], dtype=torch.int32, device=device))
    alone = torch.cat([layer(x[:, :4]), layer(x[:, 4:])], dim=1)
    assert_close(results(layer, packed, x), results(layer, alone, x), rtol=1e-12, atol=1e-12)


def test_it_is_built_on_meta_copied_saved_and_compiled_under_autocast():
    layer = gb.nn.Attention(16, 2, qk_norm=True, sinks=True, window=4, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert "window=4" in repr(layer)
    assert not layer.sinks.any()
    file = io.BytesIO()
    torch.save(copy.deepcopy(layer), file)
    file.seek(0)
    compiled = torch.compile(torch.load(file, weights_only=False), fullgraph=True, backend="aot_eager")
    x, cu_seqlens = torch.randn(1, 9, 16), torch.tensor([0, 4, 9], dtype=torch.int32)
    with torch.autocast("cpu", torch.bfloat16):
        want = layer(x, cu_seqlens=cu_seqlens)
        assert want.dtype == torch.bfloat16
        assert_close(compiled(x, cu_seqlens=cu_seqlens), want)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"key_heads": 3}, "must divide heads"), ({"head_dim": 514}, "at most 512"), ({"window": 0}, "window")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        gb.nn.Attention(16, 4, **options)


@pytest.mark.parametrize(
    ("rotary", "message"),
    [(gb.nn.RotaryEmbedding(8, interleaved=True), "not interleaved"), (gb.nn.RotaryEmbedding(4), "8 wide")],
)
def test_tables_of_another_layout_are_refused(rotary, message):
    with pytest.raises(ValueError, match=message):
        gb.nn.Attention(16, 2)(torch.randn(1, 5, 16), rotary(torch.arange(5)))


def test_given_tables_count_only_distances_also_when_compiled():
    layer, x = gb.nn.Attention(16, 2), torch.randn(1, 5, 16)
    tables = gb.nn.RotaryEmbedding(8)(100 + torch.arange(5))
    for module in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        assert_close(module(x, tables), layer(x))
