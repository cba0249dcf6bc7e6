"""Finds a model's decoder layers, and gives them one budget."""

from collections.abc import Container, Iterable

from torch import nn

from gradbook.hf.memory import free_memory
from gradbook.hf.memory.budget import Budget, Limit
from gradbook.hf.memory.layer import BudgetedLayer


def _inherits(module: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _checkpointable(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if _inherits(module, "GradientCheckpointingLayer")]


def _layers_of(body: nn.Module) -> list[nn.Module]:
    """The outermost checkpointable layers, each once. Those in the body's own lists take precedence."""
    listed = [layer for child in body.children() if isinstance(child, nn.ModuleList) for layer in child]
    found = _checkpointable(listed) or _checkpointable(body.modules())
    nested = {module for layer in found for module in layer.modules() if module is not layer}
    return [layer for layer in dict.fromkeys(found) if layer not in nested]


class DecoderLayers:
    """The transformers model inside any wrappers, its decoder, and that decoder's layers."""

    def __init__(self, model: nn.Module) -> None:
        self.model = next((m for m in model.modules() if _inherits(m, "PreTrainedModel")), model)
        get_decoder = getattr(self.model, "get_decoder", None)
        decoder = model if get_decoder is None else get_decoder()
        for body in (decoder, model):
            self.body = body
            self.layers = _layers_of(body)
            if self.layers:
                return
        raise ValueError(
            "patch: activation_bytes and offload need the layers that transformers can checkpoint, and "
            f"{type(model).__name__} has none"
        )

    def overrides(
        self, limit: Limit, offload: bool, fused: Container[nn.Module]
    ) -> dict[nn.Module, BudgetedLayer]:
        """An override for each layer. `fused` holds the model's fused modules."""
        if limit == "auto":
            free_memory.stepped_optimizers()  # start watching before the first step
        uncounted = sum(
            child not in fused and self._saves_hidden_states(child) for child in self.body.children()
        )
        budget = Budget(self.model, len(self.layers), limit, offload, uncounted)
        return {layer: BudgetedLayer(layer, budget, i) for i, layer in enumerate(self.layers)}

    def _saves_hidden_states(self, child: nn.Module) -> bool:
        """Whether that child of the decoder may save hidden states, outside any layer."""
        if isinstance(child, nn.Dropout):
            return child.p > 0
        if any(isinstance(module, nn.Embedding) or module in self.layers for module in child.modules()):
            return False
        return next(child.parameters(), None) is not None or "norm" in type(child).__name__.lower()
