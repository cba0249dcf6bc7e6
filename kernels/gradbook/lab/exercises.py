"""Exercises, and demonstrations that must fail. Running a lesson proves that both behave as it says."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch

from gradbook.lab import gpu
from gradbook.lab.output import Output, verdict
from gradbook.lab.strictness import fault_on_a_gpu, launched

_NOT_PYTORCH = ". A tile is not a PyTorch tensor: use the functions in `tl`, and `v * v` for a square."


def attempt(test: Callable[[], Any]) -> str | None:
    """Run `test` on seeded random numbers, and say why it fails, if it does."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            test()
        except AssertionError as error:
            return str(error) or "An assertion failed."
        except NotImplementedError as error:
            return str(error) or "There is no answer yet."
        except Exception as error:  # the reader's own code may raise anything
            # Triton's class for a tile is `tensor`, and PyTorch's is `Tensor`.
            on_a_tile = re.search(r"'tensor'|not tensor\b", str(error))
            return f"It raises `{type(error).__name__}`: {error}" + (_NOT_PYTORCH if on_a_tile else "")
    return None


class Exercise:
    """A checker. Call it on an answer to be told whether it is right, and what is off if not.

    Make one by decorating a function that takes the answer and raises an `AssertionError` if it is wrong.
    A kernel that passes must also compile for a GPU, and pass again with its masked lanes poisoned.
    Where there is a GPU, it must then pass on that.

    Examples:
        >>> from gradbook import lab
        >>> @lab.Exercise
        ... def check(double):
        ...     lab.expect_close("y", double(torch.ones(2)), torch.full((2,), 2.0))
        >>> check(lambda x: x + x)
        ✓ Correct.
    """

    def __init__(self, test: Callable[..., Any]) -> None:
        self._test = test

    def fault(self, *answer: Any) -> str | None:
        """What is wrong with `answer`, or None. Every attempt draws the same random numbers."""
        return self._judge(answer)[0]

    def _judge(self, answer: tuple[Any, ...]) -> tuple[str | None, str]:
        """The fault, and a remark for a right answer. A kernel reaches the GPU only once it looks safe."""
        with gpu.unused():
            with launched() as kernels:
                fault = self._attempt(answer)
            if kernels and fault is None:
                fault = fault_on_a_gpu(lambda: self._attempt(answer))
        if fault is not None or not kernels or not gpu.present():
            return fault, ""
        with gpu.in_place_of_the_interpreter() as ran:
            fault = self._attempt(answer)
        return fault and f"On your {gpu.name()}: {fault}", gpu.remark(ran)

    def _attempt(self, answer: tuple[Any, ...]) -> str | None:
        return attempt(lambda: self._test(*answer))

    def __call__(self, *answer: Any) -> Output:
        """Judge an answer. This never raises, so that the rest of the lesson still runs."""
        fault, remark = self._judge(answer)
        return verdict("correct", "", remark) if fault is None else verdict("not-yet", "", fault)

    def accepts(self, *solution: Any) -> Output:
        """Judge the lesson's own solution, and raise if it is wrong."""
        fault, remark = self._judge(solution)
        if fault is not None:
            raise AssertionError(f"the checker rejects the solution: {fault}")
        return verdict("correct", "", remark, folded_under="The lesson's own solution")

    def rejects(self, *answer: Any, because: str) -> Output:
        """Judge the wrong answer that `because` describes, and raise if it passes or merely crashes."""
        fault = self.fault(*answer)
        if fault is None:
            raise AssertionError(f"the checker accepts a wrong answer: {because}")
        if fault.startswith("It raises"):
            raise AssertionError(f"a wrong answer must run, and be wrong. {fault}")
        return verdict("rejected", because, f"The checker says: {fault}", folded_under="A common mistake")


def estimate(
    answer: float, unit: str = "", *, tolerance: float = 0.05, mistakes: Mapping[str, float] | None = None
) -> Exercise:
    """A checker for a number, which says how far off a wrong one is.

    Args:
        answer: The right number. Measure it where you can.
        unit: Its unit, such as "GiB".
        tolerance: The relative error that still counts as right.
        mistakes: Maps a hint to the wrong number for which it is shown.
    """

    def test(guess: Any) -> None:
        if isinstance(guess, torch.Tensor):
            guess = guess.item()
        if not isinstance(guess, Real) or math.isnan(guess):
            raise AssertionError(f"Give a number, in {unit}." if unit else "Give a number.")
        guess = float(guess)
        said = f"{guess:.4g} {unit}".strip()
        if abs(guess - answer) <= tolerance * abs(answer):
            return
        for hint, wrong in (mistakes or {}).items():
            if abs(guess - wrong) <= tolerance * abs(wrong):
                raise AssertionError(f"Not {said}. {hint}")
        side = "high" if guess > answer else "low"
        factor = f"{max(guess / answer, answer / guess):.3g}" if guess * answer > 0 else "1"
        by = "" if factor == "1" else f", by a factor of {factor}"
        raise AssertionError(f"{said} is too {side}{by}.")

    return Exercise(test)


@contextmanager
def breaks(what: str, *, raises: type[Exception] = AssertionError) -> Iterator[None]:
    """A block that must fail: show its symptom if it does, and raise if it does not.

    Args:
        what: The wrong version, in a sentence.
        raises: The failure that is meant. Any other exception is a fault of the lesson, and passes through.
    """
    try:
        yield
    except raises as error:
        verdict("broken", what, str(error).strip().partition("\n")[0])
    else:
        raise RuntimeError(f"this was meant to fail, but it passed: {what}")
