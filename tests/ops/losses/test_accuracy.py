"""The head's bfloat16 gradients against the error limits, and the limits against wrong gradients."""

import pytest
import torch

import gradbook as gb
from gradbook.lab import accuracy


def shifted(tokens, hidden, vocab, device):
    """Logits near −200, as GPT-2's are, and targets that lie up to some 100 below the best."""
    x, weight, target, _ = accuracy.gaussian(tokens, hidden, vocab, device=device)
    x, weight = x * torch.linspace(1, 20, tokens, device=device)[:, None].to(x), weight.clone()
    x[:, 0], weight[:, 0] = 100, -2
    return accuracy.Rows(x, weight, target)


def sizes(device):
    return (3000, 256, 20_011) if device.type == "cuda" else (67, 64, 1000)


@pytest.mark.parametrize("data", [accuracy.gaussian, accuracy.confident, shifted])
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 300.0, "logit_scale": 0.9, "z_loss": 1e-4}], ids=["plain", "capped"]
)
def test_every_way_is_within_the_limits(device, data, options):
    truth = accuracy.Truth(data(*sizes(device), device=device), **options)
    eager = truth.errors(accuracy.eager)
    for name, errors in truth.errors(gb.linear_cross_entropy, path="fast", schedule="precompute").items():
        assert errors.within(), (name, errors)
    for path, schedule in ("fast", "recompute"), ("general", "precompute"), ("general", "recompute"):
        for name, errors in truth.errors(gb.linear_cross_entropy, path=path, schedule=schedule).items():
            assert errors.within(eager[name]), (path, schedule, name, errors, eager[name])


def uniform_errors(vocab, device):
    x, weight, target, _ = accuracy.gaussian(64, 32, vocab, device=device)
    x[:, 16:], weight[:, :16] = 0, 0
    return accuracy.Truth(accuracy.Rows(x, weight, target)).errors(gb.linear_cross_entropy, path="fast")


def test_uniform_rows_do_not_all_round_the_same_way(device):
    # In every row the other classes sum to 578, which bfloat16 rounds down by 0.35%.
    assert all(errors.projection < 1e-3 for errors in uniform_errors(579, device).values())


def test_the_worst_row_scale_stays_within_the_limits(device):
    # Every scale is 0.2% below a power of two, too little to move a bfloat16 hidden state.
    assert all(errors.within() for errors in uniform_errors(515, device).values())


def test_confident_rows_are_confident():
    x, weight, target, _ = accuracy.confident(64, 64, 1000)
    p = (x.double() @ weight.double().T).softmax(1).gather(1, target[:, None])
    assert p.min() > 0.9
    assert p.max() > 1 - 1e-5


def test_the_limits_catch_wrong_gradients():
    truth = accuracy.Truth(accuracy.gaussian(64, 32, 2000))
    dw = truth.gradients["dW"]
    assert truth.compare("dW", dw.bfloat16()).within()
    lost_row = dw.clone()
    lost_row[dw.norm(dim=1).argmin()] = 0
    for wrong in (dw * 1.003, lost_row, dw + 0.01 * dw.std() * torch.randn_like(dw), dw * torch.nan):
        assert not truth.compare("dW", wrong).within()
