"""Who reads a decoder's output, and at which positions. The decoder's own arguments do not say."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradbook.hf.core.decline import Decline


@dataclass
class Reader:
    """The loss that a decoder's output goes to. The model announces it for the length of its forward.

    Attributes:
        model: The module whose forward calls the decoder. None if the decoder is called alone.
        labels: One for each token, or None.
        shift_labels: One for each position that predicts a token, or None.
        unknown: Why positions without a label may be read too, if they may.
        returns_logits: Whether the model's caller is given logits for every position.
        is_scoring: Whether this is one of TRL's scoring passes.
    """

    model: nn.Module | None
    labels: object = None
    shift_labels: object = None
    ignore_index: int = -100
    unknown: Decline | None = None
    returns_logits: bool = False
    is_scoring: bool = False

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or self.shift_labels is not None

    def scored(self, mask: Tensor) -> Tensor:
        """True at each position of the batch that the loss may read."""
        if self.model is None:  # only the user's word tells, and `Packing.unpack` checks it in backward
            return torch.zeros_like(mask, dtype=torch.bool)
        if not self.has_labels:
            return F.pad(mask[:, 1:] != 0, (0, 1))
        if self.labels is None:
            return self._counts(self.shift_labels, mask)
        counts = self._counts(self.labels, mask)
        counts = counts | F.pad(counts[:, 1:], (0, 1))  # most models shift their labels, and a few do not
        if self.shift_labels is not None:  # most models then ignore `labels`, and a few do not
            counts |= self._counts(self.shift_labels, mask)
        return counts

    def _counts(self, labels: object, mask: Tensor) -> Tensor:
        if not isinstance(labels, Tensor) or labels.shape != mask.shape:
            raise Decline("the labels do not have the shape of the batch")
        return labels.to(mask.device) != self.ignore_index
