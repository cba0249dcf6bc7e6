"""Cuts each sequence into tiles of its own, on a grid that does not depend on the values of `cu_seqlens`.

Sequence i has the tile numbers from `cu_seqlens[i] // BLOCK + i` on. That leaves enough numbers for every
sequence, with no running sum over the lengths. A number that is left over names an empty tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.runtime.launch import launch
from gradbook_reference.pieces import ceil_div

SEARCH = tl.constexpr(256)  # boundaries that are read at once


def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    """How many sequences x has, empty ones included. x is [batch, seq, ...]."""
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def count_tiles(x: Tensor, cu_seqlens: Tensor | None, block: int) -> int:
    """How many tile numbers there are."""
    if cu_seqlens is None:
        return x.shape[0] * ceil_div(x.shape[1], block)
    return x.shape[1] // block + count_sequences(x, cu_seqlens)


@triton.jit
def sequence_at(sequence, CU_SEQLENS, seq, BLOCK: tl.constexpr):
    """A sequence's row of the batch, its first token in that row, its length, and its first tile's number."""
    if CU_SEQLENS is None:
        return sequence, 0, seq, sequence * tl.cdiv(seq, BLOCK)
    else:
        start = tl.load(CU_SEQLENS + sequence)
        return 0, start, tl.load(CU_SEQLENS + sequence + 1) - start, start // BLOCK + sequence


@triton.jit
def tile_at(tile, CU_SEQLENS, sequences, seq, BLOCK: tl.constexpr):
    """The row, first token and length of a tile's sequence, and the tile's offset in that sequence.

    The tile is empty if the offset is not below the length.
    """
    if CU_SEQLENS is None:
        sequence = tile // tl.cdiv(seq, BLOCK)
    else:
        begun = tl.zeros((SEARCH,), tl.int32)
        for first in range(0, sequences, SEARCH):
            i = first + tl.arange(0, SEARCH)
            first_tile = tl.load(CU_SEQLENS + i, i < sequences, 0) // BLOCK + i
            begun += ((i < sequences) & (first_tile <= tile)).to(tl.int32)
        sequence = tl.sum(begun) - 1
    row, start, length, its_first_tile = sequence_at(sequence, CU_SEQLENS, seq, BLOCK)
    return row, start, length, (tile - its_first_tile) * BLOCK


@triton.jit(do_not_specialize=["sequences", "tokens"])
def boundaries_kernel(CU_SEQLENS, VALID, sequences, tokens):
    falls = tl.zeros((SEARCH,), tl.int32)
    for first in range(0, sequences, SEARCH):
        i = first + tl.arange(0, SEARCH)
        start = tl.load(CU_SEQLENS + i, i < sequences, 0)
        falls += (tl.load(CU_SEQLENS + i + 1, i < sequences, 0) < start).to(tl.int32)
    has_its_ends = (tl.load(CU_SEQLENS) == 0) & (tl.load(CU_SEQLENS + sequences) == tokens)
    tl.store(VALID, has_its_ends & (tl.sum(falls) == 0))


def is_valid(cu_seqlens: Tensor, tokens: int) -> Tensor:
    valid = cu_seqlens.new_empty((), dtype=torch.bool)
    launch(boundaries_kernel, (1,), cu_seqlens)(
        cu_seqlens, valid, cu_seqlens.shape[0] - 1, tokens, num_warps=1
    )
    return valid
