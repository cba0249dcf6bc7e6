"""The probe's verdict on a decoder, for as long as it holds."""

from typing import Any

from torch import nn

from gradbook.hf.code import Code
from gradbook.hf.override import Unfusable
from gradbook.hf.step.attention import SteeredAttention
from gradbook.hf.step.probe import Trial
from gradbook.hf.subclass import override_of, stock_class
from gradbook.hf.tally import Tally


class Proof:
    """Making one probes the decoder, and readies its attention layers for packed rows.

    Attributes:
        failure: Why the decoder cannot run on packed rows, if it cannot.
        takes_embeddings: Whether it may be given embeddings in place of ids. A replay needs only that.
        code: The forward of each of its classes, with their helpers.
    """

    def __init__(self, decoder: Any, tally: Tally) -> None:
        self.failure: str | None = None
        self.takes_embeddings = False
        self.attentions: list[nn.Module] = []
        try:
            trial, self.takes_embeddings = Trial(decoder), True
            self.attentions = [decoder.get_submodule(name) for name in trial.packed()]
        except Unfusable as reason:
            self.failure = str(reason)
        for layer in self.attentions:
            if override_of(layer) is None:
                SteeredAttention(layer).install(layer, tally, False)
        self._outline, self.code = _outline(decoder), Code()
        for kind in {stock_class(module) for module in decoder.modules()}:
            self.code.add_method(kind, "forward")

    def holds(self, decoder: Any) -> bool:
        """Whether the decoder has the same layers, config and code."""
        return self.code.replaced() is None and self._outline == _outline(decoder)


def _outline(decoder: Any) -> Any:
    _, *below = decoder.modules()
    return [(m, stock_class(m), vars(m).get("forward")) for m in below], decoder.config.to_dict()
