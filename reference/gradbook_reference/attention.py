"""softmax(q·kᵀ)·v, a tile of scores at a time. q, k and v are [batch, seq, heads, dim].

z = q·kᵀ is a raw score, u = scale_and_cap(z) is what softmax sees, and p is its probability.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.logsumexp import finite
from gradbook_reference.pieces import spans
from gradbook_reference.precision import compute_dtype, upcast
from gradbook_reference.sequences import is_free_to_read, sequence_ids
from gradbook_reference.softcap import scale_and_cap, slope

BLOCK = 256  # the queries of a tile, and its keys


class Variant(NamedTuple):
    causal: bool
    window: int | None
    scale: float
    cap: float | None


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None
    cu_seqlens: Tensor | None = None


def definition(
    q: Tensor, k: Tensor, v: Tensor, *, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
    causal: bool = True, window: int | None = None, scale: float | None = None, softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The formula, for autograd to differentiate. It holds every score at once."""
    batch, seq, heads, dim = q.shape
    variant = Variant(causal, window, dim**-0.5 if scale is None else scale, softcap)
    keys, values = (upcast(x).repeat_interleave(heads // k.shape[2], dim=2) for x in (k, v))
    u = scale_and_cap(torch.einsum("bihd,bjhd->bhij", upcast(q), keys), variant.scale, softcap)
    everything = slice(0, seq)
    u = u.where(visible(everything, everything, _ids(q, cu_seqlens), variant), -math.inf)
    if sinks is not None:
        u = torch.cat([u, sinks.to(u.dtype)[:, None, None].expand(batch, heads, seq, 1)], dim=-1)
    return torch.einsum("bhij,bjhd->bihd", u.softmax(-1)[..., :seq], values).to(q.dtype)


def reach(seq: int, variant: Variant) -> tuple[int, int]:
    """How many tokens a query sees behind it, and how many ahead."""
    behind = seq if variant.window is None else min(variant.window - 1, seq)
    return behind, 0 if variant.causal else behind


def visible(rows: slice, cols: slice, ids: Tensor, variant: Variant) -> Tensor:
    """Whether each query of `rows` sees each key of `cols`. `ids` has the sequence of each token."""
    behind, ahead = reach(len(ids), variant)
    i = torch.arange(rows.start, rows.stop, device=ids.device)[:, None]
    j = torch.arange(cols.start, cols.stop, device=ids.device)
    return (j >= i - behind) & (j <= i + ahead) & (ids[rows, None] == ids[cols])  # (eq: mask)


def key_blocks(rows: slice, ids: Tensor, variant: Variant) -> list[slice]:
    """The blocks of keys within reach of these queries. The other tiles are empty, and are skipped."""
    behind, ahead = reach(len(ids), variant)
    first, stop = max(rows.start - behind, 0), min(rows.stop + ahead, len(ids))  # (eq: skip)
    blocks = [slice(start, min(start + BLOCK, stop)) for start in range(first, stop, BLOCK)]
    if not is_free_to_read(ids):
        return blocks
    low, high = ids[rows.start], ids[rows.stop - 1]
    return [cols for cols in blocks if ids[cols.stop - 1] >= low and ids[cols.start] <= high]


def mix(weights: Tensor, sees: Tensor, x: Tensor) -> Tensor:
    """weights @ x, over the pairs that `sees` allows.

    A weight of 0 would not stop a NaN in x. So a row of x that is not finite hands NaN to its weights,
    where the mask does stop it.
    """
    taint = (0 * x).sum(-1)[..., None, :]
    return (weights + taint).where(sees, 0) @ x.nan_to_num(0, 0, 0)


def forward(inputs: Inputs, variant: Variant) -> tuple[Tensor, Tensor]:
    """The output, and the logsumexp of each row of scores as [batch, heads, seq]."""
    batch, seq, heads, _ = inputs.q.shape
    out = inputs.q.new_empty(batch, seq, heads, inputs.v.shape[3])
    lse = inputs.q.new_empty(batch, heads, seq, dtype=compute_dtype(out.dtype))
    ids, groups = _ids(inputs.q, inputs.cu_seqlens), inputs.k.shape[2]
    for rows in spans(seq, BLOCK):
        q = _block(inputs.q, rows, groups)
        top = q.new_full((*q.shape[:-1], 1), -math.inf)
        if inputs.sinks is not None:
            top[:] = inputs.sinks.reshape(groups, -1, 1, 1)  # (eq: sink)
        total = torch.exp(top - finite(top))  # (eq: sink)
        mixed = q.new_zeros(*q.shape[:-1], out.shape[3])
        for cols in key_blocks(rows, ids, variant):
            k, v = _block(inputs.k, cols, groups), _block(inputs.v, cols, groups)
            sees = visible(rows, cols, ids, variant)
            u = scale_and_cap(q @ k.mT, variant.scale, variant.cap).where(sees, -math.inf)  # (eq: scores)
            new_top = torch.maximum(top, u.amax(-1, keepdim=True))  # (eq: merge)
            shrink = torch.exp(top - finite(new_top))  # (eq: merge)
            e = torch.exp(u - finite(new_top))  # (eq: merge)
            total = total * shrink + e.sum(-1, keepdim=True)  # (eq: merge)
            mixed = mixed * shrink + mix(e, sees, v)  # (eq: mixed)
            top = new_top
        out[:, rows] = _tokens_first(mixed / total)  # (eq: output)
        lse[:, :, rows] = (top + total.log()).flatten(1, 2).squeeze(-1)  # (eq: lse)
    return out, lse


def backward(
    dout: Tensor, inputs: Inputs, out: Tensor, lse: Tensor, variant: Variant, needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of q, k, v and the sinks. Each tile of p is made again from q, k and `lse`."""
    need_dq, need_dk, need_dv, need_dsinks = needs
    seq, groups = inputs.k.shape[1:3]
    ids = _ids(inputs.q, inputs.cu_seqlens)
    dq, dk, dv = (
        x.new_zeros(x.shape, dtype=lse.dtype) if need else None
        for x, need in zip(inputs[:3], needs, strict=False)
    )
    delta = torch.empty_like(lse)
    for rows in spans(seq, BLOCK):
        q, do = _block(inputs.q, rows, groups), _block(dout, rows, groups)
        row_delta = (_block(out, rows, groups) * do).sum(-1, keepdim=True)  # (eq: delta)
        row_lse = lse[:, :, rows].reshape(row_delta.shape)
        delta[:, :, rows] = row_delta.flatten(1, 2).squeeze(-1)
        for cols in key_blocks(rows, ids, variant) if need_dq or need_dk or need_dv else ():
            k, v = _block(inputs.k, cols, groups), _block(inputs.v, cols, groups)
            sees = visible(rows, cols, ids, variant)
            u = scale_and_cap(q @ k.mT, variant.scale, variant.cap)  # (eq: recompute)
            p = torch.exp(u - row_lse)  # (eq: recompute)
            if dv is not None:
                dv[:, cols] += _tokens_first(mix(p.mT, sees.T, do).sum(2, keepdim=True))  # (eq: dv)
            if need_dq or need_dk:
                dz = p * (do @ v.mT - row_delta) * slope(u, variant.scale, variant.cap)  # (eq: dp, dz)
            if dq is not None:
                dq[:, rows] += _tokens_first(mix(dz, sees, k))  # (eq: dq)
            if dk is not None:
                dk[:, cols] += _tokens_first(mix(dz.mT, sees.T, q).sum(2, keepdim=True))  # (eq: dk)
    dsinks = sink_gradient(inputs.sinks, lse, delta) if need_dsinks and inputs.sinks is not None else None
    return [*(x if x is None else x.to(out.dtype) for x in (dq, dk, dv)), dsinks]


def sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a score whose value is 0. `delta` is Σ o·do, laid out as `lse` is."""
    p = torch.exp(sinks.to(lse.dtype)[:, None] - lse)  # (eq: dsink)
    return -(p * delta).sum((0, 2)).to(sinks.dtype)  # (eq: dsink)


def _ids(q: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if cu_seqlens is None:
        return q.new_zeros(q.shape[1], dtype=torch.int32)
    return sequence_ids(cu_seqlens, q.shape[1])


def _block(x: Tensor, tokens: slice, groups: int) -> Tensor:
    """Those tokens as [batch, groups, heads of a group, tokens, dim]. A group shares one head of k and v."""
    return upcast(x[:, tokens]).transpose(1, 2).unflatten(1, (groups, -1)).contiguous()


def _tokens_first(block: Tensor) -> Tensor:
    """The inverse of `_block`."""
    return block.flatten(1, 2).transpose(1, 2)
