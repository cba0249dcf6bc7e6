"""The grouped matmuls' kernels. `gradbook.fused.grouped` launches them.

A tensor comes as the tuple `(tensor, *strides)`, or, where the kernel is told so, as a tensor descriptor.
"""

import triton
import triton.language as tl

from gradbook.fused.elementary import upcast
from gradbook.fused.matrix import block


@triton.jit
def row_starts(X, TOKENS, rows, inside):
    """The address at which each row begins. With TOKENS, this is the whole gather."""
    if TOKENS is not None:
        rows = tl.load(TOKENS + rows, inside, 0)  # (eq: gather)
    return X[0] + rows.to(tl.int64) * X[1]


@triton.jit
def weight_tile(W, expert, ks, cols, mask):
    """W[expert, cols, ks], transposed, as the right side of a product."""
    start = W[0] + expert.to(tl.int64) * W[1]
    return tl.load(start + cols[None, :].to(tl.int64) * W[2] + ks[:, None].to(tl.int64) * W[3], mask, 0)


@triton.jit(do_not_specialize=["first_expert", "stop_expert"])
def product_kernel(
    X, TOKENS, W, THIN, THIN_W, BIAS, BIAS_SCALE, OUT, TILES, FIRST_TILES, first_expert, stop_expert, scale,
    width, depth, rank, X_DESCRIBED: tl.constexpr, W_DESCRIBED: tl.constexpr, WHOLE_STEPS: tl.constexpr,
    DTYPE: tl.constexpr, SPLIT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    RANK: tl.constexpr, RANK_STEPS: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    """OUT = X · W[e]ᵀ for the tiles of the experts from `first_expert` on, whose matrices W holds.

    A job is ROWS rows of a tile, by COLS columns. W_DESCRIBED is None, or the dimension of W that is dense.
    """
    across = tl.cdiv(width, COLS)
    first_job = tl.load(FIRST_TILES + first_expert) * SPLIT * across
    stop_job = tl.load(FIRST_TILES + stop_expert) * SPLIT * across
    for job in tl.range(first_job + tl.program_id(0), stop_job, tl.num_programs(0), flatten=FLATTEN):
        tile = TILES + 3 * (job // across // SPLIT)
        expert, stop = tl.load(tile), tl.load(tile + 2)  # (eq: tile)
        first_row = tl.load(tile + 1) + job // across % SPLIT * ROWS  # (eq: tile)
        first_col = job % across * COLS
        rows, cols = first_row + tl.arange(0, ROWS), first_col + tl.arange(0, COLS)
        sources = tl.minimum(rows, stop - 1)  # past its run, a tile repeats the last row, and needs no mask
        if not X_DESCRIBED:
            x_rows = row_starts(X, TOKENS, sources, sources < stop)[:, None]

        y = upcast(tl.zeros((ROWS, COLS), DTYPE))
        for k in range(0, depth, DEPTH):
            ks = k + tl.arange(0, DEPTH)
            deep = tl.full((DEPTH,), True, tl.int1) if WHOLE_STEPS else ks < depth
            if X_DESCRIBED:
                x = X.load([first_row, k])
            else:
                x = tl.load(x_rows + ks[None, :].to(tl.int64) * X[2], deep[None, :], 0)
            if W_DESCRIBED == "in":
                w = W.load([expert - first_expert, first_col, k]).reshape(COLS, DEPTH).T
            elif W_DESCRIBED == "out":
                w = W.load([expert - first_expert, k, first_col]).reshape(DEPTH, COLS)
            else:
                w = weight_tile(W, expert - first_expert, ks, cols, deep[:, None] & (cols < width)[None, :])
            y = tl.dot(x, w.to(DTYPE), y, "ieee", out_dtype=y.dtype)  # (eq: grouped)

        if scale is not None:
            y *= scale
        for step in tl.static_range(RANK_STEPS):  # an adapter is one more step of the loop above
            ks = step * RANK + tl.arange(0, RANK)
            thin = tl.load(row_starts(THIN, None, sources, None)[:, None] + ks * THIN[2], ks < rank, 0)
            b = weight_tile(THIN_W, expert, ks, cols, (ks < rank)[:, None] & (cols < width)[None, :])
            y = tl.dot(thin, b.to(DTYPE), y, "ieee", out_dtype=y.dtype)  # (eq: adapter)
        if BIAS is not None:
            at = BIAS[0] + expert.to(tl.int64) * BIAS[1] + cols.to(tl.int64) * BIAS[2]
            bias = upcast(tl.load(at, cols < width, 0)).to(y.dtype)[None, :]
            if BIAS_SCALE is not None:
                bias = bias * tl.load(BIAS_SCALE + sources).to(y.dtype)[:, None]
            y += bias
        inside = (rows < stop)[:, None] & (cols < width)[None, :]
        tl.store(OUT + rows[:, None].to(tl.int64) * width + cols[None, :], y, inside)


@triton.jit
def weight_gradient_kernel(
    DY, DY_TOKENS, X, X_TOKENS, OUT, STARTS, height, width,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of OUT[e] = DYᵀ · X. A program sums all of the expert's rows, so it needs no atomics."""
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLS)
    expert = tl.program_id(0) // across // down
    outs, ins = block(tl.program_id(0) // across % down, ROWS), block(tl.program_id(0) % across, COLS)
    stop = tl.load(STARTS + expert + 1)
    total = upcast(tl.zeros((ROWS, COLS), X[0].dtype.element_ty))
    for first in range(tl.load(STARTS + expert), stop, DEPTH):
        rows = first + tl.arange(0, DEPTH)
        inside = rows < stop
        dy_at = row_starts(DY, DY_TOKENS, rows, inside)[:, None] + outs[None, :] * DY[2]
        x_at = row_starts(X, X_TOKENS, rows, inside)[:, None] + ins[None, :] * X[2]
        dy = tl.load(dy_at, inside[:, None] & (outs < height)[None, :], 0)
        x = tl.load(x_at, inside[:, None] & (ins < width)[None, :], 0)
        total = tl.dot(dy.T, x, total, "ieee", out_dtype=total.dtype)  # (eq: grouped-dw)
    at = OUT[0] + expert.to(tl.int64) * OUT[1] + outs[:, None] * OUT[2] + ins[None, :] * OUT[3]
    tl.store(at, total, (outs < height)[:, None] & (ins < width)[None, :])
