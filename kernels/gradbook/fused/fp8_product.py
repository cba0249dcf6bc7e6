"""The FP8 matmul for an H100, with the scales, the bias and an adapter's term in its epilogue.

cuBLAS, as PyTorch calls it, cannot add to a result, so an adapter would cost a pass of its own there.
A short sum stays in the tensor cores. A long one is moved to a carry now and then. The carry is in bfloat16,
since the registers have no room for a second tile of float32. Its error is about a tenth of FP8's own.
"""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.lora_kernels import read
from gradbook.fused.matrix import at
from gradbook.fused.tiled_product import _describe, dot_by_warps, is_tuned, pair_corner, pair_count
from gradbook.runtime.launch import card, launch, next_power_of_2
from gradbook_reference.fp8 import THIN_RANK, Scaled, Thin
from gradbook_reference.pieces import ceil_div

ROWS, TILE, DEPTH = 128, 128, 128  # a program multiplies a pair of tiles at once
# The tensor cores keep about 14 bits of a running sum, and drop the rest of each term. Moving the sum to
# float32 now and then is up to a fifth slower. Without that, this many terms of either sign lose 0.2%, and
# this many of one sign about as much as one rounding to E4M3 can. Longer sums would lose far more.
FAST_DEPTH = 4096
RUN = 1024  # so a longer sum leaves them after every so many terms


@triton.jit
def added(carry, y):
    """carry + y in bfloat16. It compiles to one conversion and one addition for each pair of values."""
    return (carry.to(tl.float32) + y.to(tl.bfloat16).to(tl.float32)).to(tl.bfloat16)


@triton.jit(do_not_specialize=["n_rows"])
def product_kernel(
    A, B, OUT, A_SCALES, B_SCALES, a_step, b_step, BIAS, LEFT, RIGHT, left_stride, right_strides, thin_scale,
    n_rows, width, depth, rank, ADD: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    if RUN is not None and (ADD or LEFT is not None):  # without a path around the loop, the registers suffice
        tl.assume(depth > 0)
    pairs = pair_count(n_rows, width, ROWS, TILE)
    # A flattened loop fetches the next pair's operands during the epilogue. But with a second wgmma or a
    # carry in it, ptxas makes every product wait for the last. The registers allow mma a rank of only 16.
    FLAT: tl.constexpr = RUN is None and RANK == 16
    NO_HOIST: tl.constexpr = LEFT is not None  # hoisted out of the loop, the adapter's addresses would spill
    for p in tl.range(tl.program_id(0), pairs, tl.num_programs(0), flatten=FLAT, disable_licm=NO_HOIST):
        m, n = pair_corner(p, n_rows, width, ROWS, TILE)
        y = tl.zeros((ROWS, 2 * TILE), tl.float32)
        carry = y.to(tl.bfloat16)
        for k in range(0, depth, DEPTH):
            y = tl.dot(A.load([m, k]), B.load([n, k]).T, y)  # (eq: sum)
            if RUN is not None:
                if k % RUN == RUN - DEPTH:
                    carry = added(carry, y)
                    y *= 0  # half the instructions of new zeros
        if RUN is not None:
            y = added(carry, y).to(tl.float32)
        rows = m + tl.arange(0, ROWS)[:, None]
        cols = n + tl.arange(0, 2 * TILE)[None, :]
        y *= tl.load(A_SCALES + rows * a_step, rows < n_rows, other=0.0)  # (eq: unscale)
        y *= tl.load(B_SCALES + cols * b_step, cols < width, other=0.0)  # (eq: unscale)
        if BIAS is not None:
            y += tl.load(BIAS + cols, cols < width, other=0.0).to(tl.float32)
        if LEFT is not None:
            ranks = tl.arange(0, RANK)
            left = read(LEFT, rows.to(tl.int64), ranks[None, :], n_rows, rank, left_stride).to(tl.float32)
            mask = (cols < width) & (ranks[:, None] < rank)
            right = tl.load(at(RIGHT, cols.to(tl.int64), ranks[:, None], right_strides), mask, other=0.0)
            left, right = (thin_scale * left).to(OUT.dtype), right.to(OUT.dtype)
            if FLAT:  # without the `where`, each warp would fetch and round all of a float32 `right`
                y = dot_by_warps(left, tl.where(cols < width, right, 0.0), y)
            elif RUN is None:
                y = tl.dot(left, right, y)
            else:  # the line above would make the loop's products wait for each other
                y = added(y.to(tl.bfloat16), tl.dot(left, right)).to(tl.float32)
        tiles = tl.split(tl.permute(tl.reshape(y, (ROWS, 2, TILE)), (0, 2, 1)))
        for i in tl.static_range(2):
            tile = tiles[i]
            if ADD:
                tile += OUT.load([m, n + i * TILE]).to(tl.float32)
            OUT.store([m, n + i * TILE], tile.to(OUT.dtype))


def fits(out: Tensor, thin: Thin | None) -> bool:
    """Whether the kernel is as fast as cuBLAS on that card, and can write that result."""
    is_aligned = out.stride(1) == 1 and out.stride(0) % 8 == 0 and int(out.storage_offset()) % 8 == 0
    return is_tuned(out) and is_aligned and (thin is None or 0 < thin.left.shape[1] <= THIN_RANK)


def fills_the_card(out: Tensor) -> bool:
    """Whether few SMs would idle while the last tiles are made. cuBLAS has tiles of half the size."""
    processors = card(out).processors
    turns, rest = divmod(ceil_div(out.shape[0], ROWS) * ceil_div(out.shape[1], 2 * TILE), processors)
    return turns >= 8 or rest == 0 or 2 * rest > processors


def product(a: Scaled, b: Scaled, out: Tensor, bias: Tensor | None, thin: Thin | None, add: bool) -> None:
    n_rows, width = out.shape
    programs = min(ceil_div(n_rows, ROWS) * ceil_div(width, 2 * TILE), card(out).processors)
    left, right, scale = thin or (None, None, 1.0)
    depth = a.values.shape[1]
    rank = 0 if left is None else left.shape[1]
    launch(product_kernel, (programs,), out)(
        _describe(a.values, ROWS, DEPTH), _describe(b.values, 2 * TILE, DEPTH), _describe(out, ROWS, TILE),
        a.scales, b.scales, int(len(a.scales) > 1), int(len(b.scales) > 1),
        None if bias is None else bias.contiguous(), left, right,
        None if left is None else left.stride(0), None if right is None else right.stride(), scale,
        n_rows, width, depth, rank, add, max(next_power_of_2(rank), 16), ROWS, TILE, DEPTH,
        RUN if depth > FAST_DEPTH else None, num_warps=8, num_stages=3,
    )  # fmt: skip
