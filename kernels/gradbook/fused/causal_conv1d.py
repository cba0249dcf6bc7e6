"""The causal convolution in Triton: one pass over memory each way. The twin of the reference's module.

A program walks down a span of tokens, for a block of channels. Each thread keeps the last few inputs of its
own channels in registers, as a tuple with an entry for each lag, so no input is loaded twice. The
loads of its next few rows are in flight while it computes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.glu import silu
from gradbook.fused.matrix import Matrix, block, count_blocks, matrices, pointers, store
from gradbook.fused.rms_norm import sum_partials
from gradbook.runtime.launch import INTERPRETER, Card, card, launch, next_power_of_2
from gradbook_reference.pieces import ceil_div
from gradbook_reference.precision import compute_dtype

TOKENS = tl.constexpr(256)  # for each program of `positions_kernel`


@triton.jit(do_not_specialize=["n_rows", "seq", "n_sequences"])
def positions_kernel(CU_SEQLENS, POSITION, n_rows, seq, n_sequences):
    rows = block(tl.program_id(0), TOKENS)
    if CU_SEQLENS is None:
        position = rows % seq
    else:  # bisect for the last sequence that starts at or before each token
        low = tl.zeros((TOKENS,), tl.int32)
        count = n_sequences
        while count > 1:
            middle = low + count // 2
            low = tl.where(tl.load(CU_SEQLENS + middle) <= rows, middle, low)
            count -= count // 2
        position = rows - tl.load(CU_SEQLENS + low)  # (eq: position)
    tl.store(POSITION + rows, position, rows < n_rows)


@triton.jit
def my_span(n_rows, n_cols, span, BEFORE: tl.constexpr, AFTER: tl.constexpr, COLS: tl.constexpr):
    """This program's channels and the first row that it reads. Counted from that row: where its own rows
    start, where they stop, and where the rows that it reads stop."""
    across = count_blocks(n_cols, COLS)
    cols = tl.program_id(0) % across * COLS + tl.arange(0, COLS)
    mine = (tl.program_id(0) // across).to(tl.int64) * span
    first = tl.maximum(mine - BEFORE, 0)
    stop = tl.minimum(mine + span, n_rows) - first
    end = tl.minimum(mine + span + AFTER, n_rows) - first
    return cols, first, (mine - first).to(tl.int32), stop.to(tl.int32), end.to(tl.int32)


@triton.jit
def spread(cols, gap, GROUP: tl.constexpr):
    """Where those channels lie in a row that skips `gap` columns after every GROUP."""
    if GROUP is not None:
        cols += cols // GROUP * gap
    return cols


@triton.jit
def load_filter(W, BIAS, cols, mask, zero, WIDTH: tl.constexpr):
    """The taps by lag, and the bias, in the dtype of `zero`."""
    taps = ()
    for lag in tl.static_range(WIDTH):
        taps += (tl.load(W + cols.to(tl.int64) * WIDTH + (WIDTH - 1 - lag), mask, other=0.0).to(zero.dtype),)  # type: ignore[assignment]
    bias = zero
    if BIAS is not None:
        bias = tl.load(BIAS + cols, mask, other=0.0).to(zero.dtype)
    return taps, bias


@triton.jit
def zeros(zero, COUNT: tl.constexpr):
    values = ()
    for _ in tl.static_range(COUNT):
        values += (zero,)  # type: ignore[assignment]
    return values


@triton.jit
def push(newest, window):
    """`window` one token later."""
    moved = (newest,)
    for lag in tl.static_range(1, len(window)):
        moved += (window[lag - 1],)
    return moved


@triton.jit
def convolve(window, taps, bias, position):
    z = bias + window[0] * taps[0]  # (eq: z)
    for lag in tl.static_range(1, len(taps)):
        z = tl.where(position >= lag, z + window[lag] * taps[lag], z)  # (eq: z, earlier)
    return z


@triton.jit
def load_rows(X, first, i, start, stop, cols, mask, ROWS: tl.constexpr):
    """ROWS rows at once: a load that waited for the previous row's store would leave the memory idle."""
    rows = ()
    for k in tl.static_range(ROWS):
        is_there = mask & (start <= i + k) & (i + k < stop)
        rows += (tl.load(pointers(X, first + i + k, cols), is_there, other=0.0),)  # type: ignore[assignment]
    return rows


@triton.jit
def load_positions(POSITION, first, i, stop, ROWS: tl.constexpr):
    positions = ()
    for k in tl.static_range(ROWS):
        positions += (tl.load(POSITION + first + i + k, i + k < stop, other=0),)  # type: ignore[assignment]
    return positions


@triton.jit(do_not_specialize=["n_rows", "span"])
def forward_kernel(
    X, Y, W, BIAS, POSITION, n_rows, n_cols, span, x_gap,
    GROUP: tl.constexpr, SILU: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    cols, first, start, stop, _ = my_span(n_rows, n_cols, span, WIDTH - 1, 0, COLS)
    mask = cols < n_cols
    x_cols = spread(cols, x_gap, GROUP)
    zero = tl.zeros((COLS,), tl.float64 if X[0].dtype.element_ty == tl.float64 else tl.float32)
    taps, bias = load_filter(W, BIAS, cols, mask, zero, WIDTH)
    window = zeros(zero, WIDTH)
    next_xs = load_rows(X, first, 0, 0, stop, x_cols, mask, ROWS)
    next_position = load_positions(POSITION, first, 0, stop, ROWS)
    for i in range(0, stop, ROWS):
        xs, position = next_xs, next_position
        next_xs = load_rows(X, first, i + ROWS, 0, stop, x_cols, mask, ROWS)
        next_position = load_positions(POSITION, first, i + ROWS, stop, ROWS)
        for k in tl.static_range(ROWS):
            window = push(xs[k].to(zero.dtype), window)
            y = convolve(window, taps, bias, position[k])
            if SILU:
                y = silu(y)[0]  # (eq: y)
            store(Y, first + i + k, cols, y, mask & (start <= i + k) & (i + k < stop))


@triton.jit
def add_products(sums, dz, factors, reach):
    """sums[lag] + dz · factors[lag], for each lag up to `reach`."""
    result = ()
    for lag in tl.static_range(len(sums)):
        result += (tl.where(reach >= lag, sums[lag] + dz * factors[lag], sums[lag]),)
    return result


@triton.jit(do_not_specialize=["n_rows", "span"])
def backward_kernel(
    X, DY, DX, W, BIAS, POSITION, PARTIAL_DW, PARTIAL_DBIAS, n_rows, n_cols, span, x_gap, dx_gap,
    GROUP: tl.constexpr, SILU: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Each token adds to the dx of those that it read. A dx is whole WIDTH − 1 tokens later."""
    cols, first, start, stop, end = my_span(n_rows, n_cols, span, WIDTH - 1, WIDTH - 1, COLS)
    mask = cols < n_cols
    x_cols = spread(cols, x_gap, GROUP)
    dx_cols = spread(cols, dx_gap, GROUP)
    zero = tl.zeros((COLS,), tl.float64 if X[0].dtype.element_ty == tl.float64 else tl.float32)
    taps, bias = load_filter(W, BIAS, cols, mask, zero, WIDTH)
    window = zeros(zero, WIDTH)
    dx = zeros(zero, WIDTH)
    dtaps = zeros(zero, WIDTH)
    dbias = zero
    next_xs = load_rows(X, first, 0, 0, end, x_cols, mask, ROWS)
    next_dys = load_rows(DY, first, 0, start, end, cols, mask, ROWS)
    next_position = load_positions(POSITION, first, 0, end, ROWS)
    for i in range(0, stop + WIDTH - 1, ROWS):
        xs, dys, position = next_xs, next_dys, next_position
        next_xs = load_rows(X, first, i + ROWS, 0, end, x_cols, mask, ROWS)
        next_dys = load_rows(DY, first, i + ROWS, start, end, cols, mask, ROWS)
        next_position = load_positions(POSITION, first, i + ROWS, end, ROWS)
        for k in tl.static_range(ROWS):
            window = push(xs[k].to(zero.dtype), window)
            dz = dys[k].to(zero.dtype)
            if SILU:
                dz *= silu(convolve(window, taps, bias, position[k]))[1]  # (eq: dz)
            if DX is not None:
                dx = add_products(push(zero, dx), dz, taps, position[k])  # (eq: conv-dx, later)
                whole = i + k - (WIDTH - 1)
                store(DX, first + whole, dx_cols, dx[WIDTH - 1], mask & (start <= whole) & (whole < stop))
            is_mine = (start <= i + k) & (i + k < stop)
            if PARTIAL_DW is not None:
                dtaps = add_products(dtaps, dz, window, tl.where(is_mine, position[k], -1))  # (eq: dtaps)
            if PARTIAL_DBIAS is not None:
                dbias = tl.where(is_mine, dbias + dz, dbias)  # (eq: dbias)
    share = (tl.program_id(0) // count_blocks(n_cols, COLS)).to(tl.int64) * n_cols + cols
    if PARTIAL_DW is not None:
        for lag in tl.static_range(WIDTH):
            tl.store(PARTIAL_DW + share * WIDTH + (WIDTH - 1 - lag), dtaps[lag], mask)
    if PARTIAL_DBIAS is not None:
        tl.store(PARTIAL_DBIAS + share, dbias, mask)


class Walk(NamedTuple):
    """How programs walk down the tokens."""

    rows: int  # loaded at once
    cols: int
    warps: int
    programs: int  # enough to fill the card


@functools.cache
def choose_walk(width: int, itemsize: int, inputs: int, gpu: Card) -> Walk:
    """A thread holds several numbers for each tap of each of its channels, so wide filters get fewer."""
    if gpu is INTERPRETER:
        return Walk(1, 1024, 4, gpu.processors)
    fewer = next_power_of_2(ceil_div(width, 4))
    channels = max((2 if itemsize == 8 else 4) // fewer, 1)
    rows = max(16 // itemsize // inputs // fewer, 1)
    return Walk(rows, 128 * channels, 128 // gpu.warp, 4 * gpu.processors)


def _with_dw(walk: Walk, is_roomy: bool) -> Walk:
    """The sums for dw take registers, so fewer programs fit. If twice the channels fit in a thread, they
    share the work on each row's addresses and masks, which would otherwise hold the memory up."""
    if is_roomy:
        return walk._replace(cols=2 * walk.cols, programs=walk.programs // 2)
    return walk._replace(programs=ceil_div(3 * walk.programs, 4))


def _spans(n_rows: int, n_cols: int, width: int, walk: Walk) -> tuple[int, int]:
    """The tokens of a span, and the number of spans. Each reads a few of its neighbours' tokens too."""
    wanted = max(walk.programs // max(ceil_div(n_cols, walk.cols), 1), 1)
    span = min(max(ceil_div(n_rows, wanted), 4 * width), 2**30)
    return span, ceil_div(n_rows, span)


def _rows(position: Tensor, *tensors: Tensor | None) -> list[Matrix | None]:
    """Each as a matrix whose rows are the tokens, in the order of `position`, which is contiguous."""
    first_groups = [x if x is None or x.ndim == 3 else x[:, :, 0] for x in tensors]
    _, *found = matrices(position[..., None], *first_groups)
    return [matrix and (x, *matrix[1:]) for x, matrix in zip(tensors, found, strict=True)]


def _gap(x: Tensor | None) -> int:
    """The columns that x skips between two groups of channels."""
    if x is None or x.ndim == 3 or x.shape[2] == 1:
        return 0
    return x.stride(2) - x.shape[3]


def _with_unit_stride(x: Tensor) -> Tensor:
    return x if x.ndim == 3 or x.stride(3) == 1 else x.contiguous()


def positions(x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    position = x.new_empty(x.shape[:2], dtype=torch.int32)
    n_sequences = 0
    if cu_seqlens is not None:
        cu_seqlens = cu_seqlens.contiguous()
        n_sequences = len(cu_seqlens) - 1
    launch(positions_kernel, (ceil_div(position.numel(), TOKENS.value),), position)(
        cu_seqlens, position, position.numel(), x.shape[1], n_sequences, num_warps=256 // card(x).warp
    )
    return position


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, position: Tensor, activation: str | None = None
) -> Tensor:
    n_rows = position.numel()
    n_cols, width = weight.shape
    x = _with_unit_stride(x)
    y = x.new_empty(x.shape)
    walk = choose_walk(width, x.itemsize, 1, card(x))
    span, spans = _spans(n_rows, n_cols, width, walk)
    operands = _rows(position, x, y)
    launch(forward_kernel, (spans * ceil_div(n_cols, walk.cols),), x)(
        *operands, weight.contiguous(), None if bias is None else bias.contiguous(), position,
        n_rows, n_cols, span, _gap(x), x.shape[3] if _gap(x) else None, activation == "silu", width,
        walk.rows, walk.cols, num_warps=walk.warps,
    )  # fmt: skip
    return y


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    position: Tensor,
    activation: str | None,
    dx: Tensor | None,
    needs: Sequence[bool] = (True, True),
) -> tuple[Tensor | None, Tensor | None]:
    n_rows = position.numel()
    n_cols, width = weight.shape
    x = _with_unit_stride(x)
    position = position.contiguous()
    walk = choose_walk(width, x.itemsize, 2, card(x))
    if needs[0]:
        is_plain = x.itemsize == 2 and width <= 4 and bias is None and n_cols % 16 == 0
        walk = _with_dw(walk, is_plain and card(x).arch == "sm90")
    span, spans = _spans(n_rows, n_cols, width, walk)
    dw = partial_dw = dbias = partial_dbias = None
    if needs[0]:
        dw = weight.new_empty(weight.shape)
        partial_dw = x.new_empty((spans, n_cols * width), dtype=compute_dtype(x.dtype))
    if needs[1] and bias is not None:
        dbias = bias.new_empty(n_cols)
        partial_dbias = x.new_empty((spans, n_cols), dtype=compute_dtype(x.dtype))
    operands = _rows(position, x, dy.flatten(2), dx)
    launch(backward_kernel, (spans * ceil_div(n_cols, walk.cols),), x)(
        *operands, weight.contiguous(), None if bias is None else bias.contiguous(), position,
        partial_dw, partial_dbias, n_rows, n_cols, span, _gap(x), _gap(dx),
        x.shape[3] if _gap(x) or _gap(dx) else None, activation == "silu", width,
        walk.rows, walk.cols, num_warps=walk.warps,
    )  # fmt: skip
    for partials, total in (partial_dw, dw), (partial_dbias, dbias):
        if partials is not None and total is not None:
            sum_partials(partials, total)
    return dw, dbias
