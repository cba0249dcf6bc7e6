"""Rotary position embedding in Triton: q and k in one launch. The twin of `gradbook_reference.rope`.

A program turns a few heads of a few tokens, of q or of k, which share those tokens' rows of the tables. Each
tensor reaches the kernel as `(tensor, batch_stride, seq_stride, head_stride, feature_stride)`.
A table's head stride is 0: every head reads the same row, from the cache.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import upcast
from gradbook.fused.matrix import block
from gradbook.runtime.launch import launch, next_power_of_2
from gradbook_reference.pieces import ceil_div
from gradbook_reference.rope import empty_gradient


@triton.jit
def features(X, batch, seq, heads, cols):
    """The addresses of a [tokens, heads, features] tile."""
    return X[0] + (batch * X[1] + seq * X[2] + heads * X[3]) + cols[None, None, :].to(tl.int64) * X[4]


@triton.jit
def load_pairs(
    X, batch, seq, heads, mask, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr
):
    """The first and the second feature of every pair, with 0 where `mask` is false."""
    i = tl.arange(0, triton.next_power_of_2(PAIRS))
    if INTERLEAVED and not COLUMN_PER_PAIR:  # one wide load, taken apart in registers
        both = tl.arange(0, 2 * i.shape[0])
        x = upcast(tl.load(features(X, batch, seq, heads, both), mask & (both < 2 * PAIRS), 0))
        x1, x2 = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], i.shape[0], 2)))
    else:
        x1 = upcast(tl.load(features(X, batch, seq, heads, i), mask & (i < PAIRS), 0))
        if COLUMN_PER_PAIR:
            x2 = x1
        else:
            x2 = upcast(tl.load(features(X, batch, seq, heads, i + PAIRS), mask & (i < PAIRS), 0))
    return x1, x2


@triton.jit
def store_pairs(Y, batch, seq, heads, y1, y2, mask, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    i = tl.arange(0, y1.shape[2])
    if INTERLEAVED:
        both = tl.arange(0, 2 * i.shape[0])
        tl.store(features(Y, batch, seq, heads, both), tl.interleave(y1, y2), mask & (both < 2 * PAIRS))
    else:
        tl.store(features(Y, batch, seq, heads, i), y1, mask & (i < PAIRS))
        tl.store(features(Y, batch, seq, heads, i + PAIRS), y2, mask & (i < PAIRS))


@triton.jit
def rotate(
    x1, x2, COS, SIN, batch, seq, heads, mask,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr, TRANSPOSE: tl.constexpr,
):  # fmt: skip
    """Each pair, multiplied by [[cos1, -sin1], [sin2, cos2]] or by its transpose."""
    cos1, cos2 = load_pairs(COS, batch, seq, heads, mask, PAIRS, INTERLEAVED, COLUMN_PER_PAIR)
    sin1, sin2 = load_pairs(SIN, batch, seq, heads, mask, PAIRS, INTERLEAVED, COLUMN_PER_PAIR)
    if TRANSPOSE:
        sin1, sin2 = -sin2, -sin1  # (eq: transpose)
    y1 = x1 * cos1.to(x1.dtype) - x2 * sin1.to(x1.dtype)  # (eq: y1)
    y2 = x1 * sin2.to(x1.dtype) + x2 * cos2.to(x1.dtype)  # (eq: y2)
    return y1, y2


@triton.jit
def turn(
    X, Y, COS, SIN, batch, seq, heads, mask,
    PAIRS: tl.constexpr, REST: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr,
    TRANSPOSE: tl.constexpr,
):  # fmt: skip
    """Fill a tile of Y with X, rotated."""
    x1, x2 = load_pairs(X, batch, seq, heads, mask, PAIRS, INTERLEAVED, False)  # (eq: pairs)
    y1, y2 = rotate(x1, x2, COS, SIN, batch, seq, heads, mask, PAIRS, INTERLEAVED, COLUMN_PER_PAIR, TRANSPOSE)
    store_pairs(Y, batch, seq, heads, y1, y2, mask, PAIRS, INTERLEAVED)
    if REST > 0:
        cols = 2 * PAIRS + tl.arange(0, triton.next_power_of_2(REST))
        mask &= cols < 2 * PAIRS + REST
        unturned = tl.load(features(X, batch, seq, heads, cols), mask)
        tl.store(features(Y, batch, seq, heads, cols), unturned, mask)  # (eq: pass-through)


@triton.jit
def this_group(q_heads: tl.constexpr, k_heads: tl.constexpr, HEADS: tl.constexpr):
    """Whether this program's heads are in q; their group there; its rank in that group, and of how many."""
    q_groups = (q_heads + HEADS - 1) // HEADS
    groups = q_groups + (k_heads + HEADS - 1) // HEADS
    group, rank = tl.program_id(0) % groups, tl.program_id(0) // groups
    in_q = group < q_groups
    return in_q, tl.where(in_q, group, group - q_groups), rank, tl.num_programs(0) // groups


@triton.jit
def tokens_of(tile, batch_size, TOKENS: tl.constexpr):
    """The sample and the positions of a tile of tokens."""
    return tl.cast(tile % batch_size, tl.int64), block(tile // batch_size, TOKENS)[:, None, None]


@triton.jit(do_not_specialize=["batch_size", "seq_len"])
def rope_kernel(
    Q, K, Q_OUT, K_OUT, COS, SIN, batch_size, seq_len, q_heads: tl.constexpr, k_heads: tl.constexpr,
    PAIRS: tl.constexpr, REST: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr,
    TRANSPOSE: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Forward; and with TRANSPOSE, backward. Programs that share rows of the tables are neighbours."""
    in_q, group, tile, _ = this_group(q_heads, k_heads, HEADS)
    batch, seq = tokens_of(tile, batch_size, TOKENS)
    heads = block(group, HEADS)[None, :, None]
    live = seq < seq_len
    if in_q:
        turn(Q, Q_OUT, COS, SIN, batch, seq, heads, live & (heads < q_heads),
             PAIRS, REST, INTERLEAVED, COLUMN_PER_PAIR, TRANSPOSE)  # fmt: skip
    else:
        turn(K, K_OUT, COS, SIN, batch, seq, heads, live & (heads < k_heads),
             PAIRS, REST, INTERLEAVED, COLUMN_PER_PAIR, TRANSPOSE)  # fmt: skip


@functools.cache
def choose_tile(q_heads: int, k_heads: int, dim: int, elements: int = 1024) -> tuple[int, int, int]:
    """The tokens and the heads of a one-warp program, and how many such groups of heads a token has."""
    vectors = max(elements // next_power_of_2(dim), 1)
    heads = min(next_power_of_2(k_heads or q_heads), vectors)
    return vectors // heads, heads, ceil_div(q_heads, heads) + ceil_div(k_heads, heads)


def as_heads(x: Tensor, heads_dim: int) -> tuple[Any, ...]:
    strides = x.stride()
    return x, strides[0], strides[3 - heads_dim], strides[heads_dim], strides[3]


def as_table(table: Tensor) -> tuple[Any, ...]:
    strides, shared = table.stride(), table.ndim == 2 or table.shape[0] == 1
    return table, 0 if shared else strides[0], strides[-2], 0, strides[-1]


def _run(q, k, q_out, k_out, cos, sin, interleaved, heads_dim, rotary_dim, transpose: bool) -> None:
    if q is None:
        q, q_out, k = k, k_out, None
    if q is None:
        return
    k, k_out, k_heads = (q, q_out, 0) if k is None else (k, k_out, k.shape[heads_dim])
    shape, width = q.shape, cos.shape[-1]
    batch_size, seq_len, q_heads, dim = shape[0], shape[3 - heads_dim], shape[heads_dim], shape[3]
    rotary_dim = width if rotary_dim is None else rotary_dim
    tokens, heads, groups = choose_tile(q_heads, k_heads, dim)
    launch(rope_kernel, (ceil_div(seq_len, tokens) * batch_size * groups,), q)(
        *[as_heads(x, heads_dim) for x in (q, k, q_out, k_out)],
        as_table(cos), as_table(sin), batch_size, seq_len, q_heads, k_heads,
        rotary_dim // 2, dim - rotary_dim, interleaved, width < rotary_dim, transpose, tokens, heads,
        num_warps=1 if dim <= 1024 else 8,
    )  # fmt: skip


def forward(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    heads_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    _run(q, k, q_out, k_out, cos, sin, interleaved, heads_dim, rotary_dim, transpose=False)
    return q_out, k_out


def backward(
    dq_out: Tensor | None,
    dk_out: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    heads_dim: int = 1,
    rotary_dim: int | None = None,
    swapped: bool | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    dq = None if dq_out is None else empty_gradient(dq_out, swapped)
    dk = None if dk_out is None else empty_gradient(dk_out, swapped)
    _run(dq_out, dk_out, dq, dk, cos, sin, interleaved, heads_dim, rotary_dim, transpose=True)
    return dq, dk
