"""`linear_logprobs` and `linear_token_stats`: differentiable numbers for each token, without the logits."""

from typing import NamedTuple

from torch import Tensor

from gradbook.head.loops import Needs
from gradbook.ops.core.binding import Flags, Tensors
from gradbook.ops.head import sparse as sparse_head
from gradbook.ops.head.linear_cross_entropy import needs_of, precomputes
from gradbook.ops.head.loss import LOSS_WITH_STATS, Inputs, LossSettings, Recomputing, Saved
from gradbook.ops.head.run import HeadSettings, Run, check_head, check_settings, problem
from gradbook.ops.losses.checks import (
    Weights,
    check_ignore_index,
    check_options,
    check_target,
    check_tempered,
    checked_labels,
    saved_labels,
)
from gradbook_reference import planner, token_stats
from gradbook_reference.loss import Options
from gradbook_reference.statistics import Classes, Statistics, Wanted, chain
from gradbook_reference.token_stats import TokenStats


class _Settings(NamedTuple):
    head: HeadSettings
    ignore_index: int
    scale: float
    cap: float | None


class _Outputs(NamedTuple):
    values: TokenStats
    target: Tensor  # the checked labels
    n_counted: Tensor
    stats: Statistics


class _LogProbs(Recomputing[_Outputs]):
    wanted = Wanted()

    def forward(self, s: _Settings, inputs: Inputs) -> _Outputs:
        classes = Classes(s.scale, s.cap)
        vocab = len(inputs.head.weight)
        labels = checked_labels(s.head.fused, inputs.target, vocab, s.ignore_index, None, s.head.sorts)
        run = Run(s.head, inputs.head, labels)
        stats = run.statistics(run.objective(classes, self.wanted))  # (eq: logprob)
        values = token_stats.values(stats, labels.target, classes, vocab)
        return _Outputs(values, labels.target, run.count_to_save(), stats)

    def backward(self, s: _Settings, needs: Flags, saved: Saved, grad: _Outputs) -> Tensors:
        classes = Classes(s.scale, s.cap)
        vocab = len(saved.head.weight)
        terms = chain(saved.stats, token_stats.slopes(grad.values, saved.target, vocab), classes)  # (eq: g)
        run = Run(s.head, saved.head, saved_labels(s.head.fused, saved.target, s.head.sorts), saved.n_counted)
        return run.gradients(run.objective(classes), terms, Needs(*needs.head))  # (eq: token-gradients)

    def fake_forward(self, s: _Settings, inputs: Inputs) -> _Outputs:
        target = inputs.target
        stats = Statistics.empty(inputs.head.hidden, self.wanted)
        values = token_stats.values(stats, target, Classes(), 1)
        return _Outputs(values, target.new_empty(target.shape), target.new_empty((), device="cpu"), stats)

    def apply(
        self, hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignore_index: int,
        logit_scale: float, softcap: float | None, temperature: float, workspace_bytes: int | None,
        skip_ignored: bool, path: str,
    ) -> list[Tensor]:  # fmt: skip
        """Check a public call's arguments, and return its results in the target's shape."""
        op = self.name
        head = check_head(op, hidden, weight, bias)
        has_k = self.wanted == Wanted() and isinstance(target, Tensor) and target.dim() == hidden.dim()
        if has_k:
            flat_target = sparse_head.check_ids(op, "target", target, hidden)
        else:
            flat_target = check_target(op, target, "hidden", hidden)
        scale, cap = check_tempered(op, logit_scale, softcap, temperature)
        s = check_settings(op, head, Options(), workspace_bytes, skip_ignored, path)
        planner.choose(problem(s, head, flat_target.shape[0], False), s.workspace_bytes, "recompute")
        settings = _Settings(s, check_ignore_index(op, ignore_index), scale, cap)
        if has_k:
            at_ids = sparse_head.Settings(*settings), sparse_head.Inputs(head, flat_target)
            return [sparse_head.SPARSE_LOGPROBS(*at_ids).logprobs.view(target.shape)]
        values = self(settings, Inputs(head, flat_target, Weights())).values
        return [x.view(target.shape) for x in values if x is not None]


class _TokenStats(_LogProbs):
    wanted = token_stats.WANTED
    differentiable = TokenStats._fields.index("argmax")


LINEAR_LOGPROBS = _LogProbs("linear_logprobs", _Settings, Inputs, _Outputs, Saved)
LINEAR_TOKEN_STATS = _TokenStats("linear_token_stats", _Settings, Inputs, _Outputs, Saved)


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    workspace_bytes: int | None = None,
    skip_ignored: bool = True,
    path: str = "auto",
) -> Tensor:
    r"""Each target's log-probability under a linear head, without ever holding the logits.

    $$
    \log \operatorname{softmax}(u)_y, \qquad u = \frac{c}{T} \tanh\Big(\frac{s\,(X W^\top + b)}{c}\Big)
    $$

    The gradient is right for any upstream gradient, so objectives such as DPO and GRPO can be written on
    top in plain PyTorch. Backward keeps the inputs and three numbers for each token, and makes the logits
    again, a block of classes at a time.

    Args:
        hidden: $X$, `[..., hidden]`.
        weight: $W$, `[vocab, hidden]`, of the same dtype.
        target: $y$, `[...]`, integer classes; or `[..., K]`, for K classes of each token, which may repeat.
        bias: $b$, `[vocab]`, of the same dtype.
        ignore_index: This target gets 0 and passes no gradient. The hidden state of a token that has no other
            may hold anything.
        logit_scale: $s$, above 0.
        softcap: $c$, above 0. With None, $u = s\,z / T$.
        temperature: $T$, above 0.
        workspace_bytes: A bound on the memory for a block of logits. None chooses it from the shape.
        skip_ignored: As in [`linear_cross_entropy`][gradbook.linear_cross_entropy].
        path: As in `linear_cross_entropy`.

    Returns:
        The shape of `target`, in float32 (float64 for float64).

    Raises:
        TypeError: for a wrong dtype.
        ValueError: as in `linear_cross_entropy`.

    Examples:
        >>> gb.linear_logprobs(torch.ones(2, 3), torch.zeros(4, 3), torch.tensor([1, -100]))
        tensor([-1.3863,  0.0000])
        >>> gb.linear_logprobs(torch.ones(1, 3), torch.zeros(4, 3), torch.tensor([[1, 3, -100]]))
        tensor([[-1.3863, -1.3863,  0.0000]])
    """
    options = ignore_index, logit_scale, softcap, temperature, workspace_bytes, skip_ignored
    return LINEAR_LOGPROBS.apply(hidden, weight, target, bias, *options, path)[0]


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    workspace_bytes: int | None = None,
    skip_ignored: bool = True,
) -> TokenStats:
    r"""Differentiable statistics of each token's logits, from which to write a new loss in plain PyTorch.

    With $p = \operatorname{softmax}(u)$, they are

    $$
    \log p_y, \quad \operatorname{lse}(u), \quad -\sum_j p_j \log p_j, \quad \frac{1}{V} \sum_j u_j,
    \quad \max_j u_j
    $$

    The arguments are those of [`linear_logprobs`][gradbook.linear_logprobs], with one class a token, and the
    path is always the general one. A statistic that the loss does not use costs nothing in backward.

    Returns:
        A [`TokenStats`][gradbook.TokenStats], whose fields are `[...]`.

    Raises:
        TypeError: for a wrong dtype.
        ValueError: as in `linear_cross_entropy`.

    Examples:
        >>> stats = gb.linear_token_stats(torch.ones(2, 3), torch.zeros(4, 3), torch.tensor([1, 2]))
        >>> -(stats.logprob + 0.01 * stats.entropy).mean()  # cross-entropy with an entropy bonus
        tensor(1.3724)
    """
    options = ignore_index, logit_scale, softcap, temperature, workspace_bytes, skip_ignored
    return TokenStats(*LINEAR_TOKEN_STATS.apply(hidden, weight, target, bias, *options, "general"))


def linear_loss_with_stats(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    workspace_bytes: int | None = None,
    accumulate_fp32: bool = False,
    skip_ignored: bool = True,
) -> tuple[Tensor, TokenStats]:
    """The summed cross-entropy, and `linear_token_stats` without gradients, for logging.

    Only the sum has a gradient, so the precompute schedule applies: three matmuls, not four.
    """
    op = "linear_loss_with_stats"
    head = check_head(op, hidden, weight, bias)
    flat_target = check_target(op, target, "hidden", hidden)
    options = check_options(op, Options(reduction="sum", logit_scale=logit_scale, softcap=softcap))
    s = check_settings(op, head, options, workspace_bytes, skip_ignored, "general", accumulate_fp32)
    needs = needs_of(head)
    if any(needs) and precomputes(op, s, head, options, needs, "auto"):
        outputs = LOSS_WITH_STATS(LossSettings(s, options, needs), Inputs(head, flat_target, Weights()))
        return outputs.loss, TokenStats(*[x.view(target.shape) for x in outputs.report])
    stats = linear_token_stats(
        hidden, weight, target, bias=bias, logit_scale=logit_scale, softcap=softcap,
        workspace_bytes=workspace_bytes, skip_ignored=skip_ignored,
    )  # fmt: skip
    return -stats.logprob.sum(), TokenStats(*[x.detach() for x in stats])
