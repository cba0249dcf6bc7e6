"""The grouped matmuls' kernels. `gradbook.fused.grouped` launches them.

A tensor comes as the tuple `(tensor, *strides)`, or, where the kernel is told so, as a tensor descriptor.
"""

import triton
import triton.language as tl

from gradbook.fused.elementary import upcast
from gradbook.fused.matrix import block
from gradbook.fused.tiled_product import dot_by_warps

GROUP = tl.constexpr(8)  # tiles of a run that advance together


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


@triton.jit
def weight_step(W, expert, k, ks, deep, first_col, width, DESCRIBED: tl.constexpr, COLS: tl.constexpr):
    """`weight_tile` from row k and `first_col` on. DESCRIBED is None, or the dimension of W that is dense."""
    if DESCRIBED == "in":
        w = W.load([expert, first_col, k]).reshape(COLS, ks.shape[0]).T
    elif DESCRIBED == "out":
        w = W.load([expert, k, first_col]).reshape(ks.shape[0], COLS)
    else:
        cols = first_col + tl.arange(0, COLS)
        w = weight_tile(W, expert, ks, cols, deep[:, None] & (cols < width)[None, :])
    return w


@triton.jit
def adapter_tiles(THIN, THIN_W, expert, rows, cols, ks, width, rank):
    thin = tl.load(row_starts(THIN, None, rows, None)[:, None] + ks * THIN[2], ks < rank, 0)
    return thin, weight_tile(THIN_W, expert, ks, cols, (ks < rank)[:, None] & (cols < width)[None, :])


@triton.jit
def locate(job, TILES, across, TILE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    """A job's expert, its first row, the stop of its run, and its first column.

    Jobs go down a group of tiles before they move across, so those that read the same weights run together.
    """
    jobs = TILE // ROWS * across  # in a tile
    entry = TILES + 4 * (job // jobs)
    expert, first, stop, start = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    earlier = (first - start) // TILE % GROUP  # tiles of its group
    top = first - earlier * TILE
    height = tl.maximum(tl.minimum(tl.cdiv(stop - top, TILE), GROUP), 1) * (TILE // ROWS)
    in_group = earlier * jobs + job % jobs
    return expert, top + in_group % height * ROWS, stop, in_group // height * COLS


@triton.jit(do_not_specialize=["first_expert", "stop_expert"])
def product_kernel(
    X, TOKENS, W, W_MORE, THIN, THIN_W, BIAS, BIAS_SCALE, OUT, TILES, FIRST_TILES, first_expert, stop_expert,
    scale, width, depth, rank, X_DESCRIBED: tl.constexpr, W_DESCRIBED: tl.constexpr,
    WHOLE_STEPS: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, MORE: tl.constexpr, DEPTH: tl.constexpr, RANK: tl.constexpr,
    RANK_STEPS: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    """OUT = X · W[e]ᵀ for the tiles of the experts from `first_expert` on, whose matrices W holds.

    A job is ROWS rows of a tile, by COLS + MORE columns: two blocks, since each must be a power of two wide.
    A tile's spare rows are loaded as zeros, whose products take less power.
    """
    if FLATTEN:
        tl.assume(depth > 0)  # spares a second copy of the loop, and registers
    across = tl.cdiv(width, COLS + MORE)
    first_job = tl.load(FIRST_TILES + first_expert) * (TILE // ROWS) * across
    stop_job = tl.load(FIRST_TILES + stop_expert) * (TILE // ROWS) * across
    for job in tl.range(first_job + tl.program_id(0), stop_job, tl.num_programs(0), flatten=FLATTEN):
        expert, first_row, stop, first_col = locate(job, TILES, across, TILE, ROWS, COLS + MORE)
        rows, cols = first_row + tl.arange(0, ROWS), first_col + tl.arange(0, COLS)
        if X_DESCRIBED:  # X[i, j] is row i + j, or zeros if j < 0. So here the spare rows come first.
            shift = tl.minimum(stop - first_row - ROWS, 0)
            rows += shift
            sources = tl.maximum(rows, first_row)
        else:
            sources = tl.minimum(rows, stop - 1)
            x_rows = row_starts(X, TOKENS, sources, sources < stop)[:, None]

        early = None
        if RANK_STEPS == 1 and RANK == 16 and not (FLATTEN or MORE):  # asked for now, for the loop's end
            early = adapter_tiles(THIN, THIN_W, expert, sources, cols, tl.arange(0, RANK), width, rank)
        y = upcast(tl.zeros((ROWS, COLS), DTYPE))
        if MORE:
            y_more = tl.zeros((ROWS, MORE), y.dtype)
        for k in range(0, depth, DEPTH):
            ks = k + tl.arange(0, DEPTH)
            deep = tl.full((DEPTH,), True, tl.int1) if WHOLE_STEPS else ks < depth
            if X_DESCRIBED:
                x = X.load([first_row, shift, k]).reshape(ROWS, DEPTH)
            else:
                x = tl.load(x_rows + ks[None, :].to(tl.int64) * X[2], (rows < stop)[:, None] & deep, 0)
            held = expert - first_expert
            w = weight_step(W, held, k, ks, deep, first_col, width, W_DESCRIBED, COLS)
            if MORE:
                w_more = weight_step(W_MORE, held, k, ks, deep, first_col + COLS, width, W_DESCRIBED, MORE)
                y_more = tl.dot(x, w_more, y_more)
            y = tl.dot(x, w.to(DTYPE), y, PRECISION, out_dtype=y.dtype)  # (eq: grouped)

        if MORE:
            finish(
                y_more, OUT, expert, rows, sources, first_col + COLS + tl.arange(0, MORE), width, scale, THIN,
                THIN_W, None, rank, BIAS, BIAS_SCALE, DTYPE, RANK, RANK_STEPS, FLATTEN,
            )  # fmt: skip
        finish(
            y, OUT, expert, rows, sources, cols, width, scale, THIN, THIN_W, early, rank, BIAS, BIAS_SCALE,
            DTYPE, RANK, RANK_STEPS, FLATTEN,
        )  # fmt: skip


@triton.jit
def finish(
    y, OUT, expert, rows, sources, cols, width, scale, THIN, THIN_W, early, rank, BIAS, BIAS_SCALE,
    DTYPE: tl.constexpr, RANK: tl.constexpr, RANK_STEPS: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    """Scale a block, add the adapter and the bias, and store it. A spare row's source is another row."""
    if scale is not None:
        y *= scale
    for step in tl.static_range(RANK_STEPS):  # an adapter is one more step of the product's loop
        if early is None:
            ranks = step * RANK + tl.arange(0, RANK)
            thin, b = adapter_tiles(THIN, THIN_W, expert, sources, cols, ranks, width, rank)
        else:
            thin, b = early
        if FLATTEN:
            y = dot_by_warps(thin, b.to(DTYPE), y)  # (eq: adapter)
        else:
            y = tl.dot(thin, b.to(DTYPE), y, "ieee", out_dtype=y.dtype)  # (eq: adapter)
    if BIAS is not None:
        at = BIAS[0] + expert.to(tl.int64) * BIAS[1] + cols.to(tl.int64) * BIAS[2]
        bias = upcast(tl.load(at, cols < width, 0)).to(y.dtype)[None, :]
        if BIAS_SCALE is not None:
            bias = bias * tl.load(BIAS_SCALE + sources).to(y.dtype)[:, None]
        y += bias
    inside = (rows == sources)[:, None] & (cols < width)[None, :]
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


@triton.jit
def clear_unused_kernel(OUT, STARTS, size, BLOCK: tl.constexpr, PARTS: tl.constexpr):
    """Zeros for the contiguous matrix of each expert that has no rows."""
    expert = tl.program_id(0) // PARTS
    if tl.load(STARTS + expert) == tl.load(STARTS + expert + 1):
        for i in range(tl.program_id(0) % PARTS, tl.cdiv(size, BLOCK), PARTS):
            at = block(i, BLOCK)
            tl.store(OUT + expert.to(tl.int64) * size + at, 0.0, at < size)


@triton.jit
def transpose_kernel(X, OUT, height, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    """OUT = Xᵀ. Both are contiguous."""
    across = tl.cdiv(width, COLS)
    rows = block(tl.program_id(0) // across, ROWS)[:, None]
    cols = block(tl.program_id(0) % across, COLS)[None, :]
    inside = (rows < height) & (cols < width)
    tl.store(OUT + cols * height + rows, upcast(tl.load(X + rows * width + cols, inside, 0)), inside)
