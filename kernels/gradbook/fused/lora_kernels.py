"""LoRA's thin products. Each kernel makes one pass over wide matrices; `fused/lora.py` launches them.

A program holds a strip of a wide matrix and walks along it, so the adapter's tile is loaded once, and cast as
it is loaded. A sum across strips goes through float32 `SHARES`, which are then added in a fixed order:
atomics would change the last bits from run to run.

The host's time counts here, so one launch serves all the adapters of an input, and rows are contiguous.
"""

import triton
import triton.language as tl

from gradbook.fused.dropout import keeps
from gradbook.fused.glu import branches
from gradbook.fused.matrix import block, count_blocks


@triton.jit
def read(X, rows, cols, n_rows, n_cols, stride):
    """A tile of X, with 0 beyond its edges."""
    return tl.load(X + rows * stride + cols, (rows < n_rows) & (cols < n_cols), other=0.0)


@triton.jit
def write(X, rows, cols, n_rows, n_cols, stride, value):
    tl.store(X + rows * stride + cols, value, (rows < n_rows) & (cols < n_cols))


@triton.jit
def my_strip(strips, length, steps, STEP: tl.constexpr):
    """This program's strip, its share of that strip, and the first and last steps of that share."""
    strip, share = tl.program_id(0) % strips, tl.program_id(0) // strips
    return (
        strip,
        share.to(tl.int64),
        share * steps,
        tl.minimum(share * steps + steps, count_blocks(length, STEP)),
    )


@triton.jit
def of_one_adapter(thin, ranks, ENDS, GAINS, i: tl.constexpr):
    """`thin` times dropout's gain in the columns of adapter i, and 0 in the others."""
    return tl.where((ranks >= ENDS[i]) & (ranks < ENDS[i + 1]), thin * GAINS[i], 0.0)


@triton.jit(do_not_specialize=["n_rows", "strips", "steps"])
def shrink_kernel(
    X, UP, H_OUT, A, S_SHARES, SEEDS, ENDS, THRESHOLDS, GAINS, stride, gate_cap, up_cap,
    ACTIVATION: tl.constexpr, n_rows, n_cols, rank, strips, steps,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """s = dropout(x) aᵀ. Given UP, X is the gate, and x is the unit's output, which is also written."""
    strip, share, first, last = my_strip(strips, n_cols, steps, COLS)
    rows, ranks = block(strip, ROWS)[:, None], tl.arange(0, RANK)
    s = tl.zeros((ROWS, RANK), tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        cols = block(step, COLS)[None, :]
        x = read(X, rows, cols, n_rows, n_cols, stride)
        if UP is not None:
            u = read(UP, rows, cols, n_rows, n_cols, stride).to(tl.float32)
            activated, _, capped, _ = branches(x.to(tl.float32), u, ACTIVATION, gate_cap, up_cap)
            x = (activated * capped).to(x.dtype)
            write(H_OUT, rows, cols, n_rows, n_cols, n_cols, x)
        a = tl.trans(read(A, ranks[:, None], cols, rank, n_cols, n_cols))
        if SEEDS is None:
            s = tl.dot(x, a, s)  # (eq: s)
        else:
            for i in tl.static_range(len(GAINS)):
                dropped = tl.where(keeps(rows, cols, SEEDS + 2 * i, THRESHOLDS[i]), x, tl.zeros_like(x))
                s += of_one_adapter(tl.dot(dropped, a), ranks[None, :], ENDS, GAINS, i)  # (eq: s)
    write(S_SHARES + share * n_rows * rank, rows, ranks[None, :], n_rows, rank, rank, s)


@triton.jit(do_not_specialize=["n_rows", "steps"])
def expand_kernel(
    S, BS, BIASES, YS, SCALES, WIDTHS, ENDS, n_rows, stack, strips, steps,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each y = scale · s bᵀ + bias. The strips of all the ys are numbered one after another."""
    dtype: tl.constexpr = YS[0].dtype.element_ty
    strip, _, first, last = my_strip(strips, n_rows, steps, ROWS)
    ranks = tl.arange(0, RANK)[None, :]
    for i in tl.static_range(len(YS)):
        width, rank = WIDTHS[i], ENDS[i + 1] - ENDS[i]
        if (strip >= 0) & (strip < count_blocks(width, COLS)):
            cols = block(strip, COLS)
            b = read(BS[i], cols[:, None], ranks, width, rank, rank).to(dtype)
            for step in tl.range(first, last, num_stages=STAGES):
                rows = block(step, ROWS)[:, None]
                s = read(S + ENDS[i], rows, ranks, n_rows, rank, stack).to(dtype)
                y = SCALES[i] * tl.dot(s, tl.trans(b))  # (eq: y)
                if BIASES is not None:
                    y += tl.load(BIASES[i] + cols, cols < width).to(tl.float32)[None, :]
                write(YS[i], rows, cols[None, :], n_rows, width, width, y)
        strip -= count_blocks(width, COLS)


@triton.jit(do_not_specialize=["n_rows", "steps"])
def expand_backward_kernel(
    DYS, S, BS, DS_SHARES, DB_SHARES, SCALES, WIDTHS, ENDS, most_strips, all_db, n_rows, stack, strips, steps,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """ds sums along dy's rows, and db down its columns. Both come from one load of each tile."""
    dtype: tl.constexpr = DYS[0].dtype.element_ty
    strip, share, first, last = my_strip(strips, n_rows, steps, ROWS)
    ranks, db_at = tl.arange(0, RANK)[None, :], share * all_db
    for i in tl.static_range(len(DYS)):
        width, rank, own_strips = WIDTHS[i], ENDS[i + 1] - ENDS[i], count_blocks(WIDTHS[i], COLS)
        if (strip >= 0) & (strip < own_strips):
            cols = block(strip, COLS)
            b = read(BS[i], cols[:, None], ranks, width, rank, rank).to(dtype)
            db = tl.zeros((COLS, RANK), tl.float32)
            for step in tl.range(first, last, num_stages=STAGES):
                rows = block(step, ROWS)[:, None]
                dy = read(DYS[i], rows, cols[None, :], n_rows, width, width)
                if DS_SHARES is not None:
                    ds = SCALES[i] * tl.dot(dy, b)  # (eq: ds)
                    write(
                        DS_SHARES + strip.to(tl.int64) * n_rows * stack + ENDS[i],
                        rows,
                        ranks,
                        n_rows,
                        rank,
                        stack,
                        ds,
                    )
                if DB_SHARES is not None:
                    s = read(S + ENDS[i], rows, ranks, n_rows, rank, stack).to(dtype)
                    db = tl.dot(tl.trans(dy), s, db)  # (eq: db)
            if DB_SHARES is not None:
                write(DB_SHARES + db_at, cols[:, None], ranks, width, rank, rank, SCALES[i] * db)  # (eq: db)
            if DS_SHARES is not None:  # a narrow dy has fewer strips than there are shares: the rest are 0
                for spare in range(strip + own_strips, most_strips, own_strips):
                    for step in range(first, last):
                        SPARE = DS_SHARES + tl.cast(spare, tl.int64) * n_rows * stack + ENDS[i]
                        write(SPARE, block(step, ROWS)[:, None], ranks, n_rows, rank, stack, 0.0)
        strip, db_at = strip - own_strips, db_at + width * rank


@triton.jit
def through_a(ds, a, x, da, rows, cols, SEEDS, ENDS, THRESHOLDS, GAINS):
    """The adapters' term for a tile of dx, and daᵀ with that tile of x added. One mask serves both."""
    if SEEDS is None:
        dx = tl.dot(ds.to(a.dtype), a)  # (eq: dx)
        da = tl.dot(tl.trans(x), ds.to(a.dtype), da)  # (eq: da)
    else:
        dx = tl.zeros(x.shape, tl.float32)
        for i in tl.static_range(len(GAINS)):
            own = of_one_adapter(ds, tl.arange(0, ds.shape[1])[None, :], ENDS, GAINS, i).to(a.dtype)
            kept = keeps(rows, cols, SEEDS + 2 * i, THRESHOLDS[i])
            dx += tl.where(kept, tl.dot(own, a), 0.0)  # (eq: dx)
            da = tl.dot(tl.trans(tl.where(kept, x, tl.zeros_like(x))), own, da)  # (eq: da)
    return dx, da


@triton.jit(do_not_specialize=["n_rows", "steps"])
def shrink_backward_kernel(
    X, DS, A, DX, DA_SHARES, SEEDS, ENDS, THRESHOLDS, GAINS, n_rows, n_cols, rank, strips, steps,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The compiler drops a product whose result is not stored."""
    strip, share, first, last = my_strip(strips, n_rows, steps, ROWS)
    cols, ranks = block(strip, COLS)[None, :], tl.arange(0, RANK)
    a = read(A, ranks[:, None], cols, rank, n_cols, n_cols)
    da = tl.zeros((COLS, RANK), tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        rows = block(step, ROWS)[:, None]
        ds = read(DS, rows, ranks[None, :], n_rows, rank, rank)
        if X is None:
            x = tl.zeros((ROWS, COLS), tl.float32).to(a.dtype)
        else:
            x = read(X, rows, cols, n_rows, n_cols, n_cols)
        dx, da = through_a(ds, a, x, da, rows, cols, SEEDS, ENDS, THRESHOLDS, GAINS)
        if DX is not None:
            write(DX, rows, cols, n_rows, n_cols, n_cols, dx)
    if X is not None:
        write(DA_SHARES + share * rank * n_cols, ranks[:, None], cols, rank, n_cols, n_cols, tl.trans(da))


@triton.jit(do_not_specialize=["n_rows", "steps"])
def glu_shrink_backward_kernel(
    GATE, UP, DH, DGATE, DUP, DS, A, DA_SHARES, SEEDS, ENDS, THRESHOLDS, GAINS, stride, gate_cap, up_cap,
    ACTIVATION: tl.constexpr, n_rows, n_cols, rank, strips, steps,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The unit's backward, with both products of `a`. Neither h nor the whole of dh reaches memory."""
    strip, share, first, last = my_strip(strips, n_rows, steps, ROWS)
    cols, ranks = block(strip, COLS)[None, :], tl.arange(0, RANK)
    a = read(A, ranks[:, None], cols, rank, n_cols, n_cols)
    da = tl.zeros((COLS, RANK), tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        rows = block(step, ROWS)[:, None]
        ds = read(DS, rows, ranks[None, :], n_rows, rank, rank)
        g = read(GATE, rows, cols, n_rows, n_cols, stride).to(tl.float32)
        u = read(UP, rows, cols, n_rows, n_cols, stride).to(tl.float32)
        activated, activated_slope, capped, capped_slope = branches(g, u, ACTIVATION, gate_cap, up_cap)
        h = (activated * capped).to(a.dtype)
        dh, da = through_a(ds, a, h, da, rows, cols, SEEDS, ENDS, THRESHOLDS, GAINS)
        dh += read(DH, rows, cols, n_rows, n_cols, n_cols).to(tl.float32)
        write(DGATE, rows, cols, n_rows, n_cols, stride, dh * (activated_slope * capped))
        write(DUP, rows, cols, n_rows, n_cols, stride, dh * (activated * capped_slope))
    write(DA_SHARES + share * rank * n_cols, ranks[:, None], cols, rank, n_cols, n_cols, tl.trans(da))
