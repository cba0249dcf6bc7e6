"""Dropout's mask, hashed where it is needed. The twin of `gradbook_reference.dropout`."""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.glu import choose_tile, my_tile
from gradbook.fused.matrix import load, store
from gradbook.runtime.launch import card, launch
from gradbook_reference.dropout import Dropout, threshold
from gradbook_reference.pieces import ceil_div


@triton.jit
def stir(v):
    v = v * 0x85EBCA6B
    return (v ^ (v >> 13)) * 0xC2B2AE35


@triton.jit
def key(index, seed):
    v = (index + seed).to(tl.uint32)
    v = stir(v ^ (v >> 16))
    return v ^ (v >> 16)


@triton.jit
def keeps(rows, cols, SEED, least):
    """The mask at rows [n, 1] and columns [1, m]. The keys are shared, so an element costs one `stir`."""
    bits = stir(key(rows, tl.load(SEED)) ^ key(cols, tl.load(SEED + 1)))
    return bits >= tl.cast(least, tl.uint32) << 8


@triton.jit(do_not_specialize=["n_rows", "least"])
def dropout_kernel(X, OUT, SEED, least, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows, cols, mask = my_tile(n_rows, n_cols, ROWS, COLS)
    store(OUT, rows, cols, tl.where(keeps(rows, cols, SEED, least), load(X, rows, cols, mask), 0), mask)


def forward(x: Tensor, dropout: Dropout) -> Tensor:
    out = x.new_empty(x.shape)
    rows, cols, warps = choose_tile(x.shape[1], card(x).warp)
    launch(dropout_kernel, (ceil_div(len(x), rows) * ceil_div(x.shape[1], cols),), x)(
        *[(t, t.stride(1), t.stride(0)) for t in (x, out)], dropout.seed, threshold(dropout.p), *x.shape,
        rows, cols, num_warps=warps,
    )  # fmt: skip
    return out
