"""Sequences packed into one row. Sequence i holds the tokens from cu_seqlens[i] to cu_seqlens[i + 1].

The host never waits for `cu_seqlens`, so a CUDA graph can be replayed with other boundaries.
"""

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode


def is_valid(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Whether the boundaries run from 0 to `tokens`, and never fall."""
    return (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens) & (cu_seqlens.diff() >= 0).all()


def sequence_ids(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """[tokens]: the sequence that each token is in."""
    token = torch.arange(tokens, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens.contiguous(), token, right=True) - 1


def is_free_to_read(x: Tensor) -> bool:
    """Whether Python may branch on the values of x: they are on the CPU, and nothing records the ops."""
    return x.is_cpu and type(x) is Tensor and _get_current_dispatch_mode() is None
