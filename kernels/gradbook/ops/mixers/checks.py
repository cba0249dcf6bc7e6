"""Checks of `cu_seqlens`, which every token mixer takes."""

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.ops.core.checks import check_tensor
from gradbook_reference.pieces import has_values


def check_cu_seqlens(op: str, cu_seqlens: Tensor | None, name: str, x: Tensor) -> Tensor | None:
    """`cu_seqlens` can divide the one row of x, which is [batch, seq, ...]. Returns it contiguous."""
    if cu_seqlens is None:
        return None
    check_tensor(op, "cu_seqlens", cu_seqlens, x)
    if cu_seqlens.dtype != torch.int32:
        raise TypeError(f"{op}: cu_seqlens has dtype {cu_seqlens.dtype}, but must be int32")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(
            f"{op}: cu_seqlens has shape {tuple(cu_seqlens.shape)}, but must have shape [sequences + 1]"
        )
    if x.shape[0] != 1:
        raise ValueError(
            f"{op}: {name} has a batch of {x.shape[0]}, but with cu_seqlens the batch must be 1: "
            "pack the sequences into one row"
        )
    return cu_seqlens.contiguous()


def check_boundaries(op: str, fused: bool, cu_seqlens: Tensor | None, tokens: int) -> None:
    """The values of `cu_seqlens` rise from 0 to `tokens`. On a GPU the check is a device-side assert.

    Call this in an `Op`'s forward, where the compiler does not look.
    """
    if cu_seqlens is None:
        return
    needs = f"start at 0, never fall, and end at the number of tokens, {tokens}"
    valid = implementation(fused).sequences.is_valid(cu_seqlens, tokens)
    if valid.is_cuda:
        torch._assert_async(valid, f"gradbook: {op}: cu_seqlens must {needs}")
    elif has_values(valid) and not valid.tolist():  # a recording of the ops would refuse `item`
        raise ValueError(f"{op}: cu_seqlens is {cu_seqlens}, but must {needs}")
