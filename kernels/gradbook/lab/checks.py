"""Checks of values, gradients, rounding and predictions. A failure says what is off."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.gradcheck import GradcheckError

from gradbook.backends import Backend, backend
from gradbook.lab import gpu
from gradbook.lab.naming import format_bytes, format_dtype
from gradbook.lab.output import Output, have_triton, verdict
from gradbook.lab.strictness import launched
from gradbook.lab.tables import table
from gradbook.measure.accuracy import relative_error
from gradbook.measure.tensors import cast, name_arguments, random_upstream, tensors_in

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def expect_close(
    name: str,
    got: Any,
    want: Any,
    *,
    tolerance: float | None = None,
    mistakes: Mapping[str, Any] | None = None,
) -> None:
    """Raise unless `got` is `want`, and say how it differs: in shape, by a factor, in some rows only.

    Args:
        name: What the reader calls the value.
        got: A tensor or a number.
        want: The right value. Its infinities must be matched exactly.
        tolerance: The largest error of an element, over the largest element of `want`. The default suits the
            narrower of the two dtypes: 1e-9 for float64, 1e-5 for float32, two ulps of a 16-bit type.
        mistakes: Maps a hint to the wrong value for which it is shown.

    Examples:
        >>> from gradbook import lab
        >>> lab.expect_close("dx", torch.tensor([2.0, 4.0]), torch.tensor([1.0, 2.0]))
        Traceback (most recent call last):
        AssertionError: `dx` is 2 times what it should be, everywhere.
    """
    if got is None or got is ...:
        raise AssertionError(f"`{name}` has no value yet.")
    got, want = _as_tensor(got), _as_tensor(want)
    if tolerance is None:
        tolerance = max(_TOLERANCES.get(x.dtype, 0.0) for x in (got, want))
    got, want = got.double(), want.double()
    if _close(got, want, tolerance):
        return
    for hint, wrong in (mistakes or {}).items():
        if _close(got, _as_tensor(wrong).double(), tolerance):
            raise AssertionError(f"`{name}` is off. {hint}")
    raise AssertionError(f"`{name}` {_diagnose(got, want, tolerance)}")


def _as_tensor(value: Any) -> Tensor:
    return value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _wrong(got: Tensor, want: Tensor, tolerance: float) -> Tensor:
    scale = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    return ~torch.isclose(got, want, rtol=0, atol=tolerance * (scale or 1))


def _close(got: Tensor, want: Tensor, tolerance: float) -> bool:
    return got.shape == want.shape and not _wrong(got, want, tolerance).any()


def _diagnose(got: Tensor, want: Tensor, tolerance: float) -> str:
    if got.shape != want.shape:
        return f"has shape {list(got.shape)}, but should have shape {list(want.shape)}."
    if lost := int((~got.isfinite() & want.isfinite()).sum()):
        return f"is NaN or infinite in {lost} of its {got.numel()} elements."
    if got.numel() == 1:
        return _is_but(got.item(), want.item())
    if not got.any():
        return "is zero everywhere."
    if _close(-got, want, tolerance):
        return "has the wrong sign."
    factor = ((got * want).sum() / (want * want).sum()).item()
    if abs(factor - 1) > 1e-3 and _close(got / factor, want, tolerance):
        return f"is {factor:.4g} times what it should be, everywhere."
    if got.ndim >= 2 and _close(got.mT, want, tolerance):
        return "is transposed."
    wrong = _wrong(got, want, tolerance)
    worst = torch.unravel_index(torch.where(wrong, (got - want).abs().nan_to_num(), -1).argmax(), got.shape)
    where = f"{int(wrong.sum())} of its {got.numel()} elements"
    if got.ndim == 2:
        for axis, lines in (("row", wrong.any(1)), ("column", wrong.any(0))):
            if not lines.all() and lines.sum() <= 4:
                *others, last = map(str, lines.nonzero().flatten().tolist())
                listed = f"{axis}s {', '.join(others)} and {last}" if others else f"{axis} {last}"
                where += f", all in {listed}"
    place = [int(i) for i in worst]
    return f"is wrong in {where}. At {place} it {_is_but(got[worst].item(), want[worst].item())}"


def _is_but(got: float, want: float) -> str:
    """With enough digits to tell the two apart."""
    digits = next((n for n in range(6, 17) if f"{got:.{n}g}" != f"{want:.{n}g}"), 17)
    return f"is {got:.{digits}g}, but should be {want:.{digits}g}."


def _differentiable(function: Callable[..., Any], inputs: Sequence[Any]) -> dict[str, Tensor]:
    named = {name: x for name, x in name_arguments(function, inputs, {}).items() if x.requires_grad}
    if not named:
        raise ValueError("no input has requires_grad=True, so there is no gradient to check")
    return named


def expect_backward(
    definition: Callable[..., Any],
    backward: Callable[..., Any],
    *inputs: Any,
    tolerance: float | None = None,
    mistakes: Mapping[str, Callable[..., Any]] | None = None,
) -> None:
    """Raise unless `backward(dy, *inputs)` gives what autograd gives on `definition(*inputs)`.

    It returns a gradient for each input that requires grad. With several outputs it takes a `dy` for each.
    `mistakes` maps a hint to a wrong definition, say with a `detach()`, for whose gradient it is shown.
    """
    leaves = cast(inputs)
    named = _differentiable(definition, leaves)
    outputs = tensors_in(definition(*leaves))
    upstream = random_upstream(outputs)
    wanted = torch.autograd.grad(outputs, list(named.values()), upstream, retain_graph=True)
    unweighted = torch.autograd.grad(outputs, list(named.values()), [torch.ones_like(y) for y in outputs])
    mistaken = {"It would be right if the upstream gradient were 1: multiply by it.": unweighted}
    for hint, wrong in (mistakes or {}).items():
        mistaken[hint] = torch.autograd.grad(
            tensors_in(wrong(*leaves)), list(named.values()), upstream, materialize_grads=True
        )
    got = backward(*upstream, *[x.detach().clone() if isinstance(x, Tensor) else x for x in inputs])
    if not isinstance(got, tuple | list):
        got = [got] * (len(named) if got is None or got is ... else 1)
    if len(got) != len(named):
        raise AssertionError(
            f"It returns {len(got)} gradients, but needs one for each of {', '.join(named)}."
        )
    for i, name in enumerate(named):
        hints = {hint: gradients[i] for hint, gradients in mistaken.items()}
        expect_close(f"d{name}", got[i], wanted[i], tolerance=tolerance, mistakes=hints)


def gradcheck(
    function: Callable[..., Any],
    *inputs: Any,
    backends: Sequence[Backend] = ("reference", "interpret"),
    name: str = "",
    fast: bool = False,
) -> None:
    """Compare a backward pass with finite differences, in float64, and show a verdict for each backend.

    A verdict names what ran: a Triton kernel, a derivation, or only the backward pass that autograd makes.
    Where there is a GPU, a kernel is checked on that too.

    Args:
        function: Calls one of gradbook's ops, or any `torch.autograd.Function` with `backends=()`.
        inputs: Its arguments. Floating-point tensors are widened; those that require grad are checked.
        backends: "reference" checks the derivation, and "interpret" the real kernel, if Triton is installed.
        name: What to call the function in the verdict.
        fast: Check one random direction, not every element: the interpreter is slow.
    """
    leaves = cast(inputs, torch.float64)
    _differentiable(function, leaves)
    for chosen in backends or ("auto",):
        if chosen == "interpret" and not have_triton():
            continue
        with backend(chosen), launched() as kernels:
            cause = _gradcheck_fault(function, leaves, fast)
            if chosen == "auto":
                checked = "" if name else "the backward pass"
            elif kernels:
                checked = "the Triton kernel"
            elif _has_own_backward(tensors_in(function(*leaves))):
                checked = "the derivation"
            else:
                checked = "autograd's own backward pass"
        subject = ", ".join(filter(None, [name, checked]))
        if cause is not None:
            raise AssertionError(f"gradcheck fails for {subject}: {cause}.")
        if chosen == "interpret" and not kernels:
            verdict("note", "No Triton kernel ran, so none was checked.")
            continue
        remark = ""
        if kernels and gpu.present():
            with backend(chosen), gpu.in_place_of_the_interpreter() as ran:
                if (cause := _gradcheck_fault(function, leaves, fast)) is not None:
                    raise AssertionError(f"gradcheck fails for {subject} on your {gpu.name()}: {cause}.")
            remark = gpu.remark(ran)
        verdict("passed", f"float64 gradcheck of {subject}.", remark)


def _gradcheck_fault(function: Callable[..., Any], leaves: Sequence[Any], fast: bool) -> str | None:
    try:
        torch.autograd.gradcheck(function, tuple(leaves), atol=1e-7, rtol=1e-5, fast_mode=fast)
    except GradcheckError as error:
        return str(error).splitlines()[0].rstrip(",.")
    return None


def _has_own_backward(outputs: Sequence[Tensor]) -> bool:
    """Whether a `torch.autograd.Function` had a part in them."""
    nodes = [y.grad_fn for y in outputs if y.grad_fn is not None]
    for node in nodes:
        nodes += {parent for parent, _ in node.next_functions if parent is not None and parent not in nodes}
    return any(isinstance(node, BackwardCFunction) for node in nodes)


def rounding_errors(
    ours: Callable[..., Any],
    eager: Callable[..., Any],
    *inputs: Any,
    dtype: torch.dtype = torch.bfloat16,
    outputs: Sequence[str] = ("y",),
    slack: float = 1.05,
) -> Output:
    """Show the error of each output and gradient in `dtype`: eager's, the derivation's and the kernel's.

    Errors are against `eager` in float64, on the same inputs. That result, rounded once, is the optimum.

    Args:
        ours: Calls one of gradbook's ops.
        eager: The same function as a model would write it, computing in the dtype of its inputs.
        inputs: Their arguments. Floating-point tensors are rounded to `dtype`.
        dtype: The dtype under test.
        outputs: A name for each output.
        slack: Raise if an error of ours is more than this many times eager's.
    """
    rounded = cast(inputs, dtype)
    names = [*outputs, *[f"d{name}" for name in _differentiable(eager, rounded)]]

    def run(function: Callable[..., Any], dtype: torch.dtype, chosen: Backend = "auto") -> list[Tensor]:
        leaves = cast(rounded, dtype)
        with backend(chosen):
            results = tensors_in(function(*leaves))
        if len(results) != len(outputs):
            raise ValueError(f"rounding_errors: there are {len(results)} outputs, but `outputs` is {outputs}")
        sources = list(_differentiable(eager, leaves).values())
        return [*results, *torch.autograd.grad(results, sources, random_upstream(results))]

    truth, versions = run(eager, torch.float64), {"reference": run(ours, dtype, "reference")}
    if have_triton():
        versions["kernel"] = run(ours, dtype, "interpret")
    if gpu.present() and gpu.supports(dtype):
        with gpu.in_place_of_the_interpreter():
            versions["kernel on your GPU"] = run(ours, dtype, "interpret")
    floor = [exact.to(mine.dtype) for exact, mine in zip(truth, versions["reference"], strict=True)]
    columns = {"rounded once": floor, "eager": run(eager, dtype), **versions}
    errors = {column: list(map(relative_error, values, truth)) for column, values in columns.items()}
    shown = table(
        ["", *errors],
        zip([f"`{name}`" for name in names], *errors.values(), strict=True),
        caption=f"Relative error in {format_dtype(dtype)}, against float64 on the same inputs.",
    )
    for who in versions:
        for name, mine, theirs in zip(names, errors[who], errors["eager"], strict=True):
            if not mine <= slack * theirs:
                raise AssertionError(f"The {who}'s `{name}` has error {mine:.3g}; eager's has {theirs:.3g}.")
    return shown


def expect_bytes(figures: Mapping[str, tuple[float, float]], *, tolerance: float = 0.0) -> Output:
    """Show predicted sizes beside measured ones, and raise unless they agree to a relative `tolerance`.

    Examples:
        >>> from gradbook import lab
        >>> lab.expect_bytes({"saved": (3 * 2**20, 3145728)})
        bytes | predicted | measured
        saved | 3 MiB | 3 MiB
    """
    for name, (predicted, measured) in figures.items():
        if not abs(measured - predicted) <= tolerance * abs(predicted):
            raise AssertionError(f"{name}: predicted {predicted:,.0f} bytes, but measured {measured:,.0f}.")
    rows = [[name, *map(format_bytes, pair)] for name, pair in figures.items()]
    return table(["bytes", "predicted", "measured"], rows)
