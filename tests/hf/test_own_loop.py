"""`model_head`: the probed head, for a loop that builds its own loss."""

import peft
import pytest
import torch
from torch.testing import assert_close

import gradbook as gb
import gradbook.hf
from gradbook_reference import token_stats
from tiny_models import assert_same, batch, step, tiny


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma2", {"final_logit_softcapping": 1.5}), ("granite", {"logits_scaling": 3.0})],
)
def test_it_is_the_models_own_head(model_type, settings, patched):
    model, inputs = tiny(model_type, **settings), batch()
    expected, target = step(model), inputs["labels"][:, 1:]
    stats = token_stats.definition(model(inputs["input_ids"]).logits[:, :-1], target, temperature=0.5)
    patch = gb.hf.patch(model) if patched else None
    head = gb.hf.model_head(model)
    hidden = model.get_decoder()(inputs["input_ids"]).last_hidden_state[:, :-1]
    assert_close(head.token_stats(hidden, target, temperature=0.5), stats, rtol=1e-4, atol=1e-4)
    assert_close(head.logprobs(hidden, target, temperature=0.5), stats.logprob, rtol=1e-4, atol=1e-4)
    model.zero_grad()
    (loss := head.loss(hidden, target)).backward()
    assert_same({"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}, expected)
    assert not patched or patch.calls["head"] == 3


def test_what_it_cannot_serve_is_named():
    with pytest.raises(ValueError, match="no output embeddings"):
        gb.hf.model_head(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="changes its last hidden state"):
        gb.hf.model_head(tiny("bert"))
    model = tiny("llama")
    head = gb.hf.model_head(model)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], use_dora=True))
    with pytest.raises(ValueError, match="lm_head is wrapped"):
        head.loss(torch.ones(1, 32), torch.tensor([3]))
