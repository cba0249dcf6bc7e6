"""The casts to FP8. `fused/fp8.py` launches them."""

import triton
import triton.language as tl

from gradbook.fused.matrix import block, count_blocks, pointers, store
from gradbook_reference import fp8 as reference

LARGEST = tl.constexpr(reference.LARGEST)
TINY = tl.constexpr(reference.TINY)
LEAST = tl.constexpr(reference.LEAST)
ALIGNMENT = tl.constexpr(reference.ALIGNMENT)


@triton.jit
def read(X, rows, cols, mask):
    """A tile of X in float32, with 0 where `mask` is false."""
    return tl.load(pointers(X, rows, cols), mask, other=0.0).to(tl.float32)


@triton.jit
def larger(a, b):
    """The larger of the two, or `b` if `a` is NaN."""
    return tl.where(a > b, a, b)


@triton.jit
def row_largest(x):
    return larger(tl.max(tl.abs(x), 1, keep_dims=True), TINY)


@triton.jit
def store_scales(SCALES, rows, n_rows, largest):
    """Write the scales of rows with those largest magnitudes. Returns what their values are multiplied by."""
    tl.store(SCALES + rows, largest * (1 / LARGEST), rows < n_rows)  # (eq: scale)
    return tl.div_rn(tl.full(largest.shape, LARGEST, tl.float32), largest)  # (eq: scale)


@triton.jit
def store_values(VALUES, rows, cols, x, mask):
    store(VALUES, rows, cols, x.to(VALUES[0].dtype.element_ty), mask)  # (eq: cast)


@triton.jit(do_not_specialize=["n_rows"])
def cast_kernel(X, VALUES, SCALES, n_rows, n_cols, room, ROWS: tl.constexpr, COLS: tl.constexpr):
    """A program holds whole rows, so it reads them once."""
    rows = block(tl.program_id(0), ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    x = read(X, rows, cols, (rows < n_rows) & (cols < n_cols))
    factors = store_scales(SCALES, rows, n_rows, row_largest(x))
    store_values(VALUES, rows, cols, x * factors, (rows < n_rows) & (cols < room))  # (eq: cast)


@triton.jit(do_not_specialize=["n_rows"])
def cast_parts_kernel(PARTS, WIDTHS, VALUES, SCALES, n_rows, ROWS: tl.constexpr, COLS: tl.constexpr):
    """A program walks along its rows twice. The second time they come from the cache."""
    rows = block(tl.program_id(0), ROWS)[:, None]
    lanes = tl.arange(0, COLS)[None, :]
    seen = tl.zeros((ROWS, COLS), tl.float32)
    for i in tl.static_range(len(PARTS)):
        for first in range(0, WIDTHS[i], COLS):
            x = read(PARTS[i], rows, first + lanes, (rows < n_rows) & (first + lanes < WIDTHS[i]))
            seen = larger(tl.abs(x), seen)
    factors = store_scales(SCALES, rows, n_rows, row_largest(seen))
    start = 0
    for i in tl.static_range(len(PARTS)):
        room = (WIDTHS[i] + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        for first in range(0, WIDTHS[i], COLS):
            cols = first + lanes
            x = read(PARTS[i], rows, cols, (rows < n_rows) & (cols < WIDTHS[i]))
            store_values(VALUES, rows, start + cols, x * factors, (rows < n_rows) & (cols < room))
        start += room


@triton.jit
def share_largest_kernel(SCALES, FACTOR, COPIES, n_rows, copies, MANY: tl.constexpr):
    lanes = tl.arange(0, MANY)
    seen = tl.full((MANY,), LEAST, tl.float32)
    for first in range(0, n_rows, MANY):
        seen = larger(tl.load(SCALES + first + lanes, first + lanes < n_rows, other=0.0), seen)
    largest = tl.max(seen, 0)
    tl.store(FACTOR, tl.div_rn(1.0, largest))
    for first in range(0, copies, MANY):
        tl.store(COPIES + first + lanes, largest, first + lanes < copies)


@triton.jit
def weights_at(SCALES, OTHERS, rows, n_rows):
    return tl.load(SCALES + rows, rows < n_rows, other=0.0) * tl.load(OTHERS + rows, rows < n_rows, other=0.0)


@triton.jit(do_not_specialize=["n_rows"])
def share_kernel(
    SCALES, OTHERS, ROOTS, ONE, FACTORS, HEAVIEST, n_rows, MANY: tl.constexpr, ROWS: tl.constexpr
):
    """There is only a number for each token, so each program finds the heaviest for itself."""
    seen = tl.full((MANY,), LEAST, tl.float32)
    for first in range(0, n_rows, MANY):
        seen = larger(weights_at(SCALES, OTHERS, first + tl.arange(0, MANY), n_rows), seen)
    heaviest = tl.max(seen, 0)  # (eq: heaviest)
    tl.store(HEAVIEST, heaviest, tl.program_id(0) == 0)
    tl.store(ONE, 1.0, tl.program_id(0) == 0)
    for first in range(tl.program_id(0) * ROWS, n_rows, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)
        ratios = larger(tl.div_rn(weights_at(SCALES, OTHERS, rows, n_rows), heaviest), LEAST)  # (eq: ratio)
        exponents = (ratios.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        roots = ((exponents + 128) >> 1 << 23).to(tl.float32, bitcast=True)  # (eq: factors)
        tl.store(ROOTS + rows, roots, rows < n_rows)
        tl.store(FACTORS + rows, tl.div_rn(ratios, roots), rows < n_rows)  # (eq: factors)


@triton.jit
def my_corner(n_cols, COLS: tl.constexpr):
    """This program's block of rows, and its block of columns."""
    across = count_blocks(n_cols, COLS)
    return tl.program_id(0) // across, tl.program_id(0) % across


@triton.jit
def store_transposed(OUT, x, FACTORS, factor_stride, rows, cols, n_rows, n_cols, room):
    factors = tl.load(FACTORS + rows * factor_stride, rows < n_rows, other=0.0)
    store_values(OUT, cols, rows, x * factors, (rows < room) & (cols < n_cols))  # (eq: transpose)


@triton.jit(do_not_specialize=["n_rows"])
def transpose_kernel(
    X, FACTORS, factor_stride, OUT, n_rows, n_cols, room, ROWS: tl.constexpr, COLS: tl.constexpr
):
    down, across = my_corner(n_cols, COLS)
    rows = block(down, ROWS)[:, None]
    cols = block(across, COLS)[None, :]
    x = read(X, rows, cols, (rows < n_rows) & (cols < n_cols))
    store_transposed(OUT, x, FACTORS, factor_stride, rows, cols, n_rows, n_cols, room)


@triton.jit(do_not_specialize=["n_rows"])
def both_ways_kernel(
    X, FACTORS, OUT, TRANSPOSED, n_rows, n_cols, row_room, col_room, ROWS: tl.constexpr, COLS: tl.constexpr
):
    down, across = my_corner(n_cols, COLS)
    rows = block(down, ROWS)[:, None]
    cols = block(across, COLS)[None, :]
    x = read(X, rows, cols, (rows < n_rows) & (cols < n_cols))
    x *= tl.load(FACTORS + rows, rows < n_rows, other=0.0)
    store_values(OUT, rows, cols, x, (rows < n_rows) & (cols < col_room))
    store_values(TRANSPOSED, cols, rows, x, (rows < row_room) & (cols < n_cols))
