"""`pack=True`: loss and gradients are the padded ones, or the batch runs padded and the report says why."""

import copy
import gc
import pickle
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook.hf
from gradbook.hf.layers.steering import Rows
from gradbook.hf.step.attention import packed_attention
from gradbook.hf.step.packing import MOST_TOKENS, bucket, packing_of
from padded import DEVICE, finding, flattened, hybrid, padded, pair, shapes_seen, with_lora
from tiny_models import assert_same, error, step, tiny

pytestmark = pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma3_text", "phi3", "qwen3_moe"])
def test_padding_is_dropped_and_nothing_else_changes(family, left):
    model, stock, patch = pair(tiny(family, sliding_window=5), pack=True)
    with shapes_seen() as seen:
        assert_same(step(model, padded(left=left)), step(stock, padded(left=left)))
    assert seen == {(1, 28)} and patch.calls["head"] == 1 and patch.calls["rope"] == 2
    assert finding(patch, "pack")[2:] == (True, "1 of 1 steps, which were 22% padding")


@pytest.mark.parametrize(
    "options",
    [
        {"rope": False},
        {"head": False, "trust_code": True},
        {"activation_bytes": 40_000},
        {"attention": "eager"},
    ],
    ids=str,
)
def test_it_needs_no_other_part_of_the_patch(options):
    options, model = dict(options), tiny("llama")
    model.set_attn_implementation(options.pop("attention", "sdpa"))
    model, stock, patch = pair(model, pack=True, **options)
    assert_same(step(model, padded(left=True)), step(stock, padded(left=True)))
    assert finding(patch, "pack").fused


def test_learned_positions_are_kept():
    model, stock, patch = pair(tiny("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0), pack=True)
    assert_same(step(model, padded(left=True)), step(stock, padded(left=True)))
    assert finding(patch, "pack").fused


def test_a_rotary_table_that_follows_the_length_sees_the_padded_one():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, stock, patch = pair(tiny("llama", rope_parameters=rope, max_position_embeddings=8), pack=True)
    assert_same(step(model, padded((9, 5), 16)), step(stock, padded((9, 5), 16)))
    assert finding(patch, "pack").fused


@pytest.mark.parametrize("reentrant", [False, True])
def test_adapters_added_later_and_checkpointing(reentrant):
    model, stock, patch = pair(pack=True)
    step(model, padded())
    for each in model, stock:
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model, stock = with_lora(model), with_lora(stock)
    assert_same(step(model, padded()), step(stock, padded()))
    assert finding(patch, "pack").detail.startswith("2 of 2") and patch.calls["adapter"] > 0


@pytest.mark.parametrize("more", [{}, {"return_flash_attn_kwargs": True, "return_seq_idx": True}])
def test_a_flattened_batch_keeps_its_rows_apart(more):
    model, stock, patch = pair(tiny("llama", use_cache=False), pack=True)
    inputs = padded()
    rows = [
        {"input_ids": ids[real.bool()].tolist()} for ids, real in zip(*list(inputs.values())[:2], strict=True)
    ]
    flat = transformers.DataCollatorWithFlattening(**more)(rows)
    flat = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in flat.items()}
    assert_same(step(model, flat), step(stock, inputs))
    assert finding(patch, "pack").fused and flat["input_ids"].equal(flattened(inputs)["input_ids"])


def test_trusted_code_finds_hidden_states_of_0_at_padding():
    model, stock, _ = pair(pack=True, trust_code=True)
    inputs = padded(left=True)
    real = inputs["attention_mask"].bool()
    ours, theirs = (m(**inputs, output_hidden_states=True).hidden_states for m in (model, stock))
    alone = model.model(inputs["input_ids"], real, use_cache=False, return_dict=False)[0]
    for got, expected in zip((*ours, alone), (*theirs, theirs[-1]), strict=True):
        torch.testing.assert_close(got, expected * real[..., None], rtol=1e-4, atol=1e-5)


def with_hole():
    inputs = padded()
    inputs["attention_mask"][0, 3], inputs["labels"][0, 3:5] = 0, -100
    return inputs


def only_padding_masked(inputs):
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


BATCHES = {
    "a padded position is scored": lambda: padded() | {"labels": padded()["input_ids"]},
    "predicts the first token": lambda: only_padding_masked(padded(left=True)),
    "padding between its tokens": with_hole,
}


@pytest.mark.parametrize("reason", BATCHES)
def test_a_batch_that_packing_would_change_runs_padded(reason):
    model, stock, patch = pair(pack=True, strict=True)
    with shapes_seen() as seen:
        assert_same(step(model, BATCHES[reason]()), step(stock, BATCHES[reason]()))
    assert seen == {(3, 12)} and not finding(patch, "pack").fused and reason in str(patch)


def test_a_run_in_which_every_batch_stays_padded_warns():
    model, _, _ = pair(pack=True, strict=True)
    for _ in range(15):
        model(**with_hole())
    with pytest.warns(gradbook.hf.FusionLostWarning, match="pack cannot run: a row has padding between"):
        model(**with_hole())


def test_trusted_code_that_reads_padding_raises():
    model, stock, patch = pair(pack=True, head=False, trust_code=True)
    inputs = {name: x for name, x in padded(left=True).items() if name != "labels"}
    torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits)
    assert "without labels" in str(patch)
    hidden = model.model(**inputs).last_hidden_state
    (hidden * inputs["attention_mask"][..., None]).sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="the loss depends on padded positions"):
        hidden.sum().backward()


class Mixing(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x) + (1e-7 * x.roll(1, 1) if self.training else 0)


class Numbering(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x) * (1 + torch.arange(x.shape[1], device=x.device)[:, None] // 4096)


class Counting(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        if self.training:
            self.tokens += x.shape[:2].numel()
        return super().forward(x)


def planted(kind):
    model = tiny("llama")
    model.model.layers[1].mlp.__class__ = kind
    model.model.layers[1].mlp.register_buffer("tokens", torch.zeros(()))
    return model


def with_a_long_table():
    """OPT counts positions from the mask, so left padding moves them."""
    return tiny("opt", max_position_embeddings=8192, dropout=0.0)


def with_a_later_window(window):
    model = tiny("gemma3_text", sliding_window=4096)
    model.config.sliding_window = window
    return model


MODELS = {
    "dropout": ("its attention has dropout", lambda: tiny("llama", attention_dropout=0.1)),
    "faint leak": ("in training, its rows leak", lambda: planted(Mixing)),
    "numbering": ("packed rows give other results", lambda: planted(Numbering)),
    "statistics": ("it keeps statistics of its tokens", lambda: planted(Counting)),
    "long table": ("packed rows give other results", with_a_long_table),
    "short window": ("its mask has another window", lambda: with_a_later_window(4)),
    "long window": ("its mask has another window", lambda: with_a_later_window(4095)),
    "linear": ("its linear_attention layers would carry", lambda: tiny("minimax")),
    "conv": ("its conv layers would carry", lambda: hybrid("lfm2")),
    "alora": ("aLoRA treats", lambda: with_lora(tiny("llama"), alora_invocation_tokens=[5])),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_is_not_proved_runs_padded(name):
    reason, make = MODELS[name]
    unfused = {"mlp": False, "adapter": False, "linear_attention": False}
    model, stock, patch = pair(make(), pack=True, trust_code=True, **unfused)
    assert finding(patch, "pack").detail.startswith(reason)
    inputs = padded(left=True)
    inputs["input_ids"][:, 7] = 5
    with pytest.warns(gradbook.hf.FusionLostWarning, match="pack cannot run"):
        assert_same(step(model, inputs), step(stock, inputs))
    assert not finding(patch, "pack").fused


CHANGES = {
    "leak": lambda model: setattr(model.model.layers[0].mlp, "__class__", Mixing),
    "another window": lambda model: setattr(model.model.layers[0].self_attn, "sliding_window", 2),
    "has another window": lambda model: setattr(model.config, "sliding_window", 4),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_after_the_first_step_is_probed(reason):
    model, stock, patch = pair(
        "llama" if reason == "leak" else "gemma3_text", pack=True, mlp=False, trust_code=True
    )
    step(model, padded())
    for each in model, stock:
        CHANGES[reason](each)
    with pytest.warns(gradbook.hf.FusionLostWarning, match=reason):
        assert_same(step(model, padded()), step(stock, padded()))
    assert not finding(patch, "pack").fused


class Noting(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        self.notes.total += x.detach().sum()
        self.notes.sums["x"].append(x.detach().sum())
        return super().forward(x)


@pytest.mark.parametrize("trust_code", [False, True])
def test_no_probe_writes_into_what_a_layer_holds(trust_code):
    model = planted(Noting)
    notes = model.model.layers[1].mlp.notes = SimpleNamespace(total=torch.zeros(()), sums={"x": []})
    report = str(gradbook.hf.patch(model, pack=True, trust_code=trust_code))
    assert ("in training steps" in report) == trust_code
    assert notes.total == 0 and notes.sums == {"x": []}


class Failing(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x) + self.up_proj.weight[0, 0]  # the miniature has no such weight


def test_a_crash_in_a_probe_goes_to_the_log_and_not_to_the_report(caplog):
    with caplog.at_level("DEBUG", "gradbook"):
        patch = gradbook.hf.patch(planted(Failing), pack=True, trust_code=True)
        assert finding(patch, "pack").detail == "its code does not run in the probe"
    assert "Error" not in str(patch) and "IndexError" in caplog.text


def test_the_probe_leaves_weights_and_random_numbers_alone():
    model, stock, patch = pair(pack=True)
    state = torch.get_rng_state()
    assert finding(patch, "pack").fused and torch.get_rng_state().equal(state)
    assert model.config.to_dict() == stock.config.to_dict() and model.config._attn_implementation == "sdpa"
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_evaluation_copies_and_undo():
    model, stock, patch = pair(pack=True, replay=True, rope=False, head=False, trust_code=True)
    expected = step(stock, padded())
    step(model, padded())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        with shapes_seen() as seen:
            assert_same(step(twin, padded()), expected)
        assert [rows for rows, _ in seen] == [1]
    torch.testing.assert_close(model.eval()(**padded()).logits, stock.eval()(**padded()).logits)
    patch.undo()
    assert [type(m) for m in model.modules()] == [type(m) for m in stock.modules()]
    assert error(step(model.train(), padded()), expected) < 1e-6


def test_del_frees_the_weights_without_the_cycle_collector():
    model, _, patch = pair(pack=True, replay=True)
    step(model, padded())
    weights = list(map(weakref.ref, model.parameters()))
    gc.collect()
    gc.disable()
    try:
        del model, patch
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_step_on_the_meta_device_runs_padded():
    model = tiny("llama").to("meta")
    model.set_attn_implementation("eager")
    patch = gradbook.hf.patch(model, pack=True)
    inputs = {name: x.to("meta") for name, x in padded().items() if name != "labels"}
    with pytest.warns(gradbook.hf.FusionLostWarning, match="meta device"):
        assert model(**inputs).logits.is_meta
    assert not finding(patch, "pack").fused


def test_the_probe_ignores_the_default_dtype():
    _, _, patch = pair(pack=True)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert finding(patch, "pack").fused
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_decoder_that_names_no_embedding_is_left_alone():
    model = tiny("llama")
    model.model.get_input_embeddings = mock.Mock(side_effect=NotImplementedError)
    with pytest.warns(gradbook.hf.FusionLostWarning, match="pack and replay cannot run"):
        model, stock, patch = pair(model, pack=True, replay=True)
    assert_same(step(model, padded()), step(stock, padded()))
    assert "no decoder that can be called alone" in str(patch)


def test_buckets_are_few_and_tight():
    sizes = {tokens: bucket(tokens) for tokens in range(1, MOST_TOKENS + 1)}
    assert all(size >= tokens and size % 16 == 0 for tokens, size in sizes.items())
    assert max(1 - tokens / size for tokens, size in sizes.items() if tokens > 512) < 0.0625
    assert len({size for tokens, size in sizes.items() if 2048 < tokens <= 4096}) == 13


@settings(max_examples=40)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(any), st.booleans(), st.booleans())
def test_unpacking_undoes_packing(lengths, left, bucketed):
    real = torch.arange(40) < torch.tensor(lengths)[:, None]
    real, x = real.flip(1) if left else real, torch.randn(len(lengths), 40, 3)
    arrays = real, real & (real.cumsum(1) == 1), torch.arange(40).expand_as(real)
    packing = packing_of(*(array.numpy() for array in arrays), bucketed, x.device)
    packed, sizes = packing.pack(x), packing.rows.starts.diff().tolist()
    assert packing.unpack(packed).equal(x * real[..., None])
    assert sizes[: sum(map(bool, lengths))] == [n for n in lengths if n] and sum(sizes) == packed.shape[1]
    assert max(sizes) <= packing.rows.longest


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 20])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rows_of_equal_length_match_float64(dtype, width):
    def run(device, dtype):
        torch.manual_seed(0)
        q, k, v = (torch.randn(3, heads, 128, width).bfloat16().to(device, dtype) for heads in (4, 2, 2))
        qkv = [x.requires_grad_() for x in (q, k, v)]
        y, _ = packed_attention(torch.nn.Module(), *qkv, None, scaling=0.2, gradbook_rows=Rows(None, 128))
        dy = torch.randn(y.shape).bfloat16().to(device, dtype)
        return {i: x.cpu() for i, x in enumerate((y, *torch.autograd.grad(y, qkv, dy)))}

    assert error(run("cuda", dtype), run("cpu", torch.float64)) < max(torch.finfo(dtype).eps, 1e-5)


@pytest.mark.gpu
def test_ever_more_labels_do_not_each_add_a_workspace():
    tokens, vocab = 2048, 2**15
    model = tiny("llama", vocab_size=vocab, max_position_embeddings=tokens).cuda().bfloat16()
    gradbook.hf.patch(model, pack=True)
    ids = torch.full((1, tokens), 3, device="cuda")

    def growth():
        model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        for count in range(128, tokens, 128):
            labels = ids.masked_fill(torch.arange(tokens, device="cuda") >= count, -100)
            step(model, {"input_ids": ids, "labels": labels})
        return torch.cuda.memory_reserved() - before

    with mock.patch("gradbook.hf.head.call.reserve_workspace"):
        unreserved = growth()
    assert growth() < unreserved / 2


@pytest.mark.parametrize("head", [{"fuse_evaluation": True}, {"head": False}], ids=str)
@pytest.mark.parametrize("option", [{"pack": True}, {"activation_bytes": 2**20}], ids=str)
def test_training_in_evaluation_mode_does_not_lose_an_option_silently(option, head):
    model, _, patch = pair("llama", strict=True, **option, **head)
    loss = model.eval()(**padded()).loss  # a look loses nothing
    with pytest.raises(gradbook.hf.FusionLostError, match=r"call model.train\(\)$"):
        loss.backward()
    assert "evaluation mode" in str(patch)
