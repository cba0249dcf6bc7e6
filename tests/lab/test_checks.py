import math

import pytest
import torch
import torch.nn.functional as F

import gradbook as gb
from gradbook import lab

pytestmark = pytest.mark.usefixtures("no_gpu")

WANT = torch.arange(1.0, 10).view(3, 3)


@pytest.mark.parametrize(
    ("got", "message"),
    [
        (..., "no value yet"),
        (WANT[0], r"has shape \[3\], but should have shape \[3, 3\]"),
        (WANT.where(WANT > 2, math.nan), "NaN or infinite in 2 of its 9"),
        (0 * WANT, "zero everywhere"),
        (-WANT, "wrong sign"),
        (WANT / 4, "0.25 times"),
        (WANT.T, "transposed"),
        (WANT.where(WANT < 4, 0), "6 of its 9 elements, all in rows 1 and 2. "),
        (WANT.where(WANT < 7, 0), r"3 of its 9 elements, all in row 2. At \[2, 2\] it is 0, but should be 9"),
        (WANT + 1, "Subtract one"),
    ],
)
def test_expect_close_says_what_is_off(got, message):
    with pytest.raises(AssertionError, match=message):
        lab.expect_close("y", got, WANT, mistakes={"Subtract one.": WANT + 1})


@pytest.mark.parametrize(("got", "want"), [(0.25000001, 0.25), ([0.25000001, 0.1], [0.25, 0.1])])
def test_a_small_difference_is_shown_with_enough_digits(got, want):
    with pytest.raises(AssertionError, match=r"is 0.25000001, but should be 0.25\."):
        lab.expect_close("y", got, want)


def test_expect_close_takes_its_tolerance_from_the_narrower_dtype():
    want = torch.tensor([1 / 3, -math.inf], dtype=torch.float64)
    lab.expect_close("y", want.bfloat16(), want)
    for wrong in (want.bfloat16().double(), want.clamp(min=-1e30)):
        with pytest.raises(AssertionError):
            lab.expect_close("y", wrong, want)


def test_expect_backward():
    def product(a, b):
        return a * b

    a, b = (torch.randn(2, 3, requires_grad=True) for _ in range(2))
    lab.expect_backward(product, lambda dy, a, b: (dy * b, dy * a), a, b)
    lab.expect_backward(product, lambda dy, a, b: dy * a, a.detach(), b)
    with pytest.raises(AssertionError, match=r"`db` is off.*upstream"):
        lab.expect_backward(product, lambda dy, a, b: (dy * b, a), a, b)
    with pytest.raises(AssertionError, match="one for each of a, b"):
        lab.expect_backward(product, lambda dy, a, b: dy * b, a, b)
    with pytest.raises(ValueError, match="requires_grad"):
        lab.expect_backward(product, lambda dy, a, b: (), a.detach(), b.detach())


def test_gradcheck_catches_a_gradient_that_is_off_by_a_thousandth():
    x = torch.randn(4, requires_grad=True)
    lab.gradcheck(gb.swiglu, x)
    with pytest.raises(AssertionError, match="gradcheck fails"):
        lab.gradcheck(lambda x: x + 1e-3 * x.detach(), x, backends=())


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, dy):
        return dy / ctx.saved_tensors[0].cosh() ** 2


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (torch.tanh, "autograd's own backward pass", "No Triton kernel ran"),
        (lambda x: 2 * Tanh.apply(x), "the derivation", "No Triton kernel ran"),
        (gb.swiglu, "the derivation", "gradcheck of the Triton kernel"),
    ],
)
def test_gradcheck_names_only_what_ran(function, first, second, monkeypatch):
    pytest.importorskip("triton")
    said = []
    monkeypatch.setattr("gradbook.lab.checks.verdict", lambda kind, subject, *_: said.append(subject))
    lab.gradcheck(lambda x: function(x), torch.randn(4, requires_grad=True))
    assert len(said) == 2 and first in said[0] and second in said[1]


def test_expect_backward_names_a_misconception():
    x, hints = torch.randn(3, requires_grad=True), {"x is used twice.": lambda x: x * x.detach()}
    lab.expect_backward(lambda x: x * x, lambda dy, x: 2 * dy * x, x, mistakes=hints)
    with pytest.raises(AssertionError, match="x is used twice"):
        lab.expect_backward(lambda x: x * x, lambda dy, x: dy * x, x, mistakes=hints)


def test_only_the_readers_verdicts_are_in_the_open():
    check = lab.estimate(2)
    assert "<details>" not in check(2).html + check(3).html
    assert check.accepts(2).html.startswith("<details>")
    assert check.rejects(3, because="Three.").html.startswith("<details>")


def test_rounding_errors_fails_if_we_are_worse_than_eager():
    def eager(gate, up):
        return F.silu(gate) * up

    inputs = [torch.randn(4, 256, requires_grad=True) for _ in range(2)]
    assert "`dup`" in lab.rounding_errors(gb.swiglu, eager, *inputs, slack=0.85).text
    with pytest.raises(AssertionError, match="reference's `y` has error"):
        lab.rounding_errors(lambda gate, up: eager(gate, up) + 4 - 4, eager, *inputs)


def test_expect_bytes():
    lab.expect_bytes({"peak": (1000, 1009)}, tolerance=0.01)
    with pytest.raises(AssertionError, match="peak: predicted 1,000 bytes, but measured 1,001"):
        lab.expect_bytes({"peak": (1000, 1001)})


def test_an_exercise_never_raises_for_the_reader_but_does_for_the_author():
    check = lab.Exercise(lambda f: lab.expect_close("y", f(), 2.0))
    assert check(lambda: 2).text == check.accepts(lambda: 2).text == "✓ Correct."
    assert "should be 2" in check(lambda: 3).html
    assert "ZeroDivisionError" in check(lambda: 1 / 0).html
    assert check.rejects(lambda: 3, because="Three.").text == "✗ Rejected. Three."
    with pytest.raises(AssertionError, match="rejects the solution"):
        check.accepts(lambda: 3)
    with pytest.raises(AssertionError, match="accepts a wrong answer"):
        check.rejects(lambda: 2, because="Two.")
    with pytest.raises(AssertionError, match="must run"):
        check.rejects(lambda: 1 / 0, because="A slip.")


def test_an_exercise_leaves_the_lessons_random_numbers_alone():
    state, drawn = torch.get_rng_state(), []
    check = lab.Exercise(lambda: drawn.append(torch.rand(()).item()))
    check(), check()
    assert drawn[0] == drawn[1] and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("guess", "fault"),
    [
        (10.4, None),
        (torch.tensor(10), None),
        (..., "Give a number, in GiB."),
        (math.nan, "Give a number, in GiB."),
        (5, "Not 5 GiB. Both ways."),
        (40, "40 GiB is too high, by a factor of 4."),
        (0, "0 GiB is too low."),
    ],
)
def test_estimate(guess, fault):
    assert lab.estimate(10, "GiB", mistakes={"Both ways.": 5}).fault(guess) == fault


def test_breaks_needs_the_failure_that_is_meant():
    with lab.breaks("Wrong."):
        raise AssertionError
    with pytest.raises(RuntimeError, match="meant to fail"), lab.breaks("Right after all."):
        pass
    with pytest.raises(NameError), lab.breaks("A slip."):
        raise NameError
