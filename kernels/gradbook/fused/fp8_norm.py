"""The twin of `gradbook_reference.fp8_norm`: the norm's kernel and then the cast's, in one program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused import rms_norm
from gradbook.fused.fp8 import matrix
from gradbook.fused.fp8_kernels import cast_kernel
from gradbook.fused.matrix import matrices
from gradbook.fused.rms_norm import forward_kernel
from gradbook.runtime.launch import card, launch
from gradbook_reference.fp8 import Scaled
from gradbook_reference.pieces import ceil_div
from gradbook_reference.precision import compute_dtype


@triton.jit(do_not_specialize=["n_rows"])
def norm_and_cast_kernel(
    X, Y, RSTD, W, VALUES, SCALES, n_rows, n_cols, room, eps, weight_offset,
    ROUND_BEFORE_WEIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    forward_kernel(
        X, None, None, Y, RSTD, W, n_rows, n_cols, eps, weight_offset, ROUND_BEFORE_WEIGHT, ROWS, COLS
    )
    tl.debug_barrier()  # the rows come back from the cache, perhaps to other threads
    cast_kernel(Y, VALUES, SCALES, n_rows, n_cols, room, ROWS, COLS)


def forward(
    x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, round_before_weight: bool,
    out_dtype: torch.dtype | None, cast: Scaled,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    *leading, n_cols = x.shape
    n_rows, room = cast.values.shape
    y = torch.empty_like(x, dtype=out_dtype)
    rstd = x.new_empty((*leading, 1), dtype=compute_dtype(x.dtype))
    rows, cols, warps = rms_norm.forward_tile(room, x.itemsize, card(x))
    launch(norm_and_cast_kernel, (ceil_div(n_rows, rows),), rstd)(
        *matrices(x, y, rstd), None if weight is None else weight.contiguous(), matrix(cast.values),
        cast.scales, n_rows, n_cols, room, eps, weight_offset, round_before_weight, rows, cols,
        num_warps=warps,
    )  # fmt: skip
    return y, rstd
