"""Patched models that release 0.1.0 pickled still load and run fused.

A pickled model also holds the attributes of transformers 5.27, which other versions do not promise to read.
`load` brings those up to date. It leaves gradbook's part as it was stored.
"""

import pickle
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import gradbook as gb
import gradbook.hf
from site_tools import ROOT
from tiny_models import assert_same, counting, step, tiny

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
CALLS = {
    "qwen3": {"norm": 5, "rope": 1, "mlp": 1, "head": 1},
    "mixtral": {"norm": 3, "rope": 1, "experts": 1, "head": 1},
    "gemma2": {"norm": 5, "rope": 1, "mlp": 1},  # patched with head=False
}


class Gone:
    """Stands for a layer's Hub kernel, where the `kernels` package is missing or has changed."""

    def __init__(self, *args):
        pass

    def __setstate__(self, state):
        pass


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if not module.startswith("kernels."):
                raise
            return Gone


def filling_in_from(fresh):
    """Inside the block, an unpickled object of that class takes the attributes that it lacks from `fresh`."""
    kind = type(fresh)
    restore = getattr(kind, "__setstate__", lambda self, state: vars(self).update(state))

    def set_state(self, state):
        if Gone in map(type, state.get("_kernel_funcs", {}).values()):
            del state["_kernel_funcs"]
        if isinstance(fresh, transformers.PreTrainedConfig):  # its private settings name implementations
            state = {key: value for key, value in state.items() if not key.startswith("_")}
        restore(self, vars(fresh) | state)

    return mock.patch.object(kind, "__setstate__", set_state, create=True)


def load():
    parts = {}
    for name in CALLS:
        model = tiny(name, **SIZES)
        parts |= {type(part): part for part in (model.config, model.generation_config, *model.modules())}
    with ExitStack() as stack:
        for kind, part in parts.items():
            if kind.__module__.startswith("transformers."):
                stack.enter_context(filling_in_from(part))
        reader = SimpleNamespace(Unpickler=Unpickler, __name__="pickle")
        path = ROOT / "tests/project/stored/0.1.0/patched-models.pt"
        return torch.load(path, weights_only=False, pickle_module=reader)


@pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_pickle_of_the_first_form(name):
    stored = load()[name]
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
