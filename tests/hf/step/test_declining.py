"""A step that pack and replay do not wholly know runs as stock, and warns once with the cause."""

import copy
import functools
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama

import gradbook.hf
from gradbook.hf import FusionLostError, FusionLostWarning
from padded import DEVICE, finding, padded, pair, shapes_seen
from tiny_models import assert_same, batch, step, tiny

pytestmark = pytest.mark.usefixtures("graphs")


def own_loss(model):
    return model(**padded()).loss


def hidden(model):
    inputs = padded()
    return model.model(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state


def masked_direction(model):
    h = hidden(model)
    return (h / h.norm(dim=-1, keepdim=True) * padded()["attention_mask"][..., None])[..., 0].sum()


def pooled_on_a_frozen_decoder(model):
    return model.lm_head(hidden(model).mean(1)).square().mean()


def with_hidden_states(model):
    output = model(**padded(), output_hidden_states=True)
    return output.loss + output.hidden_states[1].square().mean()


def with_a_hook_on_the_decoder(model):
    seen = []
    with model.model.register_forward_hook(lambda _, x, y: seen.append(y[0].square().mean())):
        return own_loss(model) + seen[0]


def steer(module, args, output):
    return output + (torch.arange(output.shape[1], device=output.device) == 0)[:, None]


def with_a_global_hook(model):
    def hook(module, args, output):
        return steer(module, args, output) if module is model.model.layers[0] else None

    with torch.nn.modules.module.register_module_forward_hook(hook):
        return own_loss(model)


def scores_every_token(logits, labels, **_):
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.clamp(min=0).flatten())


class Pooling(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels=None):
        return transformers.modeling_outputs.CausalLMOutput(self.model(input_ids, attention_mask)[0].mean())


class Penalised(modeling_llama.LlamaMLP):
    def forward(self, x):
        self.penalty = x.square().mean()
        return super().forward(x)


def wrap_forward(model):
    stock = model.forward

    @functools.wraps(stock)
    def forward(**inputs):
        output = stock(**inputs)
        output.loss = output.loss + hidden(model).mean()
        return output

    model.forward = forward


def centred_activation(model):
    del model.model.layers[0].mlp.act_fn
    model.model.layers[0].mlp.act_fn = lambda x: F.silu(x - x.mean(1, keepdim=True))


def called_with(**more):
    return lambda model: model(**padded() | more).loss


def nothing(model):
    pass


# The cause in the warning, what is done to the model before it is patched, and the loss.
CASES = {
    "pooled": ("something else", lambda model: model.model.requires_grad_(False), pooled_on_a_frozen_decoder),
    "normalised": ("something else", nothing, masked_direction),
    "no labels": (
        "without labels",
        nothing,
        lambda model: model(**padded() | {"labels": None}).logits.mean(),
    ),
    "hidden states": ("output_hidden_states", nothing, with_hidden_states),
    "decoder's hook": ("the decoder has a hook", nothing, with_a_hook_on_the_decoder),
    "loss_function": (
        "scores_every_token",
        lambda m: setattr(m, "loss_function", scores_every_token),
        own_loss,
    ),
    "subclass": ("runs Pooling", lambda model: setattr(model, "__class__", Pooling), own_loss),
    "steering": ("layers.0 has a hook", lambda m: m.model.layers[0].register_forward_hook(steer), own_loss),
    "global hook": ("a hook is registered on all", nothing, with_a_global_hook),
    "loss in a layer": (
        "layers.1.mlp runs Penalised",
        lambda model: setattr(model.model.layers[1].mlp, "__class__", Penalised),
        lambda model: own_loss(model) + model.model.layers[1].mlp.penalty,
    ),
    "held function": ("layers.0.mlp runs centred_activation", centred_activation, own_loss),
    "wrapper": ("runs wrap_forward", wrap_forward, own_loss),
    "use_cache": ("the call has use_cache", nothing, called_with(use_cache=True)),
    "is_causal": ("the call has is_causal", nothing, called_with(is_causal=False)),
    "unknown": ("the call has temperature", nothing, called_with(temperature=2.0)),
    "fractions": (
        "not integers",
        nothing,
        called_with(position_ids=torch.arange(12, device=DEVICE)[None] / 2),
    ),
    "4 dimensions": (
        "of 2 dimensions",
        nothing,
        called_with(attention_mask=torch.ones(3, 1, 12, 12, dtype=torch.bool, device=DEVICE)),
    ),
}


def prepared(prepare):
    prepare(model := tiny("llama").to(DEVICE))
    return model


def gradients(model, loss_of):
    model.zero_grad()
    (loss := loss_of(model)).backward()
    return {"loss": loss.detach()} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def about_the_step(caught):
    return [str(warning.message) for warning in caught if "cannot run" in str(warning.message)]


@pytest.mark.parametrize("name", CASES)
def test_the_step_is_stock_and_warns_once(name):
    cause, prepare, loss_of = CASES[name]
    model, expected = prepared(prepare), gradients(prepared(prepare), loss_of)
    patch = gradbook.hf.patch(model, pack=True, replay=True)
    with warnings.catch_warnings(record=True, action="always") as caught, shapes_seen() as seen:
        for _ in range(3):
            assert_same(gradients(model, loss_of), expected)
    (message,) = about_the_step(caught)
    assert "pack and replay cannot run" in message and cause in message
    assert seen == {(3, 12)} and not any(each.fused for each in patch.step_findings)


@pytest.mark.parametrize("name", ["pooled", "steering", "loss in a layer", "unknown"])
def test_strict_raises(name):
    cause, prepare, loss_of = CASES[name]
    gradbook.hf.patch(model := prepared(prepare), pack=True, replay=True, strict=True)
    with pytest.raises(FusionLostError, match=cause):
        loss_of(model)


def test_replaced_library_code_is_not_library_code():
    model, stock, _ = pair(pack=True, replay=True, mlp=False)
    step(model, padded())
    forward = modeling_llama.LlamaMLP.forward
    centred = functools.wraps(forward)(lambda self, x: forward(self, x - x.mean(1, keepdim=True)))
    with (
        mock.patch.object(modeling_llama.LlamaMLP, "forward", centred),
        pytest.warns(FusionLostWarning, match="not library code"),
    ):
        assert_same(step(model, padded()), step(stock, padded()))


def test_logits_that_are_returned_are_right_at_padding_too():
    model, stock, patch = pair(pack=True, replay=True, head=False)
    with pytest.warns(FusionLostWarning, match="pack cannot run: the head is not fused"):
        for _ in range(3):
            torch.testing.assert_close(model(**padded()).logits, stock(**padded()).logits)
    assert finding(patch, "replay").fused


def test_trust_does_not_cover_a_hook_on_a_layer():
    model, stock = (prepared(CASES["steering"][1]) for _ in range(2))
    gradbook.hf.patch(model, pack=True, replay=True, trust_code=True)
    with pytest.warns(FusionLostWarning, match="layers.0 has a hook"):
        assert_same(step(model, padded()), step(stock, padded()))


def test_a_trusted_loss_may_score_more_tokens_than_have_labels():
    model, stock = (prepared(CASES["loss_function"][1]) for _ in range(2))
    patch = gradbook.hf.patch(model, pack=True, replay=True, trust_code=True, strict=True)
    inputs = batch(2, 8, DEVICE)
    inputs["labels"][:, :4] = -100
    for _ in range(3):
        assert_same(step(model, inputs), step(stock, inputs))
    assert finding(patch, "replay").fused and patch.calls["head"] == 3


@pytest.mark.parametrize("trust_code", [False, True])
def test_a_classifier_is_packed_only_on_trust(trust_code):
    model = transformers.LlamaForSequenceClassification(tiny("llama").config)
    model, stock, patch = pair(model, pack=True, trust_code=trust_code)
    inputs = padded() | {"labels": torch.tensor([0, 1, 1], device=DEVICE)}
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(step(model, inputs), step(stock, inputs))
    assert finding(patch, "pack").fused == trust_code and len(about_the_step(caught)) == (not trust_code)


def test_compiling_the_whole_model_warns():
    model, _, patch = pair(pack=True, replay=True)
    with pytest.warns(FusionLostWarning, match="pack and replay cannot run: it is compiled"):
        torch.compile(model, backend="eager", fullgraph=True)(**batch(device=DEVICE))
    assert not finding(patch, "pack").fused


@pytest.mark.parametrize("options", [{"pack": True}, {"replay": True}], ids=str)
def test_the_cache_that_the_config_asks_for_raises_when_it_is_used(options):
    model, stock, _ = pair(tiny("llama", use_cache=True), **options)
    for _ in range(3):
        output = model(**padded())
    assert list(output) == list(stock(**padded()))
    cache = pickle.loads(pickle.dumps(copy.deepcopy(output.past_key_values)))
    with pytest.raises(RuntimeError, match="use_cache=True"):
        model.eval()(padded()["input_ids"][:, :1], past_key_values=cache)
    assert model.train()(**padded(), use_cache=False).past_key_values is None


@pytest.mark.filterwarnings("ignore::gradbook.hf.FusionLostWarning")
@pytest.mark.parametrize(
    ("family", "name", "value"), [("mixtral", "output_router_logits", False), ("llama", "is_causal", True)]
)
def test_an_argument_overrides_the_config(family, name, value):
    model = tiny(family, router_aux_loss_coef=0.5)
    setattr(model.config, name, not value)
    model, stock, _ = pair(model, pack=True, replay=True)
    for _ in range(3):
        assert_same(step(model, padded() | {name: value}), step(stock, padded() | {name: value}))


def test_labels_count_beside_shift_labels_that_the_model_ignores():
    inputs = padded()
    inputs |= {
        "labels": inputs["input_ids"],
        "shift_labels": F.pad(inputs["labels"][:, 1:], (0, 1), value=-100),
    }
    model, stock, patch = pair("whisper", pack=True)
    assert_same(step(model, inputs), step(stock, inputs))
    assert "a padded position is scored" in finding(patch, "pack").detail


def test_a_frozen_decoder_is_not_replayed_and_says_so():
    model = tiny("llama", tie_word_embeddings=False)
    model.model.requires_grad_(False)
    model, stock, _ = pair(model, pack=True, replay=True)
    with pytest.warns(FusionLostWarning, match="replay cannot run: nothing in it is trained"):
        for _ in range(3):
            assert_same(step(model, padded()), step(stock, padded()))
