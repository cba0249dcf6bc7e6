"""What the catalogue needs for attention: its baseline, and packed rows with every option."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gradbook_reference.attention import Variant, visible
from gradbook_reference.sequences import sequence_ids
from gradbook_reference.softcap import scale_and_cap

_SEQUENCES = 4


def eager(
    q: Tensor, k: Tensor, v: Tensor, *, cu_seqlens: Tensor | None = None, window: int | None = None,
    softcap: float | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """As a model's own eager attention: it holds the scores in the dtype of q, and the softmax in float32."""
    batch, seq, heads, dim = q.shape
    q, k, v = (x.repeat_interleave(heads // x.shape[2], dim=2).transpose(1, 2) for x in (q, k, v))
    variant = Variant(True, window, dim**-0.5, softcap)
    ids = q.new_zeros(seq) if cu_seqlens is None else sequence_ids(cu_seqlens, seq)
    sees = visible(slice(0, seq), slice(0, seq), ids, variant)
    u = scale_and_cap(q @ k.mT, variant.scale, softcap).where(sees, -math.inf)
    if sinks is not None:
        u = torch.cat([u, sinks[:, None, None].expand(batch, heads, seq, 1)], dim=-1)
    p = u.softmax(-1, dtype=torch.float32).to(q.dtype)
    return (p[..., :seq] @ v).transpose(1, 2)


def with_every_option(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`attention` on all the tokens in one row, as sequences that grow longer. The first may be empty."""

    def call(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
        ends = torch.arange(_SEQUENCES + 1, device=q.device) ** 2 * q.shape[1] // _SEQUENCES**2
        return attention(q, k, v, cu_seqlens=ends.int(), window=3, softcap=5.0, sinks=sinks)

    return call
