"""AdamW for any number of tensors in two launches. The twin of `gradbook_reference.adamw`.

The kernels take a table with a row for each tensor, which holds its addresses. Programs are numbered through
all the tensors, and each finds its own tensor by bisection.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused import narrow
from gradbook.fused.dropout import key
from gradbook.runtime.launch import INTERPRETER, card, launch
from gradbook.runtime.tables import Table, as_column, as_rows, overlapping, stream_of, tables
from gradbook_reference import adamw as reference
from gradbook_reference.adamw import Notes, Settings, Slots
from gradbook_reference.narrow import BLOCK
from gradbook_reference.pieces import ceil_div

# The columns of the table. START is the number of the tensor's first program.
START, SIZE, GRAD, WEIGHT, REMAINDER, FIRST, SECOND, SCALES, STEP, SEED, COLUMNS = map(
    tl.constexpr, range(11)
)


class Share(NamedTuple):
    """The work of one program."""

    rows: int  # blocks at a time
    turns: int
    stages: int  # turns whose loads are in flight

    def in_small_turns(self) -> "Share":
        """The same elements, for loads of one value at a time, whose addresses take many registers."""
        return Share(self.rows // 4, 4 * self.turns, 1)


# For wide moments, and for 8-bit ones. Those take so much arithmetic that the loads must run ahead of it.
SHARES = {16: Share(rows=8, turns=1, stages=1), 8: Share(rows=16, turns=8, stages=3)}
INTERPRETED = Share(rows=64, turns=2, stages=1)  # a program costs milliseconds there, whatever its size
SQUARES = 2**14  # that one program adds up
_TYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
}


@triton.jit
def my_tensor(TABLE, n_tensors, WIDTH: tl.constexpr):
    """The last row of the table that starts at or before this program."""
    low = n_tensors * 0
    count = n_tensors
    while count > 1:
        half = count // 2
        low = tl.where(tl.load(TABLE + (low + half) * WIDTH + START) <= tl.program_id(0), low + half, low)
        count -= half
    return low


@triton.jit
def address(ROW, column: tl.constexpr, dtype: tl.constexpr, offset, ALIGNED: tl.constexpr):
    """A pointer from the table. The compiler must be told its alignment, or it loads one value at a time."""
    pointer = tl.load(ROW + column).to(tl.pointer_type(dtype)) + offset
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def how_many(ROW, offset, MOST: tl.constexpr, ALIGNED: tl.constexpr):
    """The elements of the tensor from `offset` on, up to `MOST`."""
    count = tl.minimum(tl.load(ROW + SIZE) - offset, MOST).to(tl.int32)
    if ALIGNED:
        count = tl.multiple_of(count, 16)
    return count


@triton.jit(do_not_specialize=["n_tensors"])
def count_step_kernel(
    TABLE, SCALARS, LR, FACTOR, SKIP, n_tensors, lr, weight_decay, log_beta1, log_beta2, TENSORS: tl.constexpr
):
    """Counts the step of each tensor, and works out its coefficients and the seed of its noise."""
    tensor = tl.program_id(0) * TENSORS + tl.arange(0, TENSORS)
    exists = tensor < n_tensors
    if SKIP is not None:
        exists &= tl.load(SKIP) == 0
    if LR is not None:
        lr = tl.load(LR).to(tl.float32)
    factor = 1.0
    if FACTOR is not None:
        factor = tl.load(FACTOR).to(tl.float32)
    COUNT = tl.load(TABLE + tensor * COLUMNS + STEP, exists, other=0).to(tl.pointer_type(tl.int32))
    step = tl.load(COUNT, exists, other=0) + 1
    seed = key(step.to(tl.uint32), key(tl.load(TABLE + tensor * COLUMNS + SEED, exists, other=0), 0))
    t = step.to(tl.float64)  # 1 − βᵗ cancels
    tl.store(COUNT, step, exists)
    OUT = SCALARS + tensor * 5
    tl.store(OUT, factor, exists)
    tl.store(OUT + 1, lr * weight_decay, exists)
    tl.store(OUT + 2, lr / (1 - tl.exp(t * log_beta1)), exists)
    tl.store(OUT + 3, 1 / tl.sqrt(1 - tl.exp(t * log_beta2)), exists)
    tl.store(OUT.to(tl.pointer_type(tl.uint32)) + 4, seed, exists)


@triton.jit(do_not_specialize=["n_tensors"])
def adamw_kernel(
    TABLE, SCALARS, SKIP, n_tensors, beta1, rest1, beta2, rest2, eps,
    w_type: tl.constexpr, g_type: tl.constexpr, m_type: tl.constexpr, v_type: tl.constexpr,
    ALIGNED: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, TURNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    if SKIP is not None:
        if tl.load(SKIP) != 0:
            return
    tensor = my_tensor(TABLE, n_tensors, COLUMNS)
    ROW, MINE = TABLE + tensor * COLUMNS, SCALARS + tensor * 5
    factor, decay, rate, correction = tl.load(MINE), tl.load(MINE + 1), tl.load(MINE + 2), tl.load(MINE + 3)
    seed = tl.load(MINE.to(tl.pointer_type(tl.uint32)) + 4)
    first_block = (tl.program_id(0) - tl.load(ROW + START)) * (TURNS * ROWS)
    offset = first_block * BLOCK
    count = how_many(ROW, offset, TURNS * ROWS * BLOCK, ALIGNED)
    W, G = address(ROW, WEIGHT, w_type, offset, ALIGNED), address(ROW, GRAD, g_type, offset, ALIGNED)
    M, V = address(ROW, FIRST, m_type, offset, ALIGNED), address(ROW, SECOND, v_type, offset, ALIGNED)
    R = address(ROW, REMAINDER, tl.int8, offset, ALIGNED)
    S = address(ROW, SCALES, tl.float32, first_block * 3, False)
    cols = tl.arange(0, BLOCK)[None, :]
    column_keys = key(cols.to(tl.uint32) + 2**31, seed)

    for turn in tl.range(0, 1 if TURNS == 1 else tl.cdiv(count, ROWS * BLOCK), num_stages=STAGES):
        rows = turn * ROWS + tl.arange(0, ROWS)[:, None]
        i = tl.max_contiguous(rows * BLOCK + cols, [1, 8])  # a thread has the same 8 elements of each array
        inside, has_block = i < count, rows * BLOCK < count
        g, w = tl.load(G + i, inside, other=0.0).to(tl.float32), tl.load(W + i, inside, other=0.0)
        m, v = tl.load(M + i, inside, other=0.0), tl.load(V + i, inside, other=0.0)
        stored = w.to(tl.float32)
        if w_type != tl.float32:
            w = narrow.join_weight(w, tl.load(R + i, inside, other=0))
        if v_type == tl.uint8:
            m, v = narrow.dequantise_moments(m, v, S + rows * 3, has_block)
        else:
            m, v = m.to(tl.float32), v.to(tl.float32)

        g *= factor
        m = beta1 * m + rest1 * g  # (eq: moments)
        v = beta2 * v + rest2 * g * g  # (eq: moments)
        w -= decay * w + rate * m * narrow.reciprocal(tl.sqrt(v) * correction + eps)  # (eq: update)
        w = tl.where(tl.abs(stored) == float("inf"), stored, w)  # its decay would be ∞ − ∞

        noise = (key(first_block.to(tl.uint32) + rows, seed) ^ column_keys).to(tl.int32)
        if v_type == tl.uint8:
            m, v = narrow.quantise_moments(m, v, noise, S + rows * 3, has_block)
        elif v_type == tl.bfloat16:
            m, v = narrow.to_bfloat16(m, noise >> 8), narrow.to_bfloat16(v, noise >> 16)
        if w_type != tl.float32:
            w, remainder = narrow.split_weight(w, w_type, noise)
            tl.store(R + i, remainder, inside)
        tl.store(W + i, w, inside)
        tl.store(M + i, m, inside)
        tl.store(V + i, v, inside)


@triton.jit(do_not_specialize=["n_tensors"])
def squares_kernel(
    TABLE, SUMS, FACTOR, n_tensors, g_type: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr
):
    ROW = TABLE + my_tensor(TABLE, n_tensors, 3) * 3
    offset = (tl.program_id(0) - tl.load(ROW + START)) * BLOCK
    i = tl.arange(0, BLOCK)
    inside = i < how_many(ROW, offset, BLOCK, ALIGNED)
    g = tl.load(address(ROW, GRAD, g_type, offset, ALIGNED) + i, inside, other=0.0).to(tl.float32)
    if FACTOR is not None:
        g *= tl.load(FACTOR).to(tl.float32)
    tl.store(SUMS + tl.program_id(0), tl.sum(g * g))


def _addresses(tensors: Sequence[Any]) -> list[int] | None:
    return None if tensors[0] is None else list(map(Tensor.data_ptr, tensors))


def _serves(x: Tensor) -> bool:
    """float64 is left to the reference. The interpreter cannot follow an address into a GPU."""
    return x.dtype in _TYPES and not (x.is_cuda and card(x) is INTERPRETER)


def step(slots: Slots, settings: Settings, notes: Notes | None = None) -> None:
    weights, grads, remainders, firsts, seconds, scales, steps, seeds = slots
    x, s = weights[0], settings
    if not (_serves(x) and _serves(grads[0])):
        return reference.step(slots, settings)
    notes = {} if notes is None else notes
    if not notes:
        if not all(map(Tensor.is_contiguous, (*weights, *grads))) or any(map(Tensor.is_neg, grads)):
            return _step_with_copies(slots, settings)
        addresses = map(_addresses, (weights, remainders, firsts, seconds, scales, steps))
        known = as_rows([list(map(Tensor.numel, weights)), None, *addresses, seeds])
        if any(shared := overlapping(known[:, WEIGHT.value], known[:, SIZE.value] * x.element_size())):
            return _step_in_turns(slots, settings, shared)
        notes.update(rows=known, tables=None)
    share = INTERPRETED if card(x) is INTERPRETER else SHARES[16 if scales[0] is None else 8]
    types = [_TYPES[tensors[0].dtype] for tensors in (weights, grads, firsts, seconds)]
    lr_tensor, lr = (s.lr, 0.0) if isinstance(s.lr, Tensor) else (None, s.lr)
    logs = [math.log(beta) if beta else -1e3 for beta in (s.beta1, s.beta2)]
    for rows, n, programs, aligned in _tables(grads, share.turns * share.rows * BLOCK, notes):
        scalars = x.new_empty((n, 5), dtype=torch.float32)
        # With a thread for each tensor, none can read a count that another has written.
        launch(count_step_kernel, (ceil_div(n, 64),), x)(
            rows, scalars, lr_tensor, s.factor, s.skip, n, lr, s.weight_decay, *logs, 64, num_warps=1
        )
        launch(adamw_kernel, (programs,), x)(
            rows, scalars, s.skip, n, s.beta1, 1 - s.beta1, s.beta2, 1 - s.beta2, s.eps, *types, aligned,
            BLOCK, *(share if aligned else share.in_small_turns()), num_warps=128 // card(x).warp,
        )  # fmt: skip


def _tables(grads: Sequence[Tensor], elements: int, notes: Notes) -> list[Table]:
    """The noted rows, with the gradients' addresses. Under replay, those too are the last step's."""
    addresses, device = list(map(Tensor.data_ptr, grads)), grads[0].device
    stream = stream_of(device)
    if notes["tables"] is None or stream is None or notes["made for"] != (stream, elements, addresses):
        rows = notes["rows"].copy()
        rows[:, GRAD.value] = as_column(addresses)
        made = tables(rows, 6, elements, device)
        if stream is None:
            return made
        notes.update({"tables": made, "made for": (stream, elements, addresses)})
    return list(notes["tables"])


def _step_with_copies(slots: Slots, settings: Settings) -> None:
    """Each tensor with other strides goes alone, so that few copies exist at once."""
    contiguous = []
    for slot in slots.each():
        weight, grad = slot.weight.contiguous(), slot.grad.contiguous().resolve_neg()
        if weight is slot.weight and grad is slot.grad:
            contiguous.append(slot)
            continue
        step(Slots.of([slot._replace(weight=weight, grad=grad)]), settings)
        if weight is not slot.weight:
            slot.weight.copy_(weight)
    if contiguous:
        step(Slots.of(contiguous), settings)


def _step_in_turns(slots: Slots, settings: Settings, shared: list[bool]) -> None:
    """Weights that share memory go in separate launches. In one, an update could overwrite another."""
    step(Slots.of([slot for slot, shares in zip(slots.each(), shared, strict=True) if not shares]), settings)
    for slot in compress(slots.each(), shared):
        step(Slots.of([slot]), settings)


def sum_of_squares(grads: Sequence[Tensor], factor: Tensor | None = None) -> Tensor:
    x = grads[0]
    if not _serves(x):
        return reference.sum_of_squares(grads, factor)
    sums = []
    if not all(map(Tensor.is_contiguous, grads)):
        sums = [sum_of_squares([grad.contiguous()], factor) for grad in grads if not grad.is_contiguous()]
        grads = [grad for grad in grads if grad.is_contiguous()]
    columns = [list(map(Tensor.numel, grads)), list(map(Tensor.data_ptr, grads))]
    for rows, n, programs, aligned in tables(as_rows(columns), 2, SQUARES, x.device):
        parts = x.new_empty(programs, dtype=torch.float32)
        launch(squares_kernel, (programs,), x)(
            rows, parts, factor, n, _TYPES[x.dtype], aligned, SQUARES, num_warps=256 // card(x).warp
        )
        sums.append(parts.sum())
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum()
