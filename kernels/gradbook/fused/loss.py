"""Each token's loss, and the terms of its gradient, in a launch each. The twin of `gradbook_reference.loss`.

The arithmetic is slight, so what counts is the host's time: the reference takes ten launches for either.
A call with an option that is not listed below goes to the reference.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.cross_entropy import IGNORED
from gradbook.fused.elementary import exp, log1p
from gradbook.fused.logsumexp import INF
from gradbook.fused.matrix import block
from gradbook.fused.tiling import LONE_TOKENS, alone
from gradbook.runtime.launch import launch
from gradbook_reference import loss as reference
from gradbook_reference.loss import EVERY_TOKEN
from gradbook_reference.pieces import ceil_div
from gradbook_reference.statistics import Statistics, Terms

# The options that `terms_kernel` and `value_kernel` apply, or that do not affect what they compute.
TERMS_OPTIONS = (
    "ignore_index", "reduction", "logit_scale", "softcap", "z_loss", "excluded_class", "return_stats"
)  # fmt: skip
VALUE_OPTIONS = (*TERMS_OPTIONS, "l2warp")
unsupported = functools.lru_cache(reference.unsupported)


@triton.jit
def load_statistics(stats, row, inside):
    """top, other_sum, gap and log S, as in `Statistics`."""
    top, other_sum = tl.load(stats.top + row, inside), tl.load(stats.other_sum + row, inside)
    gap = tl.load(stats.u_target + row, inside) - top
    return top, other_sum, gap, log1p(other_sum + (exp(gap) - 1))  # (eq: loss)


@triton.jit
def weighed(x, WEIGHTS, row, inside):
    if WEIGHTS is not None:
        x *= tl.load(WEIGHTS + row, inside)
    return x


@triton.jit
def divided(x, DIVISOR):
    if DIVISOR is not None:
        divisor = tl.load(DIVISOR).to(x.dtype)
        x /= tl.where(divisor == 0, INF, divisor)  # (eq: mean)
    return x


@triton.jit(do_not_specialize=["n_rows"])
def value_kernel(
    LOSS, stats, TARGET, W_Y, T, DIVISOR, z_loss, n_rows, REDUCE: tl.constexpr, BLOCK: tl.constexpr
):
    sums = tl.zeros((BLOCK,), LOSS.dtype.element_ty)
    for start in range(0, n_rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        counted = row < n_rows
        if TARGET is not None:
            counted &= tl.load(TARGET + row, counted) != IGNORED
        top, _, gap, log_sum = load_statistics(stats, row, counted)
        loss = weighed(log_sum - gap, W_Y, row, counted)  # (eq: loss, family)
        if z_loss is not None:
            loss += z_loss * (top + log_sum) * (top + log_sum)  # (eq: family)
        loss = tl.where(counted, weighed(loss, T, row, counted), 0)  # (eq: family)
        if REDUCE:
            sums += loss
        else:
            tl.store(LOSS + row, loss, row < n_rows)
    if REDUCE:
        tl.store(LOSS, divided(tl.sum(sums), DIVISOR))  # (eq: mean)


@triton.jit(do_not_specialize=["n_rows", "stride"])
def terms_kernel(out, stats, UPSTREAM, stride, W_Y, T, DIVISOR, z_loss, n_rows, BLOCK: tl.constexpr):
    row = block(tl.program_id(0), BLOCK)
    inside = row < n_rows
    top, other_sum, gap, log_sum = load_statistics(stats, row, inside)
    g = tl.full((BLOCK,), 1, top.dtype) if UPSTREAM is None else tl.load(UPSTREAM + row * stride, inside)
    g = weighed(divided(g, DIVISOR), T, row, inside)  # (eq: d-mean)
    S = other_sum + exp(gap)
    share = -weighed(g, W_Y, row, inside) / S  # (eq: slopes, d-logprob)
    softmax, target = -share, share * other_sum  # (eq: terms)
    if z_loss is not None:
        share = g * (2 * z_loss) * (top + log_sum) / S  # (eq: slopes, d-lse)
        softmax, target = softmax + share, target + share * exp(gap)  # (eq: d-lse)
    tl.store(out.softmax + row, softmax, inside)
    tl.store(out.target + row, target, inside)


class Loss(reference.Loss):
    """One batch's loss."""

    def value(self, stats: Statistics, rows: slice | Tensor = EVERY_TOKEN) -> Tensor:
        (n_rows,), reduce = stats.top.shape, self.options.reduction != "none"
        if unsupported(self.options, VALUE_OPTIONS) or n_rows > LONE_TOKENS:
            return super().value(stats, rows)
        loss = stats.top.new_empty(() if reduce else n_rows)
        target = self.target[rows] if isinstance(rows, slice) else None  # an index picks counted tokens only
        grid, settings = alone(loss)
        launch(value_kernel, grid, loss)(
            loss, stats, target, *self._factors(rows), n_rows, reduce, **settings
        )
        return loss

    def terms(self, stats: Statistics, upstream: Tensor | None, rows: slice | Tensor = EVERY_TOKEN) -> Terms:
        if unsupported(self.options, TERMS_OPTIONS):
            return super().terms(stats, upstream, rows)
        top, size = stats.top, 256
        (n_rows,), stride = top.shape, upstream.stride(0) if upstream is not None and upstream.ndim else 0
        terms = Terms(top, top.new_empty(n_rows), top.new_empty(n_rows))
        launch(terms_kernel, (ceil_div(n_rows, size),), top)(
            terms, stats, upstream, stride, *self._factors(rows), n_rows, BLOCK=size
        )
        return terms

    def _factors(self, rows: slice | Tensor) -> tuple[Tensor | float | None, ...]:
        weights = [None if x is None else x[rows].contiguous() for x in (self.w_y, self.t)]
        return *weights, self.counted_weight, self.options.z_loss or None
