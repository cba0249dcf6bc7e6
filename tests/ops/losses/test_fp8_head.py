"""The head's gradients in FP8."""

import pytest
import torch
import torch.nn.functional as F

import gradbook as gb
from gradbook.measure.accuracy import relative_error

# dX has W's rounding and dW has X's, which leave 0.026. G's leaves 0.053 of all but the target's entry.
LIMIT = 0.05


def problem(device, tokens=40, hidden=32, vocab=300):
    x, weight = torch.randn(tokens, hidden), torch.randn(vocab, hidden) / 4
    return [each.to(device, torch.bfloat16) for each in (x, weight)], torch.randint(vocab, (tokens,)).to(
        device
    )


def results(operands, target, **options):
    leaves = [x.detach().requires_grad_() for x in operands]
    loss = gb.linear_cross_entropy(*leaves[:2], target, bias=leaves[2] if leaves[2:] else None, **options)
    return loss, *torch.autograd.grad(loss, leaves)


def check(operands, target, **options):
    """The loss and db keep their bits, and dX and dW have FP8's error."""
    loss, dx, dw, *db = results(operands, target, fp8_gradients=True, **options)
    wanted = results(operands, target, **options)
    torch.testing.assert_close((loss, *db), (wanted[0], *wanted[3:]), rtol=0, atol=0)
    assert 0.01 < relative_error(dx, wanted[1]) < LIMIT and 0.01 < relative_error(dw, wanted[2]) < LIMIT
    return dx, dw


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("tokens", [37, 300])
def test_ignored_tokens_a_bias_and_ragged_sizes(device, tokens, skip):
    operands, target = problem(device, tokens)
    target[::5] = -100
    operands[0][0] = torch.nan
    dx, _ = check([*operands, operands[1][:, 0]], target, skip_ignored=skip)
    assert not dx[::5].any()


@pytest.mark.parametrize(
    "options", [{"softcap": 2.0}, {"z_loss": 0.1}, {"logit_scale": 3.0, "reduction": "sum"}], ids=str
)
def test_a_row_whose_largest_entry_may_not_be_its_targets(device, options):
    operands, target = problem(device)
    _, *got = results(operands, target, fp8_gradients=True, path="fast", **options)
    _, *wanted = results(operands, target, path="fast", **options)
    assert all(0.01 < error < 0.06 for error in map(relative_error, got, wanted))  # both roundings in full


def test_several_chunks_add_up(device):
    check(*problem(device, 9000 if device == "cuda" else 600, vocab=48))


def test_a_rare_class_gets_its_gradient(device):
    operands, target = problem(device, 128)
    bias = torch.zeros_like(operands[1][:, 0])
    bias[-8:] = -10  # their probabilities are about 1e-7, which E4M3 would drop
    target = target % 200
    dw, wanted = (results([*operands, bias], target, fp8_gradients=on)[2] for on in (True, False))
    assert relative_error(dw[-8:], wanted[-8:]) < 0.08


def test_the_compiler_gives_the_same_bits():
    (x, weight), target = problem("cpu")
    compiled = torch.compile(gb.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    loss = compiled(x.requires_grad_(), weight.requires_grad_(), target, fp8_gradients=True)
    wanted = results((x, weight), target, fp8_gradients=True)
    torch.testing.assert_close((loss, *torch.autograd.grad(loss, (x, weight))), wanted, rtol=0, atol=0)


def test_no_counted_token(device):
    operands, target = problem(device)
    _, dx, dw = results(operands, target.fill_(-100), fp8_gradients=True, reduction="sum")
    assert not dx.any() and not dw.any()


def test_a_nan_reaches_both_gradients(device):
    operands, target = problem(device)
    operands[0][3, 0] = torch.nan
    _, dx, dw = results(operands, target, fp8_gradients=True)
    assert dx[3].isnan().any() and dx[4:].isfinite().all() and dw.isnan().any()


def test_a_frozen_weight_and_a_bounded_workspace_stay_in_16_bits(device):
    (x, weight), target = problem(device)
    bounded = [results((x, weight), target, fp8_gradients=on, workspace_bytes=2**20) for on in (True, False)]
    torch.testing.assert_close(*bounded, rtol=0, atol=0)
    (dx,) = torch.autograd.grad(
        gb.linear_cross_entropy(x.requires_grad_(), weight, target, fp8_gradients=True), x
    )
    (wanted,) = torch.autograd.grad(F.cross_entropy(x.float() @ weight.float().T, target), x)
    assert relative_error(dx, wanted) < 0.01
