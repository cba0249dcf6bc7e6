"""`linear_soft_cross_entropy`: the vocabulary head and its loss against a teacher stored as K ids."""

import torch
from torch import Tensor

from gradbook.ops.core.checks import check_choice, check_same_shape
from gradbook.ops.head.linear_cross_entropy import needs_of, precomputes
from gradbook.ops.head.run import check_head, check_settings
from gradbook.ops.head.sparse import PRECOMPUTED_SOFT_LOSS, SPARSE_LOGPROBS, Inputs, Settings, check_ids
from gradbook.ops.losses.checks import check_ignore_index, check_tempered
from gradbook_reference.loss import Options
from gradbook_reference.sparse import soft_loss


def linear_soft_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    probs: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    reduction: str = "mean",
    workspace_bytes: int | None = None,
) -> Tensor:
    r"""The cross-entropy of a linear head against K ids and their probabilities, without the logits.

    With $q$ the softmax of $\frac{c}{T} \tanh(s\,(X W^\top + b) / c)$, a token's loss is

    $$
    -\sum_k \text{probs}_k \log q_{\text{ids}_k}
    $$

    A scalar loss takes three products, like [`linear_cross_entropy`][gradbook.linear_cross_entropy]. A loss
    for each token, float16, a small workspace or `probs` that require grad take four.

    Args:
        hidden: $X$, `[..., hidden]`.
        weight: $W$, `[vocab, hidden]`, of the same dtype.
        ids: `[..., K]`, integer classes. They may repeat.
        probs: `[..., K]`, of any float dtype. They need not sum to 1, but none in use may be negative.
        bias: $b$, `[vocab]`, of the same dtype as `hidden`.
        ignore_index: A slot with this id is empty, whatever its probability. A token whose slots are all
            empty costs no product work and adds nothing, whatever its hidden state holds.
        logit_scale: $s$, above 0.
        softcap: $c$, above 0. With None, the softmax is of $s\,z / T$.
        temperature: $T$, above 0. It does not change `probs`.
        reduction: `"mean"`, `"sum"` or `"none"`. The mean divides by the number of tokens with a slot in
            use, and is 0 when there are none.
        workspace_bytes: As in `linear_cross_entropy`.

    Returns:
        The loss in float32 (float64 for float64): a scalar, or `[...]`.

    Raises:
        TypeError: for a wrong dtype.
        ValueError: for a negative probability, and as in `linear_cross_entropy`. On a GPU a negative
            probability trips a device-side assert, as a bad id does.

    Examples:
        >>> ids, probs = torch.tensor([[2, 0, -100]]), torch.tensor([[0.75, 0.25, 0.0]])
        >>> gb.linear_soft_cross_entropy(torch.ones(1, 3), torch.zeros(4, 3), ids, probs)
        tensor(1.3863)
    """
    op = "linear_soft_cross_entropy"
    head = check_head(op, hidden, weight, bias)
    flat_ids = check_ids(op, "ids", ids, hidden)
    check_same_shape(op, "probs", probs, "ids", ids)
    check_choice(op, "reduction", reduction, ("mean", "sum", "none"))
    s = check_settings(op, head, Options(), workspace_bytes, True, "auto")
    ignore_index = check_ignore_index(op, ignore_index)
    settings = Settings(s, ignore_index, *check_tempered(op, logit_scale, softcap, temperature))
    inputs = Inputs(head, flat_ids, probs.detach().reshape(flat_ids.shape))
    needs = needs_of(head)
    learns_probs = probs.requires_grad and torch.is_grad_enabled()
    schedule = "recompute" if learns_probs else "auto"
    if precomputes(op, s, head, Options(reduction=reduction), needs, schedule):
        return PRECOMPUTED_SOFT_LOSS(settings._replace(reduction=reduction, early=needs), inputs).loss
    log_q = SPARSE_LOGPROBS(settings, inputs).logprobs.view(ids.shape)
    return soft_loss(log_q, probs, flat_ids.view(ids.shape) != ignore_index, reduction)
