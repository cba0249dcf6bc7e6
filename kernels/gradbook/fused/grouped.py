"""Grouped matmuls in Triton. The twin of `gradbook_reference.grouped`.

Rows are gathered as they are loaded. A 4-bit stack is dequantised a few experts at a time.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from gradbook.fused.four_bit import dequantise_stack
from gradbook.fused.grouped_kernels import (
    clear_unused_kernel,
    product_kernel,
    transpose_kernel,
    weight_gradient_kernel,
)
from gradbook.fused.routing import sum_rows
from gradbook.fused.tiled_product import _NoMemory
from gradbook.runtime.launch import INTERPRETER, Card, card, launch, next_power_of_2
from gradbook_reference.four_bit import FourBitStack
from gradbook_reference.grouped import NO_EXTRAS, Extras, Rows
from gradbook_reference.pieces import ceil_div, has_values, spans
from gradbook_reference.routing import TILE, Routes

DEQUANTISED_BYTES = 2**28  # the most that exist at a time, unless one expert is larger
LOW_RANK = 16  # the most that is one step of the tensor cores
THIN = 64  # the widest matrix that counts as an adapter's
_DTYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


class Tiling(NamedTuple):
    """A program's tile of the result, how much of the sum it takes in a step, and how it is run."""

    rows: int
    cols: int
    depth: int
    threads: int
    stages: int
    persistent: bool = False  # one program for each SM, which loads for its next job while it ends this one


def product_tiling(gpu: Card, itemsize: int, width: int, rank: int) -> Tiling:
    narrow = max(next_power_of_2(width), 16)
    if gpu is INTERPRETER:
        return Tiling(TILE, min(narrow, 128), 64, 128, 1, rank <= LOW_RANK)
    if itemsize > 2 or gpu.arch == "sm75":
        return Tiling(32, min(narrow, 64), 16, 128, 2)
    if width <= THIN:
        return Tiling(64, narrow, 128, 128, 3 if gpu.arch.startswith("sm") else 2)
    if gpu.arch == "sm90":
        return Tiling(128, 256, 64, 256, 4, rank <= LOW_RANK)
    return Tiling(128, 128, 32, 256, 3 if gpu.arch.startswith("sm") else 2)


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
    out = x.values.new_empty(len(routes.slots), width if transposed else height, dtype=dtype)
    if out.numel() == 0:
        return out
    if extras.thin_weight is not None:
        extras = extras._replace(
            thin_weight=_readable(extras.thin_weight, operands, extras.thin_weight.shape[2])
        )
    if isinstance(weight, Tensor):
        _multiply(x, _readable(weight, operands, out.shape[1]), 0, routes, extras, transposed, scale, out)
        return out
    pieces = ceil_div(experts * height * width * operands.itemsize, DEQUANTISED_BYTES)
    most = max(DEQUANTISED_BYTES // max(height * width * operands.itemsize, 1), 1)
    for some in spans(experts, min(ceil_div(experts, max(pieces, 1)), most)):
        dense = dequantise_stack(weight.select(some), operands)
        _multiply(x, dense, some.start, routes, extras, transposed, scale, out)
        del dense  # so that the next experts reuse its memory
    return out


def _readable(stack: Tensor, dtype: torch.dtype, rank: int) -> Tensor:
    """The stack, or a copy in `dtype` if the kernel cannot load its tiles well.

    PEFT's B is scattered, since the expert is its fastest index. And tiles of a float32 adapter fit in shared
    memory only at a low rank.
    """
    fits = stack.dtype == dtype or (rank <= LOW_RANK and stack.element_size() <= 4)
    if stack.stride(1) == 1 or stack.stride(2) == 1:
        return stack if fits else stack.to(dtype)
    copy = stack.new_empty(stack.shape, dtype=dtype)
    if not _has_experts_last(stack):
        return copy.copy_(stack)
    _transpose(stack, copy, stack.numel() // len(stack), len(stack))
    return copy


def _has_experts_last(stack: Tensor) -> bool:
    return not stack.is_contiguous() and stack.permute(1, 2, 0).is_contiguous()


def _transpose(x: Tensor, out: Tensor, height: int, width: int) -> None:
    """Treats the memory of both as matrices. PyTorch's strided copy is slower."""
    launch(transpose_kernel, (ceil_div(height, 64) * ceil_div(width, 64),), x)(x, out, height, width, 64, 64)


def _multiply(
    x: Rows, weight: Tensor, first_expert: int, routes: Routes, extras: Extras, transposed: bool,
    scale: float | None, out: Tensor,
) -> None:  # fmt: skip
    """Write the rows of the experts that `weight` holds."""
    values, gpu = x.values, card(out)
    weight = weight.mT if transposed else weight
    experts, width, depth = weight.shape
    rank = 0 if extras.thin is None else extras.thin.shape[1]
    t = product_tiling(gpu, values.element_size(), width, rank)
    x_tiles = w_tiles = dense = None
    if gpu.arch in ("sm90", INTERPRETER.arch) and weight.dtype == values.dtype and width > THIN:
        x_tiles = None if x.tokens is not None else _described(values, t.rows, t.depth)
        if weight.stride(2) == 1:
            dense, w_tiles = "in", _described(weight, 1, t.cols, t.depth)
        else:
            dense, w_tiles = "out", _described(weight.mT, 1, t.depth, t.cols)
    persistent = t.persistent and w_tiles is not None  # flattened, plain loads of weights are not vectorised
    jobs = len(routes.tiles) * (TILE // t.rows) * ceil_div(width, t.cols)
    bias_scale = None if extras.bias is None else extras.bias_scale
    rank_step = min(max(next_power_of_2(rank), 16), t.depth, 32)
    launch(product_kernel, (min(jobs, gpu.processors) if persistent else jobs,), values)(
        x_tiles or _strided(values), x.tokens, w_tiles or _strided(weight), _strided(extras.thin),
        _strided(extras.thin_weight), _strided(extras.bias), bias_scale, out, routes.tiles,
        routes.first_tiles, first_expert, first_expert + experts, scale, width, depth, rank,
        x_tiles is not None, dense if w_tiles else None, depth % t.depth == 0, _DTYPES[values.dtype],
        TILE, t.rows, t.cols, t.depth, rank_step, ceil_div(rank, rank_step), persistent,
        num_warps=t.threads // gpu.warp, num_stages=t.stages,
    )  # fmt: skip


def weight_gradient(dy: Rows, x: Rows, routes: Routes, like: Tensor) -> Tensor:
    if len(routes.slots) > 0 and _library_serves(x.values, like):
        if like.is_contiguous():
            return _library_gradient(dy, x, routes)
        return _library_gradient(x, dy, routes).mT
    out = torch.empty_like(like)
    if _has_experts_last(out):  # a tile's stores would each fill a few bytes of a line
        dense = like.new_empty(like.shape)
        _launch_gradient(dy, x, routes, dense)
        _transpose(dense, out, len(out), out.numel() // len(out))
    else:
        _launch_gradient(dy, x, routes, out)
    return out


def _library_serves(x: Tensor, like: Tensor) -> bool:
    """Whether PyTorch's grouped matmul is the faster. On other cards or dtypes, it waits for the host."""
    experts, height, width = like.shape
    return (
        card(like).arch == "sm90"
        and x.dtype == like.dtype == torch.bfloat16 and (like.is_contiguous() or like.mT.is_contiguous())
        and experts < 1024 and min(height, width) > THIN and height % 8 == width % 8 == 0
    )  # fmt: skip


def _library_gradient(dy: Rows, x: Rows, routes: Routes) -> Tensor:
    out = torch._grouped_mm(_gathered(dy).T, _gathered(x), routes.starts[1:])
    # It may leave an empty run's result unwritten.
    launch(clear_unused_kernel, (len(out) * 8,), out)(out, routes.starts, out[0].numel(), 2048, 8)
    return out


def _gathered(x: Rows) -> Tensor:
    values = x.values.contiguous()
    if x.tokens is None:
        return values
    out = values.new_empty(len(x.tokens), values.shape[1])
    sum_rows(values, x.tokens[:, None], out)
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


def _described(x: Tensor, *tile: int) -> TensorDescriptor | None:
    """A descriptor of x, for Hopper's copy engine. None unless its rows are dense and on 16-byte bounds."""
    *outer, inner = x.stride()
    if x.element_size() != 2 or inner != 1 or x.numel() == 0 or any(s % 8 or s == 0 for s in outer):
        return None
    base = x if has_values(x) else _NoMemory(x)
    if base.data_ptr() % 16 != 0:
        return None
    return TensorDescriptor(base, list(x.shape), list(x.stride()), list(tile))
