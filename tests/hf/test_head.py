"""The head: what the loss is given, and what becomes of the logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers import LlamaForCausalLM

import gradbook as gb
import gradbook.hf
from tiny_models import VOCAB, assert_same, batch, counting, step, tiny


def head(patch):
    return next(finding for finding in patch.findings if finding.kind == "head")


@pytest.mark.parametrize(
    "kwargs",
    [
        {"num_items_in_batch": 37},
        {"num_items_in_batch": torch.tensor(37)},
        {"shift_labels": batch(seed=5)["labels"]},
        {"shift_labels": batch(seed=5)["labels"][:, :3].contiguous(), "logits_to_keep": 3},
        {"shift_labels": batch(seed=5)["input_ids"] % 4, "ignore_index": 1},
        {"return_dict": False},
    ],
    ids=",".join,
)
def test_the_models_own_loss_keywords(kwargs):
    model = tiny("llama", num_hidden_layers=1)
    expected = step(model, **kwargs)
    gb.hf.patch(model)
    with counting() as calls:
        assert_same(step(model, **kwargs), expected)
    assert calls["head"] == 1


def test_a_fused_step_never_holds_the_logits():
    from gradbook.measure.memory import measure

    model, inputs = tiny("llama", num_hidden_layers=1, vocab_size=16384), batch(4, 128)
    logits = 4 * 128 * 16384 * 4
    assert measure(step, model, inputs).peak > 2 * logits
    gb.hf.patch(model, head_options={"workspace_bytes": 2**20})
    assert measure(step, model, inputs).peak < logits / 2


@pytest.mark.parametrize(
    "use", [lambda z: z.shape, lambda z: z.argmax(-1), lambda z: z[0], lambda z: 2 * z, torch.exp, len]
)
def test_a_fused_step_explains_why_it_has_no_logits(use):
    model = tiny("llama", num_hidden_layers=1)
    gb.hf.patch(model, norm=False, mlp=False)
    for logits in (model(**batch()).logits, model(**batch(), return_dict=False)[1]):
        with pytest.raises(gb.hf.LogitsUnavailableError, match="head=False"):
            use(logits)
        assert not hasattr(logits, "dtype") and "no logits" in repr(logits)


def test_logits_are_real_without_labels_and_in_evaluation():
    model, inputs = tiny("gemma2", final_logit_softcapping=1.5), batch()
    expected = model(**inputs)
    gb.hf.patch(model)
    assert_close(model(inputs["input_ids"]).logits, expected.logits)
    with torch.no_grad():
        assert_close(model(**inputs)[:2], expected[:2])
    assert_close(model.eval()(**inputs)[:2], expected[:2])

    gb.hf.patch(model, fuse_evaluation=True)
    with torch.no_grad(), counting() as calls:
        assert_close(model(**inputs).loss, expected.loss)
    assert calls["head"] == 1


def test_nothing_to_count_gives_zero():
    model, inputs = tiny("llama"), batch()
    gb.hf.patch(model)
    inputs["labels"].fill_(-100)
    assert all(not x.any() for x in step(model, inputs).values())


def test_an_error_in_the_step_leaves_the_head_in_place():
    model, inputs = tiny("llama"), batch()
    linear = model.lm_head
    gb.hf.patch(model)
    inputs["labels"][0, -1] = VOCAB
    with pytest.raises((ValueError, IndexError), match="target"):
        model(**inputs)
    assert model.lm_head is linear


@pytest.mark.parametrize("change", ["resize", "replace"])
def test_a_new_head_is_fused_too(change):
    stock, patched = tiny("llama"), tiny("llama")
    gb.hf.patch(patched)
    for model in (stock, patched):
        torch.manual_seed(0)
        if change == "resize":
            model.resize_token_embeddings(VOCAB + 5, mean_resizing=False)
        else:
            model.lm_head = nn.Linear(32, VOCAB, bias=True)
    with counting() as calls:
        assert_same(step(patched), step(stock))
    assert calls["head"] == 1


def cross_entropy(z, y, **options):
    return F.cross_entropy(z.view(-1, VOCAB), y.view(-1), **options)


class Unknown(LlamaForCausalLM):
    def forward(self, input_ids, labels=None, score=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        return (score or self.score)(logits, labels), logits


FUSABLE = {
    "scaled both ways": lambda z, y: cross_entropy(3 * z / 2, y),
    "capped, then scaled": lambda z, y: cross_entropy(torch.tanh(z * 0.7) * 2 / 0.5, y),
    "smoothed": lambda z, y: cross_entropy(z, y, label_smoothing=0.2),
    "for each token": lambda z, y: cross_entropy(z, y, reduction="none").square().mean(),
}
UNFUSABLE = {
    "z-loss": lambda z, y: cross_entropy(z, y) + z.logsumexp(-1).square().mean(),
    "distant clamp": lambda z, y: cross_entropy(z.clamp(max=1e9), y),
    "capped twice": lambda z, y: cross_entropy(z.tanh().tanh(), y),
    "negated": lambda z, y: cross_entropy(z * -1, y),
    "biased": lambda z, y: cross_entropy(z + torch.arange(VOCAB), y),
    "in place": lambda z, y: cross_entropy(z.mul_(2), y),
    "two losses": lambda z, y: cross_entropy(z, y) + cross_entropy(z / 2, y),
    "class weights": lambda z, y: cross_entropy(z, y, weight=torch.arange(VOCAB) + 1.0),
    "first without grad": lambda z, y: torch.no_grad()(cross_entropy)(z, y) + cross_entropy(z, y),
    "looked at without grad": lambda z, y: cross_entropy(
        [z := 2 * z, torch.no_grad()(torch.argmax)(z)][0], y
    ),
    "compared": lambda z, y: cross_entropy(z, y) * (z != 0).float().mean(),
    "no cross-entropy": lambda z, y: F.log_softmax(z, -1).mean(),
}


def unknown(score):
    model = tiny("llama", num_hidden_layers=1)
    model.__class__, model.score = Unknown, score
    return model


@pytest.mark.parametrize("name", FUSABLE | UNFUSABLE)
def test_a_model_that_we_have_never_seen(name):
    model = unknown((FUSABLE | UNFUSABLE)[name])
    expected = step(model)
    assert head(gb.hf.patch(model, norm=False, mlp=False)).fused == (name in FUSABLE)
    with counting() as calls:
        assert_same(step(model), expected)
    assert calls["head"] == (name in FUSABLE)


@pytest.mark.parametrize("name", UNFUSABLE)
def test_a_use_of_the_logits_that_the_probe_did_not_see(name):
    model, score = unknown(cross_entropy), UNFUSABLE[name]
    expected, logits = step(model, score=score), model(**batch(), score=score)[1]
    patch = gb.hf.patch(model, norm=False, mlp=False)
    assert_same(step(model, score=score), expected)
    assert_close(model(**batch(), score=score)[1], logits)
    assert "needed its logits" in head(patch).detail


def test_a_model_that_asks_whether_its_logits_are_a_tensor():
    model = unknown(lambda z, y: cross_entropy(2 * z if torch.is_tensor(z) else z, y))
    assert not head(gb.hf.patch(model)).fused


@pytest.mark.parametrize("patch_first", [False, True])
def test_accelerates_conversion_of_outputs_makes_no_logits(patch_first):
    operations = pytest.importorskip("accelerate.utils.operations")
    model = tiny("llama").bfloat16()
    if patch_first:
        gb.hf.patch(model)
    model.forward = operations.convert_outputs_to_fp32(model.forward)
    if not patch_first:
        gb.hf.patch(model)
    assert "no logits" in repr(model(**batch()).logits)
