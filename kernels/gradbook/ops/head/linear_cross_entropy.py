"""`linear_cross_entropy`: the vocabulary head and its loss as one op."""

from typing import Any

import torch
from torch import Tensor

from gradbook.head.loops import Head, Needs
from gradbook.ops.core.checks import check_choice, check_flag
from gradbook.ops.head.loss import PRECOMPUTED_LOSS, RECOMPUTED_LOSS, Inputs, LossSettings
from gradbook.ops.head.low_rank import check_term, joined, widened
from gradbook.ops.head.run import HeadSettings, check_head, check_settings, problem
from gradbook.ops.losses.checks import check_options, check_target, check_weights
from gradbook.ops.losses.outputs import result
from gradbook_reference import planner
from gradbook_reference.loss import Options


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    workspace_bytes: int | None = None,
    accumulate_fp32: bool = False,
    skip_ignored: bool = True,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weights: Tensor | None = None,
    excluded_class: int | None = None,
    l2warp: float = 0.0,
    return_stats: bool = False,
    schedule: str = "auto",
    path: str = "auto",
    fp8_gradients: bool = False,
) -> Any:
    r"""The cross-entropy of a linear head, without ever holding all its logits.

    $$
    L = \operatorname{cross\_entropy}(X W^\top + b,\; y)
    $$

    The loss options, from `ignore_index` to `return_stats`, are those of
    [`cross_entropy`][gradbook.cross_entropy]. Under autocast the products take the autocast dtype.

    Args:
        hidden: $X$, `[..., hidden]`.
        weight: $W$, `[vocab, hidden]`, of the same dtype.
        target: $y$, `[...]`, integer classes.
        bias: $b$, `[vocab]`, of the same dtype.
        low_rank: $(S, B)$, `[..., rank]` and `[vocab, rank]`, of the same dtype. It adds $S B^\top$ to the
            logits, as LoRA on the head does. A frozen $W$ is then read in place, on the general path. If it
            is trained, or `path` is `"fast"`, it is copied beside $B$.
        workspace_bytes: A bound on the scratch memory that grows with the vocabulary: the logits, and any
            float32 copy of dW. None chooses it from the shape.
        accumulate_fp32: Round a 16-bit dW in one sum. By default it is rounded in at most 8 partial sums,
            however many tokens there are.
        skip_ignored: Read the number of counted tokens from the device once, so that ignored tokens cost no
            product work. With False, or during CUDA-graph capture, the call never waits for the GPU.
        schedule: `"precompute"` makes the gradients during forward, by chunks of tokens, in three products.
            `"recompute"` makes the logits again during backward, by blocks of classes, in four products and
            less memory. `"auto"` precomputes a scalar loss, unless the dtype is float16 or the workspace is
            too small for that to pay.
        path: `"fast"` takes exp inside the first product. `"general"` is a library product, then a pass over
            the logits. `"auto"` is fast for bfloat16 on an H100 or H200, unless the call has label
            smoothing, an excluded class, L2Warp or `return_stats`.
        fp8_gradients: Let dX and dW be multiplied in FP8, which leaves an error of about 5% in each. The loss
            is unchanged. It acts on a precomputed call that needs both, without `workspace_bytes` or a
            float32 sum of dW, on the fast path of an H100 or H200. A CPU rounds in the same way.

    Returns:
        The loss in float32 (float64 for float64): a scalar, or `[...]` with 0 where ignored. With
            `return_stats`, the pair `(loss, stats)`.

    Raises:
        TypeError: for a wrong dtype.
        ValueError: for a wrong shape, device or option; for a workspace too small to work with, naming the
            least; and on the CPU for a label outside the vocabulary, which on a GPU trips a device-side
            assert.

    Examples:
        >>> hidden, weight = torch.ones(1, 1), torch.zeros(2, 1, requires_grad=True)
        >>> loss = gb.linear_cross_entropy(hidden, weight, torch.tensor([0]))
        >>> loss.backward()
        >>> loss.detach(), weight.grad.flatten()
        (tensor(0.6931), tensor([-0.5000,  0.5000]))
    """
    op = "linear_cross_entropy"
    head = check_head(op, hidden, weight, bias)
    vocab = weight.shape[0]
    flat_target = check_target(op, target, "hidden", hidden)
    weights = check_weights(op, class_weights, token_weights, target, vocab)
    given = Options(
        ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, excluded_class, l2warp,
        return_stats,
    )  # fmt: skip
    options = check_options(op, given, vocab)
    s = check_settings(op, head, options, workspace_bytes, skip_ignored, path, accumulate_fp32)
    frozen = None
    frozen_hidden = False
    if low_rank is not None:
        term = check_term(op, low_rank, hidden, head)
        if needs_of(head).dw or s.path == "fast":
            head = Head(*joined(head.hidden, head.weight, term), head.bias)
        else:
            frozen = head.weight
            frozen_hidden = not hidden.requires_grad
            head = Head(*widened(head.hidden, term), head.bias)
            s = s._replace(path="general")
    check_flag(op, "fp8_gradients", fp8_gradients)
    if fp8_gradients and frozen is None:
        s = s._replace(fp8_gradients=True)
    inputs = Inputs(head, flat_target, weights, frozen)
    needs = needs_of(head)
    if precomputes(op, s, head, options, needs, schedule):
        outputs: Any = PRECOMPUTED_LOSS(LossSettings(s, options, needs, frozen_hidden), inputs)
    else:
        outputs = RECOMPUTED_LOSS(LossSettings(s, options, Needs(), frozen_hidden), inputs)
    return result(outputs.loss, outputs.report, options, target.shape)


def needs_of(head: Head) -> Needs:
    return Needs(*[x is not None and x.requires_grad and torch.is_grad_enabled() for x in head])


def precomputes(op: str, s: HeadSettings, head: Head, options: Options, needs: Needs, schedule: str) -> bool:
    """Whether the call follows the precompute schedule."""
    check_choice(op, "schedule", schedule, ("auto", "precompute", "recompute"))
    obstacle = None
    if options.reduction == "none":
        obstacle = "reduction is 'none', so each token's upstream gradient is not known during forward"
    elif head.hidden.dtype == torch.float16:
        obstacle = "float16 gradients would underflow before the loss scale is known"
    if obstacle is not None and schedule == "precompute":
        raise ValueError(f"{op}: schedule is 'precompute', but {obstacle}")
    if obstacle is not None:
        schedule = "recompute"
    elif not any(needs) and schedule == "precompute":
        schedule = "auto"
    sizes = problem(s, head, head.hidden.shape[0], needs.dw)
    choice = planner.choose(sizes, s.workspace_bytes, schedule)
    if not any(needs):  # statistics alone cost the same either way, and blocks take less memory
        room = s.workspace_bytes
        return room is not None and room < planner.costs(sizes).narrowest_block_bytes
    return choice == "precompute"
