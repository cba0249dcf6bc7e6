"""A checker for a whole op: a user's own is held to the contract that gradbook's ops keep."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from gradbook.backends import HAS_TRITON, backend
from gradbook.lab import costs, gpu
from gradbook.lab.clauses import TRAINING, Function, Trial
from gradbook.lab.exercises import Exercise, attempt
from gradbook.lab.output import Output, verdict
from gradbook.lab.tables import Noisy, table
from gradbook.measure.tensors import tensors_in

MakeInputs = Callable[[tuple[int, ...]], Sequence[Any]]

_VALUES = ("values", "gradients", "masks", "length", "strides", "dtypes", "extremes", "repeatability")


class _Finding(NamedTuple):
    check: str
    fault: str | None
    detail: str


def check_op(
    op: Function,
    definition: Function,
    make_inputs: MakeInputs,
    *,
    shapes: Sequence[Sequence[int]] = (),
    training_shape: Sequence[int] = TRAINING,
    scratch: float = 0.25,
) -> Output:
    """Check an op of your own, forward and backward, and show a line for each check. It needs no GPU.

    Args:
        op: Your function. It launches its kernels with [`launch`][gradbook.launch], and returns a tensor or
            several.
        definition: The same function in plain PyTorch, for autograd to differentiate. It computes in the
            dtype of its inputs, and its parameters give them their names in the messages.
        make_inputs: Takes a shape, such as `(5, 37)` or `(2, 3, 37)`, whose last dimension is the width.
            Returns the arguments: tensors on the CPU, and any other values. Each tensor that requires grad
            has its gradient checked. For an op that mixes tokens, the shape's rows are the sequence.
        shapes: Shapes of your own for `make_inputs`, at which the values and gradients are checked too. They
            run in the interpreter, so keep them small.
        training_shape: The shape at which the memory, the build, the grids and the time are checked. Only
            the timing allocates it.
        scratch: The memory that the op may allocate beside its outputs and gradients, as a multiple of its
            largest input.

    Returns:
        The table. Outside a notebook, print it.

    Raises:
        AssertionError: at the first check that fails. It says with which input, and what is off.
        TypeError: if `make_inputs` gives no sequence with a tensor that requires grad.
        ImportError: without Triton.

    Examples:
        >>> from gradbook import lab
        >>> def definition(gate, up):
        ...     return gate * gate.sigmoid() * up
        >>> def make_inputs(shape):
        ...     return [torch.randn(shape, requires_grad=True) for _ in range(2)]
        >>> print(lab.check_op(gb.swiglu, definition, make_inputs))
        check | outcome | detail
        values | ok
        gradients | ok
        ...
        grids | ok | `forward_kernel`: ...
    """
    contract = Contract(
        definition, make_inputs, shapes=shapes, training_shape=training_shape, scratch=scratch
    )
    findings = contract.findings(op)
    shown = _show(findings)
    if fault := _fault(findings):
        raise AssertionError(fault)
    # A notebook's plain form hides the details, which vary. In a script the text is all that there is.
    lines = [f"{check} | ok" + f" | {detail}" * bool(detail) for check, _, detail in findings]
    return replace(shown, text="\n".join(["check | outcome | detail", *lines]))


class Contract(Exercise):
    """`check_op` as a lesson's checker. `mistakes` maps a hint to a wrong definition."""

    def __init__(
        self,
        definition: Function,
        make_inputs: MakeInputs,
        *,
        shapes: Sequence[Sequence[int]] = (),
        training_shape: Sequence[int] = TRAINING,
        scratch: float = 0.25,
        mistakes: Mapping[str, Function] | None = None,
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            sample = make_inputs((2, 8))
        if not isinstance(sample, tuple | list) or not any(x.requires_grad for x in tensors_in(sample)):
            raise TypeError("make_inputs must return a tuple or a list with a tensor that requires grad")
        if not all(isinstance(shape, Sequence) for shape in shapes):
            raise TypeError(f"shapes is {shapes}, but must be a list of shapes, such as [(2, 3000, 16)]")
        own = [tuple(shape) for shape in shapes]
        self._trial = Trial(
            definition, definition, make_inputs, mistakes or {}, "cpu", own, tuple(training_shape)
        )
        self._scratch = scratch

    def findings(self, op: Function) -> list[_Finding]:
        """The checks in order, as far as the first that fails. The GPU comes last, once the op looks safe."""
        if not HAS_TRITON:
            raise ImportError("checking an op needs Triton, which is not installed")
        findings, details = [], list[str]()
        for name, check in self._checks(replace(self._trial, op=op)):
            fault = attempt(lambda: details.append(check() or ""))  # noqa: B023
            findings.append(_Finding(name, fault, fault or details[-1]))
            if fault:
                break
        return findings

    def _checks(self, trial: Trial) -> Iterator[tuple[str, Callable[[], str | None]]]:
        values = [*_VALUES, "shapes"] if trial.own_shapes else _VALUES
        for name in values:
            yield name, partial(_strictly, trial, name)
        yield "memory", partial(_interpreted, costs.memory, trial, self._scratch)
        yield "compilation", partial(costs.compiles, trial)
        yield "grids", partial(_interpreted, costs.grids, trial)
        if gpu.present():
            trial = replace(trial, device=gpu.DEVICE)
            for name in values:
                yield f"{name}, on your {gpu.name()}", partial(_strictly, trial, name)
            yield f"time, on your {gpu.name()}", partial(costs.speed, trial)

    def _judge(self, answer: tuple[Any, ...]) -> tuple[str | None, str]:
        findings = self.findings(*answer)
        return _fault(findings), f"On your {gpu.name()}: {findings[-1].detail}" if gpu.present() else ""

    def __call__(self, *answer: Any) -> Output:
        """Show a line for each check, and a verdict. This never raises for a wrong op."""
        findings = self.findings(*answer)
        _show(findings)
        return verdict("not-yet" if _fault(findings) else "correct", "")


def _interpreted(check: Callable[..., str], *args: Any) -> str:
    with backend("interpret"):  # so that gradbook's own ops use their kernels too
        return check(*args)


def _strictly(trial: Trial, name: str) -> None:
    with backend("interpret" if trial.device == "cpu" else "auto"), _empty_tensors_hold_nan():
        getattr(trial, name)()


@contextmanager
def _empty_tensors_hold_nan() -> Iterator[None]:
    """An element that no program writes would otherwise hold an old result, which may be right."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


def _fault(findings: list[_Finding]) -> str | None:
    check, fault, _ = findings[-1]
    return fault and (fault if fault.startswith("It raises") else f"The check of {check} fails. {fault}")


def _show(findings: list[_Finding]) -> Output:
    rows = [[check, "✗" if fault else "✓", Noisy(detail)] for check, fault, detail in findings]
    return table(["check", "outcome", "detail"], rows)
