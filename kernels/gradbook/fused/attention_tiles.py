"""What attention's three kernels share: which tiles a program visits, and how it reads them.

A program owns ROWS tokens of one head of one sequence, and walks over the tokens that they meet, STEP at a
time. Positions are counted from the start of that sequence, and nothing beyond its end is ever loaded.

A tensor comes as `(tensor, row_stride, token_stride, head_stride, dim, factor)`, where the factor divides
those four numbers. A `head` of it is named by `(row, start, length, number)`: the sequence's row of the
batch, its first token, its length, and which head.
"""

import triton
import triton.language as tl

from gradbook.fused.elementary import upcast
from gradbook.fused.sequences import tile_at
from gradbook.fused.softcap import scale_and_cap

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def my_tile(CU_SEQLENS, sequences, seq, programs, ROWS: tl.constexpr, LAST_FIRST: tl.constexpr):
    """`tile_at` for this program, then its place among the `programs` that share that tile.

    A causal mask gives the most work to the last queries and the first keys. Those tiles start first, so
    that the light ones fill the gaps at the end.
    """
    tile = tl.program_id(0) // programs
    if LAST_FIRST:
        tile = tl.num_programs(0) // programs - 1 - tile
    if CU_SEQLENS is None:  # take the rows of the batch in turn
        tile = tile % sequences * tl.cdiv(seq, ROWS) + tile // sequences
    row, start, length, offset = tile_at(tile, CU_SEQLENS, sequences, seq, ROWS)
    return row, start, length, offset, tl.program_id(0) % programs


@triton.jit
def walk(offset, length, behind, ahead, ROWS: tl.constexpr, STEP: tl.constexpr):
    """Where the steps start that cover all that the ROWS tokens from `offset` see, and their number."""
    first = tl.maximum(offset - behind, 0) // STEP * STEP  # (eq: skip)
    stop = tl.minimum(offset + ROWS + ahead, length)  # (eq: skip)
    return first, tl.cdiv(stop - first, STEP)


@triton.jit
def at_least_1(turns):
    """Tells the compiler that a loop runs. It would otherwise make the tensor cores wait for each product."""
    return tl.maximum(turns, 1)


@triton.jit
def is_edge(offset, at, length, behind, ahead, ROWS: tl.constexpr, STEP: tl.constexpr):
    """Whether the mask hides any pair of the tile whose corner is (offset, at)."""
    return (at < offset + ROWS - 1 - behind) | (at + STEP > tl.minimum(offset + ahead + 1, length))


@triton.jit
def visible(offset, at, length, behind, ahead, ROWS: tl.constexpr, STEP: tl.constexpr):
    """That tile of the mask."""
    i = offset - at + tl.arange(0, ROWS)[:, None]
    j = tl.arange(0, STEP)[None, :]
    return (j >= i - behind) & (j <= tl.minimum(i + ahead, length - 1 - at))  # (eq: mask)


@triton.jit
def _size(X, i: tl.constexpr):
    """X[i]. Wide loads need a known factor, and Triton notes only 16, which a head of 72 or 100 lacks."""
    return X[i] if X[5] == 16 else X[i] // X[5] * X[5]


@triton.jit
def _pointers(X, head, at, column, TOKENS: tl.constexpr, WIDTH: tl.constexpr):
    row, start, length, number = head
    corner = X[0] + tl.cast(row, tl.int64) * _size(X, 1) + tl.cast(number, tl.int64) * _size(X, 3)
    corner += tl.cast(start + at, tl.int64) * _size(X, 2)
    tokens, columns = tl.arange(0, TOKENS)[:, None], column + tl.arange(0, WIDTH)[None, :]
    return corner + (tokens * _size(X, 2) + columns), (tokens < length - at) & (columns < _size(X, 4))


@triton.jit
def load(X, head, at, column, TOKENS: tl.constexpr, WIDTH: tl.constexpr):
    """[TOKENS, WIDTH] of a head from position `at` and `column` on, with 0 beyond its edges."""
    pointers, inside = _pointers(X, head, at, column, TOKENS, WIDTH)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(X, head, at, column, tile):
    """The inverse of `load`."""
    pointers, inside = _pointers(X, head, at, column, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, inside)


@triton.jit
def per_token(X, head, at, tokens, heads, seq):
    """Pointers into a contiguous [batch, heads, seq], and their mask."""
    row, start, length, number = head
    return X + ((tl.cast(row, tl.int64) * heads + number) * seq + start + at) + tokens, tokens < length - at


@triton.jit
def zeros(X, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """An empty sum, in the compute dtype of X."""
    return upcast(tl.zeros((ROWS, WIDTH), X[0].dtype.element_ty))


@triton.jit
def add_product(total, weights, x, PRECISION: tl.constexpr):
    """total + weights @ x. The weights are rounded to the dtype of x, for the tensor cores."""
    return tl.dot(weights.to(x.dtype), x, total, PRECISION, out_dtype=total.dtype)


@triton.jit
def products(a, b, A, a_head, a_at, B, b_head, b_at, CHUNK: tl.constexpr, PRECISION: tl.constexpr):
    """a @ bᵀ for tiles of A and B. With a CHUNK, they hold only part of a head, so it is read again."""
    z = zeros(A, a.shape[0], b.shape[0])
    if CHUNK is None:
        z = add_product(z, a, b.T, PRECISION)
    else:
        for column in range(0, A[4], CHUNK):
            a_chunk = load(A, a_head, a_at, column, a.shape[0], CHUNK)
            b_chunk = load(B, b_head, b_at, column, b.shape[0], CHUNK)
            z = add_product(z, a_chunk, b_chunk.T, PRECISION)
    return z


@triton.jit
def capped(z, scale, cap):
    """The scores, but for a factor `rate` that exp2 takes in. Without a cap, the scale is part of that."""
    if cap is not None:
        z = scale_and_cap(z, scale, cap)
    return z
