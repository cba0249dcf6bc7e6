"""LoRA's thin products. Each kernel makes one pass over a wide matrix; `fused/lora.py` launches them.

A program holds a strip of the wide matrix and walks along it, so the adapter's tile is loaded once, and cast
as it is loaded. A sum across strips goes through float32 `SHARES`, one for each strip, which are then
added in a fixed order: atomics would change the last bits from run to run.
"""

import triton
import triton.language as tl

from gradbook.fused.dropout import keeps
from gradbook.fused.glu import branches
from gradbook.fused.matrix import block, count_blocks, load, pointers, store


@triton.jit
def operand(X, rows, cols, mask, dtype: tl.constexpr):
    """A tile of X for `tl.dot`, with 0 where `mask` is false."""
    return tl.load(pointers(X, rows, cols), mask, other=0.0).to(dtype)


@triton.jit
def my_strip(n_across, n_along, steps, ACROSS: tl.constexpr, ALONG: tl.constexpr):
    """Which block this program has across, which share along, and the range of that share's blocks."""
    blocks = count_blocks(n_across, ACROSS)
    across, share = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    return across, share, share * steps, tl.minimum(share * steps + steps, count_blocks(n_along, ALONG))


@triton.jit
def store_share(SHARES, share, rows, cols, value, n_rows, n_cols):
    """SHARES is [shares, n_rows, n_cols], and contiguous."""
    at = (tl.cast(share, tl.int64) * n_rows + rows) * n_cols + cols
    tl.store(SHARES + at, value, (rows < n_rows) & (cols < n_cols))


@triton.jit(do_not_specialize=["n_rows", "steps", "threshold"])
def shrink_kernel(
    X, UP, H_OUT, A, S_SHARES, SEED, threshold, gain, n_rows, n_cols, rank, steps, gate_cap, up_cap,
    ACTIVATION: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """s = dropout(x) aᵀ. Given UP, X is the gate, and x is the unit's output, which is also written."""
    dtype: tl.constexpr = A[0].dtype.element_ty
    across, share, first, last = my_strip(n_rows, n_cols, steps, ROWS, COLS)
    rows, ranks = block(across, ROWS)[:, None], tl.arange(0, RANK)
    s = tl.zeros((ROWS, RANK), tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        cols = block(step, COLS)[None, :]
        mask = (rows < n_rows) & (cols < n_cols)
        if UP is None:
            x = operand(X, rows, cols, mask, dtype)
        else:
            g, u = load(X, rows, cols, mask), load(UP, rows, cols, mask)
            activated, _, capped, _ = branches(g, u, ACTIVATION, gate_cap, up_cap)
            x = (activated * capped).to(dtype)
            store(H_OUT, rows, cols, x, mask)
        if SEED is not None:
            x = tl.where(keeps(rows, cols, SEED, threshold), x, tl.zeros_like(x))
        a = operand(A, ranks[:, None], cols, (ranks[:, None] < rank) & (cols < n_cols), dtype)
        s = tl.dot(x, tl.trans(a), s)  # (eq: s)
    store_share(S_SHARES, share, rows, ranks[None, :], gain * s, n_rows, rank)


@triton.jit(do_not_specialize=["n_rows", "steps"])
def expand_kernel(
    S, B, BIAS, Y, scale, n_rows, n_cols, rank, steps,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Y[0].dtype.element_ty
    across, _, first, last = my_strip(n_cols, n_rows, steps, COLS, ROWS)
    cols, ranks = block(across, COLS), tl.arange(0, RANK)[None, :]
    b = operand(B, cols[:, None], ranks, (cols[:, None] < n_cols) & (ranks < rank), dtype)
    for step in tl.range(first, last, num_stages=STAGES):
        rows = block(step, ROWS)[:, None]
        s = operand(S, rows, ranks, (rows < n_rows) & (ranks < rank), dtype)
        y = scale * tl.dot(s, tl.trans(b))  # (eq: y)
        if BIAS is not None:
            y += load(BIAS, 0, cols, cols < n_cols)[None, :]
        store(Y, rows, cols[None, :], y, (rows < n_rows) & (cols[None, :] < n_cols))


@triton.jit(do_not_specialize=["n_rows", "steps"])
def expand_backward_kernel(
    DY, S, B, DS_SHARES, DB_SHARES, scale, n_rows, n_cols, rank, steps,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """ds sums along dy's rows and db down its columns. Both come from one load of each tile."""
    dtype: tl.constexpr = DY[0].dtype.element_ty
    across, share, first, last = my_strip(n_cols, n_rows, steps, COLS, ROWS)
    cols, ranks = block(across, COLS), tl.arange(0, RANK)[None, :]
    b = operand(B, cols[:, None], ranks, (cols[:, None] < n_cols) & (ranks < rank), dtype)
    db = tl.zeros((COLS, RANK), tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        rows = block(step, ROWS)[:, None]
        dy = operand(DY, rows, cols[None, :], (rows < n_rows) & (cols[None, :] < n_cols), dtype)
        if DS_SHARES is not None:
            store_share(DS_SHARES, across, rows, ranks, scale * tl.dot(dy, b), n_rows, rank)  # (eq: ds)
        if DB_SHARES is not None:
            s = operand(S, rows, ranks, (rows < n_rows) & (ranks < rank), dtype)
            db = tl.dot(tl.trans(dy), s, db)  # (eq: db)
    if DB_SHARES is not None:
        store_share(DB_SHARES, share, cols[:, None], ranks, scale * db, n_cols, rank)


@triton.jit(do_not_specialize=["n_rows", "steps", "threshold"])
def shrink_backward_kernel(
    X, DS, A, DX, DA_SHARES, SEED, threshold, gain, n_rows, n_cols, rank, steps,
    ADD: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The adapter's term of dx, and da. One mask serves both."""
    dtype: tl.constexpr = A[0].dtype.element_ty
    across, share, first, last = my_strip(n_cols, n_rows, steps, COLS, ROWS)
    cols, ranks = block(across, COLS)[None, :], tl.arange(0, RANK)
    a = operand(A, ranks[:, None], cols, (ranks[:, None] < rank) & (cols < n_cols), dtype)
    da = tl.zeros((COLS, RANK), tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        rows = block(step, ROWS)[:, None]
        mask = (rows < n_rows) & (cols < n_cols)
        ds = operand(DS, rows, ranks[None, :], (rows < n_rows) & (ranks[None, :] < rank), dtype)
        if X is not None:
            x = operand(X, rows, cols, mask, dtype)
            if SEED is not None:
                x = tl.where(keeps(rows, cols, SEED, threshold), x, tl.zeros_like(x))
            da = tl.dot(tl.trans(x), ds, da)  # (eq: da)
        if DX is not None:
            dx = tl.dot(ds, a)  # (eq: dx)
            if SEED is not None:
                dx = tl.where(keeps(rows, cols, SEED, threshold), gain * dx, 0.0)
            if ADD:
                dx += load(DX, rows, cols, mask)
            store(DX, rows, cols, dx, mask)
    if X is not None:
        store_share(DA_SHARES, share, ranks[:, None], cols, gain * tl.trans(da), rank, n_cols)


@triton.jit(do_not_specialize=["n_rows", "steps", "threshold"])
def glu_shrink_backward_kernel(
    GATE, UP, DH, DGATE, DUP, DS, A, DA_SHARES, SEED, threshold, gain, n_rows, n_cols, rank, steps, gate_cap,
    up_cap, ACTIVATION: tl.constexpr,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The unit's backward, with both of the adapter's products. Neither h nor the whole dh reaches memory."""
    dtype: tl.constexpr = A[0].dtype.element_ty
    across, share, first, last = my_strip(n_cols, n_rows, steps, COLS, ROWS)
    cols, ranks = block(across, COLS)[None, :], tl.arange(0, RANK)
    a = operand(A, ranks[:, None], cols, (ranks[:, None] < rank) & (cols < n_cols), dtype)
    da = tl.zeros((COLS, RANK), tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        rows = block(step, ROWS)[:, None]
        mask = (rows < n_rows) & (cols < n_cols)
        ds = operand(DS, rows, ranks[None, :], (rows < n_rows) & (ranks[None, :] < rank), dtype)
        g, u = load(GATE, rows, cols, mask), load(UP, rows, cols, mask)
        activated, activated_slope, capped, capped_slope = branches(g, u, ACTIVATION, gate_cap, up_cap)
        h, dh = activated * capped, tl.dot(ds, a)  # (eq: dx)
        if SEED is not None:
            kept = keeps(rows, cols, SEED, threshold)
            h, dh = tl.where(kept, h, 0.0), tl.where(kept, gain * dh, 0.0)
        dh += load(DH, rows, cols, mask)
        store(DGATE, rows, cols, dh * (activated_slope * capped), mask)
        store(DUP, rows, cols, dh * (activated * capped_slope), mask)
        da = tl.dot(tl.trans(h.to(dtype)), ds, da)  # (eq: da)
    store_share(DA_SHARES, share, ranks[:, None], cols, gain * tl.trans(da), rank, n_cols)
