"""Saving and loading AdamW's state.

`stored/version-1.pt` holds weights and states as version 1 wrote them, with their values as float32. It must
never be written again. For a new version, add a file.
"""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import gradbook as gb
from optimizers import (
    assert_same_bits,
    each_form,
    error,
    everything,
    masters,
    parameters,
    run,
    through_a_file,
    weights,
)

STORED = Path(__file__).parent / "stored"


def copies(optimizer, dtype=None):
    return [nn.Parameter(p.detach().to(dtype, copy=True)) for p in parameters(optimizer)]


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(device, dtype, bits):
    shapes = [(3, 128), (0,), (7, 37)]
    unbroken = run(
        gb.optim.AdamW(weights(shapes, dtype, device), 1e-4, moment_bits=bits, max_grad_norm=1.0), 2
    )
    saved = through_a_file({"optimizer": unbroken.state_dict(), "weights": copies(unbroken)})
    torch.manual_seed(123)
    resumed = gb.optim.AdamW(weights(shapes, dtype, device), moment_bits=bits)
    resumed.load_state_dict(saved["optimizer"])
    for p, value in zip(parameters(resumed), saved["weights"], strict=True):  # after the optimizer, too
        p.detach().copy_(value)
    generator = torch.get_rng_state()
    assert_same_bits(everything(run(resumed, [2, 3])), everything(run(unbroken, [2, 3])))
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_loaded_state_is_a_copy_and_hooks_see_it():
    first, seen = run(gb.optim.AdamW(weights()), 1), []
    second, before = gb.optim.AdamW(copies(first), torch.tensor(0.5)), everything(first)
    second.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    second.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    second.load_state_dict(first.state_dict())
    run(second, 1)
    assert_same_bits(everything(first), before)
    assert seen == [6, 6]
    assert_same_bits(second.param_groups[0]["lr"], torch.tensor(1e-3))


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_it_takes_over_from_pytorch(dtype, bits):
    theirs = run(torch.optim.AdamW(weights(dtype=torch.float32), 1e-4, (0.95, 0.99), fused=True), 20)
    for p in parameters(theirs):
        p.data = p.data.bfloat16().float()
    start, ours = masters(theirs), gb.optim.AdamW(copies(theirs, dtype), moment_bits=bits)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert error(run(ours, range(20, 25)), run(theirs, range(20, 25)), start) < 0.015


def test_it_takes_over_pytorchs_bfloat16_moments():
    theirs = run(torch.optim.AdamW(weights()), 3)
    ours = gb.optim.AdamW(params := parameters(theirs))
    ours.load_state_dict(theirs.state_dict())
    wanted = [[theirs.state[p][name].float() for name in ("exp_avg", "exp_avg_sq")] for p in params]
    assert_same_bits([ours.moments(p) for p in params], wanted)


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_state_is_converted_to_the_form_that_was_asked_for(dtype, bits):
    first = run(gb.optim.AdamW(weights([(9, 99)]), moment_bits=24 - bits), 10)
    second = gb.optim.AdamW(copies(first, dtype), moment_bits=bits)
    second.load_state_dict(first.state_dict())
    (p,), (q,) = parameters(first), parameters(second)
    for ours, wanted in zip(second.moments(q), first.moments(p), strict=True):
        assert (ours - wanted).norm() < 0.02 * wanted.norm()
    assert ("scales" in run(second, 1).state[q]) == (bits == 8)


def test_pytorch_cannot_take_our_codes_for_its_moments():
    ours = run(gb.optim.AdamW(weights()), 1)
    theirs = torch.optim.AdamW(copies(ours))
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        run(theirs, 1)


def newer():
    saved = run(gb.optim.AdamW(weights()), 1).state_dict()
    saved["param_groups"][0]["state_version"] += 1
    return saved


def without_scales():
    saved = copy.deepcopy(run(gb.optim.AdamW(weights(), moment_bits=8), 1).state_dict())
    del saved["state"][4]["scales"]
    return saved


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (newer, "has version 2, but this gradbook reads up to 1"),
        (without_scales, "parameter 4: it has"),
        (lambda: run(torch.optim.AdamW(weights(), amsgrad=True), 1).state_dict(), "amsgrad"),
        (lambda: run(torch.optim.Adam(weights(), weight_decay=0.1), 1).state_dict(), "is Adam's"),
        (lambda: run(torch.optim.SGD(weights(), momentum=0.9), 1).state_dict(), "another optimizer's"),
        (lambda: run(torch.optim.Adamax(weights()), 1).state_dict(), "neither gradbook's"),
        (lambda: run(gb.optim.AdamW(weights()[::-1]), 1).state_dict(), "is for the shape"),
        (lambda: gb.optim.AdamW(weights()[:2]).state_dict(), r"have \[2\] parameters"),
    ],
)
def test_a_state_that_it_cannot_read_is_refused_and_changes_nothing(make, message):
    optimizer = run(gb.optim.AdamW(weights(), 0.25), 2)
    before = everything(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(make())
    assert_same_bits(everything(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.25


@each_form
def test_a_state_of_version_1_has_its_values_and_goes_on(device, bits):
    stored = torch.load(STORED / "version-1.pt", weights_only=True)[bits]
    params = [nn.Parameter(x.to(device)) for x in stored["weights"]]
    optimizer = gb.optim.AdamW(params, moment_bits=bits)
    optimizer.load_state_dict(stored["state"])
    values = [(optimizer.master_weight(p), *optimizer.moments(p)) for p in params]
    torch.testing.assert_close(values, stored["values"], rtol=1e-6, atol=0, check_device=False)
    for p, grad in zip(params, stored["grads"], strict=True):
        p.grad = grad.to(device)
    optimizer.step()
    torch.testing.assert_close(masters(optimizer), stored["after a step"], rtol=1e-4, atol=1e-7)
