"""What every op on the fused head does first: check the operands, then choose the path and the plan."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.head import loops
from gradbook.head.loops import Head, Needs, Objective, Stats, Terms
from gradbook.head.objectives import FastPath, GeneralPath
from gradbook.head.selection import Selection
from gradbook.ops.core.autocast import is_autocasting, no_autocast, product_dtype, product_operands
from gradbook.ops.core.checks import check_choice, check_flag, check_float, check_integer
from gradbook.ops.head import fp8
from gradbook.runtime import spare
from gradbook.runtime.matmul import is_aligned
from gradbook_reference import planner
from gradbook_reference.labels import Labels
from gradbook_reference.linear_cross_entropy import Gradients
from gradbook_reference.loss import Options, unsupported
from gradbook_reference.precision import compute_dtype
from gradbook_reference.statistics import Classes, Statistics, Wanted

# The options that need no more of a row than its sum of exponentials and its target's logit.
FAST_PATH_OPTIONS = ("ignore_index", "reduction", "logit_scale", "softcap", "z_loss")
_plan = functools.lru_cache(planner.plan)
PLAIN = Wanted()
_SHORT_CHUNK = planner.CHUNK // 2  # tokens: without dW it is about as fast as a whole chunk
_NOT_SKIPPED = -1  # in place of the count of tokens


class HeadSettings(NamedTuple):
    fused: bool
    workspace_bytes: int | None
    skip_ignored: bool
    path: str  # "fast" or "general"; "auto" if the card and the operands' layout are left to decide
    keep_ignored: bool  # L2Warp reads the logits of ignored tokens too
    accumulate_fp32: bool
    fp8_gradients: bool = False

    @property
    def sorts(self) -> bool:
        """Whether a `Run` needs its labels sorted."""
        return self.skip_ignored and not self.keep_ignored


def check_head(op: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, is_shard: bool = False) -> Head:
    """The operands, with `hidden` as a matrix, and in the autocast dtype where autocast is on."""
    check_float(op, "hidden", hidden)
    check_float(op, "weight", weight, hidden)
    if weight.dim() != 2 or (weight.shape[0] == 0 and not is_shard):
        raise ValueError(
            f"{op}: weight has shape {tuple(weight.shape)}, but must be [vocab, hidden], not empty"
        )
    vocab, width = weight.shape
    if hidden.dim() == 0 or hidden.shape[-1] != width:
        raise ValueError(
            f"{op}: hidden has shape {tuple(hidden.shape)}, but must be [..., {width}] "
            f"to match weight, which is [vocab, hidden] = {tuple(weight.shape)}"
        )
    if bias is not None:
        check_float(op, "bias", bias, hidden)
        if bias.shape != (vocab,):
            raise ValueError(f"{op}: bias has shape {tuple(bias.shape)}, but must have shape ({vocab},)")
    if is_autocasting(hidden):
        hidden, weight, bias = product_operands((hidden, weight, bias))
    for name, x in (("weight", weight), ("bias", bias)):
        if x is not None and x.dtype != hidden.dtype:
            raise TypeError(f"{op}: {name} has dtype {x.dtype}, but must have hidden's dtype, {hidden.dtype}")
    return Head(hidden.reshape(math.prod(hidden.shape[:-1]), width), weight, bias)


def check_settings(
    op: str, head: Head, options: Options, workspace_bytes: int | None, skip_ignored: bool, path: str,
    accumulate_fp32: bool = False,
) -> HeadSettings:  # fmt: skip
    """The settings for a loss with these options. A call that cannot be fast gets the general path."""
    if workspace_bytes is not None:
        workspace_bytes = check_integer(op, "workspace_bytes", workspace_bytes)
    check_choice(op, "path", path, ("auto", "fast", "general"))
    obstacle = unsupported(options, FAST_PATH_OPTIONS)
    if head.hidden.dtype == torch.float16:
        obstacle = "float16, whose range is too small for the exponentials"
    if obstacle is not None and path == "fast":
        raise ValueError(f"{op}: path is 'fast', but the fast path does not take {obstacle}")
    fused = use_triton(head.hidden)
    if path == "auto" and (obstacle is not None or not fused or head.hidden.dtype != torch.bfloat16):
        path = "general"
    check_flag(op, "skip_ignored", skip_ignored)
    check_flag(op, "accumulate_fp32", accumulate_fp32)
    return HeadSettings(fused, workspace_bytes, skip_ignored, path, options.l2warp != 0, accumulate_fp32)


def problem(s: HeadSettings, head: Head, tokens: int, need_dw: bool) -> planner.Problem:
    """The planner's view of a call. It allows for the fast path wherever that might be taken."""
    vocab, hidden = head.weight.shape
    rounded = need_dw and head.weight.dtype.itemsize == 2
    partial_sums = (1 if s.accumulate_fp32 else planner.PARTIAL_SUMS) if rounded else None
    logit_bytes = logits_dtype(s, head).itemsize
    on_cpu = not s.fused and head.hidden.is_cpu
    return planner.Problem(tokens, hidden, vocab, logit_bytes, partial_sums, s.path != "general", on_cpu)


def reserve_workspace(counted: int, tokens: int, weight: Tensor) -> None:
    """Leave a whole chunk's workspace in the GPU allocator's cache, for a call on `counted` of `tokens`.

    That block serves any count. Without it, each count larger than those before would add its own.
    """
    vocab, hidden = weight.shape
    dtype = product_dtype(weight)
    sizes = planner.Problem(counted, hidden, vocab)
    sizes = sizes._replace(logit_bytes=dtype.itemsize)
    if weight.requires_grad or not _spare_tokens(sizes, weight):
        spare.empty(weight, min(tokens, planner.default_chunk(sizes)), sizes.row_stride, dtype)


def _spare_tokens(sizes: planner.Problem, like: Tensor) -> int:
    """How many tokens' logits fit in spare memory. 0 unless a shorter chunk may be taken to fit there."""
    tokens = spare.nbytes(like) // (sizes.row_stride * sizes.logit_bytes)
    if tokens < _SHORT_CHUNK or torch.are_deterministic_algorithms_enabled():  # dX would round differently
        return 0
    return tokens


class Run:
    """One pass over the head: its tokens, its path and the size of its pieces.

    A later pass over the same labels is given `count_to_save()`, so that it need not wait for the GPU.
    """

    def __init__(self, s: HeadSettings, head: Head, labels: Labels, count: Tensor | None = None) -> None:
        self.tokens = _select(s, labels, None if count is None else int(count))
        self.fast = self.tokens.count > 0 and _takes_fast_path(s, head)
        if self.fast:
            bias = None if head.bias is None else head.bias.contiguous()
            head = Head(_aligned(head.hidden), head.weight, bias)
        else:  # cuBLAS takes its sizes from the host
            self.tokens.settle()
        self.s = s
        self.head = head

    def count_to_save(self) -> Tensor:
        count = self.tokens.settle() if self.tokens.ignored == "skip" else _NOT_SKIPPED
        return torch.tensor(count, device="cpu")

    def objective(self, classes: Classes, wanted: Wanted = PLAIN) -> Objective[Statistics, Any]:
        """This pass's objective for a loss with one target class a token."""
        code = implementation(self.s.fused)
        dtype = logits_dtype(self.s, self.head)
        return FastPath(code, dtype, classes) if self.fast else GeneralPath(code, dtype, classes, wanted)

    def precompute(
        self,
        objective: Objective[Stats, Terms],
        terms_of: Callable[[Stats, slice | Tensor], Terms],
        needs: Needs,
    ) -> tuple[Stats, Gradients]:
        """Run the precompute schedule. Its statistics cover only the selected tokens."""
        sizes = problem(self.s, self.head, len(self.head.hidden), needs.dw)
        plan = _plan(sizes, self.s.workspace_bytes, "precompute")  # before the count is known
        may_shorten = not needs.dw and self.s.workspace_bytes is None
        if may_shorten and 0 < _spare_tokens(sizes, self.head.hidden) < plan.step:
            plan = _plan(sizes, _SHORT_CHUNK * sizes.token_bytes, "precompute")
        with no_autocast(self.head.hidden):
            if self.s.fp8_gradients and fp8.serves(self.head, needs, self.fast, self.s.workspace_bytes, plan):
                return fp8.precompute(
                    objective, self.head, self.tokens, terms_of, needs,
                    chunk=min(plan.step, self.tokens.count), row_stride=sizes.row_stride, fused=self.s.fused,
                )  # fmt: skip
            return loops.precompute(
                objective, self.head, self.tokens, terms_of, needs,
                chunk=min(plan.step, self.tokens.count), row_stride=sizes.row_stride, fp32_dw=plan.fp32_dw,
            )  # fmt: skip

    def statistics(self, objective: Objective[Stats, Any]) -> Stats:
        block = planner.statistics_step(*self._recompute_plan())
        with no_autocast(self.head.hidden):
            return loops.recompute_forward(objective, self.head, self.tokens, block=block)

    def gradients(
        self, objective: Objective[Any, Terms], terms: Terms, needs: Needs, wide_dx: bool = False
    ) -> Gradients:
        """dX, dW and db. With `wide_dx`, dX is left unrounded, so that ranks can sum it first."""
        self.tokens.settle()
        block = self._recompute_plan()[1].step
        dtype = self.head.hidden.dtype
        dtype = compute_dtype(dtype) if wide_dx else dtype
        with no_autocast(self.head.hidden):
            return loops.recompute_backward(
                objective, self.head, self.tokens, terms, needs, block=block, dx_dtype=dtype
            )

    def _recompute_plan(self) -> tuple[planner.Problem, planner.Plan]:
        sizes = problem(self.s, self.head, self.tokens.count, False)._replace(fast=self.fast)
        return sizes, _plan(sizes, self.s.workspace_bytes, "recompute")


def fake_gradients(head: Head, needs: Needs) -> Gradients:
    """Empty tensors like dX, dW and db, for the compiler."""
    pairs = zip(head, needs, strict=True)
    return Gradients(*[x.new_empty(x.shape) if x is not None and need else None for x, need in pairs])


def _select(s: HeadSettings, labels: Labels, count: int | None) -> Selection:
    if s.keep_ignored:
        return Selection(labels, "keep")
    on_gpu = labels.target.is_cuda
    capturing = on_gpu and torch.cuda.is_current_stream_capturing()  # a replay has other labels
    if not s.skip_ignored or capturing or count == _NOT_SKIPPED:
        return Selection(labels, "blank")
    return Selection(labels, "skip", count)


def logits_dtype(s: HeadSettings, head: Head) -> torch.dtype:
    """The workspace's dtype. A GPU's matmuls need 16 bits; the reference's general path never rounds."""
    return head.hidden.dtype if s.fused or s.path == "fast" else compute_dtype(head.hidden.dtype)


def _takes_fast_path(s: HeadSettings, head: Head) -> bool:
    if s.path == "general" or not s.fused:
        return s.path == "fast"
    if s.path == "auto":
        from gradbook.fused.tiled_product import is_tuned

        return is_tuned(head.weight) and is_aligned(head.weight)
    if not is_aligned(head.weight):
        raise ValueError(
            f"path is 'fast', but weight has shape {tuple(head.weight.shape)} and strides "
            f"{head.weight.stride()}; it needs contiguous rows that start and end on 16-byte boundaries"
        )
    return True


def _aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else x.new_empty(x.shape).copy_(x)
