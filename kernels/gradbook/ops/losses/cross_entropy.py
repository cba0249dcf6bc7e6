"""`cross_entropy`, for logits that exist already."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_flag, check_float
from gradbook.ops.losses.checks import (
    Weights,
    check_options,
    check_target,
    check_weights,
    checked_labels,
)
from gradbook.ops.losses.outputs import LossOutputs, fake_outputs, loss_outputs, result
from gradbook.ops.losses.sliced import Gapped, has_gaps
from gradbook.ops.losses.soft_targets import soft_cross_entropy
from gradbook_reference.labels import Labels
from gradbook_reference.loss import Loss, LossStats, Options
from gradbook_reference.precision import compute_dtype
from gradbook_reference.statistics import Statistics


class _Settings(NamedTuple):
    fused: bool
    inplace_backward: bool
    options: Options


class _Inputs(NamedTuple):
    logits: Tensor
    target: Tensor
    weights: Weights


class _Saved(NamedTuple):
    logits: Tensor
    weights: Weights
    target: Tensor  # the checked labels
    n_counted: Tensor
    stats: Statistics


def _loss(s: _Settings, z: Tensor, labels: Labels, weights: Weights) -> Loss:
    return implementation(s.fused).Loss(s.options, labels, z.shape[1], compute_dtype(z.dtype), *weights)


class _CrossEntropy(Op[_Settings, _Inputs, LossOutputs, _Saved]):
    def forward(self, s: _Settings, inputs: _Inputs) -> LossOutputs:
        z, target, weights = inputs
        labels = checked_labels(s.fused, target, z.shape[1], s.options.ignore_index, s.options.excluded_class)
        loss = _loss(s, z, labels, weights)
        stats = implementation(s.fused).cross_entropy.forward(z, loss.target, loss.classes, s.options.wanted)
        return loss_outputs(loss, stats, labels.counted)

    def save(self, inputs: _Inputs, outputs: LossOutputs) -> _Saved:
        assert outputs.n_counted is not None
        return _Saved(inputs.logits, inputs.weights, outputs.target, outputs.n_counted, outputs.stats)

    def backward(
        self, s: _Settings, needs: Flags, saved: _Saved, grad: LossOutputs, out: Tensor | None = None
    ) -> Tensors:
        z, weights, target, n_counted, stats = saved
        dz = torch.empty_like(z, memory_format=torch.contiguous_format) if out is None else out
        loss = _loss(s, z, Labels(target, n_counted, valid=n_counted), weights)  # `valid` is not read again
        terms = loss.terms(stats, grad.loss)
        implementation(s.fused).cross_entropy.backward(z, target, loss.classes, terms, dz)
        return (dz,)

    def eager_backward(self, s: _Settings, needs: Flags, saved: _Saved, grad: LossOutputs) -> Tensors:
        z = saved.logits.detach()
        rows_are_apart = z.stride(1) == 1 and z.stride(0) >= z.shape[1]
        if not (s.inplace_backward and rows_are_apart):
            return self.backward(s, needs, saved, grad)
        torch.autograd.graph.increment_version(z)  # so that whatever else saved the logits raises
        return self.backward(s, needs, saved, grad, out=z)

    def fake_forward(self, s: _Settings, inputs: _Inputs) -> LossOutputs:
        return fake_outputs(s.options, inputs.logits, inputs.target, inputs.target.new_empty(()))

    def fake_backward(self, s: _Settings, needs: Flags, saved: _Saved, grad: LossOutputs) -> Tensors:
        return (saved.logits.new_empty(saved.logits.shape),)


CROSS_ENTROPY = _CrossEntropy("cross_entropy", _Settings, _Inputs, LossOutputs, _Saved)


def _across_gaps(s: _Settings, logits: Tensor, target: Tensor, weights: Weights) -> tuple[Tensor, LossStats]:
    rows = Gapped(logits)
    if weights.token_weights is not None:
        weights = weights._replace(token_weights=rows.by_row(weights.token_weights, 0))
    inputs = _Inputs(rows.matrix, rows.by_row(target, s.options.ignore_index), weights)
    loss, report, *_ = CROSS_ENTROPY(s._replace(inplace_backward=False), inputs)  # the gaps are not ours
    loss, *fields = [x if x is None or x.ndim == 0 else rows.by_token(x) for x in (loss, *report)]
    return loss, LossStats(*fields)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    inplace_backward: bool = False,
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
) -> Any:
    r"""Cross-entropy and its relatives, with the classes in the last dimension.

    With $u = c \tanh(s\,z / c)$ and $p = \operatorname{softmax}(u)$, a token with target $y$ has the loss

    $$
    t \Big[ -(1 - \varepsilon)\, w_y \log p_y - \frac{\varepsilon}{V} \sum_j w_j \log p_j
    + \lambda \operatorname{lse}(u)^2 \Big]
    $$

    Forward reads the logits once and keeps a few numbers for each token. Backward reads them again and
    writes the gradient. No softmax and no float32 copy is ever stored.

    Args:
        logits: $z$, `[..., vocab]`.
        target: `[...]`, integer classes. Or `[..., vocab]`, probabilities of any float dtype, as in
            `F.cross_entropy`: they need not sum to 1, they may require grad, and the mean divides by the
            number of tokens. A negative one is an error, like a bad label. `excluded_class`, `l2warp` and
            `return_stats` need classes.
        inplace_backward: Let backward write the gradient over `logits`, which saves a buffer of their size.
            Anything that still needs them in backward, a second backward included, then raises. It has no
            effect under `torch.compile`, or on logits whose rows overlap, have gaps within them or are
            unevenly spaced.
        ignore_index: A token with this target adds nothing, whatever its logits hold, NaN included.
        reduction: `"mean"`, `"sum"` or `"none"`. The mean divides by the number of counted tokens, or by the
            sum of their class weights. It is 0, with zero gradients, when nothing counts.
        label_smoothing: $\varepsilon$, from 0 to 1, as in `F.cross_entropy`.
        class_weights: $w$, `[vocab]`, as in `F.cross_entropy`. They do not scale the z-loss.
        logit_scale: $s$, above 0.
        softcap: $c$, above 0. With None, $u = s\,z$.
        z_loss: $\lambda$, at least 0.
        token_weights: $t$, `[...]`, of any sign. The mean's divisor does not change.
        excluded_class: A class with probability 0, even under a cap. Smoothing spreads over the others. It
            is not a valid target.
        l2warp: Leaves the value alone, and adds `l2warp * max(z) / N`, times the upstream gradient, to the
            gradient at each row's largest raw logit. N is all tokens: ignored rows take part. Not with
            `reduction="none"`.
        return_stats: Also return a [`LossStats`][gradbook.LossStats].

    Returns:
        The loss in float32 (float64 for float64): a scalar, or `[...]` with 0 where ignored. With
            `return_stats`, the pair `(loss, stats)`.

    Raises:
        TypeError: for a wrong dtype.
        ValueError: for a wrong shape, device or option; for weights that require grad; and on the CPU for a
            label outside the vocabulary, which on a GPU trips a device-side assert.

    Examples:
        >>> logits = torch.tensor([[2.0, 0.0], [0.0, 0.0]])
        >>> gb.cross_entropy(logits, torch.tensor([0, -100]))
        tensor(0.1269)
        >>> gb.cross_entropy(logits, torch.tensor([[0.75, 0.25], [0.5, 0.5]]))
        tensor(0.6600)

        A causal model's sum and count, for gradient accumulation:

        >>> logits, labels = torch.zeros(1, 4, 8), torch.tensor([[3, 5, -100, 2]])
        >>> shifted = logits[:, :-1], labels[:, 1:]
        >>> loss_sum, stats = gb.cross_entropy(*shifted, reduction="sum", return_stats=True)
        >>> loss_sum, stats.count
        (tensor(4.1589), tensor(2))
    """
    op = "cross_entropy"
    check_float(op, "logits", logits)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(
            f"{op}: logits has shape {tuple(logits.shape)}, but needs a last dimension of classes"
        )
    vocab = logits.shape[-1]
    given = Options(
        ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, excluded_class, l2warp,
        return_stats,
    )  # fmt: skip
    options = check_options(op, given, vocab)
    check_flag(op, "inplace_backward", inplace_backward)
    if isinstance(target, Tensor) and target.is_floating_point() and target.dim() == logits.dim():
        return soft_cross_entropy(logits, target, options, class_weights, token_weights, inplace_backward)
    flat_target = check_target(op, target, "logits", logits)
    weights = check_weights(op, class_weights, token_weights, target, vocab)
    settings = _Settings(use_triton(logits), inplace_backward, options)
    if has_gaps(logits) and not options.l2warp:  # L2Warp would read the gaps, as it does any ignored row
        return result(*_across_gaps(settings, logits, flat_target, weights), options, target.shape)
    outputs = CROSS_ENTROPY(settings, _Inputs(logits.reshape(-1, vocab), flat_target, weights))
    return result(outputs.loss, outputs.report, options, target.shape)
