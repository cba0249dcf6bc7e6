"""Patched models that release 0.1.0 pickled still load and run fused."""

import pickle

import pytest
import torch
import transformers

import gradbook as gb
import gradbook.hf
from site_tools import ROOT
from tiny_models import assert_same, counting, step

# A pickled transformers model holds that library's own attributes, so it suits one version alone.
WRITTEN_WITH = "5.27"
CALLS = {
    "qwen3": {"norm": 5, "rope": 1, "mlp": 1, "head": 1},
    "mixtral": {"norm": 3, "rope": 1, "experts": 1, "head": 1},
    "gemma2": {"norm": 5, "rope": 1, "mlp": 1},  # patched with head=False
}


@pytest.mark.skipif(not transformers.__version__.startswith(WRITTEN_WITH), reason="another transformers")
@pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_pickle_of_the_first_form(name):
    stored = torch.load(ROOT / "tests/project/stored/0.1.0/patched-models.pt", weights_only=False)[name]
    model, patch = stored["model"], stored["patch"]
    assert_same(step(model), stored["step"])
    assert patch.calls == CALLS[name] and all(finding.fused for finding in patch.findings)
    assert ("in training mode" in str(patch)) == (name == "qwen3")

    again = pickle.loads(pickle.dumps(model))
    patch.undo()
    with counting() as calls:
        assert_same(step(model), stored["step"])
        assert not calls
        assert_same(step(again), stored["step"])
    assert calls.total() == sum(CALLS[name].values())
    assert len(gb.hf.patch(again).findings) > 1
