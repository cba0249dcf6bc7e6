"""The second stage of sums that many programs share: their shares, added in a fixed order."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.matrix import block, count_blocks
from gradbook.runtime.launch import card, launch
from gradbook_reference.pieces import ceil_div

TILE = (8, 512, 4)  # the shares that a program loads at once, its elements of each, and its warps
EARLY = True


@triton.jit(do_not_specialize=["count", "other_count"])
def add_shares_kernel(
    SHARES, TOTAL, count, size, OTHER_SHARES, OTHER_TOTAL, other_count, other_size,
    ROWS: tl.constexpr, COLS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:  # it has started while the first stage was still ending
        tl.extra.cuda.gdc_wait()
    blocks = count_blocks(size, COLS)
    if tl.program_id(0) < blocks:
        add_up(SHARES, TOTAL, count, size, tl.program_id(0), ROWS, COLS)
    elif OTHER_SHARES is not None:
        add_up(OTHER_SHARES, OTHER_TOTAL, other_count, other_size, tl.program_id(0) - blocks, ROWS, COLS)


@triton.jit
def add_up(SHARES, TOTAL, count, size, index, ROWS: tl.constexpr, COLS: tl.constexpr):
    cols = block(index, COLS)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for step in range(count_blocks(count, ROWS)):
        rows = block(step, ROWS)[:, None]
        total += tl.load(SHARES + rows * size + cols, (rows < count) & (cols < size), other=0.0)
    tl.store(TOTAL + cols, tl.sum(total, 0), cols < size)


def add_shares(
    shares: Tensor | None, others: Tensor | None, dtype: torch.dtype = torch.float32
) -> tuple[Any, Any]:
    """Contiguous float32 tensors, each summed along its first dimension, in one launch. None stays None."""
    if shares is None:
        return None, None if others is None else add_shares(others, None, dtype)[0]
    rows, cols, warps = TILE
    count, *shape = shares.shape
    total = shares.new_empty(shape, dtype=dtype)
    size = total.numel()
    other, other_count, other_size = None, 0, 0
    if others is not None:
        other_count, *shape = others.shape
        other = others.new_empty(shape, dtype=dtype)
        other_size = other.numel()
    early = {"launch_pdl": True} if EARLY and card(total).arch == "sm90" else {}
    launch(add_shares_kernel, (ceil_div(size, cols) + ceil_div(other_size, cols),), total)(
        shares, total, count, size, others, other, other_count, other_size, rows, cols, bool(early),
        num_warps=warps, **early,
    )  # fmt: skip
    return total, other
