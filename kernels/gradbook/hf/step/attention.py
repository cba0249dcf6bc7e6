"""Causal attention within each sequence of a packed batch, by PyTorch's kernels."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Keywords
from gradbook.hf.layers.steering import KEYWORD
from gradbook.hf.step.packing import Rows
from gradbook.ops.core.autocast import product_dtype

# Keywords that a model may pass to its attention function, and that transformers' functions ignore
_UNUSED = ("position_ids", "use_cache", "cache_position", "position_embeddings", "output_hidden_states")
NO_KEYWORDS = "its layers do not pass keywords on to attention"
OWN_MASK = "its attention makes a mask of its own"
NOT_CAUSAL = "its attention is not causal"


def arguments(x: Tensor, positions: Tensor, rows: Rows) -> Keywords:
    """The arguments for a decoder's call on packed embeddings.

    The mask is empty. So transformers builds no mask of its own, and any attention function but ours raises.
    """
    mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=x.device)
    return {
        "inputs_embeds": x,
        "position_ids": positions,
        "attention_mask": mask,
        "use_cache": False,
        KEYWORD: rows,
    }


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From [rows, heads, length, width] to [rows, length, heads, width], as transformers' functions do."""
    rows = kwargs.pop(KEYWORD, None)
    if rows is None:
        raise Decline(NO_KEYWORDS)
    unknown = [name for name, x in kwargs.items() if x is not None and x is not False and name not in _UNUSED]
    if unknown:
        raise Decline(f"its attention takes {unknown[0]}, which PyTorch's kernels for packed rows do not")
    if attention_mask is not None and attention_mask.numel():
        raise Decline(OWN_MASK)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if not is_causal:
        raise Decline(NOT_CAUSAL)
    q, k, v = (x.transpose(1, 2).flatten(0, 1).to(product_dtype(x)) for x in (query, key, value))
    out = attend(q, k, v, rows, dropout, scaling, sliding_window)
    return out.unflatten(0, (len(query), -1)), None


def attend(
    q: Tensor, k: Tensor, v: Tensor, rows: Rows, dropout: float, scale: float | None, window: int | None
) -> Tensor:
    """All tensors are [tokens, heads, width]. A token sees the last `window` tokens, itself included."""
    starts = rows.starts
    longest = rows.longest
    if window is not None and window >= longest:
        window = None
    if starts is None and (window is None or not q.is_cuda):
        return _equal_lengths(q, k, v, longest, dropout, scale, window)
    if starts is None:
        starts = torch.arange(0, len(q) + 1, longest, dtype=torch.int32, device=q.device)
    cuda = torch.backends.cuda
    sizes = starts, starts, longest, longest  # of the queries and of the keys
    if _runs(cuda.can_use_flash_attention, q, k, v, dropout):
        sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        flash = torch.ops.aten._flash_attention_forward
        return flash(q, k, v, *sizes, dropout, True, False, scale=scale, **sides)[0]
    k, v = _for_each_head(q, k, v)
    if dropout == 0 and window is None and _runs(cuda.can_use_efficient_attention, q, k, v, dropout):
        efficient = torch.ops.aten._efficient_attention_forward  # its mask 1 is the causal one
        return efficient(q[None], k[None], v[None], None, *sizes, 0.0, 1, True, scale=scale)[0].squeeze(0)
    return one_by_one(q, k, v, starts, dropout, scale, window)


def _runs(can_use: Callable[..., bool], q: Tensor, k: Tensor, v: Tensor, dropout: float) -> bool:
    """Whether this card has that kernel for those tensors. SDPA would pad a narrow head, and we do not."""
    if not q.is_cuda or q.shape[2] % 8 or v.shape[2] % 8:
        return False
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return can_use(torch.backends.cuda.SDPAParams(q, k, v, None, dropout, True, q.shape[1] != k.shape[1]))


def _for_each_head(q: Tensor, *shared: Tensor) -> list[Tensor]:
    """k and v with as many heads as q. Only FlashAttention and cuDNN share them."""
    return [
        x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in shared
    ]


def one_by_one(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, dropout: float, scale: float | None, window: int | None
) -> Tensor:
    """One attention call for each sequence. It reads `starts` on the host, so it cannot be captured."""
    lengths = [b - a for a, b in itertools.pairwise(starts.tolist()) if b > a]
    sequences = zip(q.split(lengths), k.split(lengths), v.split(lengths), lengths, strict=True)
    return torch.cat([_equal_lengths(*sequence, dropout, scale, window) for sequence in sequences])


def _equal_lengths(
    q: Tensor, k: Tensor, v: Tensor, length: int, dropout: float, scale: float | None, window: int | None
) -> Tensor:
    mask = None
    if window is not None and window < length:
        mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - window)
    if q.is_cuda and not _runs(torch.backends.cuda.can_use_flash_attention, q, k, v, dropout):
        k, v = _for_each_head(q, k, v)
    q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)
