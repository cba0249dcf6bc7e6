"""The one rule for precision: compute in float32 (float64 for float64) and round once, at the end."""

import torch
from torch import Tensor


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values stored as `dtype` are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(x: Tensor) -> Tensor:
    """`x` in its compute dtype. This is `x` itself if it has that dtype already: never write to it."""
    return x.to(compute_dtype(x.dtype))


def round_like(value: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`value`, rounded into a new tensor laid out as `like` is. It has `dtype`, or else that of `like`."""
    return torch.empty_like(like, dtype=dtype).copy_(value)
