"""An RMSNorm that also casts its output to FP8, for the matmul that follows it."""

import torch
from torch import Tensor

from gradbook_reference import fp8, rms_norm
from gradbook_reference.fp8 import Scaled
from gradbook_reference.pieces import as_rows

WIDEST = 8192  # the twin holds a whole row, in any dtype


def forward(
    x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, round_before_weight: bool,
    out_dtype: torch.dtype | None, cast: Scaled,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """y and rstd, as from `rms_norm.forward`, for a contiguous x. `cast` is filled from y."""
    y, rstd, _ = rms_norm.forward(x, weight, eps, weight_offset, round_before_weight, None, out_dtype)
    fp8.cast([as_rows(y)], cast)
    return y, rstd
