"""`check_op` passes a right op, and names the check that each kind of wrong op fails."""

import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import gradbook as gb
from gradbook import lab
from gradbook.lab import contract, gpu
from gradbook.lab.clauses import Trial, _expanded
from gradbook.lab.exercises import attempt
from own_op import definition, make_inputs, op

CHECKS = [*contract._VALUES, "memory", "compilation", "grids"]
BUGS = {
    "wrong value": ("values", "`y` is"),
    "wrong gradient": ("gradients", "`dx` is wrong"),
    "misreads needs": ("gradients", "With `x` frozen: `dw` is zero"),
    "writes over dy": ("gradients", "writes over `dy`"),
    "no mask": ("masks", "outside `Y`"),
    "fixed block": ("masks", r"\[2, 1100\]: `y` is NaN"),
    "matrices only": ("masks", r"\[2, 3, 37\]"),
    "no other": ("masks", "undefined on a GPU"),
    "strided x": ("strides", "When `x` is a slice"),
    "strided w": ("strides", "When `w` is a view"),
    "strided dy": ("strides", "upstream gradient is a slice"),
    "expanded dy": ("strides", "expanded.*outside `DY`"),
    "returns float32": ("dtypes", "should be torch.bfloat16"),
    "sums in 16 bits": ("dtypes", "In bf16: `dw` has a relative error"),
    "overflows": ("extremes", "100 times as large"),
    "varies": ("repeatability", "different bits in `dw`"),
    "saves too much": ("memory", "keeps 256 MiB"),
    "large temporary": ("memory", "peak is 256 MiB above"),
    "reads a global": ("compilation", "global `PYTHON_GLOBAL`"),
    "few programs": ("grids", "`backward_kernel` starts 4 programs, and an H100 has 132 SMs"),
}


def only(check, monkeypatch):
    """Skip the other checks of values, which take most of the time."""
    monkeypatch.setattr(contract, "_VALUES", [name for name in contract._VALUES if name == check])


def test_a_right_op_passes_every_check_and_leaves_no_trace():
    state = torch.get_rng_state()
    lines = lab.check_op(op(), definition, make_inputs).text.splitlines()[1:]
    assert [line.split(" | ")[:2] for line in lines[: len(CHECKS)]] == [[check, "ok"] for check in CHECKS]
    assert re.search(r"`backward_kernel`: \d+ registers", lines[len(CHECKS) - 2])
    assert "`forward_kernel`: 16,384;" in lines[len(CHECKS) - 1]
    assert len(lines) == len(CHECKS) + 9 * gpu.present()
    assert torch.equal(state, torch.get_rng_state()) and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("alone", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("bug", BUGS)
def test_a_wrong_op_fails_the_check_that_is_meant_for_it(bug, alone, monkeypatch):
    check, message = BUGS[bug]
    if alone:
        only(check, monkeypatch)
    with pytest.raises(AssertionError, match=f"The check of {check} fails.*{message}"):
        lab.check_op(op(bug), definition, make_inputs)


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_a_gradient_that_cancels_for_an_expanded_dy_must_be_zero_up_to_rounding(size):
    def softmax(x):
        return size * x.softmax(-1)

    def leaks(x):
        return softmax(x) + 1e-4 * size * (x - x.detach())

    trial = Trial(softmax, softmax, lambda shape: make_inputs(shape)[:1], {})
    assert attempt(trial.strides) is None
    wrong = replace(trial, op=leaks)
    assert "`dx` is wrong" in attempt(lambda: wrong.compare(wrong.inputs((3, 37)), _expanded))


def test_a_backward_pass_from_a_rounded_output_is_told_to_recompute():
    def softmax(x):  # PyTorch's saves its output
        return (16 * x).softmax(-1)

    trial = Trial(softmax, softmax, lambda shape: make_inputs(shape)[:1], {})
    assert re.search("`dx` has a relative error.*recompute it from the inputs", attempt(trial.dtypes))


def convolution(x, tile=None):
    """Each token plus the one before it. With a `tile`, the history is lost where one ends."""
    pieces = x.split(tile, -2) if tile else [x]
    return torch.cat([piece + torch.nn.functional.pad(piece, (0, 0, 1, -1)) for piece in pieces], -2)


@pytest.mark.parametrize(("tile", "rows"), [(512, 1100), (1024, 1100), (4096, 4200)])
def test_a_convolution_that_forgets_its_history_fails(tile, rows, monkeypatch):
    only("length", monkeypatch)
    with pytest.raises(AssertionError, match=rf"check of length fails. At shape \[{rows}, 8\]: `y` is wrong"):
        lab.check_op(lambda x: convolution(x, tile), convolution, lambda shape: make_inputs(shape)[:1])


def test_the_readers_own_shapes_are_checked(monkeypatch):
    only(None, monkeypatch)
    arguments = lambda x: convolution(x, 8192), convolution, lambda shape: make_inputs(shape)[:1]
    with pytest.raises(AssertionError, match=r"check of shapes fails. At shape \[2, 9000, 3\]"):
        lab.check_op(*arguments, shapes=[(2, 8000, 3), (2, 9000, 3)])
    with pytest.raises(TypeError, match="a list of shapes"):
        lab.check_op(*arguments, shapes=(2, 9000, 3))
    text = lab.check_op(op(), definition, make_inputs, training_shape=(4, 5000, 4096)).text
    assert "`forward_kernel`: 20,000;" in text


@pytest.mark.gpu
def test_atomic_adds_fail_on_a_gpu(monkeypatch):
    only("repeatability", monkeypatch)
    with pytest.raises(AssertionError, match=r"repeatability, on your .* different bits in `dw`"):
        lab.check_op(op("atomic"), definition, make_inputs)


def test_an_op_needs_a_kernel_and_a_backward_pass(monkeypatch):
    with pytest.raises(AssertionError, match="No output has a `grad_fn`"):
        lab.check_op(lambda x, w: op()(x, w).detach(), definition, make_inputs)
    only(None, monkeypatch)
    with pytest.raises(AssertionError, match="No Triton kernel was launched"):
        lab.check_op(definition, definition, make_inputs, scratch=9)


@pytest.mark.parametrize("wrong", [torch.randn, lambda shape: [torch.randn(shape)]])
def test_the_inputs_must_have_a_gradient_to_check(wrong):
    with pytest.raises(TypeError, match="requires grad"):
        lab.check_op(op(), definition, wrong)


def test_a_lessons_checker_gives_its_hint():
    hints = {"The sum depends on x too.": lambda x, w: w * x.exp() / x.exp().sum(-1, keepdim=True).detach()}
    check = lab.Contract(definition, make_inputs, mistakes=hints)
    assert check.fault(op("wrong gradient")).endswith("`dx` is off. The sum depends on x too.")
    assert check(op("wrong gradient")).text == "✗ Not yet."


@pytest.mark.slow
def test_gradbooks_own_norm_passes():
    def norm(x, w):
        return torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)

    assert "✗" not in lab.check_op(gb.rms_norm, norm, make_inputs).text
