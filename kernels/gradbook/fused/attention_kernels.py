"""Attention's kernels: forward, then dq, then dk and dv. Each output has one writer, so none needs atomics.

Scores are in base 2: e^u is exp2(rate · z). A program holds WIDTH columns of q and V_WIDTH of v.
Where that is less than a head, SLICES programs share the columns of each output.
"""

import triton
import triton.language as tl

from gradbook.fused.attention_tiles import (
    LOG2E,
    add_product,
    at_least_1,
    capped,
    is_edge,
    load,
    my_tile,
    per_token,
    products,
    store,
    visible,
    walk,
    zeros,
)
from gradbook.fused.elementary import upcast
from gradbook.fused.softcap import slope

SIZES = ["sequences", "seq", "heads", "group", "behind", "ahead"]


@triton.jit(do_not_specialize=SIZES)
def attention_kernel(
    Q, K, V, SINKS, OUT, LSE, CU_SEQLENS, sequences, seq, heads, group, behind, ahead, rate, scale, cap,
    ROWS: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, SLICES: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, start, length, offset, place = my_tile(CU_SEQLENS, sequences, seq, heads * SLICES, ROWS, True)
    if offset >= length:
        return
    q_head = row, start, length, place // SLICES
    k_head = row, start, length, place // SLICES // group
    v_column = place % SLICES * V_WIDTH

    q = load(Q, q_head, offset, 0, ROWS, WIDTH)
    mixed = zeros(Q, ROWS, V_WIDTH)
    top = tl.full((ROWS,), float("-inf"), mixed.dtype)
    total = tl.zeros((ROWS,), mixed.dtype)
    if SINKS is not None:
        top = total + tl.load(SINKS + place // SLICES).to(mixed.dtype) * LOG2E  # (eq: sink)
        total += 1  # (eq: sink)

    first, steps = walk(offset, length, behind, ahead, ROWS, STEP)
    for step in range(at_least_1(steps)):
        at = first + step * STEP
        k = load(K, k_head, at, 0, STEP, WIDTH)
        z = products(q, k, Q, q_head, offset, K, k_head, at, CHUNK, PRECISION)  # (eq: scores)
        z = capped(z, scale, cap)
        if is_edge(offset, at, length, behind, ahead, ROWS, STEP):
            z = tl.where(visible(offset, at, length, behind, ahead, ROWS, STEP), z, float("-inf"))
        new_top = tl.maximum(top, tl.max(z, 1) * rate)  # (eq: merge)
        shift = tl.where(new_top == float("-inf"), 0, new_top)  # a row may have seen no key yet
        shrink = tl.exp2(top - shift)  # (eq: merge)
        e = tl.exp2(z * rate - shift[:, None])  # (eq: merge)
        total = total * shrink + tl.sum(e, 1)  # (eq: merge)
        v = load(V, k_head, at, v_column, STEP, V_WIDTH)
        mixed = add_product(mixed * shrink[:, None], e, v, PRECISION)  # (eq: mixed)
        top = new_top

    store(OUT, q_head, offset, v_column, mixed * (1 / total)[:, None])  # (eq: output)
    lse, inside = per_token(LSE, q_head, offset, tl.arange(0, ROWS), heads, seq)
    tl.store(lse, (top + tl.log2(total)) * (1 / LOG2E), inside & (v_column == 0))  # (eq: lse)


@triton.jit(do_not_specialize=SIZES)
def query_gradient_kernel(
    Q, K, V, OUT, DOUT, LSE, DELTA, DQ, CU_SEQLENS, sequences, seq, heads, group, behind, ahead, rate, scale,
    cap, ROWS: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    SLICES: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, start, length, offset, place = my_tile(CU_SEQLENS, sequences, seq, heads * SLICES, ROWS, True)
    if offset >= length:
        return
    q_head = row, start, length, place // SLICES
    k_head = row, start, length, place // SLICES // group
    column = place % SLICES * WIDTH

    do = load(DOUT, q_head, offset, 0, ROWS, V_WIDTH)
    delta = tl.sum(upcast(load(OUT, q_head, offset, 0, ROWS, V_WIDTH)) * upcast(do), 1)  # (eq: delta)
    if CHUNK is not None:
        for rest in range(V_WIDTH, V[4], V_WIDTH):
            o = upcast(load(OUT, q_head, offset, rest, ROWS, V_WIDTH))
            delta += tl.sum(o * upcast(load(DOUT, q_head, offset, rest, ROWS, V_WIDTH)), 1)
    deltas, inside = per_token(DELTA, q_head, offset, tl.arange(0, ROWS), heads, seq)
    tl.store(deltas, delta, inside & (column == 0))

    if DQ is not None:
        q = load(Q, q_head, offset, 0, ROWS, WIDTH)
        lse = tl.load(per_token(LSE, q_head, offset, tl.arange(0, ROWS), heads, seq)[0], inside, 0) * LOG2E
        dq = zeros(Q, ROWS, WIDTH)
        first, steps = walk(offset, length, behind, ahead, ROWS, STEP)
        for step in range(at_least_1(steps)):
            at = first + step * STEP
            k = load(K, k_head, at, column, STEP, WIDTH)
            v = load(V, k_head, at, 0, STEP, V_WIDTH)
            z = products(q, k, Q, q_head, offset, K, k_head, at, CHUNK, PRECISION)  # (eq: recompute)
            z = capped(z, scale, cap)
            p = tl.exp2(z * rate - lse[:, None])  # (eq: recompute)
            dp = products(do, v, DOUT, q_head, offset, V, k_head, at, CHUNK, PRECISION)  # (eq: dp)
            dz = p * (dp - delta[:, None])  # (eq: dz)
            if cap is not None:
                dz *= slope(z, 1.0, cap)
            if is_edge(offset, at, length, behind, ahead, ROWS, STEP):
                dz = tl.where(visible(offset, at, length, behind, ahead, ROWS, STEP), dz, 0)
            dq = add_product(dq, dz, k, PRECISION)  # (eq: dq)
        store(DQ, q_head, offset, column, dq * scale)


@triton.jit(do_not_specialize=[*SIZES, "shares"])
def key_gradient_kernel(
    Q, K, V, DOUT, LSE, DELTA, DK, DV, shares, CU_SEQLENS, sequences, seq, heads, group, behind, ahead, rate,
    scale, cap, ROWS: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    SLICES: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Its tiles are transposed: a row is a key, which is seen from as far ahead as a query sees behind.

    A head of DK and DV is the sum over one share of a group's heads.
    """
    served = group // shares
    programs = heads // served * SLICES
    row, start, length, offset, place = my_tile(CU_SEQLENS, sequences, seq, programs, ROWS, False)
    if offset >= length:
        return
    share = place // SLICES
    k_head = row, start, length, share // shares
    column, v_column = place % SLICES * WIDTH, place % SLICES * V_WIDTH
    if CHUNK is None:
        column = 0

    k = load(K, k_head, offset, 0, ROWS, WIDTH)
    v = load(V, k_head, offset, 0, ROWS, V_WIDTH)
    dk, dv = zeros(K, ROWS, WIDTH), zeros(V, ROWS, V_WIDTH)
    # 0 to STEP. After a plain `arange`, each thread would fetch its own copy of lse and delta.
    queries = tl.cumsum(tl.full((STEP,), 1, tl.int32)) - 1
    first, steps = walk(offset, length, ahead, behind, ROWS, STEP)
    step, member = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    # There are no registers to spare for values that the compiler would hoist out of this loop.
    for _ in tl.range(at_least_1(steps * served), disable_licm=True):
        at = first + step * STEP
        q_head = row, start, length, share * served + member
        member += 1
        step += (member == served).to(tl.int32)
        member = tl.where(member == served, 0, member)
        q = load(Q, q_head, at, column, STEP, WIDTH)
        do = load(DOUT, q_head, at, v_column, STEP, V_WIDTH)
        lses, inside = per_token(LSE, q_head, at, queries, heads, seq)
        z = products(k, q, K, k_head, offset, Q, q_head, at, CHUNK, PRECISION)  # (eq: recompute)
        z = capped(z, scale, cap)
        p = tl.exp2(z * rate - (tl.load(lses, inside, 0) * LOG2E)[None, :])  # (eq: recompute)
        if is_edge(offset, at, length, ahead, behind, ROWS, STEP):
            p = tl.where(visible(offset, at, length, ahead, behind, ROWS, STEP), p, 0)
        if DK is not None:
            dp = products(v, do, V, k_head, offset, DOUT, q_head, at, CHUNK, PRECISION)  # (eq: dp)
        if DV is not None:
            dv = add_product(dv, p, do, PRECISION)  # (eq: dv)
        if DK is not None:
            delta = tl.load(per_token(DELTA, q_head, at, queries, heads, seq)[0], inside, 0)
            dz = p * (dp - delta[None, :])  # (eq: dz)
            if cap is not None:
                dz *= slope(z, 1.0, cap)
            dk = add_product(dk, dz, q, PRECISION)  # (eq: dk)

    if DK is not None:
        store(DK, (row, start, length, share), offset, column, dk * scale)
    if DV is not None:
        store(DV, (row, start, length, share), offset, v_column, dv)
