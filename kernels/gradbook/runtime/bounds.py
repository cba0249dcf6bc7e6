"""Stops an interpreted kernel before it touches memory that is not its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor
from triton.runtime.errors import InterpreterError

from gradbook.runtime.interpreter import Access, watch


class OutOfBounds(AssertionError):
    """A kernel was about to touch memory that belongs to none of its tensors."""


@contextmanager
def confined_to(tensors: Sequence[tuple[str, Tensor]], grid: tuple[int, ...]) -> Iterator[None]:
    """Inside the block, each load and store must fall in the storage of one of these named tensors."""

    def check(access: Access) -> None:
        if not access.addresses.size:
            return
        low, high = int(access.addresses.min()), int(access.addresses.max())
        spans = [(name, x, *_span(x)) for name, x in tensors]
        if any(start <= low and high < end for *_, start, end in spans):
            return
        name, near, start, end = min(spans, key=lambda span: max(span[2] - low, low - span[3] + 1, 0))
        outside = int(((access.addresses < start) | (access.addresses >= end)).sum())
        stored = min(near.numel(), (end - start) // near.element_size())  # fewer, if it is expanded
        raise OutOfBounds(
            f"Program {number(access.program, grid)} {access.kind}s {outside} of its {access.addresses.size} "
            f"elements outside `{name}`, which has {stored}. Is a mask missing, or an offset wrong?"
        )

    try:
        with watch(check):
            yield
    except InterpreterError as error:  # it wraps the real one
        while isinstance(error.__cause__, InterpreterError):
            error = error.__cause__
        raise (error.__cause__ or error) from None


def number(program: tuple[int, int, int], grid: tuple[int, ...]) -> int:
    """A program's place, counted along the grid's first axis, then its second, then its third."""
    (x, y, z), (width, depth) = program, (*grid, 1)[:2]
    return x + width * (y + depth * z)


def _span(x: Tensor) -> tuple[int, int]:
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
