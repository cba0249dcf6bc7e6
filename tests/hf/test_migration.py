"""Patched models that release 0.1.0 pickled still load and run fused.

A pickled model also holds the attributes of transformers 5.27, which other versions do not promise to read.
`load` brings those up to date. It leaves gradbook's part as it was stored.
"""

import pickle
import pickletools
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import gradbook as gb
import gradbook.hf
from gradbook.lab.tape import tapes_for_graphs
from padded import padded, with_lora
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


def load(folder):
    parts = {}
    for name in CALLS:
        model = tiny(name, **SIZES)
        parts |= {type(part): part for part in (model.config, model.generation_config, *model.modules())}
    with ExitStack() as stack:
        for kind, part in parts.items():
            if kind.__module__.startswith("transformers."):
                stack.enter_context(filling_in_from(part))
        reader = SimpleNamespace(Unpickler=Unpickler, __name__="pickle")
        path = ROOT / "tests/project/stored" / folder / "patched-models.pt"
        return torch.load(path, weights_only=False, pickle_module=reader)


@pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_pickle_of_the_first_form(name):
    stored = load("0.1.0")[name]
    model, patch = stored["model"], stored["patch"]
    assert_same(step(model), stored["step"])
    del patch.calls["attention"]  # the release had no such op, and its use depends on transformers' version
    assert patch.calls == CALLS[name] and all(finding.fused for finding in patch.findings)
    assert ("in training mode" in str(patch)) == (name == "qwen3")

    again = pickle.loads(pickle.dumps(model))
    patch.undo()
    with counting() as calls:
        assert_same(step(model), stored["step"])
        assert not calls
        assert_same(step(again), stored["step"])
    del calls["attention"]
    assert calls.total() == sum(CALLS[name].values())
    assert len(gb.hf.patch(again).findings) > 1


# The calls of one more step, and the options that it uses.
SECOND_FORM = {
    # LoRA, pack, replay, strict, head_options, and a budget at which the layer is recomputed
    "qwen3": ({"adapter": 14, "norm": 9, "rope": 2, "mlp": 1, "head": 1}, ["pack", "replay"]),
    # pack, fuse_evaluation and activation_bytes="auto"
    "mixtral": ({"norm": 3, "rope": 1, "experts": 1, "head": 1}, ["pack"]),
    # replay, with head=False and rope=False
    "gemma2": ({"norm": 5, "mlp": 1}, ["replay"]),
}


@pytest.mark.filterwarnings("error::gradbook.hf.FusionLostWarning")
@pytest.mark.parametrize("name", SECOND_FORM)
def test_a_pickle_of_the_second_form(name):
    stored, (calls, options) = load("0.1.0-second-form")[name], SECOND_FORM[name]
    inputs = {key: x.cpu() for key, x in padded().items()}
    for each in stored, pickle.loads(pickle.dumps(stored)):
        model, patch = each["model"], each["patch"]
        assert patch.calls == {kind: 2 * count for kind, count in calls.items()}
        with tapes_for_graphs():
            for _ in range(4):
                assert_same(step(model, inputs), each["step"])
        assert patch.calls.pop("attention", 0) > 0 or "pack" not in options
        assert patch.calls == {kind: 6 * count for kind, count in calls.items()}
        assert all(finding.fused for finding in patch.findings if finding.kind != "attention")
        assert [finding.kind for finding in patch.step_findings if finding.fused] == options
        assert ("in training mode" in str(patch)) == (name == "qwen3")
        if name == "qwen3":
            assert (patch.memory.budget, patch.memory.recomputed) == (5000, ("layer",))
            with mock.patch.object(gb, "linear_cross_entropy", wraps=gb.linear_cross_entropy) as head:
                step(model, inputs)
            assert head.call_args.kwargs["workspace_bytes"] == 2**20
            with pytest.raises(gb.hf.FusionLostError):
                model(**inputs, use_cache=True)
        patch.undo()
        with counting() as after_undo:
            assert_same(step(model, inputs), each["step"])
        assert not after_undo


def test_a_new_pickle_names_no_internal_class():
    model = with_lora(tiny("qwen3"))
    patch = gb.hf.patch(model, pack=True, replay=True, activation_bytes=10**6)
    expected = step(model)
    stored = pickle.dumps({"model": model, "patch": patch}, protocol=2)
    names = {name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL" and "gradbook" in name}
    assert {name.split()[0] for name in names} == {"gradbook.hf.stored"}
    loaded = pickle.loads(stored)
    assert str(loaded["patch"]) == str(patch)
    assert_same(step(loaded["model"]), expected)
    assert loaded["patch"].calls == patch.calls + patch.calls
