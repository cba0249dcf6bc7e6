"""Finds a model's decoders, and overrides them."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from gradbook.hf import hub
from gradbook.hf.head_probe import find_head
from gradbook.hf.override import REPLACED
from gradbook.hf.root import RootOverride
from gradbook.hf.step.decoder import FusedDecoder
from gradbook.hf.subclass import override_of
from gradbook.hf.tally import Tally


def fuse_decoders(
    model: nn.Module, tally: Tally, pack: bool, replay: bool
) -> Iterator[tuple[str, FusedDecoder | str]]:
    """Each decoder's name, with its override or the reason why it has none."""
    names = {module: name for name, module in model.named_modules()} if pack or replay else {}
    decoders: dict[Any, Any] = {}
    for module in names:
        if _is_decoder_only(module) and (find_head(module) is not None or module is model):
            decoders.setdefault(
                module.get_decoder() if find_head(module) is not None else module.base_model, module
            )
    for decoder, root in decoders.items():
        if root is not decoder and find_head(root) is None:
            yield names[decoder], "its output goes to no language-model head"
        elif decoder not in names or not _can_run_alone(decoder):
            yield names[root], "it has no decoder that can be called alone"
        elif override_of(decoder) is not None or hub.has_foreign_forward(decoder):
            yield names[decoder], REPLACED
        else:
            if root is not decoder and override_of(root) is None:
                (above := RootOverride(root)).shows_labels = True
                above.install(root, tally, True)
            (override := FusedDecoder(decoder, pack, replay)).install(decoder, tally, False)
            yield names[decoder], override


def _can_run_alone(decoder: Any) -> bool:
    """Whether it has an embedding to run before it, and no head."""
    try:
        return (
            _is_decoder_only(decoder)
            and find_head(decoder) is None
            and isinstance(decoder.get_input_embeddings(), nn.Module)
        )
    except NotImplementedError:
        return False


def _is_decoder_only(module: Any) -> bool:
    return hasattr(type(module), "get_decoder") and not getattr(module.config, "is_encoder_decoder", False)
