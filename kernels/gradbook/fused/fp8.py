"""The twin of `gradbook_reference.fp8`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.fused import four_bit, fp8_four_bit, fp8_product
from gradbook.fused import fp8_kernels as kernels
from gradbook.fused.matrix import Matrix
from gradbook.runtime.launch import INTERPRETER, Tile, card, launch, next_power_of_2
from gradbook_reference import fp8 as reference
from gradbook_reference.four_bit import FourBit
from gradbook_reference.fp8 import ALIGNMENT, E4M3, Scaled, Shared, Thin
from gradbook_reference.pieces import ceil_div

HELD = 16384  # the widest row that a program holds
TRANSPOSED = Tile(128, 128, 4)


def serves(x: Tensor) -> bool:
    """From sm89 on. AMD's FP8 on the MI300 is another format."""
    arch = card(x).arch
    return arch == INTERPRETER.arch or (arch.startswith("sm") and int(arch[2:]) >= 89)


def matrix(x: Tensor) -> Matrix:
    return x, x.stride(1), x.stride(0)


def whole_rows(x: Tensor, n_cols: int, per_thread: int = 32) -> Tile:
    """A tile that holds whole rows: several, if they are narrow."""
    gpu = card(x)
    cols = max(next_power_of_2(n_cols), 16)
    rows = min(max((2**16 if gpu is INTERPRETER else 128 * per_thread) // cols, 1), 64)
    return Tile(rows, cols, min(max(rows * cols // per_thread, 128), 1024) // gpu.warp)


def tile_grid(shape: Sequence[int], rows: int, cols: int) -> tuple[int]:
    """A grid with a program for each tile of that matrix."""
    return (ceil_div(shape[0], rows) * ceil_div(shape[1], cols),)


def cast(parts: Sequence[Tensor], out: Scaled) -> None:
    n_rows, room = out.values.shape
    if len(parts) == 1 and room <= HELD:
        (x,) = parts
        rows, cols, warps = whole_rows(x, room)
        launch(kernels.cast_kernel, (ceil_div(n_rows, rows),), out.scales)(
            matrix(x), matrix(out.values), out.scales, n_rows, x.shape[1], room, rows, cols, num_warps=warps
        )
        return
    widths = tuple([part.shape[1] for part in parts])
    cols = min(max(next_power_of_2(min(widths)), 1024), HELD)  # few rows at a time, so the cache keeps them
    rows = 16 if card(out.scales) is INTERPRETER else 1
    launch(kernels.cast_parts_kernel, (ceil_div(n_rows, rows),), out.scales)(
        tuple(map(matrix, parts)), widths, matrix(out.values), out.scales, n_rows, rows, cols,
        num_warps=min(cols // 256, 32),
    )  # fmt: skip


def share_largest(scales: Tensor, copies: int) -> Shared:
    shared = Shared(scales.new_empty(1), scales.new_empty(copies))
    launch(kernels.share_largest_kernel, (1,), scales)(
        scales, *shared, len(scales), copies, 16384, num_warps=32
    )
    return shared


def share(scales: Tensor, others: Tensor) -> tuple[Shared, Shared]:
    first = Shared(torch.empty_like(scales), scales.new_empty(1))
    second = Shared(torch.empty_like(scales), scales.new_empty(1))
    programs = min(max(ceil_div(len(scales), 1024), 1), 32)
    launch(kernels.share_kernel, (programs,), scales)(
        scales, others, *first, *second, len(scales), 16384, 1024, num_warps=32
    )
    return first, second


def transpose(x: Tensor, factors: Tensor, out: Tensor) -> None:
    n_rows, n_cols = x.shape
    rows, cols, warps = TRANSPOSED
    launch(kernels.transpose_kernel, tile_grid(x.shape, rows, cols), factors)(
        matrix(x), factors, int(len(factors) > 1), matrix(out), n_rows, n_cols, out.shape[1], rows, cols,
        num_warps=warps,
    )  # fmt: skip


def cast_both_ways(x: Tensor, factors: Tensor, out: Tensor, transposed: Tensor) -> None:
    n_rows, n_cols = x.shape
    rows, cols, warps = TRANSPOSED
    launch(kernels.both_ways_kernel, tile_grid(x.shape, rows, cols), factors)(
        matrix(x), factors, matrix(out), matrix(transposed), n_rows, n_cols, transposed.shape[1],
        out.shape[1], rows, cols, num_warps=warps,
    )  # fmt: skip


def _unpacked(w: FourBit) -> tuple[tuple[Tensor | None, ...], int]:
    """The tensors that the kernels read, and the blocks in a group: 0 if there are no groups."""
    *nested, group = w.nested or (None, None, None, 0)
    return (w.packed, w.levels, w.scales, *nested), group


def _has_whole_blocks(w: FourBit) -> bool:
    return 16 <= w.block <= 128 and w.shape[1] % w.block == 0 and int(w.packed.storage_offset()) % 4 == 0


def cast_four_bit(w: FourBit, out: Scaled) -> None:
    n_rows, n_cols = w.shape
    if not _has_whole_blocks(w) or n_cols > HELD:
        return cast([four_bit.dequantise(w, torch.float32)], out)
    tensors, group = _unpacked(w)
    rows, cols, warps = whole_rows(out.scales, n_cols, per_thread=128)
    launch(fp8_four_bit.cast_four_bit_kernel, (ceil_div(n_rows, rows),), out.scales)(
        tensors, matrix(out.values), out.scales, n_rows, n_cols, group, w.block, rows, cols,
        num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip


def transpose_four_bit(w: FourBit, factors: Tensor, out: Tensor) -> None:
    n_rows, n_cols = w.shape
    if not _has_whole_blocks(w):
        return transpose(four_bit.dequantise(w, torch.float32), factors, out)
    tensors, group = _unpacked(w)
    rows, cols, warps = TRANSPOSED
    cols = max(cols, w.block)
    launch(fp8_four_bit.transpose_four_bit_kernel, tile_grid(w.shape, rows, cols), factors)(
        tensors, factors, int(len(factors) > 1), matrix(out), n_rows, n_cols, out.shape[1], group, w.block,
        rows, cols, num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip


def product(
    a: Scaled, b: Scaled, out: Tensor, bias: Tensor | None = None, thin: Thin | None = None,
    add: bool = False, may_be_fast: bool = False,
) -> None:  # fmt: skip
    is_possible = a.values.numel() > 0 and b.values.numel() > 0 and out.dtype != torch.float64
    is_fast = may_be_fast and a.values.shape[1] <= fp8_product.FAST_DEPTH
    is_gradient = len(a.scales) == len(b.scales) == 1
    is_aligned = out.shape[1] % ALIGNMENT == 0 and out.is_contiguous()
    is_e4m3 = a.values.dtype == E4M3
    has_dtype = (is_e4m3 and out.dtype == torch.bfloat16) or (is_gradient and bias is None)
    cublas_serves = out.is_cuda and is_aligned and has_dtype
    kernel_serves = is_possible and may_be_fast and fp8_product.fits(out, thin)
    if kernel_serves and cublas_serves:  # it gains by its epilogue, or by its carry
        kernel_serves = (thin is not None or add) if is_fast else fp8_product.fills_the_card(out)
    if kernel_serves:
        fp8_product.product(a, b, out, bias, thin, add)
    elif not (is_possible and out.is_cuda):
        reference.product(a, b, out, bias, thin, add)
    elif cublas_serves:
        _by_cublas(a, b, out, bias, thin, add, is_fast)
    else:
        reference.finish(_bare_sums(a, b), a, b, out, bias, thin, add)


def _by_cublas(
    a: Scaled, b: Scaled, out: Tensor, bias: Tensor | None, thin: Thin | None, add: bool, is_fast: bool
) -> None:
    a_scales, b_scales = a.scales, b.scales
    if len(a_scales) > 1 or len(b_scales) > 1:
        a_scales = a_scales.expand(out.shape[0]).contiguous()[:, None]
        b_scales = b_scales.expand(out.shape[1]).contiguous()[None]
    result = torch._scaled_mm(
        a.values,
        b.values.T,
        _aligned(a_scales),
        _aligned(b_scales),
        None if bias is None else _aligned(bias),
        out_dtype=out.dtype,
        use_fast_accum=is_fast,
        out=torch.empty_like(out) if add else out,
    )
    if add:
        out += result
    if thin is not None:
        out.addmm_(thin.left.to(out.dtype), thin.right.to(out.dtype).T, alpha=thin.scale)


def _aligned(x: Tensor) -> Tensor:
    """cuBLAS reads a vector 16 bytes at a time."""
    is_aligned = x.is_contiguous() and x.storage_offset() * x.itemsize % 16 == 0
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _bare_sums(a: Scaled, b: Scaled) -> Tensor:
    """The product of the values alone in float32, for a result whose dtype or width cuBLAS will not write."""
    width = len(b.values)
    rows = b.values
    if width % ALIGNMENT != 0:
        rows = F.pad(rows.view(torch.uint8), (0, 0, 0, -width % ALIGNMENT)).view(rows.dtype)
    one = a.scales.new_ones(1)
    return torch._scaled_mm(a.values, rows.T, one, one, out_dtype=torch.float32)[:, :width]
