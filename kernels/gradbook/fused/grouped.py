"""Grouped matmuls in Triton. The twin of `gradbook_reference.grouped`.

Rows are gathered as they are loaded. A 4-bit stack is dequantised a few experts at a time.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from gradbook.fused.four_bit import dequantise_used
from gradbook.fused.grouped_kernels import (
    clear_unused_kernel,
    product_kernel,
    transpose_kernel,
    weight_gradient_kernel,
)
from gradbook.fused.routing import spread
from gradbook.fused.tiled_product import _NoMemory
from gradbook.runtime.launch import INTERPRETER, Card, card, dot_precision, launch, next_power_of_2
from gradbook_reference.four_bit import FourBitStack
from gradbook_reference.grouped import NO_EXTRAS, Extras, Rows
from gradbook_reference.pieces import ceil_div, has_values, spans
from gradbook_reference.routing import TILE, Routes

DEQUANTISED_BYTES = 2**28  # the most that exist at a time, unless one expert is larger
LOW_RANK = 16  # the most that is one step of the tensor cores
LONG_RUN = 256  # an expert's rows, on average, from which the tensor cores are the limit, not the weights
THIN = 64  # the widest matrix that counts as an adapter's
_DTYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
Sizes = tuple[int, ...]


class Tiling(NamedTuple):
    """A program's tile of the result, how much of the sum it takes in a step, and how it is run."""

    rows: int
    cols: int
    depth: int
    threads: int
    stages: int
    persistent: bool = False  # one program for each SM, which loads for its next job while it ends this one


@functools.cache
def product_tiling(gpu: Card, dtype: torch.dtype, width: int, rank: int) -> Tiling:
    narrow = max(next_power_of_2(width), 16)
    if gpu is INTERPRETER:
        return Tiling(TILE, min(narrow, 128), 64, 128, 1, rank <= LOW_RANK)
    if dot_precision(gpu, dtype) == "tf32x3":
        return Tiling(64, min(narrow, 64), 32, 128, 3)
    if dtype.itemsize > 2 or gpu.arch == "sm75":
        return Tiling(32, min(narrow, 64), 16, 128, 2)
    if width <= THIN:
        return Tiling(64, narrow, 128, 128, 3 if gpu.arch.startswith("sm") else 2)
    if gpu.arch == "sm90":
        return Tiling(128, 256, 64, 256, 4, rank <= LOW_RANK)
    return Tiling(128, 128, 32, 256, 3 if gpu.arch.startswith("sm") else 2)


@functools.cache
def gradient_tiling(gpu: Card, itemsize: int, width: int) -> Tiling:
    narrow = max(next_power_of_2(width), 16)
    if gpu is INTERPRETER:
        return Tiling(128, min(narrow, 128), 64, 128, 1)
    if itemsize > 2 or gpu.arch == "sm75":
        return Tiling(32, min(narrow, 64), 16, 128, 2)
    if width <= THIN:
        return Tiling(128, narrow, 64, 128, 4 if gpu.arch.startswith("sm") else 2)
    if gpu.arch == "sm90":
        return Tiling(128, 128, 64, 128, 3)
    return Tiling(128, 128, 32, 256, 3 if gpu.arch.startswith("sm") else 2)


def product(
    x: Rows, weight: Tensor | FourBitStack, routes: Routes, extras: Extras = NO_EXTRAS,
    transposed: bool = False, scale: float | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    operands, (experts, height, width) = x.values.dtype, weight.shape
    n_rows, n_cols = routes.slots.numel(), width if transposed else height
    out = x.values.new_empty(n_rows, n_cols, dtype=dtype)
    if n_rows * n_cols == 0:
        return out
    thin, b, bias, bias_scale = extras
    if b is not None:
        extras = Extras(thin, _readable(b, operands, b.shape[2]), bias, bias_scale)
    if isinstance(weight, Tensor):
        _multiply(x, _readable(weight, operands, n_cols), 0, routes, extras, transposed, scale, out)
        return out
    most = max(DEQUANTISED_BYTES // max(height * width * operands.itemsize, 1), 1)
    for some in spans(experts, ceil_div(experts, ceil_div(experts, most))):
        dense = dequantise_used(weight.select(some), operands, routes.starts, some.start)
        _multiply(x, dense, some.start, routes, extras, transposed, scale, out)
        del dense  # so that the next experts reuse its memory
    return out


def _readable(stack: Tensor, dtype: torch.dtype, rank: int) -> Tensor:
    """The stack, or a copy in `dtype` if the kernel cannot load its tiles well.

    PEFT's B is scattered, since the expert is its fastest index. And tiles of a float32 adapter fit in shared
    memory only at a low rank.
    """
    if 1 in stack.stride()[1:]:
        fits = stack.dtype is dtype or (rank <= LOW_RANK and stack.element_size() <= 4)
        return stack if fits else stack.to(dtype)
    experts, height, width = stack.shape
    copy = stack.new_empty(experts, height, width, dtype=dtype)
    if not _has_experts_last(stack):
        return copy.copy_(stack)
    _transpose(stack, copy, height * width, experts)
    return copy


def _has_experts_last(stack: Tensor) -> bool:
    """Whether its memory is a contiguous [out, in, experts]."""
    (experts, _, width), (across, down, along) = stack.shape, stack.stride()
    return experts > 1 and across == 1 and down == width * experts and (along == experts or width == 1)


def _transpose(x: Tensor, out: Tensor, height: int, width: int) -> None:
    """Treats the memory of both as matrices. PyTorch's strided copy is slower."""
    launch(transpose_kernel, (ceil_div(height, 64) * ceil_div(width, 64),), x)(x, out, height, width, 64, 64)


def _multiply(
    x: Rows, weight: Tensor, first_expert: int, routes: Routes, extras: Extras, transposed: bool,
    scale: float | None, out: Tensor,
) -> None:  # fmt: skip
    """Write the rows of the experts that `weight` holds."""
    (values, tokens), (thin, b, bias, bias_scale), gpu = x, extras, card(out)
    (experts, width, depth), (between, across, along) = weight.shape, weight.stride()
    if transposed:
        width, depth, across, along = depth, width, along, across
    rank = 0 if thin is None else thin.shape[1]
    t = product_tiling(gpu, values.dtype, width, rank)
    dense = "in" if along == 1 else "out"

    def weight_tiles(cols: int) -> TensorDescriptor | None:
        if dense == "in":
            return _described(weight, (experts, width, depth), (between, across, 1), 1, cols, t.depth)
        return _described(weight, (experts, depth, width), (between, along, across), 1, t.depth, cols)

    x_tiles = w_tiles = None
    if width > THIN and gpu.arch in ("sm90", INTERPRETER.arch) and weight.dtype is values.dtype:
        w_tiles = weight_tiles(t.cols)
        if tokens is None:
            strides = values.stride(0), *values.stride()
            x_tiles = _described(values, (values.shape[0], t.rows, depth), strides, 1, t.rows, t.depth)
    persistent = t.persistent and w_tiles is not None  # flattened, plain loads of weights are not vectorised
    # A job that is a quarter wider wastes no columns of some widths, such as 2,880.
    fits_better = width % (t.cols * 5 // 4) == 0 and width % t.cols != 0
    has_long_runs = out.shape[0] >= LONG_RUN * (routes.starts.numel() - 1)
    more = t.cols // 4 if fits_better and has_long_runs and persistent and x_tiles else 0
    flatten = persistent and not more  # with two sums in a flattened loop, ptxas waits after each product
    jobs = routes.tiles.shape[0] * (TILE // t.rows) * ceil_div(width, t.cols + more)
    rank_step = 16 if rank <= LOW_RANK else min(t.depth, 32)
    launch(product_kernel, (min(jobs, gpu.processors) if persistent else jobs,), values)(
        x_tiles or (values, *values.stride()), tokens, w_tiles or (weight, between, across, along),
        weight_tiles(more) if more else None, _strided(thin), _strided(b), _strided(bias),
        None if bias is None else bias_scale, out, routes.tiles, routes.first_tiles, first_expert,
        first_expert + experts, scale, width, depth, rank, x_tiles is not None, dense if w_tiles else None,
        depth % t.depth == 0, _DTYPES[values.dtype], dot_precision(gpu, values.dtype), TILE, t.rows, t.cols,
        more, t.depth, rank_step, ceil_div(rank, rank_step), flatten,
        num_warps=t.threads // gpu.warp, num_stages=t.stages,
    )  # fmt: skip


def weight_gradient(dy: Rows, x: Rows, routes: Routes, like: Tensor) -> Tensor:
    experts, height, width = like.shape
    if min(height, width) > THIN and routes.slots.numel() > 0 and _library_serves(x.values, like):
        if like.is_contiguous():
            return _library_gradient(dy, x, routes)
        return _library_gradient(x, dy, routes).mT
    out = torch.empty_like(like)
    if _has_experts_last(out):  # a tile's stores would each fill a few bytes of a line
        dense = like.new_empty(experts, height, width)
        _launch_gradient(dy, x, routes, dense)
        _transpose(dense, out, experts, height * width)
    else:
        _launch_gradient(dy, x, routes, out)
    return out


def _library_serves(x: Tensor, like: Tensor) -> bool:
    """Whether PyTorch's grouped matmul is the faster. On other cards or dtypes, it waits for the host."""
    experts, height, width = like.shape
    return (
        card(like).arch == "sm90"
        and x.dtype == like.dtype == torch.bfloat16 and (like.is_contiguous() or like.mT.is_contiguous())
        and experts < 1024 and height % 8 == width % 8 == 0
    )  # fmt: skip


def _library_gradient(dy: Rows, x: Rows, routes: Routes) -> Tensor:
    left, right = (r.values.contiguous() if r.tokens is None else spread(r.values, routes) for r in (dy, x))
    out = torch._grouped_mm(left.T, right, routes.starts[1:])
    # It may leave an empty run's result unwritten.
    launch(clear_unused_kernel, (len(out) * 8,), out)(out, routes.starts, out[0].numel(), 2048, 8)
    return out


def _launch_gradient(dy: Rows, x: Rows, routes: Routes, out: Tensor) -> None:
    if out.shape[1] <= THIN < out.shape[2]:  # the tensor cores want the long side first
        dy, x, out = x, dy, out.mT
    (experts, height, width), gpu = out.shape, card(out)
    t = gradient_tiling(gpu, x.values.element_size(), width)
    launch(weight_gradient_kernel, (experts * ceil_div(height, t.rows) * ceil_div(width, t.cols),), out)(
        _strided(dy.values), dy.tokens, _strided(x.values), x.tokens, _strided(out), routes.starts,
        height, width, t.rows, t.cols, t.depth, num_warps=t.threads // gpu.warp, num_stages=t.stages,
    )  # fmt: skip


def _strided(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (x, *x.stride())


def _described(x: Tensor, shape: Sizes, strides: Sizes, *tile: int) -> TensorDescriptor | None:
    """x's memory, for Hopper's copy engine. None unless its rows are dense and on 16-byte bounds."""
    *outer, inner = strides
    if x.element_size() != 2 or inner != 1 or 0 in shape or 0 in outer or math.gcd(*outer) % 8 != 0:
        return None
    base = x if has_values(x) else _NoMemory(x)
    if base.data_ptr() % 16 != 0:
        return None
    return TensorDescriptor(base, list(shape), list(strides), list(tile))
