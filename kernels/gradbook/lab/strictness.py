"""Two faults that a GPU would show and Triton's interpreter hides.

The interpreter gives 0 for a masked load without `other`, where a GPU gives anything. And it runs Python that
the compiler refuses, such as a kernel that reads a global variable.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gradbook.backends import HAS_TRITON

_ARCH = "sm90"
_POISONS = (math.nan, math.inf, -math.inf)  # a maximum or a minimum passes over NaN


@contextmanager
def launched() -> Iterator[list[str]]:
    """The names of the kernels that are interpreted inside the block."""
    names: list[str] = []
    if not HAS_TRITON:
        yield names
        return
    from gradbook.runtime.interpreter import before_each_launch

    with before_each_launch(lambda kernel, *_, **__: names.append(kernel.fn.__name__)):
        yield names


@contextmanager
def started_programs() -> Iterator[list[int]]:
    """The programs of each launch that is interpreted inside the block."""
    from gradbook.runtime.interpreter import before_each_launch

    programs: list[int] = []
    with before_each_launch(lambda _, grid, *__, **___: programs.append(math.prod(grid))):
        yield programs


def fault_on_a_gpu(attempt: Callable[[], str | None]) -> str | None:
    """Repeat an `attempt` that found no fault, with its kernels compiled and their masked lanes poisoned."""
    from gradbook.runtime.interpreter import before_each_launch

    with before_each_launch(_compile):
        if (fault := attempt()) is not None:
            return fault
    return fault_in_masked_lanes(attempt)


def fault_in_masked_lanes(attempt: Callable[[], str | None]) -> str | None:
    """Repeat an `attempt` that found no fault, with NaN and infinities in its masked lanes."""
    from gradbook.runtime.interpreter import poison

    for value in _POISONS:
        with poison(value):
            if attempt() is not None:
                return (
                    "The result depends on the masked lanes of a `tl.load`. They are 0 in the interpreter, "
                    "but undefined on a GPU. Give the load an `other=`, such as 0 before a sum."
                )
    return None


def _compile(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    from triton.compiler import CompilationError

    from gradbook.runtime.offline import compile_launch

    try:
        compile_launch(_ARCH, kernel, grid, *args, **kwargs)
    except CompilationError as error:
        name = kernel.fn.__name__
        raise AssertionError(
            f"`{name}` runs in the interpreter, but does not compile for a GPU: {cause_of(error)}"
        ) from error


def cause_of(error: Any) -> str:
    """Why Triton raised this `CompilationError`, in a sentence."""
    from triton.compiler import CompilationError

    while isinstance(error.__cause__, CompilationError):  # the fault is in a helper
        error = error.__cause__
    cause = str(error.error_message or error.__cause__)
    if "Cannot access global variable" not in cause:
        return cause
    name = cause.partition("global variable ")[2].split()[0]
    return f"it reads the Python global `{name}`. Pass it as an argument, or make it a `tl.constexpr`."
