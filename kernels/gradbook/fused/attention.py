"""Attention: allocates the outputs, and launches the kernels of `attention_kernels.py`."""

import math
from collections.abc import Sequence
from typing import Any

import triton.language as tl
from torch import Tensor
from triton import JITFunction

from gradbook.fused.attention_kernels import attention_kernel, key_gradient_kernel, query_gradient_kernel
from gradbook.fused.attention_settings import Job, Tiles, tiles_for
from gradbook.fused.sequences import count_sequences, count_tiles
from gradbook.runtime.launch import card, dot_precision, launch, next_power_of_2
from gradbook_reference.attention import Inputs, Variant, reach, sink_gradient
from gradbook_reference.pieces import ceil_div
from gradbook_reference.precision import compute_dtype

Heads = tuple[Any, ...]
_FACTORS = {n: tl.constexpr(n) for n in (1, 2, 4, 8, 16)}


def forward(inputs: Inputs, variant: Variant) -> tuple[Tensor, Tensor]:
    q, k, v, sinks, _ = inputs
    batch, seq, heads, _ = q.shape
    out = q.new_empty(batch, seq, heads, v.shape[3])
    lse = q.new_empty(batch, heads, seq, dtype=compute_dtype(q.dtype))
    sinks = None if sinks is None else sinks.contiguous()
    tensors = _heads(q), _heads(k), _heads(v), sinks, _heads(out), lse
    _run(attention_kernel, "out", tiles_for(q, v, variant.cap)["out"], heads, inputs, variant, *tensors)
    return out, lse


def backward(
    dout: Tensor, inputs: Inputs, out: Tensor, lse: Tensor, variant: Variant, needs: Sequence[bool]
) -> list[Tensor | None]:
    q, k, v, sinks, _ = inputs
    need_dq, need_dk, need_dv, need_dsinks = needs
    tiles = tiles_for(q, v, variant.cap)
    qkv = _heads(q), _heads(k), _heads(v)
    do = _heads(dout)
    lse = lse.contiguous()
    delta = lse.new_empty(lse.shape)
    dq = q.new_empty(q.shape) if need_dq else None
    if need_dq or need_dk or need_dsinks:  # each needs delta
        tensors = *qkv, _heads(out), do, lse, delta, _heads(dq)
        _run(query_gradient_kernel, "dq", tiles["dq"], q.shape[2], inputs, variant, *tensors)

    def key_gradients(job: Job, need_dk: bool, need_dv: bool) -> tuple[Tensor | None, Tensor | None]:
        if not (need_dk or need_dv):
            return None, None
        shares = count_shares(inputs, tiles[job])
        dk = _new_shares(k, shares) if need_dk else None
        dv = _new_shares(v, shares) if need_dv else None
        tensors = *qkv, do, lse, delta, _heads(dk), _heads(dv), shares
        _run(key_gradient_kernel, job, tiles[job], k.shape[2] * shares, inputs, variant, *tensors)
        return _sum_shares(dk, k), _sum_shares(dv, v)

    if "dk and dv" in tiles:
        dk, dv = key_gradients("dk and dv", need_dk, need_dv)
    else:
        dk, dv = key_gradients("dk", need_dk, False)[0], key_gradients("dv", False, need_dv)[1]
    return [dq, dk, dv, sink_gradient(sinks, lse, delta) if need_dsinks and sinks is not None else None]


def count_shares(inputs: Inputs, tiles: Tiles) -> int:
    """How many programs divide a group's heads among them, so that a few keys still fill the card."""
    batch, seq, key_heads, _ = inputs.k.shape
    group = inputs.q.shape[2] // key_heads
    warps = batch * ceil_div(seq, tiles.rows) * key_heads * tiles.warps
    enough = 12 * card(inputs.k).processors
    return next((n for n in range(1, group) if group % n == 0 and n * warps >= enough), group)


def _new_shares(x: Tensor, shares: int) -> Tensor:
    batch, seq, heads, dim = x.shape
    return x.new_empty(
        batch, seq, heads * shares, dim, dtype=x.dtype if shares == 1 else compute_dtype(x.dtype)
    )


def _sum_shares(shares: Tensor | None, x: Tensor) -> Tensor | None:
    if shares is None or shares.shape == x.shape:
        return shares
    return shares.unflatten(2, (x.shape[2], -1)).sum(3).to(x.dtype)


def _heads(x: Tensor | None) -> Heads | None:
    """x as the kernels take it. It is copied only if a head has gaps, or a tile's offsets pass 2³¹."""
    if x is None:
        return None
    if x.stride(3) != 1 or x.stride(1) >= 2**23:
        x = x.contiguous()
    sizes = *x.stride()[:3], x.shape[3]
    return x, *sizes, _FACTORS[math.gcd(16, *sizes)]


def _run(
    kernel: JITFunction, job: Job, tiles: Tiles, programs: int, inputs: Inputs, variant: Variant,
    *tensors: Any,
) -> None:  # fmt: skip
    """Launch `programs` for each tile of tokens and each slice of the output's columns."""
    q, k, v, _, cu_seqlens = inputs
    _, seq, heads, dim = q.shape
    v_dim = v.shape[3]
    width, v_width = max(next_power_of_2(dim), 16), min(max(next_power_of_2(v_dim), 16), tiles.columns)
    if tiles.chunk is not None:
        width = min(width, tiles.columns)
    slices = max(ceil_div(dim, width) if job != "out" else 1, ceil_div(v_dim, v_width) if job != "dq" else 1)
    rate = math.log2(math.e) * (variant.scale if variant.cap is None else 1)
    grid = (count_tiles(q, cu_seqlens, tiles.rows) * programs * slices if seq else 0,)
    launch(kernel, grid, q)(
        *tensors, cu_seqlens, count_sequences(q, cu_seqlens), seq, heads, heads // k.shape[2],
        *reach(seq, variant), rate, variant.scale, variant.cap,
        ROWS=tiles.rows, STEP=tiles.step, WIDTH=width, V_WIDTH=v_width, SLICES=slices, CHUNK=tiles.chunk,
        PRECISION=dot_precision(card(q), q.dtype), num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
