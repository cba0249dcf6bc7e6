"""`linear_divergence`: a student's head, a teacher's head and the divergence between them, as one op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.head.divergence import Options as DivergenceOptions
from gradbook.head.loops import Head
from gradbook.ops.core.checks import check_choice, check_number, check_tensor
from gradbook.ops.head.divergence_loss import (
    PRECOMPUTED_DIVERGENCE,
    RECOMPUTED_DIVERGENCE,
    Inputs,
    Settings,
    least_workspace,
    share_of,
)
from gradbook.ops.head.linear_cross_entropy import needs_of, precomputes
from gradbook.ops.head.run import check_head, check_settings
from gradbook.ops.losses.checks import check_tempered
from gradbook_reference.loss import Options


class Model(NamedTuple):
    """One model's arguments, as the caller gave them."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    reduction: str = "mean",
    workspace_bytes: int | None = None,
    accumulate_fp32: bool = False,
) -> Tensor:
    r"""The divergence between a student's and a teacher's predictions, without holding either's logits.

    The student's $q$ and the teacher's $p$ are each the softmax of $\frac{c}{T} \tanh(s\,z / c)$, for that
    model's logits $z = X W^\top + b$. With $m = \beta p + (1 - \beta) q$, a token's loss is

    $$
    \begin{cases}
    \operatorname{KL}(p \,\|\, q) & \beta = 0 \\
    \beta \operatorname{KL}(p \,\|\, m) + (1 - \beta) \operatorname{KL}(q \,\|\, m) & 0 < \beta < 1 \\
    \operatorname{KL}(q \,\|\, p) & \beta = 1
    \end{cases}
    $$

    There is no factor of $T^2$. The logits are never rounded to 16 bits. A scalar loss makes its gradients
    during forward, in four products. A loss for each token, float16 or a small workspace takes six.

    A class at $-\infty$ has probability 0. A KL is $\infty$ where its second distribution rules out a class
    that its first allows. Forward KL then still has the gradient $q - p$; reverse KL gives that token none.

    Args:
        hidden: The student's $X$, `[..., hidden]`.
        weight: The student's $W$, `[vocab, hidden]`, of the same dtype.
        teacher_hidden: `[..., teacher_hidden]`. The teacher gets no gradient. Its width may differ from the
            student's, and so may its dtype, unless one of them is float64.
        teacher_weight: `[vocab, teacher_hidden]`.
        beta: $\beta$, from 0 to 1.
        temperature: $T$, above 0, for both models.
        mask: `[...]`, boolean, True where a token counts. The others cost no product work, and add nothing,
            whatever their hidden states hold. The call then waits for the GPU once, to learn their number.
        bias: The student's $b$, `[vocab]`.
        logit_scale: The student's $s$, above 0.
        softcap: The student's $c$, above 0. With None, the softmax is of $s\,z / T$.
        teacher_bias: The teacher's $b$.
        teacher_logit_scale: The teacher's $s$.
        teacher_softcap: The teacher's $c$.
        reduction: `"mean"`, `"sum"` or `"none"`. The mean divides by the number of counted tokens, and is 0
            when there are none.
        workspace_bytes: A bound on the scratch memory that grows with the vocabulary: both models' logits,
            their gradient, and any float32 copy of dW. None chooses it from the shape.
        accumulate_fp32: Round a 16-bit dW once, in more memory. By default it is rounded in at most 8 sums.

    Returns:
        The loss in float32 (float64 for float64): a scalar, or `[...]` with 0 where masked.

    Raises:
        TypeError: for a wrong dtype.
        ValueError: for vocabularies that differ; for a wrong shape, device or option; and for a workspace
            too small to work with, naming the least.

    Examples:
        >>> x, student, teacher = torch.ones(1, 1), torch.zeros(2, 1), torch.tensor([[3.0], [1.0]]).log()
        >>> gb.linear_divergence(x, student, x, teacher)  # q = (1/2, 1/2) and p = (3/4, 1/4)
        tensor(0.1308)
        >>> gb.linear_divergence(x, student, x, teacher, beta=1.0)
        tensor(0.1438)
    """
    student = Model(hidden, weight, bias, logit_scale, softcap)
    teacher = Model(teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap)
    options = beta, temperature, mask, reduction, workspace_bytes, accumulate_fp32
    return divergence_and_entropy(student, teacher, *options)[0]


def divergence_and_entropy(
    student: Model, teacher: Model, beta: float, temperature: float, mask: Tensor | None, reduction: str,
    workspace_bytes: int | None = None, accumulate_fp32: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`linear_divergence`, and for logging, each counted token's entropy under the student."""
    op = "linear_divergence"
    of_teacher = "linear_divergence (teacher)"
    head = check_head(op, *student[:3])
    teacher_head = _check_teacher(op, head, student.hidden, teacher)
    shape = student.hidden.shape[:-1]
    check_choice(op, "reduction", reduction, ("mean", "sum", "none"))
    options = DivergenceOptions(
        check_number(op, "beta", beta, low=0, high=1),
        *check_tempered(op, *student[3:], temperature),
        *check_tempered(of_teacher, *teacher[3:], temperature),
    )
    s = check_settings(op, head, Options(), workspace_bytes, True, "general", accumulate_fp32)
    s = s._replace(keep_ignored=mask is None)  # with nothing to leave out, there is no count to wait for
    least = 0 if s.workspace_bytes is None else least_workspace(s, head)
    if s.workspace_bytes is not None and s.workspace_bytes < least:
        raise ValueError(f"{op}: workspace_bytes is {workspace_bytes}, but this call needs at least {least}")
    inputs = Inputs(head, *teacher_head, _check_mask(op, mask, student.hidden))
    needs = needs_of(head)
    of_loop = share_of(s, head)
    early = any(needs) and precomputes(op, of_loop, head, Options(reduction=reduction), needs, "auto")
    bound: Any = PRECOMPUTED_DIVERGENCE if early else RECOMPUTED_DIVERGENCE
    outputs = bound(Settings(s, options, reduction, needs), inputs)
    return outputs.loss.view(shape) if reduction == "none" else outputs.loss, outputs.entropy.view(shape)


def _check_teacher(op: str, head: Head, hidden: Tensor, teacher: Model) -> Head:
    """The teacher's operands, detached."""
    check_tensor(op, "teacher_hidden", teacher.hidden, hidden)
    check_tensor(op, "teacher_weight", teacher.weight, hidden)
    if teacher.bias is not None:
        check_tensor(op, "teacher_bias", teacher.bias, hidden)
    theirs = check_head(f"{op} (teacher)", *teacher[:3])
    if len(theirs.weight) != len(head.weight):
        raise ValueError(
            f"{op}: the student's vocabulary has {len(head.weight)} classes and the teacher's has "
            f"{len(theirs.weight)}, but they must be the same; if one is only padded, slice its weight"
        )
    if teacher.hidden.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            f"{op}: teacher_hidden has shape {tuple(teacher.hidden.shape)}, but must have a row for each "
            f"token of hidden, {tuple(hidden.shape)}"
        )
    if (theirs.hidden.dtype == torch.float64) != (head.hidden.dtype == torch.float64):
        raise TypeError(
            f"{op}: teacher_hidden has dtype {theirs.hidden.dtype} and hidden has {head.hidden.dtype}, "
            "but both or neither must be float64"
        )
    x, weight, bias = theirs
    return Head(x.detach(), weight.detach(), None if bias is None else bias.detach())


def _check_mask(op: str, mask: Tensor | None, hidden: Tensor) -> Tensor | None:
    if mask is None:
        return None
    check_tensor(op, "mask", mask, hidden)
    if mask.dtype != torch.bool:
        raise TypeError(f"{op}: mask has dtype {mask.dtype}, but must be boolean, True where a token counts")
    if mask.shape != hidden.shape[:-1]:
        raise ValueError(
            f"{op}: mask has shape {tuple(mask.shape)}, but must have shape {tuple(hidden.shape[:-1])}: "
            "that of hidden without its last dimension"
        )
    return mask.reshape(-1)
