"""RMSNorm on each head, then RoPE, in one pass over memory each way. The twin of the reference module.

The tiles and the addresses are those of `rope`. A weight is read as a table whose rows are all the same.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.launch import card, ceil_div, launch, next_power_of_2
from gradbook.fused.matrix import block, count_blocks, rounded
from gradbook.fused.rms_norm import sum_partials
from gradbook.fused.rope import as_heads, as_table, load_pairs, rotate, store_pairs
from gradbook_reference.precision import compute_dtype
from gradbook_reference.rms_norm_rope import Variant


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
    q_groups = (q_heads + HEADS - 1) // HEADS
    groups = q_groups + (k_heads + HEADS - 1) // HEADS
    group, tile = tl.program_id(0) % groups, tl.program_id(0) // groups
    batch = (tile % batch_size).to(tl.int64)
    seq = block(tile // batch_size, TOKENS)[:, None, None]
    if group < q_groups:
        heads = block(group, HEADS)[None, :, None]
        forward_tile(Q, Q_W, Q_OUT, COS, SIN, batch, seq, heads, (seq < seq_len) & (heads < q_heads),
                     eps, offset, ROUND, PAIRS, INTERLEAVED, COLUMN_PER_PAIR)  # fmt: skip
    else:
        heads = block(group - q_groups, HEADS)[None, :, None]
        forward_tile(K, K_W, K_OUT, COS, SIN, batch, seq, heads, (seq < seq_len) & (heads < k_heads),
                     eps, offset, ROUND, PAIRS, INTERLEAVED, COLUMN_PER_PAIR)  # fmt: skip


@triton.jit
def backward_tiles(
    X, W, DY, DX, PARTIAL_DW, COS, SIN, group, worker, workers, batch_size, seq_len, eps, offset,
    n_heads: tl.constexpr, ROUND: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    COLUMN_PER_PAIR: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One group of heads of every so-manyth tile of tokens. The program's share of dw stays in registers."""
    heads, first = block(group, HEADS)[None, :, None], block(0, TOKENS)[:, None, None]
    dtype: tl.constexpr = tl.float64 if X[0].dtype.element_ty == tl.float64 else tl.float32
    w1, w2 = load_weight(W, first, heads, offset, dtype, PAIRS, INTERLEAVED)
    dw1, dw2 = tl.zeros_like(w1), tl.zeros_like(w2)
    for tile in tl.range(worker, batch_size * count_blocks(seq_len, TOKENS), workers, num_stages=STAGES):
        batch = tl.cast(tile % batch_size, tl.int64)
        seq = block(tile // batch_size, TOKENS)[:, None, None]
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
    q_groups = (q_heads + HEADS - 1) // HEADS
    groups = q_groups + (k_heads + HEADS - 1) // HEADS
    group, worker = tl.program_id(0) % groups, tl.program_id(0) // groups
    workers = tl.num_programs(0) // groups
    if group < q_groups:
        backward_tiles(Q, Q_W, DQ_OUT, DQ, Q_SHARES, COS, SIN, group, worker, workers, batch_size, seq_len,
                       eps, offset, q_heads, ROUND, PAIRS, INTERLEAVED, COLUMN_PER_PAIR,
                       TOKENS, HEADS, STAGES)  # fmt: skip
    else:
        backward_tiles(K, K_W, DK_OUT, DK, K_SHARES, COS, SIN, group - q_groups, worker, workers, batch_size,
                       seq_len, eps, offset, k_heads, ROUND, PAIRS, INTERLEAVED, COLUMN_PER_PAIR,
                       TOKENS, HEADS, STAGES)  # fmt: skip


def forward_settings(q_heads: int, k_heads: int, dim: int) -> tuple[int, int, int]:
    vectors = max(512 // next_power_of_2(dim), 1)
    heads = min(next_power_of_2(k_heads or q_heads), vectors)
    return vectors // heads, heads, 1


@functools.cache
def backward_settings(q_heads: int, k_heads: int, dim: int) -> tuple[int, int, int, int, int]:
    """A tile's tokens, heads and warps; the loop's stages; and the programs for each processor."""
    vectors = max(2048 // next_power_of_2(dim), 1)
    heads = min(next_power_of_2(k_heads or q_heads), vectors)
    return vectors // heads, heads, 4, 3, 2


def _shared(q: Tensor, cos: Tensor, sin: Tensor, v: Variant, q_heads: int, k_heads: int) -> tuple[Any, ...]:
    """The arguments that the two kernels have in common."""
    shape = q.shape
    return (
        as_table(cos), as_table(sin), shape[0], shape[3 - v.heads_dim], v.eps, v.weight_offset,
        q_heads, k_heads, v.round_before_weight, shape[3] // 2, v.interleaved, cos.shape[-1] < shape[3],
    )  # fmt: skip


def forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, v: Variant
) -> tuple[Tensor, Tensor]:
    """q and k normalised and turned, in new tensors that keep their order in memory."""
    q_out, k_out, d = torch.empty_like(q), torch.empty_like(k), v.heads_dim
    shape, k_heads = q.shape, k.shape[d]
    tokens, heads, warps = forward_settings(shape[d], k_heads, shape[3])
    groups = ceil_div(shape[d], heads) + ceil_div(k_heads, heads)
    launch(forward_kernel, (ceil_div(shape[3 - d], tokens) * shape[0] * groups,), q)(
        as_heads(q, d), q_weight.contiguous(), as_heads(q_out, d),
        as_heads(k, d), k_weight.contiguous(), as_heads(k_out, d),
        *_shared(q, cos, sin, v, shape[d], k_heads), tokens, heads, num_warps=warps,
    )  # fmt: skip
    return q_out, k_out


def backward(
    dq_out: Tensor | None,
    dk_out: Tensor | None,
    inputs: Sequence[Tensor],
    v: Variant,
    needs: Sequence[bool] = (True, True, True, True),
) -> list[Tensor | None]:
    """The gradients of q, k and their weights. `inputs` are forward's six.

    Each is None unless `needs` asks for it and its upstream gradient is there.
    """
    (q, k, *_, cos, sin), d, upstream = inputs, v.heads_dim, (dq_out, dk_out)
    grads = [
        torch.empty_like(x) if need and dy is not None else None
        for x, need, dy in zip(inputs, needs, upstream * 2, strict=False)
    ]
    counts = [0 if grads[i] is None and grads[i + 2] is None else inputs[i].shape[d] for i in range(2)]
    shape = q.shape
    tokens, heads, warps, stages, density = backward_settings(shape[d], k.shape[d], shape[3])
    groups = [ceil_div(n, heads) for n in counts]
    most = max(density * card(q).processors // max(sum(groups), 1), 1)
    workers = min(shape[0] * ceil_div(shape[3 - d], tokens), most)
    sides = []
    for i, (x, dy) in enumerate(zip((q, k), upstream, strict=True)):
        dx, dw = grads[i::2]
        shares = (
            None if dw is None else x.new_empty(groups[i] * workers, shape[3], dtype=compute_dtype(x.dtype))
        )
        dx_heads = None if dx is None else as_heads(dx, d)
        sides.append(
            (
                as_heads(x, d),
                inputs[i + 2].contiguous(),
                as_heads(x if dy is None else dy, d),
                dx_heads,
                shares,
            )
        )
    launch(backward_kernel, (workers * sum(groups),), q)(
        *sides[0], *sides[1], *_shared(q, cos, sin, v, *counts), tokens, heads, stages, num_warps=warps
    )
    for side, dw in zip(sides, grads[2:], strict=True):
        if dw is not None and side[4] is not None:
            sum_partials(side[4], dw)
    return grads
