"""What the user changes between two steps is either followed or refused, whatever a step remembers."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import gradbook as gb
from gradbook.optim import forms
from optimizers import assert_same_bits, each_form, everything, give_gradients, parameters, run, weights


def warm(device="cpu", bits=8):
    """An optimizer that has had the chance to remember its tensors, and its second weight."""
    params = weights([(16, 16)] * 3, device=device)
    return run(gb.optim.AdamW(params, moment_bits=bits), 2), params[1]


def new_state(optimizer, p):
    optimizer.state[p] = {k: v.clone() if torch.is_tensor(v) else v for k, v in optimizer.state[p].items()}


def new_state_data(optimizer, p):
    for x in filter(torch.is_tensor, optimizer.state[p].values()):
        x.data = x.clone()


def wider_gradient(optimizer, p):
    p.grad.data = p.grad.float()


CHANGES = {
    "new weight data": lambda _, p: setattr(p, "data", p.data + 1),
    "weight transposed in place": lambda _, p: setattr(p, "data", p.data.T),
    "weight cast in place": lambda _, p: setattr(p, "data", p.data.view(torch.float16)),
    "gradient transposed": lambda _, p: setattr(p, "grad", p.grad.T),
    "gradient negated lazily": lambda _, p: setattr(p, "grad", p.grad._neg_view()),
    "gradient misaligned": lambda _, p: setattr(p, "grad", p.grad.repeat(2, 1).view(-1)[1:257].view(16, 16)),
    "gradient wider": wider_gradient,
    "no gradient": lambda _, p: setattr(p, "grad", None),
    "new state": new_state,
    "new state data": new_state_data,
    "state dropped": lambda optimizer, p: optimizer.state.pop(p),
    "state loaded": lambda optimizer, _: optimizer.load_state_dict(optimizer.state_dict()),
    "parameters reversed": lambda optimizer, _: optimizer.param_groups[0]["params"].reverse(),
    "a parameter in front": lambda optimizer, _: optimizer.param_groups[0]["params"].insert(0, weights()[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_as_by_an_optimizer_that_remembers_nothing(kernel_device, change):
    def changed():
        optimizer, p = warm(kernel_device)
        old = [x.detach() for x in (p, p.grad, *optimizer.state[p].values()) if torch.is_tensor(x)]
        CHANGES[change](optimizer, p)
        optimizer.step()
        return everything(optimizer), old  # a stale address would write to those

    ours = changed()
    with mock.patch.object(forms.Forms, "match", return_value=False):
        assert_same_bits(ours, changed())


@each_form
def test_new_gradients_of_the_same_form_are_followed_without_a_new_check(device, bits):
    params = [*weights([(256,), (32,)], device=device), *weights([(256,)], torch.float32, device)]
    optimizer = gb.optim.AdamW(params, betas=(0.0, 0.0), weight_decay=0, moment_bits=bits)
    kept = []
    with mock.patch.object(forms, "check", wraps=forms.check) as check:
        for sign in 1.0, -1.0, 1.0:
            for p in params:
                p.grad = torch.full_like(p, sign)
                kept.append(p.grad)
            optimizer.step()
            assert all((optimizer.moments(p)[0].sign() == sign).all() for p in params)
    assert check.call_count == 2  # once for each dtype


def test_a_state_in_the_place_of_a_freed_one_is_checked(monkeypatch):
    monkeypatch.setattr(forms, "id", lambda _: 0, raising=False)  # as when Python uses an id again
    optimizer, p = warm()
    optimizer.state[p]["first"] = optimizer.state[p]["first"].detach().view(torch.uint8)
    with pytest.raises(RuntimeError, match="must keep its own form"):
        optimizer.step()


def test_it_works_without_pytorchs_guards(monkeypatch):
    wanted, _ = warm()
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    assert_same_bits(everything(warm()[0]), everything(wanted))


def test_what_the_user_drops_is_freed(device):
    optimizer, p = warm(device)
    dropped = [weakref.ref(x) for x in (p.grad, optimizer.state[p]["first"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert [x() for x in dropped] == [None, None]


@each_form
@pytest.mark.parametrize(
    "change", [torch.Tensor.float, lambda x: x[:8], lambda x: x.view(8, 32)], ids=["dtype", "size", "shape"]
)
def test_a_weight_that_no_longer_fits_its_state_is_refused(change, bits):
    optimizer, p = warm(bits=bits)
    p.grad, p.data = None, change(p.data)
    with pytest.raises(RuntimeError, match="has changed since its state was made"):
        run(optimizer, 1)


def test_a_gradient_that_does_not_fit_its_weight_is_refused():
    optimizer, p = warm()
    p.grad.data = p.grad[:8]
    with pytest.raises(RuntimeError, match="a gradient has another shape"):
        optimizer.step()


SPOILED = {
    "cast": torch.Tensor.bfloat16,
    "moved": lambda x: x.to("meta"),
    "cut": lambda x: x[:1],
    "transposed": lambda x: x.T,
}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, how) for name in ("first", "remainder", "scales") for how in SPOILED),
        ("second", "transposed"),
        ("step", "cast"),
        ("step", "moved"),
    ],
)
def test_a_state_that_has_lost_its_form_is_refused_at_every_step(name, how):
    optimizer, p = warm()
    optimizer.state[p][name] = SPOILED[how](optimizer.state[p][name])
    for step in range(2):
        give_gradients(parameters(optimizer), step)
        with pytest.raises(RuntimeError, match="must keep its own form"):
            optimizer.step()


@pytest.mark.parametrize(("name", "value"), [("max_grad_norm", 0), ("maximize", True), ("amsgrad", True)])
def test_an_option_that_is_written_later_is_not_ignored(name, value):
    """A limit of 0, which turns off `Trainer`'s clipping, would zero every gradient."""
    optimizer, _ = warm()
    optimizer.param_groups[0][name] = value
    with pytest.raises(ValueError, match=name):
        optimizer.step()
