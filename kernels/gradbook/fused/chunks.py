"""Lets programs find the chunks of packed sequences, and read and write them.

The tokens of all rows are numbered as one row, and a table holds the bounds of each token's sequence. A
program is given a fixed window of tokens, and takes the chunks, or the sequences, that start in it. So no
grid and no buffer depends on how many sequences there are, and an empty sequence costs nothing.

A `view` is (address of a chunk's first token in one head, stride of a token).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.runtime.launch import launch
from gradbook_reference.pieces import ceil_div

TOKENS = tl.constexpr(256)  # for each program of `bounds_kernel`


@triton.jit(do_not_specialize=["sequences", "seq", "tokens"])
def bounds_kernel(CU_SEQLENS, BOUNDS, sequences, seq, tokens):
    token = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1)
    if CU_SEQLENS is None:
        first = token // seq * seq
        end = first + seq
    else:  # a binary search
        low, high = tl.zeros_like(token), tl.zeros_like(token) + sequences
        while tl.max(high - low) > 1:
            middle = (low + high) // 2
            has_begun = tl.load(CU_SEQLENS + middle) <= token
            low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
        first, end = tl.load(CU_SEQLENS + low), tl.load(CU_SEQLENS + high)
    tl.store(BOUNDS + 2 * token, first)
    tl.store(BOUNDS + 2 * token + 1, end)


def bounds_of(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """[batch · seq, 2]: the first token of each token's sequence, and the token after its last."""
    batch, seq = x.shape[:2]
    bounds = x.new_empty(batch * seq, 2, dtype=torch.int32)
    sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
    grid = (ceil_div(len(bounds), TOKENS.value),)
    launch(bounds_kernel, grid, bounds)(cu_seqlens, bounds, sequences, seq, len(bounds))
    return bounds


def strided(x: Tensor) -> tuple[Tensor | int, ...]:
    """A [batch, seq, heads, width] tensor as `given` takes it.

    It is read in place, unless a head's columns are apart, or heads that could be loaded 16 bytes at a time
    do not lie so. A token's stride is a constant, since a model has only one. A tile's rows then share one
    address in registers.
    """
    is_aligned = all(n % 16 == 0 for n in (*x.stride()[:3], x.storage_offset()))
    if x.stride(3) != 1 or (x.shape[3] % 16 == 0 and not is_aligned):
        x = x.new_empty(x.shape).copy_(x)
    return x, x.stride(0), tl.constexpr(x.stride(1)), x.stride(2)


@triton.jit
def sequence_of(BOUNDS, token):
    return tl.load(BOUNDS + 2 * token), tl.load(BOUNDS + 2 * token + 1)


@triton.jit
def chunks_in(BOUNDS, window, tokens, CHUNK: tl.constexpr):
    """The start of the first chunk in a window of CHUNK tokens, and how many chunks start there.

    Loop over them with `disable_licm`. There is seldom a second, so hoisting would only fill the registers.
    """
    token = window * CHUNK + tl.arange(0, CHUNK)
    first = tl.load(BOUNDS + 2 * token, token < tokens, other=0)
    is_start = (token < tokens) & ((token - first) % CHUNK == 0)
    return tl.min(tl.where(is_start, token, tokens)), tl.sum(is_start.to(tl.int32))


@triton.jit
def sequences_in(BOUNDS, window, span, tokens):
    """The start of the first sequence in a window of `span` tokens, and the window's end."""
    token = window * span
    first, end = sequence_of(BOUNDS, token)
    return tl.where(first == token, token, end), tl.minimum(token + span, tokens)


@triton.jit
def given(X, row, position, head):
    """The view of a caller's tensor, from `strided`."""
    offset = tl.cast(row, tl.int64) * X[1] + tl.cast(position, tl.int64) * X[2]
    return X[0] + offset + tl.cast(head, tl.int64) * X[3], X[2]


@triton.jit
def own(X, token, head, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """The view of a contiguous [tokens, HEADS, WIDTH]."""
    return X + (tl.cast(token, tl.int64) * HEADS + head) * WIDTH, HEADS * WIDTH


@triton.jit
def tile(view, length, cols, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """The addresses of some columns of a view, and the mask of those that exist."""
    rows, cols = tl.arange(0, ROWS)[:, None], cols[None, :]
    return view[0] + rows.to(tl.int64) * view[1] + cols, (rows < length) & (cols < WIDTH)


@triton.jit
def read(view, length, cols, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """A tile as a matmul takes it, with 0 in place of the next sequence's tokens."""
    pointers, mask = tile(view, length, cols, ROWS, WIDTH)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def write(view, length, cols, value, WIDTH: tl.constexpr):
    pointers, mask = tile(view, length, cols, value.shape[0], WIDTH)
    tl.store(pointers, value, mask)
