"""The twin of `gradbook_reference.fp8`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.fused import four_bit, fp8_product
from gradbook.fused import fp8_kernels as kernels
from gradbook.fused.matrix import Matrix
from gradbook.runtime.launch import INTERPRETER, Tile, card, launch, next_power_of_2
from gradbook_reference import fp8 as reference
from gradbook_reference.four_bit import FourBit
from gradbook_reference.fp8 import ALIGNMENT, Scaled, Shared, Thin
from gradbook_reference.pieces import ceil_div

HELD = 16384  # the widest row that a program holds
TUNING = {
    "cublas": True,
    "per_thread": 16,
    "least": 2048,
    "parts": (1, 1024, 4),
    "transpose": (128, 128, 8),
    "four": (128, 128, 8),
}


def serves(x: Tensor) -> bool:
    """From sm89 on. AMD's FP8 on the MI300 is another format."""
    arch = card(x).arch
    return arch == INTERPRETER.arch or (arch.startswith("sm") and int(arch[2:]) >= 89)


def matrix(x: Tensor) -> Matrix:
    return x, x.stride(1), x.stride(0)


def whole_rows(x: Tensor, n_cols: int) -> Tile:
    """A tile that holds whole rows: several, if they are narrow."""
    gpu = card(x)
    cols = max(next_power_of_2(n_cols), 16)
    rows = max((2**16 if gpu is INTERPRETER else TUNING["least"]) // cols, 1)
    return Tile(min(rows, 64), cols, min(max(rows * cols // TUNING["per_thread"], 128), 1024) // gpu.warp)


def cast(parts: Sequence[Tensor], out: Scaled) -> None:
    n_rows, room = out.values.shape
    if len(parts) == 1 and room <= HELD:
        (x,) = parts
        rows, cols, warps = whole_rows(x, room)
        launch(kernels.cast_kernel, (ceil_div(n_rows, rows),), out.scales)(
            matrix(x), matrix(out.values), out.scales, n_rows, x.shape[1], room, rows, cols, num_warps=warps
        )
        return
    rows, cols, warps = TUNING["parts"]
    launch(kernels.cast_parts_kernel, (ceil_div(n_rows, rows),), out.scales)(
        tuple(map(matrix, parts)), tuple([part.shape[1] for part in parts]), matrix(out.values), out.scales,
        n_rows, rows, cols, num_warps=warps,
    )  # fmt: skip


def share(scales: Tensor, others: Tensor) -> tuple[Shared, Shared]:
    first = Shared(torch.empty_like(scales), scales.new_empty(1))
    second = Shared(torch.empty_like(scales), scales.new_empty(1))
    launch(kernels.share_kernel, (1,), scales)(
        scales, others, *first, *second, len(scales), 4096, num_warps=16
    )
    return first, second


def transpose(x: Tensor, factors: Tensor, out: Tensor) -> None:
    n_rows, n_cols = x.shape
    rows, cols, warps = TUNING["transpose"]
    launch(kernels.transpose_kernel, (ceil_div(n_rows, rows) * ceil_div(n_cols, cols),), factors)(
        matrix(x), factors, int(len(factors) > 1), matrix(out), n_rows, n_cols, out.shape[1], rows, cols,
        num_warps=warps,
    )  # fmt: skip


def _unpacked(w: FourBit) -> tuple[tuple[Tensor | None, ...], int]:
    """The tensors that `four_bit_tile` reads, and the blocks in a group, which is 0 if there are no groups."""
    *nested, group = w.nested or (None, None, None, 0)
    return (w.packed, w.levels, w.scales, *nested), group


def _has_whole_blocks(w: FourBit) -> bool:
    return 16 <= w.block <= 128 and w.shape[1] % w.block == 0


def cast_four_bit(w: FourBit, out: Scaled) -> None:
    n_rows, n_cols = w.shape
    if not _has_whole_blocks(w) or n_cols > HELD:
        return cast([four_bit.dequantise(w, torch.float32)], out)
    tensors, group = _unpacked(w)
    rows, cols, warps = whole_rows(out.scales, n_cols)
    launch(kernels.cast_four_bit_kernel, (ceil_div(n_rows, rows),), out.scales)(
        tensors, matrix(out.values), out.scales, n_rows, n_cols, group, w.block, rows, cols,
        num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip


def transpose_four_bit(w: FourBit, factors: Tensor, out: Tensor) -> None:
    n_rows, n_cols = w.shape
    if not _has_whole_blocks(w):
        return transpose(four_bit.dequantise(w, torch.float32), factors, out)
    tensors, group = _unpacked(w)
    rows, cols, warps = TUNING["four"]
    launch(kernels.transpose_four_bit_kernel, (ceil_div(n_rows, rows) * ceil_div(n_cols, cols),), factors)(
        tensors, factors, int(len(factors) > 1), matrix(out), n_rows, n_cols, out.shape[1], group, w.block,
        rows, cols, num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip


def product(
    a: Scaled, b: Scaled, out: Tensor, bias: Tensor | None = None, thin: Thin | None = None, add: bool = False
) -> None:
    if a.values.numel() == 0 or b.values.numel() == 0 or out.dtype == torch.float64:
        return reference.product(a, b, out, bias, thin, add)
    is_plain = thin is None and not add and bias is None
    is_gradient = len(a.scales) == len(b.scales) == 1
    if fp8_product.fits(out, thin) and not (is_plain and (is_gradient or TUNING["cublas"]) and out.is_cuda):
        return fp8_product.product(a, b, out, bias, thin, add)
    if not out.is_cuda:
        return reference.product(a, b, out, bias, thin, add)
    width = out.shape[1]
    if is_plain and width % ALIGNMENT == 0 and out.is_contiguous():
        if is_gradient:
            torch._scaled_mm(a.values, b.values.T, a.scales, b.scales, out_dtype=out.dtype, out=out)
            return
        if out.dtype == torch.bfloat16:
            a_scales = a.scales.expand(len(out)).contiguous()[:, None]
            b_scales = b.scales.expand(width).contiguous()[None]
            torch._scaled_mm(
                a.values, b.values.T, a_scales, b_scales, out_dtype=out.dtype, use_fast_accum=True, out=out
            )
            return
    rows = b.values
    if width % ALIGNMENT != 0:
        rows = F.pad(rows.view(torch.uint8), (0, 0, 0, -width % ALIGNMENT)).view(rows.dtype)
    one = a.scales.new_ones(1)
    sums = torch._scaled_mm(a.values, rows.T, one, one, out_dtype=torch.float32)
    reference.finish(sums[:, :width], a, b, out, bias, thin, add)
