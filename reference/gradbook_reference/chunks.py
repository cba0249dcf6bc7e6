"""Cuts each sequence into chunks of its own, padded with zeros. The host never reads `cu_seqlens`."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.pieces import ceil_div
from gradbook_reference.sequences import sequence_ids


class Chunks(NamedTuple):
    """Where the tokens of a row lie, once every sequence starts a chunk."""

    place: Tensor  # [seq]: each token's position in the padded row
    continues: Tensor  # [chunks]: whether the chunk before it is of the same sequence
    size: int

    def cut(self, x: Tensor) -> Tensor:
        """[batch, seq, heads, dim] → [chunks, batch, heads, size, dim]."""
        batch, _, heads, dim = x.shape
        count = len(self.continues)
        padded = x.new_zeros(batch, count * self.size, heads, dim).index_copy_(1, self.place, x)
        return padded.view(batch, count, self.size, heads, dim).permute(1, 0, 3, 2, 4)

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `cut`. The result is contiguous."""
        return x.permute(1, 0, 3, 2, 4).flatten(1, 2).index_select(1, self.place).contiguous()


def chunks_of(x: Tensor, cu_seqlens: Tensor | None, size: int) -> Chunks:
    """Chunks of at most `size` tokens for x, which is [batch, seq, ...]. Those left over are all padding."""
    seq = x.shape[1]
    size = max(min(size, seq), 1)
    token = torch.arange(seq, device=x.device)
    if cu_seqlens is None or seq == 0:
        return Chunks(token, torch.arange(max(ceil_div(seq, size), 1), device=x.device) > 0, size)
    offset = token - cu_seqlens[sequence_ids(cu_seqlens, seq)]
    chunk = (offset % size == 0).cumsum(0) - 1
    most = (seq + min(len(cu_seqlens) - 1, seq) * (size - 1)) // size
    continues = x.new_zeros(most, dtype=torch.bool).scatter_(0, chunk, offset >= size)
    return Chunks(chunk * size + offset % size, continues, size)
