"""Finds a model's decoder layers, and gives them one budget."""

from collections.abc import Container, Iterable
from typing import Any

from torch import nn

from gradbook.hf.memory import free_memory
from gradbook.hf.memory.budget import Budget
from gradbook.hf.memory.layer import BudgetedLayer


def _is_a(module: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _checkpointable(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if _is_a(module, "GradientCheckpointingLayer")]


class DecoderLayers:
    """The transformers model inside any wrappers, its decoder, and that decoder's layers."""

    def __init__(self, model: nn.Module) -> None:
        self.model = next((m for m in model.modules() if _is_a(m, "PreTrainedModel")), model)
        decoder = getattr(self.model, "get_decoder", lambda: model)()
        for body in (decoder, model):
            own = [m for child in body.children() if isinstance(child, nn.ModuleList) for m in child]
            found = _checkpointable(own) or _checkpointable(body.modules())
            inner = {module for layer in found for module in layer.modules() if module is not layer}
            self.body, self.layers = body, [m for m in dict.fromkeys(found) if m not in inner]
            if self.layers:
                return
        raise ValueError(
            "patch: activation_bytes and offload need the layers that transformers can checkpoint, and "
            f"{type(model).__name__} has none"
        )

    def overrides(
        self, limit: Any, offload: bool, fused: Container[nn.Module]
    ) -> dict[nn.Module, BudgetedLayer]:
        """An override for each layer. `fused` holds the model's fused modules."""
        if limit == "auto":
            free_memory.stepped_optimizers()
        uncounted = sum(child not in fused and self._saves(child) for child in self.body.children())
        budget = Budget(self.model, len(self.layers), limit, offload, uncounted)
        return {layer: BudgetedLayer(layer, budget, i) for i, layer in enumerate(self.layers)}

    def _saves(self, child: nn.Module) -> bool:
        """Whether that child of the decoder may save hidden states, outside any layer."""
        if isinstance(child, nn.Dropout):
            return child.p > 0
        if any(isinstance(module, nn.Embedding) or module in self.layers for module in child.modules()):
            return False
        return next(child.parameters(), None) is not None or "norm" in type(child).__name__.lower()
