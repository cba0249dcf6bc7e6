"""Trainer's label smoothing, computed by the fused head.

Trainer keeps the labels, and smooths the loss itself from the logits. So the labels are also sent into the
model under a keyword of ours, since DDP and FSDP need the loss to be made inside the model's forward.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from gradbook.hf.head.logits import DeferredLogits, is_no_logits

if TYPE_CHECKING:
    from transformers.trainer_pt_utils import LabelSmoother

KEYWORD = "gradbook_smoothing"


class Request(NamedTuple):
    labels: Tensor  # not yet shifted
    epsilon: float
    ignore_index: int


def with_loss(output: Any, request: Request) -> Any:
    """`output`, with the summed loss as its `loss`, if its logits are still deferred."""
    logits = output.get("logits") if isinstance(output, dict) else None
    if not isinstance(logits, DeferredLogits) or logits.shape[:-1] != request.labels.shape:
        return output
    target = F.pad(request.labels[..., 1:], (0, 1), value=request.ignore_index).to(logits.device)
    total = F.cross_entropy(
        logits.float().view(-1, logits.shape[-1]),  # type: ignore[arg-type]
        target.view(-1),
        ignore_index=request.ignore_index,
        reduction="sum",
        label_smoothing=request.epsilon,
    )
    return type(output)(**{**output, "loss": total})


class Smoother:
    """Takes the place of a trainer's `label_smoother`, and divides the head's summed loss by the tokens."""

    def __init__(self, stock: "LabelSmoother") -> None:
        self.stock = stock
        self.epsilon = stock.epsilon
        self.ignore_index = stock.ignore_index

    def __call__(self, output: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (isinstance(output, dict) and is_no_logits(output["logits"])):
            return self.stock(output, labels, *args, **kwargs)
        total = output["loss"]
        count = kwargs.get("num_items_in_batch")
        if count is None:
            count = (labels[..., 1:] != self.ignore_index).sum()
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)
