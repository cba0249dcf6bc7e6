"""A patched model shares no state: with its copies, with other threads, with its hooks, or with itself."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from torch.testing import assert_close

import gradbook as gb
import gradbook.hf
from tiny_models import VOCAB, assert_same, batch, counting, error, step, tiny

EVERYTHING = {"norm": 5, "rope": 2, "mlp": 2, "head": 1}


def prepared(order):
    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), tiny("llama")
    patches = [gb.hf.patch(model) if action == "patch" else accelerator.prepare(model) for action in order]
    return accelerator, model, next(x for x in patches[::-1] if x is not model)


ORDERS = [("patch", "prepare"), ("prepare", "patch"), ("patch", "prepare", "patch")]
each_order = pytest.mark.parametrize("order", ORDERS, ids="-".join)


@each_order
def test_a_copy_of_a_prepared_model_is_independent(order):
    _, model, patch = prepared(order)
    expected, clone = step(model), copy.deepcopy(model)
    model.zero_grad()
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    with counting() as calls:
        assert_close(step(clone), expected, rtol=0, atol=0)
    assert calls == patch.calls == EVERYTHING
    assert all(parameter.grad is None for parameter in model.parameters())


@each_order
def test_unwrapping_keeps_the_head_and_drops_the_autocast(order):
    accelerator, model, patch = prepared(order)
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_same(step(model), step(tiny("llama")))
    assert patch.calls == EVERYTHING
    assert_same(step(pickle.loads(pickle.dumps(model))), step(tiny("llama")))


@each_order
def test_undo_keeps_the_autocast(order):
    accelerator, model, patch = prepared(order)
    patch.undo()
    with counting() as calls:
        got = step(model)
    assert not calls and error(got, step(accelerator.prepare(tiny("llama")))) == 0


@pytest.mark.parametrize("model_type", ["qwen3", "mixtral"])
def test_del_frees_the_model_at_once(model_type):
    step(gb.hf.patch(tiny(model_type)).model)  # the first step imports modules, which may keep a frame
    model = tiny(model_type)
    gc.collect()
    gc.disable()
    try:
        gb.hf.patch(model)
        step(model)
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def during_a_step(model, action, where="model.norm"):
    """What `action(hidden states)` gives when a hook calls it in the middle of a fused step."""
    results = []

    def hook(module, args, output):
        handle.remove()
        results.append(action(output))

    handle = model.get_submodule(where).register_forward_hook(hook)
    step(model)
    return results[0]


@pytest.mark.parametrize("where", ["model.norm", "model.layers.0.self_attn.o_proj"])
def test_another_thread_and_a_copy_see_an_ordinary_model(where):
    model, ids = tiny("qwen3"), batch(seed=3)["input_ids"]
    expected, logits = step(model), model(ids).logits
    patch = gb.hf.patch(model)
    with ThreadPoolExecutor(1) as pool:
        found = during_a_step(model, lambda _: pool.submit(model, ids).result().logits, where)
    assert type(found) is torch.Tensor
    assert_close(found, logits, rtol=1e-4, atol=1e-5)
    assert_same(step(during_a_step(model, lambda _: copy.deepcopy(model), where)), expected)
    assert patch.calls["head"] == 2


def test_a_hook_may_call_the_head_for_an_early_exit_loss():
    def step_with_early_exit(model):
        early, inputs = [], batch()
        model.model.layers[0].register_forward_hook(lambda _, args, y: early.append(model.lm_head(y)))
        loss = model(**inputs).loss
        assert type(early[0]) is torch.Tensor
        (loss + F.cross_entropy(early[0].view(-1, VOCAB), inputs["labels"].view(-1))).backward()
        return {name: p.grad for name, p in model.named_parameters()}

    patch = gb.hf.patch(tiny("llama"))
    assert_same(step_with_early_exit(patch.model), step_with_early_exit(tiny("llama")))
    assert patch.calls == EVERYTHING


def test_what_a_layer_writes_on_itself_reaches_it():
    model, seen = tiny("llama"), {}
    attention = model.model.layers[0].self_attn

    def watched(module, *args, **kwargs):
        seen[module] = module.note = isinstance(module, type(attention))
        return transformers.AttentionInterface()["sdpa"](module, *args, **kwargs)

    transformers.AttentionInterface.register("noting", watched)
    model.config._attn_implementation = "noting"
    gb.hf.patch(model)
    step(model)
    assert attention.note is True and seen[attention] is True


def test_the_class_of_a_patched_model_builds_an_unpatched_one():
    model = gb.hf.patch(tiny("llama")).model
    with counting() as calls:
        step(type(model)(model.config))
    assert not calls
