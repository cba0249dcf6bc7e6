"""x @ weightᵀ by tiles that stay in registers, for kernels that add an epilogue of their own.

A program multiplies a pair of tiles at once, the width at which the tensor cores run fastest. Its epilogue
takes them in turn: storing a tile at a time frees shared memory for a fourth stage of loads.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from gradbook.fused.elementary import upcast
from gradbook.runtime.launch import INTERPRETER, card
from gradbook_reference.linear_cross_entropy import TILE
from gradbook_reference.pieces import ceil_div, has_values

GROUP = tl.constexpr(16)  # rows of tiles that advance together, so that the cache keeps their operands


def is_tuned(x: Tensor) -> bool:
    """Whether this matmul is as fast as cuBLAS on x's card. The interpreter uses the H100's settings."""
    return x.element_size() == 2 and card(x).arch in ("sm90", INTERPRETER.arch)


def arguments(x: Tensor, weight: Tensor, out: Tensor | None) -> tuple[tuple[int], list[Any], dict[str, int]]:
    """The persistent grid; descriptors of x, weight and `out`, then the three sizes; and the settings."""
    gpu = card(x)
    if is_tuned(x) or gpu is INTERPRETER:
        rows, depth, threads, stages = 128, 64, 256, 4
    else:  # small enough for any card and dtype
        rows, depth, threads, stages = 16, 16, 256, 1
    grid = (min(ceil_div(len(x), rows) * ceil_div(len(weight), 2 * TILE), gpu.processors),)
    operands = [_describe(x, rows, depth), _describe(weight, 2 * TILE, depth), _describe(out, rows, TILE)]
    settings = {
        "ROWS": rows,
        "TILE": TILE,
        "DEPTH": depth,
        "num_warps": threads // gpu.warp,
        "num_stages": stages,
    }
    return grid, [*operands, len(x), *weight.shape], settings


def _describe(x: Tensor | None, rows: int, cols: int) -> TensorDescriptor | None:
    """A descriptor moves whole tiles, reads zeros beyond the matrix's edges and writes nothing there."""
    if x is None or len(x) == 0:  # no rows, so no launch
        return None
    # A single row may report any stride, so it is given an aligned one.
    row_stride = x.stride(0) if len(x) > 1 else ceil_div(x.shape[1], 16) * 16
    base = x if has_values(x) else _NoMemory(x)
    return TensorDescriptor(base, list(x.shape), [row_stride, 1], [rows, cols])


class _NoMemory:
    """Replaces a fake tensor, which has no address, in a descriptor."""

    def __init__(self, x: Tensor) -> None:
        self.dtype = x.dtype

    def data_ptr(self) -> int:
        return 0


@triton.jit
def pair_count(n_rows, width, ROWS: tl.constexpr, TILE: tl.constexpr):
    return tl.cdiv(n_rows, ROWS) * tl.cdiv(width, 2 * TILE)


@triton.jit
def pair_corner(p, n_rows, width, ROWS: tl.constexpr, TILE: tl.constexpr):
    """The first row and column of pair p. Pairs are numbered down a group of rows, then across."""
    in_group = GROUP * tl.cdiv(width, 2 * TILE)
    first = p // in_group * GROUP
    height = tl.minimum(tl.cdiv(n_rows, ROWS) - first, GROUP)
    return (first + p % in_group % height) * ROWS, p % in_group // height * (2 * TILE)


@triton.jit
def pair_of_logits(
    X, W, BIAS, m, n, width, hidden, ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr
):
    """Two tiles of z side by side from z[m, n] on, never rounded to 16 bits."""
    z = upcast(tl.zeros((ROWS, 2 * TILE), X.dtype))
    for k in range(0, hidden, DEPTH):
        z = tl.dot(X.load([m, k]), W.load([n, k]).T, z, "ieee", out_dtype=z.dtype)  # (eq: logits)
    left, right = tl.split(tl.permute(tl.reshape(z, (ROWS, 2, TILE)), (0, 2, 1)))
    if BIAS is not None:
        col = n + tl.arange(0, TILE)[None, :]
        left += upcast(tl.load(BIAS + col, col < width, 0))  # (eq: logits)
        right += upcast(tl.load(BIAS + TILE + col, TILE + col < width, 0))  # (eq: logits)
    return left, right


@triton.jit
def dot_by_warps(left, right, y):
    """y + left · right, as a batch with 16 rows for each warp. Triton gives a batch to mma, not to wgmma.

    A second wgmma inside a flattened loop would make the compiler wait after every step.
    """
    warps: tl.constexpr = y.shape[0] // 16
    lefts = tl.reshape(left, (warps, 16, left.shape[1]))
    rights = tl.broadcast_to(right[None], (warps, right.shape[0], right.shape[1]))
    return tl.reshape(tl.dot(lefts, rights, tl.reshape(y, (warps, 16, y.shape[1]))), y.shape)
