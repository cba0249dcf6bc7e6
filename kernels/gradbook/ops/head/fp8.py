"""The head's dX = G · W and dW = Gᵀ · X in FP8. The logits, and so the loss, stay in 16 bits.

A row of G has one large entry, at the target, and a long tail of small probabilities. E4M3 would drop those
under 2e-6 of the target's, and a rare class would then get no gradient. So G is cast to E5M2, whose range is
16,000 times as wide, and the target's entry to a power of two, which rounds nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.head import loops
from gradbook.head.loops import Head, Needs, Objective, Piece
from gradbook.head.selection import Selection
from gradbook.ops.linear.fp8 import cast, casts
from gradbook_reference.fp8 import E4M3, E5M2, LARGEST, TINY, Scaled, padded
from gradbook_reference.linear_cross_entropy import Gradients
from gradbook_reference.planner import Plan
from gradbook_reference.statistics import Statistics

TARGET_VALUE = 2.0**15  # E5M2 reaches 1.75 times that


def serves(head: Head, needs: Needs, is_fast: bool, workspace_bytes: int | None, plan: Plan) -> bool:
    """Whether FP8 would gain, and keep to the caller's limits. dX alone would not repay the casts."""
    if not (needs.dx and needs.dw) or workspace_bytes is not None or plan.fp32_dw or head.hidden.numel() == 0:
        return False
    if not head.weight.is_cuda:
        return head.weight.is_cpu
    return (
        is_fast
        and head.weight.itemsize == 2
        and torch.cuda.get_device_capability(head.weight.device) == (9, 0)
    )


class _Multiplying:
    """An objective that also does the two matmuls of each chunk which it has finished."""

    def __init__(self, objective: Objective[Statistics, Any], head: Head, tokens: int, fused: bool) -> None:
        weight = head.weight
        self.objective = objective
        self.fused = fused
        self.code = casts(fused, weight)
        self.dx = head.hidden.new_empty(tokens, weight.shape[1])
        self.dw = weight.new_empty(weight.shape)
        self.is_started = False
        common = torch.linalg.vector_norm(weight, torch.inf).float().clamp(min=TINY)[None] * (1 / LARGEST)
        self.weight = Scaled(weight.new_empty((weight.shape[1], padded(len(weight))), dtype=E4M3), common)
        self.code.transpose(weight, common.reciprocal(), self.weight.values)
        self.one = torch.ones_like(common)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.objective, name)

    def start(self, piece: Piece, z: Tensor | None, live: Tensor | None) -> Statistics:
        self.piece = piece
        return self.objective.start(piece, z, live)

    def finish(self, z: Tensor, target: Tensor, stats: Statistics, terms: Any) -> Tensor | None:
        scale = self.objective.finish(z, target, stats, terms)
        if len(z) == 0:
            return scale
        if scale is None:
            largest = torch.linalg.vector_norm(z, torch.inf, 1).float()
        else:  # the fast path's other entries sum to `other_sum`, so no pass need look for the largest
            at_target = z.gather(1, target.clamp(min=0)[:, None])[:, 0]
            largest = torch.maximum(at_target.abs(), stats.other_sum / 1.5).float()
        scales = largest.clamp(min=TINY) / TARGET_VALUE
        self._multiply(z, scales.reciprocal(), scales if scale is None else scales * scale.float())
        return scale

    def _multiply(self, z: Tensor, factors: Tensor, scales: Tensor) -> None:
        """For G = diag(scales · factors) · z."""
        tokens, classes = z.shape
        g = z.new_empty((tokens, padded(classes)), dtype=E5M2)
        g_t = z.new_empty((classes, padded(tokens)), dtype=E5M2)
        self.code.cast_both_ways(z, factors, g, g_t)
        x = self.piece.head.hidden[:tokens]
        sums = scales.new_empty(x.shape)
        self.code.product(Scaled(g, self.one), self.weight, sums)
        scale_rows = implementation(self.fused).scaling.scale_rows
        assert self.piece.rows is not None
        scale_rows(sums, scales, self.dx[self.piece.rows][:tokens])
        del g, sums
        # dW sums over the tokens, so their scales go into x. Each feature then has a scale of its own.
        x_t = cast([scale_rows(x, scales, x.new_empty(x.shape)).T.contiguous()], self.fused)
        self.code.product(Scaled(g_t, self.one), x_t, self.dw, add=self.is_started, may_be_fast=True)
        self.is_started = True


def precompute(
    objective: Objective[Any, Any], head: Head, tokens: Selection,
    terms_of: Callable[[Any, slice | Tensor], Any], needs: Needs,
    *, chunk: int, row_stride: int, fused: bool,
) -> tuple[Any, Gradients]:  # fmt: skip
    """`loops.precompute`, for a call that needs both dX and dW."""
    both: Any = _Multiplying(objective, head, tokens.count, fused)
    stats, (_, _, db) = loops.precompute(
        both, head, tokens, terms_of, Needs(db=needs.db), chunk=chunk, row_stride=row_stride, fp32_dw=False
    )
    return stats, Gradients(tokens.spread(both.dx), both.dw if both.is_started else both.dw.zero_(), db)
