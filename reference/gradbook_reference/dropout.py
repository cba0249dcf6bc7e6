"""Dropout whose mask is never stored: it is a hash of a seed, the row and the column.

The seed is a tensor drawn from torch's generator. So `manual_seed`, a checkpoint's recomputation and a
replayed CUDA graph all act on it as they act on `F.dropout`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.pieces import slabs

_WORD = 2**32 - 1  # the hash has 32 bits; PyTorch has no arithmetic on uint32


class Dropout(NamedTuple):
    """Each element is zeroed with probability `p`. `seed` holds two int64s."""

    p: float
    seed: Tensor


def threshold(p: float) -> int:
    """An element is kept if the top 24 bits of its hash reach this."""
    return min(round(p * 2**24), 2**24 - 1)


def gain(p: float) -> float:
    """The factor that restores the mean."""
    return 1 / (1 - p) if p < 1 else 0.0


def draw_seeds(count: int, like: Tensor) -> Tensor:
    """A new seed in each row, on the device of `like`."""
    return torch.randint(2**31, (count, 2), device=like.device)


def stir(v: Tensor) -> Tensor:
    """The middle of MurmurHash3's finaliser. Each of the result's top bits depends on every bit of v."""
    v = v * 0x85EBCA6B & _WORD
    return (v ^ v >> 13) * 0xC2B2AE35 & _WORD


def key(index: Tensor, seed: Tensor) -> Tensor:
    """32 random bits for a row or a column. No two indices get the same."""
    v = index + seed & _WORD
    v = stir(v ^ v >> 16)
    return v ^ v >> 16


def keeps(rows: Tensor, cols: Tensor, dropout: Dropout) -> Tensor:
    """The mask at those rows and columns."""
    return stir(key(rows, dropout.seed[0]) ^ key(cols, dropout.seed[1])) >> 8 >= threshold(dropout.p)


def forward(x: Tensor, dropout: Dropout) -> Tensor:
    """The matrix x with the dropped elements zeroed. The caller applies the gain, to something smaller."""
    out = x.new_empty(x.shape)
    rows, cols = (torch.arange(n, device=x.device) for n in x.shape)
    for slab in slabs(x):
        out[slab] = torch.where(keeps(rows[slab, None], cols, dropout), x[slab], 0)
    return out
