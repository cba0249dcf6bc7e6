import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook as gb
from gradbook.backends import implementation, use_triton
from gradbook_reference.token_stats import definition

FIELDS = gb.TokenStats._fields[:-1]


def inputs(device, leading=(2, 3), vocab=70):
    shapes = (*leading, 8), (vocab, 8), (vocab,)
    tensors = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    target = torch.randint(vocab, leading, device=device)
    return tensors, target.masked_fill(torch.rand(leading, device=device) < 0.3, -100)


@settings(max_examples=20)
@given(
    leading=st.sampled_from([(2, 3), (), (0, 2), (9,)]),
    used=st.sets(st.sampled_from(FIELDS), min_size=1),
    options=st.sampled_from(
        [{}, {"temperature": 0.7}, {"logit_scale": 0.5, "softcap": 2.0, "temperature": 1.3}]
    ),
    narrow=st.booleans(),
    skip=st.booleans(),
)
def test_matches_the_definition(device, leading, used, options, narrow, skip):
    (x, weight, bias), target = inputs(device, leading)
    how = {"workspace_bytes": max(target.numel(), 1) * 32 * 8 if narrow else None, "skip_ignored": skip}
    want = definition(x @ weight.T + bias, target, **options)
    upstream = {name: torch.randn(leading, dtype=torch.float64, device=device) for name in FIELDS}

    def grads(stats, names):
        loss = sum((stats[name] * upstream[name]).sum() for name in sorted(names))
        return torch.autograd.grad(loss, (x, weight, bias), retain_graph=True)

    got = gb.linear_token_stats(x, weight, target, bias=bias, **how, **options)
    torch.testing.assert_close(got, want, rtol=1e-10, atol=1e-11)
    torch.testing.assert_close(
        grads(got._asdict(), used), grads(want._asdict(), used), rtol=1e-10, atol=1e-11
    )
    for path in ("general", "fast"):
        logprob = gb.linear_logprobs(x, weight, target, bias=bias, path=path, **how, **options)
        results = [(p, grads({"logprob": p}, ["logprob"])) for p in (logprob, want.logprob)]
        torch.testing.assert_close(*results, rtol=1e-10, atol=1e-11)


def test_gradcheck(device):
    tensors, target = inputs(device, (2,), vocab=5)

    def stats(x, weight, bias):
        return gb.linear_token_stats(x, weight, target, bias=bias, softcap=3.0, temperature=0.8)[:-1]

    assert torch.autograd.gradcheck(stats, tensors, fast_mode=True)


def test_masked_classes_leave_the_entropy_finite(device):
    bias = torch.full((50,), -math.inf, device=device)
    bias[20], bias[40] = 0.0, 0.0
    x, weight = torch.zeros(1, 4, device=device), torch.zeros(50, 4, device=device)
    target = torch.tensor([40], device=device)
    stats = gb.linear_token_stats(x, weight, target, bias=bias.requires_grad_(), workspace_bytes=64)
    assert stats.entropy.item() == pytest.approx(math.log(2))
    assert stats.argmax == 20  # the first of equals, across blocks too
    (stats.entropy + stats.logprob).backward()
    assert bias.grad[[20, 40]].tolist() == pytest.approx([-0.5, 0.5])
    assert bias.grad.count_nonzero() == 2


def test_a_confident_rows_entropy_keeps_its_digits(device):
    bias, zeros = torch.tensor([0.0, 30.0], device=device), torch.zeros(2, 1, device=device)
    stats = gb.linear_token_stats(zeros[:1], zeros, torch.tensor([1], device=device), bias=bias)
    assert stats.entropy.item() == pytest.approx(31 * math.exp(-30), rel=1e-5, abs=0)


def test_unused_statistics_leave_no_term_in_backward(device, monkeypatch):
    (x, weight, _), target = inputs(device)
    rows, seen = implementation(use_triton(x)).cross_entropy, []
    backward = rows.backward
    monkeypatch.setattr(rows, "backward", lambda *args: (seen.append(args[3]), backward(*args))[1])
    stats = gb.linear_token_stats(x, weight, target)
    stats.logprob.sum().backward(retain_graph=True)
    stats.entropy.sum().backward()
    present = [
        [term is not None for term in (terms.entropy, terms.uniform, terms.max_grad)] for terms in seen
    ]
    assert present == [[False, False, False], [True, False, False]]


@pytest.mark.parametrize("op", [gb.linear_logprobs, gb.linear_token_stats])
def test_only_the_inputs_and_a_few_numbers_for_each_token_are_saved(device, op):
    (x, weight, _), target = inputs(device, (16,))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t), t)[1], lambda t: t):
        op(x, weight, target)
    others = [t for t in saved if t.data_ptr() not in (x.data_ptr(), weight.data_ptr())]
    assert 0 < sum(t.numel() for t in others) <= 9 * 16


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_the_loss_with_stats_is_the_summed_loss_beside_the_statistics(device, dtype):
    from gradbook.ops.head.linear_token_stats import linear_loss_with_stats

    shapes = (2, 3, 8), (40, 8), (40,)
    x, weight, bias = inputs = [
        torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes
    ]
    target = torch.tensor([[3, -100, 39], [0, 7, -100]], device=device)
    options = {"bias": bias, "logit_scale": 0.5, "softcap": 3.0}
    loss, stats = linear_loss_with_stats(x, weight, target, **options)
    want = gb.linear_token_stats(x, weight, target, **options)
    total = -want.logprob.sum()
    torch.testing.assert_close((loss, stats), (total, want))
    torch.testing.assert_close(torch.autograd.grad(loss / 4, inputs), torch.autograd.grad(total / 4, inputs))
    assert not any(field.requires_grad for field in stats)
    assert (loss.grad_fn.name() == "LossWithStatsBackward") == (dtype == torch.float64)


def test_two_blocks_merge_into_the_statistics_of_the_whole(device):
    from gradbook.backends import implementation, use_triton
    from gradbook_reference.statistics import Classes, Wanted

    z, target = (
        3 * torch.randn(300, 40, dtype=torch.float64, device=device),
        torch.arange(300, device=device) % 7,
    )
    z[0, 20:], z[1, :20], z[2, 30] = -torch.inf, -torch.inf, z[2].max()  # an empty block, and a tie
    target[1], classes = 25, Classes(0.5, excluded=33)
    code, wanted = implementation(use_triton(z)).cross_entropy, Wanted(True, True, True, True)
    blocks = [
        code.forward(z[:, cols], target, classes.block(cols), wanted)
        for cols in (slice(0, 20), slice(20, 40))
    ]
    torch.testing.assert_close(code.merge(*blocks), code.forward(z, target, classes, wanted))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7}, {"softcap": 30.0, "temperature": 1.3}])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_logprobs_on_the_general_path_have_the_bits_of_token_stats(device, dtype, options):
    """A reference model gets the first and its policy the second."""
    for tokens, vocab in [(9, 300)] if device.type == "cpu" else [(4096, 50257), (100, 151936)]:
        x, weight = (torch.randn(n, 16, device=device, dtype=dtype) for n in (tokens, vocab))
        target = torch.randint(vocab, (tokens,), device=device)
        target[::4] = -100
        alone = gb.linear_logprobs(x, weight, target, path="general", **options)
        assert torch.equal(alone, gb.linear_token_stats(x, weight, target, **options).logprob)
