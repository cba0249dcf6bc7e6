"""What patching changes, and what it does not."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

import gradbook as gb
import gradbook.hf
from tiny_models import assert_same, counting, step, tiny

EVERYTHING = {"norm": 5, "rope": 2, "mlp": 2, "head": 1}


def calls(model):
    with counting() as counts:
        step(model)
    return counts


def attributes(model):
    return [dict(vars(module)) for module in model.modules()]


def test_only_that_instance_changes():
    patched, other, source = tiny("llama"), tiny("llama"), dict(vars(modeling_llama))
    gb.hf.patch(patched)
    assert (calls(patched), calls(other), calls(tiny("llama"))) == (EVERYTHING, {}, {})
    assert vars(modeling_llama) == source


def test_parameters_and_checkpoints_stay_as_they_were(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    before = list(map(id, model.parameters())), list(model.state_dict()), repr(model)
    signature = inspect.signature(model.forward)
    model.save_pretrained(tmp_path / "stock")
    gb.hf.patch(model)
    model.save_pretrained(tmp_path / "patched")
    assert (list(map(id, model.parameters())), list(model.state_dict()), repr(model)) == before
    assert inspect.signature(model.forward) == signature
    files = [{f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("stock", "patched")]
    assert files[0] == files[1]
    assert not calls(AutoModelForCausalLM.from_pretrained(tmp_path / "patched").train())


def test_patching_twice_is_harmless_and_undo_restores_everything():
    model = tiny("llama")
    expected, before = step(model), attributes(model)
    first, second = gb.hf.patch(model), gb.hf.patch(model)
    assert calls(model) == EVERYTHING
    first.undo()
    assert attributes(model) == before
    second.undo()
    assert_close(step(model), expected, rtol=0, atol=0)
    assert "undone" in str(first)


def test_undo_reaches_a_forward_that_was_wrapped_since():
    model = tiny("llama")
    patch = gb.hf.patch(model)
    inner = model.forward
    model.forward = lambda **kwargs: inner(**kwargs)
    assert calls(model) == EVERYTHING
    patch.undo()
    assert not calls(model)


@pytest.mark.parametrize("kind", EVERYTHING)
def test_each_kind_can_be_switched_off(kind):
    model = tiny("llama")
    gb.hf.patch(model)
    patch = gb.hf.patch(model, **{kind: False})
    assert calls(model) == {name: count for name, count in EVERYTHING.items() if name != kind}
    assert [kind, "not", "fused", "switched", "off"] in [line.split() for line in str(patch).splitlines()]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("model_type", ["llama", "gemma", "mixtral"])
def test_a_copy_is_patched_and_uses_its_own_weights(clone, model_type):
    model = tiny(model_type)
    expected = step(model)
    patch = gb.hf.patch(model)
    counts, other = calls(model), clone(model)
    patch.undo()
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    assert_same(step(other), expected)
    assert calls(other) == counts
    gb.hf.patch(other).undo()
    assert not calls(other)


def test_the_report():
    assert str(gb.hf.patch(tiny("cohere"))).splitlines() == [
        "gradbook patch of CohereForCausalLM",
        "  norm    not fused  it is not an RMSNorm",
        "                     3 x model.layers.*.input_layernorm, model.norm",
        "  rope    fused      rope(interleaved=True)",
        "                     2 x model.layers.*.self_attn",
        "  mlp     fused      swiglu and down_proj",
        "                     2 x model.layers.*.mlp",
        "  head    fused      linear_cross_entropy(logit_scale=0.0625), given labels in training mode",
        "                     1 x lm_head",
    ]


def test_data_parallel_is_refused():
    model = tiny("llama")
    gb.hf.patch(model, head=False)
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        model._replicate_for_data_parallel()  # what nn.DataParallel calls, given two GPUs


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="model is of type str"):
        gb.hf.patch("llama")
    with pytest.raises(TypeError, match="head is 'no'"):
        gb.hf.patch(torch.nn.Identity(), head="no")
    with pytest.raises(ValueError, match="z_loss"):
        gb.hf.patch(torch.nn.Identity(), head_options={"z_loss": 1e-4})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"workspace_bytes": "1GB"}, TypeError, "'workspace_bytes'] is of type str, but must be an int"),
        ({"workspace_bytes": 1e9}, TypeError, "'workspace_bytes'] is of type float"),
        ({"workspace_bytes": 0}, ValueError, "'workspace_bytes'] is 0"),
        ({"accumulate_fp32": "false"}, TypeError, "'accumulate_fp32'] is 'false'"),
        ({"skip_ignored": None}, TypeError, "'skip_ignored'] is None"),
        (["skip_ignored"], TypeError, "head_options is of type list"),
    ],
)
def test_bad_head_options_are_refused_before_anything_is_patched(options, error, message):
    model = tiny("llama")
    with pytest.raises(error, match=message):
        gb.hf.patch(model, head_options=options)
    assert not calls(model)


def test_good_head_options_are_taken():
    model = tiny("llama")
    expected = step(model)
    gb.hf.patch(model, head_options={"workspace_bytes": None, "accumulate_fp32": True, "skip_ignored": False})
    assert calls(model) == EVERYTHING
    assert_same(step(model), expected)


class Wrapped(torch.Tensor):
    """A weight whose meaning is not its memory, as a quantised one's is not."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return 2 * result if function is torch.nn.functional.linear else result


def test_a_weight_of_another_type_is_never_read_directly():
    model = tiny("llama", num_hidden_layers=1)
    for linear in (model.lm_head, model.model.layers[0].mlp.down_proj):
        linear._parameters["weight"] = linear.weight.detach().as_subclass(Wrapped)
    expected = step(model)
    report = str(gb.hf.patch(model))
    assert_same(step(model), expected)
    assert "lm_head is quantised" in report and "swiglu alone" in report
