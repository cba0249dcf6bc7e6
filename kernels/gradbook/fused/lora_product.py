"""A layer's wide matmul with its adapter's term in the epilogue: y = x · Wᵀ + scale · s · bᵀ + bias.

Beside cuBLAS, the term must be written to y first and read again. Here y is written and rounded once.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused import tiled_product
from gradbook.fused.lora_kernels import read
from gradbook.fused.matrix import block
from gradbook.fused.tiled_product import dot_by_warps, is_tuned, pair_corner, pair_count
from gradbook.runtime.launch import Card, card, launch, next_power_of_2
from gradbook.runtime.matmul import is_aligned
from gradbook_reference.pieces import ceil_div

ROWS, COLS = 128, 256  # of a pair of tiles
MAX_RANK = 32  # or registers spill
LEAST_TURNS = 4  # pairs for each SM. A smaller matmul saves the GPU less time than this launch costs the host
GAIN = 200  # the term's own pass over y takes as long as this much more depth


@triton.jit(do_not_specialize=["n_rows"])
def product_kernel(
    X, W, Y, n_rows, width, depth, S, B, BIAS, s_stride, rank, scale,
    RANK: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    pairs = pair_count(n_rows, width, ROWS, TILE)
    for p in tl.range(tl.program_id(0), pairs, tl.num_programs(0), flatten=True):
        m, n = pair_corner(p, n_rows, width, ROWS, TILE)
        y = tl.zeros((ROWS, 2 * TILE), tl.float32)
        for k in range(0, depth, DEPTH):
            y = tl.dot(X.load([m, k]), W.load([n, k]).T, y)
        tiles = tl.split(tl.permute(tl.reshape(y, (ROWS, 2, TILE)), (0, 2, 1)))
        rows, ranks = block(m // ROWS, ROWS)[:, None], tl.arange(0, RANK)
        s = (scale * read(S, rows, ranks[None, :], n_rows, rank, s_stride).to(tl.float32)).to(Y.dtype)
        for i in tl.static_range(2):
            cols = n + i * TILE + tl.arange(0, TILE)[None, :]
            b = read(B, cols, ranks[:, None], width, rank, rank).to(Y.dtype)
            # Without the `where`, each warp would fetch and round all of a float32 b.
            tile = dot_by_warps(s, tl.where(cols < width, b, 0.0), tiles[i])
            if BIAS is not None:
                tile += tl.load(BIAS + cols, cols < width, other=0.0).to(tl.float32)
            Y.store([m, n + i * TILE], tile.to(Y.dtype))


@functools.lru_cache(maxsize=4096)
def _gains(gpu: Card, n_rows: int, depth: int, *shapes: torch.Size) -> bool:
    """Whether bs of those shapes fit, and the passes saved outweigh the SMs that idle in the last turns."""
    if not all(width > 0 and width % 8 == 0 and 0 < rank <= MAX_RANK for width, rank in shapes):
        return False
    turn = gpu.processors * ROWS * COLS
    outputs = n_rows * sum(width for width, _ in shapes)
    pairs = [ceil_div(n_rows, ROWS) * ceil_div(width, COLS) for width, _ in shapes]
    room = turn * sum(ceil_div(n, gpu.processors) for n in pairs)
    return outputs >= LEAST_TURNS * turn * len(shapes) and room * depth <= outputs * (depth + GAIN)


def serves(x: Tensor, matrices: Sequence[Tensor | None], bs: Sequence[Tensor]) -> bool:
    """Whether `product` can take the layers of x that have those bs, and is the faster way.

    Args:
        matrices: Their weights, and any y that is not contiguous.
    """
    if x.dtype != torch.bfloat16:  # in float16, scale · s could overflow
        return False
    if not (_gains(card(x), *x.shape, *map(Tensor.size, bs)) and is_tuned(x)):
        return False
    return all(matrix is None or is_aligned(matrix) for matrix in (x, *matrices))


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, s: Tensor, b: Tensor, scale: float, y: Tensor
) -> None:
    """Fill y. `s` is this adapter's columns of a contiguous stack."""
    rank = b.shape[1]
    grid, operands, settings = tiled_product.arguments(x, weight, y)
    settings["num_stages"] = 3  # the term needs shared memory too
    launch(product_kernel, grid, x)(
        *operands, s, b.contiguous(), None if bias is None else bias.contiguous(), s.stride(0), rank, scale,
        max(next_power_of_2(rank), 16), **settings,
    )  # fmt: skip
