"""Lets a kernel treat a tensor of any shape and strides as a matrix, with no copy.

The last dimension is the columns, and all the others together are the rows. A kernel is handed the tuple
`(tensor, column_stride, row_stride)`, and reads a tile of it with `load(X, rows, cols, mask)`.

Rows are not always evenly spaced: in a slice of a packed qkv, the heads of one token are neighbours, and the
next token lies further on. Each such break adds `(period, jump)` to the tuple: after every `period` rows, the
address moves on by an extra `jump` elements.
"""

import functools
import itertools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import upcast

Matrix = tuple[Any, ...]


def matrices(first: Tensor, *others: Tensor | None) -> list[Matrix | None]:
    """Each tensor as a matrix; None stays None. They share their leading dimensions and their row numbers.

    Rows are numbered in the order in which `first` holds them, so a transposed view is read front to back.
    """
    shape, order = first.shape, first.stride()
    return [x if x is None else (x, *_steps(shape, order, x.stride())) for x in (first, *others)]


@functools.lru_cache(maxsize=4096)
def _steps(shape: tuple[int, ...], order: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    dims = sorted((d for d in range(len(shape) - 1) if shape[d] > 1), key=lambda d: (order[d], -d))
    steps = [strides[-1], strides[dims[0]] if dims else 0]
    period = 1
    for inner, outer in itertools.pairwise(dims):
        period *= shape[inner]
        if jump := strides[outer] - shape[inner] * strides[inner]:
            steps += period, jump
    return tuple(steps)


@triton.jit
def block(index, SIZE: tl.constexpr):
    """The SIZE numbers of the block at `index`. They have 64 bits: an offset may pass 2³¹."""
    return tl.cast(index, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def count_blocks(n, SIZE: tl.constexpr):
    """How many blocks cover n > 0 things. `tl.cdiv` overflows just below 2³¹."""
    return (n - 1) // SIZE + 1


@triton.jit
def pointers(X, rows, cols):
    """The address of each element of a tile."""
    start = rows * X[2]  # (eq: address)
    for i in tl.static_range(3, len(X), 2):
        start += rows // X[i] * X[i + 1]
    return X[0] + start + tl.cast(cols, tl.int64) * X[1]  # (eq: address)


@triton.jit
def at(X, rows, cols, strides):
    """`pointers` for a 2-D tensor that comes with its `stride()`."""
    return pointers((X, strides[1], strides[0]), rows, cols)


@triton.jit
def load(X, rows, cols, mask):
    """A tile of X in its compute dtype, with 0 where `mask` is false."""
    return upcast(tl.load(pointers(X, rows, cols), mask, other=0.0))


@triton.jit
def store(X, rows, cols, value, mask):
    """Round `value` to the dtype of X, and write it where `mask` is true."""
    tl.store(pointers(X, rows, cols), value, mask)


@triton.jit
def rounded(value, X):
    """`value` as it would be after a store to X and a load."""
    return value.to(X[0].dtype.element_ty).to(value.dtype)
