"""`causal_lm_loss`: next-token prediction on top of `linear_cross_entropy`."""

from collections.abc import Callable

from torch import Tensor

from gradbook.ops.core.checks import check_float, check_integer, check_tensor
from gradbook.ops.head.linear_cross_entropy import linear_cross_entropy
from gradbook.ops.losses.checks import BadLabelError, check_ignore_index, check_integers


def causal_lm_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    label_offset: int = 0,
    norm: Callable[[Tensor], Tensor] | None = None,
    bias: Tensor | None = None,
    workspace_bytes: int | None = None,
    accumulate_fp32: bool = False,
    skip_ignored: bool = True,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weights: Tensor | None = None,
    excluded_class: int | None = None,
    l2warp: float = 0.0,
    schedule: str = "auto",
    path: str = "auto",
) -> tuple[Tensor, Tensor]:
    r"""A causal language model's loss as a sum and a count, so that micro-batches add up exactly.

    $$
    \sum_{t < T} \ell\big(\operatorname{norm}(h_t)\, W^\top,\; y_{o + 1 + t}\big), \qquad
    T = \min(\text{hidden\_len} - 1,\; \text{labels\_len} - o - 1)
    $$

    Divide the sums by the total of the counts: a mean of means would give short micro-batches too much
    weight. The other keywords are those of [`linear_cross_entropy`][gradbook.linear_cross_entropy].

    Args:
        hidden: $h$, `[..., hidden_len, hidden]`.
        weight: $W$, `[vocab, hidden]`.
        labels: $y$, `[..., labels_len]`, not yet shifted.
        label_offset: $o$, the position in `labels` of the first hidden state.
        norm: A module that acts on each token, such as the model's final norm. It is applied first.
        token_weights: A weight for each label, `[..., labels_len]`, or for each scored position, `[..., T]`.

    Returns:
        `(loss_sum, count)`: float32 (float64 for float64) and int64 scalars. With nothing to score both are
            0, and the sum can still be back-propagated.

    Raises:
        TypeError: for a wrong dtype.
        ValueError: if the leading dimensions differ or `label_offset` is negative, and as in
            `linear_cross_entropy`.

    Examples:
        >>> hidden, weight = torch.ones(1, 4, 3), torch.zeros(8, 3)
        >>> gb.causal_lm_loss(hidden, weight, torch.tensor([[3, 5, -100, 2]]))
        (tensor(4.1589), tensor(2))
    """
    op = "causal_lm_loss"
    check_float(op, "hidden", hidden)
    check_integers(op, "labels", labels, hidden)
    if hidden.dim() < 2 or labels.dim() != hidden.dim() - 1 or labels.shape[:-1] != hidden.shape[:-2]:
        raise ValueError(
            f"{op}: hidden has shape {tuple(hidden.shape)} and labels {tuple(labels.shape)}, "
            "but they must be [..., hidden_len, hidden] and [..., labels_len]"
        )
    first = check_integer(op, "label_offset", label_offset) + 1
    if first < 1:
        raise ValueError(f"{op}: label_offset is {label_offset}, but must be at least 0")
    if norm is not None and not callable(norm):
        raise TypeError(f"{op}: norm is of type {type(norm).__name__}, but must be a module")
    length = max(min(hidden.shape[-2] - 1, labels.shape[-1] - first), 0)
    scored = hidden[..., :length, :]
    target = labels[..., first : first + length].long()
    if token_weights is not None:
        check_tensor(op, "token_weights", token_weights, hidden)
        if token_weights.shape == labels.shape:
            token_weights = token_weights[..., first : first + length]
    counted = target != check_ignore_index(op, ignore_index)
    if norm is not None:  # a NaN in an ignored token must not reach the norm's own gradients
        scored = norm(scored if l2warp else scored.where(counted[..., None], 1))
    try:
        loss_sum = linear_cross_entropy(
            scored,
            weight,
            target,
            bias=bias,
            workspace_bytes=workspace_bytes,
            accumulate_fp32=accumulate_fp32,
            skip_ignored=skip_ignored,
            ignore_index=ignore_index,
            reduction="sum",
            label_smoothing=label_smoothing,
            class_weights=class_weights,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
            token_weights=token_weights,
            excluded_class=excluded_class,
            l2warp=l2warp,
            schedule=schedule,
            path=path,
        )
    except BadLabelError as error:
        raise BadLabelError("labels", *error.args[1:]) from None
    return loss_sum, counted.sum()
