"""RMSNorm on each head, then RoPE, in one pass over memory each way. The twin of the reference module.

The tiles and the addresses are those of `rope`. A weight is read as a table whose rows are all the same.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.matrix import block, count_blocks, rounded
from gradbook.fused.rms_norm import second_stage, sum_partials_kernel
from gradbook.fused.rope import (
    as_heads,
    as_table,
    choose_tile,
    load_pairs,
    rotate,
    store_pairs,
    this_group,
    tokens_of,
)
from gradbook.runtime.launch import card, launch
from gradbook_reference.pieces import ceil_div
from gradbook_reference.precision import compute_dtype
from gradbook_reference.rms_norm_rope import Variant

TILE = 512  # elements for a warp: half of RoPE's, since each needs more registers here
WARPS = 8  # on each SM in backward, each fetching the tiles of its next two turns


@triton.jit
def normalise(X, batch, seq, heads, mask, eps, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """The two features of each pair of x̂, and rstd. All are 0 where `mask` is false."""
    x1, x2 = load_pairs(X, batch, seq, heads, mask, PAIRS, INTERLEAVED, False)
    rstd = tl.where(mask, tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 2, keep_dims=True) / (2 * PAIRS) + eps), 0)
    return x1 * rstd, x2 * rstd, rstd


@triton.jit
def load_weight(W, seq, heads, offset, dtype: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    w1, w2 = load_pairs((W, 0, 0, 0, 1), 0, seq, heads, seq >= 0, PAIRS, INTERLEAVED, False)
    return w1.to(dtype) + offset, w2.to(dtype) + offset


@triton.jit
def forward_tile(
    X, W, Y, COS, SIN, batch, seq, heads, mask, eps, offset,
    ROUND: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr,
):  # fmt: skip
    x1, x2, _ = normalise(X, batch, seq, heads, mask, eps, PAIRS, INTERLEAVED)
    if ROUND:
        x1, x2 = rounded(x1, X), rounded(x2, X)
    w1, w2 = load_weight(W, seq, heads, offset, x1.dtype, PAIRS, INTERLEAVED)
    y1, y2 = rotate(  # (eq: norm-rope)
        x1 * w1, x2 * w2, COS, SIN, batch, seq, heads, mask, PAIRS, INTERLEAVED, COLUMN_PER_PAIR, False
    )
    store_pairs(Y, batch, seq, heads, y1, y2, mask, PAIRS, INTERLEAVED)


@triton.jit(do_not_specialize=["batch_size", "seq_len"])
def forward_kernel(
    Q, Q_W, Q_OUT, K, K_W, K_OUT, COS, SIN, batch_size, seq_len, eps, offset,
    q_heads: tl.constexpr, k_heads: tl.constexpr,
    ROUND: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    in_q, group, tile, _ = this_group(q_heads, k_heads, HEADS)
    batch, seq = tokens_of(tile, batch_size, TOKENS)
    heads = block(group, HEADS)[None, :, None]
    if in_q:
        forward_tile(Q, Q_W, Q_OUT, COS, SIN, batch, seq, heads, (seq < seq_len) & (heads < q_heads),
                     eps, offset, ROUND, PAIRS, INTERLEAVED, COLUMN_PER_PAIR)  # fmt: skip
    else:
        forward_tile(K, K_W, K_OUT, COS, SIN, batch, seq, heads, (seq < seq_len) & (heads < k_heads),
                     eps, offset, ROUND, PAIRS, INTERLEAVED, COLUMN_PER_PAIR)  # fmt: skip


@triton.jit
def backward_tiles(
    X, W, DY, DX, PARTIAL_DW, COS, SIN, group, worker, workers, batch_size, seq_len, eps, offset,
    n_heads: tl.constexpr, ROUND: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    COLUMN_PER_PAIR: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One group of heads, for this program's tiles of tokens. Its partial sum of dw stays in registers."""
    heads, first = block(group, HEADS)[None, :, None], block(0, TOKENS)[:, None, None]
    dtype: tl.constexpr = tl.float64 if X[0].dtype.element_ty == tl.float64 else tl.float32
    w1, w2 = load_weight(W, first, heads, offset, dtype, PAIRS, INTERLEAVED)
    dw1, dw2 = tl.zeros_like(w1), tl.zeros_like(w2)
    for tile in tl.range(worker, batch_size * count_blocks(seq_len, TOKENS), workers, num_stages=STAGES):
        batch, seq = tokens_of(tile, batch_size, TOKENS)
        mask = (seq < seq_len) & (heads < n_heads)
        dy1, dy2 = load_pairs(DY, batch, seq, heads, mask, PAIRS, INTERLEAVED, False)
        x1, x2, rstd = normalise(X, batch, seq, heads, mask, eps, PAIRS, INTERLEAVED)
        dn1, dn2 = rotate(  # (eq: norm-rope)
            dy1, dy2, COS, SIN, batch, seq, heads, mask, PAIRS, INTERLEAVED, COLUMN_PER_PAIR, True
        )
        if PARTIAL_DW is not None:
            dw1 += dn1 * (rounded(x1, X) if ROUND else x1)
            dw2 += dn2 * (rounded(x2, X) if ROUND else x2)
        if DX is not None:
            d1, d2 = dn1 * w1, dn2 * w2
            along = tl.sum(d1 * x1 + d2 * x2, 2, keep_dims=True) / (2 * PAIRS)
            dx1, dx2 = rstd * (d1 - along * x1), rstd * (d2 - along * x2)
            store_pairs(DX, batch, seq, heads, dx1, dx2, mask, PAIRS, INTERLEAVED)
    if PARTIAL_DW is not None:
        i = tl.arange(0, w1.shape[2])
        share = PARTIAL_DW + (group * workers + worker).to(tl.int64) * (2 * PAIRS)
        tl.store(share + (2 * i if INTERLEAVED else i), tl.sum(tl.sum(dw1, 0), 0), i < PAIRS)
        tl.store(share + (2 * i + 1 if INTERLEAVED else i + PAIRS), tl.sum(tl.sum(dw2, 0), 0), i < PAIRS)


@triton.jit(do_not_specialize=["batch_size", "seq_len"])
def backward_kernel(
    Q, Q_W, DQ_OUT, DQ, Q_SHARES, K, K_W, DK_OUT, DK, K_SHARES, COS, SIN,
    batch_size, seq_len, eps, offset, q_heads: tl.constexpr, k_heads: tl.constexpr,
    ROUND: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    in_q, group, worker, workers = this_group(q_heads, k_heads, HEADS)
    if in_q:
        backward_tiles(Q, Q_W, DQ_OUT, DQ, Q_SHARES, COS, SIN, group, worker, workers, batch_size, seq_len,
                       eps, offset, q_heads, ROUND, PAIRS, INTERLEAVED, COLUMN_PER_PAIR,
                       TOKENS, HEADS, STAGES)  # fmt: skip
    else:
        backward_tiles(K, K_W, DK_OUT, DK, K_SHARES, COS, SIN, group, worker, workers, batch_size, seq_len,
                       eps, offset, k_heads, ROUND, PAIRS, INTERLEAVED, COLUMN_PER_PAIR,
                       TOKENS, HEADS, STAGES)  # fmt: skip


@triton.jit(do_not_specialize=["q_rows", "k_rows"])
def sum_shares_kernel(
    Q_SHARES, DQ_W, q_rows, K_SHARES, DK_W, k_rows, dim,
    ROWS: tl.constexpr, COLS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """RMSNorm's second stage, for both weights in one launch."""
    if tl.program_id(1) == 0:
        if DQ_W is not None:
            sum_partials_kernel(Q_SHARES, DQ_W, q_rows, dim, ROWS, COLS, EARLY)
    elif DK_W is not None:
        sum_partials_kernel(K_SHARES, DK_W, k_rows, dim, ROWS, COLS, EARLY)


def _plan(
    q: Tensor, cos: Tensor, sin: Tensor, v: Variant, q_heads: int, k_heads: int
) -> tuple[int, list[int], tuple[Any, ...], int]:
    """The tiles of tokens, the groups of heads in q and in k, the arguments in common, and the warps."""
    shape = q.shape
    batch_size, seq_len, dim = shape[0], shape[3 - v.heads_dim], shape[3]
    tokens, heads, _ = choose_tile(q_heads, k_heads, dim, TILE)
    common = (
        as_table(cos), as_table(sin), batch_size, seq_len, v.eps, v.weight_offset, q_heads, k_heads,
        v.round_before_weight, dim // 2, v.interleaved, cos.shape[-1] < dim, tokens, heads,
    )  # fmt: skip
    groups = [ceil_div(q_heads, heads), ceil_div(k_heads, heads)]
    return batch_size * ceil_div(seq_len, tokens), groups, common, ceil_div(dim, TILE)


def forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, v: Variant
) -> tuple[Tensor, Tensor]:
    q_out, k_out, d = torch.empty_like(q), torch.empty_like(k), v.heads_dim
    tiles, groups, common, warps = _plan(q, cos, sin, v, q.shape[d], k.shape[d])
    launch(forward_kernel, (tiles * sum(groups),), q)(
        as_heads(q, d), q_weight.contiguous(), as_heads(q_out, d),
        as_heads(k, d), k_weight.contiguous(), as_heads(k_out, d), *common, num_warps=warps,
    )  # fmt: skip
    return q_out, k_out


def backward(
    dq_out: Tensor | None,
    dk_out: Tensor | None,
    inputs: Sequence[Tensor],
    v: Variant,
    needs: Sequence[bool] = (True, True, True, True),
) -> list[Tensor | None]:
    (q, k, q_weight, k_weight, cos, sin), d = inputs, v.heads_dim
    dq, dk, dq_weight, dk_weight = grads = [
        torch.empty_like(x) if need and dy is not None else None
        for x, need, dy in zip(inputs[:4], needs, (dq_out, dk_out) * 2, strict=True)
    ]
    q_heads = 0 if dq is None and dq_weight is None else q.shape[d]
    k_heads = 0 if dk is None and dk_weight is None else k.shape[d]
    tiles, groups, common, warps = _plan(q, cos, sin, v, q_heads, k_heads)
    workers = min(tiles, max(WARPS * card(q).processors // max(warps * sum(groups), 1), 1))
    q_shares, k_shares = [
        None if dw is None else q.new_empty((n * workers, q.shape[3]), dtype=compute_dtype(q.dtype))
        for n, dw in zip(groups, grads[2:], strict=True)
    ]

    def side(x: Tensor, weight: Tensor, dy: Tensor | None, dx: Tensor | None) -> tuple[Any, ...]:
        dy = x if dy is None else dy  # then it has no heads, and is not read
        return as_heads(x, d), weight.contiguous(), as_heads(dy, d), None if dx is None else as_heads(dx, d)

    launch(backward_kernel, (workers * sum(groups),), q)(
        *side(q, q_weight, dq_out, dq), q_shares, *side(k, k_weight, dk_out, dk), k_shares,
        *common, STAGES=3, num_warps=warps,
    )  # fmt: skip
    if dq_weight is not None or dk_weight is not None:
        blocks, settings = second_stage(q.shape[3], card(q))
        launch(sum_shares_kernel, (blocks, 2), q)(
            q_shares, dq_weight, groups[0] * workers, k_shares, dk_weight, groups[1] * workers, q.shape[3],
            **settings,
        )  # fmt: skip
    return grads
