"""A layer's wide matmul with its adapter's term inside: y = [s | x] · [scale · b | W]ᵀ + bias.

Beside cuBLAS, the term must be written to y first and read again. Here it is one more step of the sum, in
which the loads come from s and b. Nothing is joined in memory, and y is written and rounded once.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused import tiled_product
from gradbook.fused.tiled_product import _describe, is_tuned, pair_corner, pair_count
from gradbook.runtime.launch import Card, card, launch
from gradbook.runtime.matmul import is_aligned
from gradbook_reference.pieces import ceil_div

ROWS, COLS, DEPTH = 128, 256, 64  # of a step, as `tiled_product` sets it
LEAST_TURNS = 4  # tiles for each SM. A smaller matmul would wait for the host to make its descriptors
GAIN = 200  # the term's pass over y takes as long as this much more depth


@triton.jit(do_not_specialize=["n_rows"])
def product_kernel(
    X, W, Y, n_rows, width, depth, S, B, BIAS, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr
):
    for p in tl.range(
        tl.program_id(0), pair_count(n_rows, width, ROWS, TILE), tl.num_programs(0), flatten=True
    ):
        m, n = pair_corner(p, n_rows, width, ROWS, TILE)
        y = tl.zeros((ROWS, 2 * TILE), tl.float32)
        # With a second `tl.dot` outside this loop, every product would wait for the last.
        for step in range(-DEPTH, depth, DEPTH):
            if step < 0:
                LEFT, RIGHT = S, B
            else:
                LEFT, RIGHT = X, W
            k = tl.maximum(step, 0)
            y = tl.dot(LEFT.load([m, k]), RIGHT.load([n, k]).T, y)
        tiles = tl.split(tl.permute(tl.reshape(y, (ROWS, 2, TILE)), (0, 2, 1)))
        for i in tl.static_range(2):
            tile = tiles[i]
            if BIAS is not None:
                cols = n + i * TILE + tl.arange(0, TILE)[None, :]
                tile += tl.load(BIAS + cols, cols < width, other=0.0).to(tl.float32)
            Y.store([m, n + i * TILE], tile.to(Y.dtype))


@functools.lru_cache(maxsize=4096)
def _gains(gpu: Card, n_rows: int, depth: int, *shapes: torch.Size) -> bool:
    """Whether the SMs that idle during the last tiles cost less than the passes that are saved."""
    if not all(0 < rank <= DEPTH and rank % 8 == 0 for _, rank in shapes):
        return False
    turns = sum(
        ceil_div(ceil_div(n_rows, ROWS) * ceil_div(width, COLS), gpu.processors) for width, _ in shapes
    )
    room = turns * gpu.processors * ROWS * COLS
    outputs = n_rows * sum(width for width, _ in shapes)
    return turns >= LEAST_TURNS * len(shapes) and room * depth <= outputs * (depth + GAIN)


def serves(x: Tensor, s: Tensor, bs: Sequence[Tensor], others: Sequence[Tensor | None]) -> bool:
    """Whether `product` can take each of these layers of x, and is faster. `others` are their Ws and ys."""
    if not (x.dtype == s.dtype == torch.bfloat16 and is_tuned(x)):  # in float16, scale · b could underflow
        return False
    if not _gains(card(x), *x.shape, *map(Tensor.size, bs)):
        return False
    return all(matrix is None or is_aligned(matrix) for matrix in (x, s, *others))


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, s: Tensor, b: Tensor, scale: float, y: Tensor
) -> None:
    """Fill y. `s` has only this adapter's columns."""
    b = torch.mul(b, scale, out=x.new_empty(b.shape))
    grid, operands, settings = tiled_product.arguments(x, weight, y)
    launch(product_kernel, grid, x)(
        *operands, _describe(s, ROWS, DEPTH), _describe(b, COLS, DEPTH),
        None if bias is None else bias.contiguous(), **settings,
    )  # fmt: skip
