"""What is known of a decoder, for as long as its guard holds."""

from torch import nn

from gradbook.hf.core import code
from gradbook.hf.core.guard import Guard
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.step import obstacles
from gradbook.hf.step.busy import Trained
from gradbook.hf.step.proof import Proof


class State:
    """It holds no reference to the decoder, which owns it.

    Attributes:
        modules: Those below the decoder, but for the embedding, which no graph holds.
        obstacle: Why they can be neither packed nor replayed, if there is a reason.
        uncapturable: Why a graph of them would be wrong, if it would.
        trained: How large the trained weights of a layer are.
        proof: The `Proof` that is known to hold for this state.
    """

    def __init__(self, decoder: nn.Module, trust_code: bool) -> None:
        layers = obstacles.layers_of(decoder)
        self.modules = list(layers.values())
        self.obstacle = obstacles.of_layers(decoder, layers, trust_code)
        self.uncapturable = obstacles.to_capture(layers)
        self.trained = Trained.of(self.modules, getattr(decoder.config, "num_hidden_layers", None) or 1)
        self.proof: Proof | None = None
        kinds = {stock_class(module) for module in (decoder, *self.modules)}
        self.guard = Guard(decoder, layers, map(code.of, kinds), addresses=True)
