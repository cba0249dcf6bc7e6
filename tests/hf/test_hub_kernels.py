"""transformers installs Hub kernels at load, and at each `train()` and `eval()`. These stand in for them."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gradbook as gb
import gradbook.hf
from site_tools import lacking
from tiny_models import assert_same, step, tiny

if not hasattr(transformers.PreTrainedModel, "kernels_mode"):
    pytest.skip("this transformers installs no Hub kernels by itself", allow_module_level=True)
if not transformers.utils.is_kernels_available():
    lacking("kernels")

import kernels

ran = Counter()


class HubNorm(nn.Module):
    def forward(self, hidden_states):
        ran["norm"] += 1
        return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class HubSiLU(nn.Module):
    def forward(self, input):
        ran["silu"] += 1
        return F.silu(input)


class Repository:
    def __init__(self, layer):
        self.layer, self.layer_name = layer, layer.__name__

    def load(self):
        return self.layer


@pytest.fixture
def load(tmp_path, monkeypatch):
    """`from_pretrained`, where the Hub has a norm and an activation for the CPU in those modes."""
    from transformers.integrations import hub_kernels

    def load(modes=(kernels.Mode.TRAINING, kernels.Mode.INFERENCE)):
        layers = {"RMSNorm": HubNorm, "SiLU": HubSiLU}
        mapping = {name: {"cpu": dict.fromkeys(modes, Repository(layer))} for name, layer in layers.items()}
        monkeypatch.setattr(hub_kernels, "get_kernel_mapping_transformers", lambda: mapping)
        tiny("llama").save_pretrained(tmp_path)
        ran.clear()
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=True)

    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield load


@pytest.mark.parametrize("train_first", [False, True])
def test_the_patch_wins_and_undo_restores_them(load, train_first):
    model = load().train(train_first)
    patch = gb.hf.patch(model, strict=True)
    for _ in range(2):
        assert_same(step(model.eval().train()), step(tiny("llama")))
    assert not ran and patch.calls == {"norm": 10, "rope": 4, "mlp": 4, "head": 2}
    assert all(finding.fused for finding in patch.findings)
    patch.undo()
    step(model)
    assert ran == {"norm": 5, "silu": 2}


@pytest.mark.parametrize(("switch", "left"), [("norm", {"norm": 5}), ("mlp", {"silu": 2})])
def test_the_other_hub_kernels_are_left_alone(load, switch, left):
    model = load()
    gb.hf.patch(model, strict=True, **{switch: False})
    step(model.train())
    assert ran == left


def test_undo_does_not_restore_a_kernel_of_another_mode(load):
    model = load([kernels.Mode.INFERENCE])
    patch = gb.hf.patch(model, strict=True)
    step(model.train())
    patch.undo()
    step(model)
    assert not ran
    model.eval()(torch.ones(1, 2, dtype=torch.long))
    assert ran == {"norm": 5, "silu": 2}
