"""The losses as `torch.nn` modules."""

from typing import Any, Literal

from torch import Tensor, nn

import gradbook as gb
from gradbook.nn.printing import changed_options
from gradbook.ops.core.checks import check_choice

Reduction = Literal["mean", "sum", "none"]


class _Loss(nn.Module):
    """Holds an op's keywords as attributes. The tensors among them are buffers, and move with it."""

    _TENSORS = ("class_weights", "token_weights")

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        check_choice(type(self).__name__, "reduction", arguments["reduction"], ("mean", "sum", "none"))
        for name in (name for name in self._TENSORS if name in arguments):
            if isinstance(arguments[name], nn.Parameter):
                self.register_parameter(name, arguments[name])
            else:
                self.register_buffer(name, arguments[name], persistent=name == "class_weights")
        for name in self._defaults():
            if name not in self._TENSORS:
                setattr(self, name, arguments[name])

    @property
    def options(self) -> dict[str, Any]:
        # A module that an earlier release pickled lacks the newer keywords.
        return {name: getattr(self, name, default) for name, default in self._defaults().items()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "weight" in state_dict:  # torch.nn.CrossEntropyLoss's name
            state_dict[prefix + "class_weights"] = state_dict.pop(prefix + "weight")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _defaults(self) -> dict[str, Any]:
        raise NotImplementedError

    def _keywords(self, token_weights: Tensor | None) -> dict[str, Any]:
        return self.options if token_weights is None else {**self.options, "token_weights": token_weights}

    def extra_repr(self) -> str:
        return ", ".join(changed_options(self.options, self._defaults()))


class CrossEntropyLoss(_Loss):
    """`gradbook.cross_entropy` as a module, with the same keywords. Classes are the last dimension.

    It loads the state dict of `torch.nn.CrossEntropyLoss`, whose `weight` is `class_weights` here.

    Attributes:
        options: The keywords that it passes to the op, as a new dict. To change one, set its attribute.

    Examples:
        >>> gb.nn.CrossEntropyLoss()(torch.zeros(2, 4), torch.tensor([1, -100]))
        tensor(1.3863)
    """

    def __init__(
        self,
        *,
        inplace_backward: bool = False,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        class_weights: Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        token_weights: Tensor | None = None,
        excluded_class: int | None = None,
        l2warp: float = 0.0,
        return_stats: bool = False,
    ) -> None:
        super().__init__(locals())

    def _defaults(self) -> dict[str, Any]:
        return CrossEntropyLoss.__init__.__kwdefaults__ or {}

    def forward(self, logits: Tensor, target: Tensor, *, token_weights: Tensor | None = None) -> Any:
        """The loss of `[..., vocab]` logits against classes or probabilities, and these token weights."""
        return gb.cross_entropy(logits, target, **self._keywords(token_weights))


class LinearCrossEntropyLoss(_Loss):
    """`gradbook.linear_cross_entropy` as a module, with the same keywords.

    It owns no weight, so tying the head to the embedding is free: pass the embedding's weight.

    Attributes:
        options: The keywords that it passes to the op, as a new dict. To change one, set its attribute.

    Examples:
        >>> loss = gb.nn.LinearCrossEntropyLoss(z_loss=1e-4)
        >>> loss
        LinearCrossEntropyLoss(z_loss=0.0001)
        >>> loss(torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([1, 3]))
        tensor(1.3865)
    """

    def __init__(
        self,
        *,
        workspace_bytes: int | None = None,
        accumulate_fp32: bool = False,
        skip_ignored: bool = True,
        schedule: str = "auto",
        path: str = "auto",
        fp8_gradients: bool = False,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        class_weights: Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        token_weights: Tensor | None = None,
        excluded_class: int | None = None,
        l2warp: float = 0.0,
        return_stats: bool = False,
    ) -> None:
        super().__init__(locals())

    def _defaults(self) -> dict[str, Any]:
        return LinearCrossEntropyLoss.__init__.__kwdefaults__ or {}

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        *,
        low_rank: tuple[Tensor, Tensor] | None = None,
        token_weights: Tensor | None = None,
    ) -> Any:
        """The loss of `hidden @ weight.T + bias` against `target`, with this batch's token weights."""
        keywords = self._keywords(token_weights)
        return gb.linear_cross_entropy(hidden, weight, target, bias=bias, low_rank=low_rank, **keywords)


class LinearDivergenceLoss(_Loss):
    """`gradbook.linear_divergence` as a module, with the same keywords. It owns no weight.

    Attributes:
        options: The keywords that it passes to the op, as a new dict. To change one, set its attribute.

    Examples:
        >>> loss = gb.nn.LinearDivergenceLoss(beta=0.5)
        >>> loss(torch.ones(3, 2), torch.eye(2), torch.ones(3, 1), torch.tensor([[1.0], [-1.0]]))
        tensor(0.0895)
    """

    def __init__(
        self,
        *,
        beta: float = 0.0,
        temperature: float = 1.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_softcap: float | None = None,
        reduction: Reduction = "mean",
        workspace_bytes: int | None = None,
        accumulate_fp32: bool = False,
    ) -> None:
        super().__init__(locals())

    def _defaults(self) -> dict[str, Any]:
        return LinearDivergenceLoss.__init__.__kwdefaults__ or {}

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor:
        """The divergence between the two heads' predictions, over the tokens where `mask` is True."""
        heads = hidden, weight, teacher_hidden, teacher_weight
        return gb.linear_divergence(*heads, mask=mask, bias=bias, teacher_bias=teacher_bias, **self.options)


class LinearSoftCrossEntropyLoss(_Loss):
    """`gradbook.linear_soft_cross_entropy` as a module, with the same keywords. It owns no weight.

    Attributes:
        options: The keywords that it passes to the op, as a new dict. To change one, set its attribute.

    Examples:
        >>> ids, probs = torch.tensor([[1, 3]]), torch.tensor([[0.5, 0.5]])
        >>> gb.nn.LinearSoftCrossEntropyLoss()(torch.ones(1, 8), torch.zeros(4, 8), ids, probs)
        tensor(1.3863)
    """

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        temperature: float = 1.0,
        reduction: Reduction = "mean",
        workspace_bytes: int | None = None,
    ) -> None:
        super().__init__(locals())

    def _defaults(self) -> dict[str, Any]:
        return LinearSoftCrossEntropyLoss.__init__.__kwdefaults__ or {}

    def forward(
        self, hidden: Tensor, weight: Tensor, ids: Tensor, probs: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """The loss of `hidden @ weight.T + bias` against `[..., K]` ids and their probabilities."""
        return gb.linear_soft_cross_entropy(hidden, weight, ids, probs, bias=bias, **self.options)
