"""A norm on each head of q or k, put off so that the rotation's kernel can compute it."""

from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core.deferred import Deferred
from gradbook.hf.core.hub import has_foreign_forward
from gradbook.hf.core.subclass import is_ours, override_of
from gradbook.hf.layers.norm import FusedNorm
from gradbook.plain import has_hooks


class DeferredNorm(Deferred):
    """`norm(x)`. It may be transposed: a norm does not mind the order of its leading dimensions.

    Args:
        source: For a transpose, what it is a view of, and the two dimensions.
    """

    switch = "norm"

    def __init__(self, norm: Any, x: Tensor, source: tuple["DeferredNorm", int, int] | None = None) -> None:
        self.norm = norm
        self.x = x
        self.source = source
        self.had_grad = torch.is_grad_enabled()
        self.version = x._version
        self.value: Tensor | None = None

    def is_pending(self) -> bool:
        """Whether the norm has yet to run, and would run now as it would have when it was called."""
        same = self.had_grad == torch.is_grad_enabled() and self.version == self.x._version
        return same and self.value is None and (self.source is None or self.source[0].is_pending())

    def compute(self) -> Tensor:
        if self.source is not None:
            return self.source[0].tensor().transpose(*self.source[1:])
        if self.x._version != self.version:
            raise RuntimeError(
                "gradbook.hf.patch: an attention layer changed a norm's input in place, after the patch had "
                "put that norm off; patch it with norm=False or rope=False"
            )
        return override_of(self.norm).run(self.norm, self.x)

    def transpose(self, dim0: int, dim1: int) -> "DeferredNorm | Tensor":
        if self.is_pending() and 0 <= min(dim0, dim1) <= max(dim0, dim1) < self.x.ndim - 1:
            return type(self)(self.norm, self.x.transpose(dim0, dim1), (self, dim0, dim1))
        return self.tensor().transpose(dim0, dim1)


def fused_norm(child: nn.Module | None) -> FusedNorm | None:
    """The override that a call of `child` would reach, if the rotation can take it in and nothing else runs.

    `rms_norm_rope` computes RMSNorm alone. So this asks for that very class: a subclass may be another norm.
    """
    if child is None:
        return None
    override = override_of(child)
    if type(override) is not FusedNorm or has_hooks(child) or has_foreign_forward(child):
        return None
    return override if override.weighted and is_ours(type(child).forward) else None
