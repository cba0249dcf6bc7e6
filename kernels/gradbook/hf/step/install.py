"""Finds a model's decoders, and overrides them."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from torch import nn

from gradbook.hf.core import hub
from gradbook.hf.core.decline import REPLACED, Decline
from gradbook.hf.core.record import History, Record
from gradbook.hf.core.subclass import override_of
from gradbook.hf.head.model import ModelOverride
from gradbook.hf.head.probe import find_head
from gradbook.hf.step.decoder import DecoderOverride

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NO_DECODER = Decline("it has no decoder that can be called alone")


def override_decoders(
    model: nn.Module, record: Record, options: list[str], trust_code: bool
) -> Iterator[tuple[str, DecoderOverride | Decline]]:
    """Each decoder's name, with its override or the reason why it has none.

    Args:
        options: Those of "pack" and "replay" that are on.
    """
    names = {module: name for name, module in model.named_modules()}
    for decoder, root in _decoders(names).items():
        if decoder not in names or not _can_run_alone(decoder):
            record.tell(" and ".join(options), _NO_DECODER)
            yield names[root], _NO_DECODER
        elif override_of(decoder) is not None or hub.has_foreign_forward(decoder):
            record.tell(" and ".join(options), REPLACED)
            yield names[decoder], REPLACED
        else:
            if find_head(root) is not None and override_of(root) is None:
                ModelOverride(root, announces=True).install(root, record)
            override = DecoderOverride(decoder, {option: History() for option in options}, trust_code)
            override.install(decoder, record)
            yield names[decoder], override


def _decoders(modules: Iterable["PreTrainedModel"]) -> dict["PreTrainedModel", "PreTrainedModel"]:
    """Each decoder, with the model around it: a language model if there is one, or else the outermost."""
    candidates = [module for module in modules if _is_decoder_only(module)]
    decoders: dict[PreTrainedModel, PreTrainedModel] = {}
    for module in candidates:
        if find_head(module) is not None:
            decoders.setdefault(module.get_decoder(), module)
    if candidates and not decoders:
        decoders[candidates[0].base_model] = candidates[0]
    return decoders


def _can_run_alone(decoder: "PreTrainedModel") -> bool:
    """Whether `decoder` has an input embedding and no head."""
    try:
        return (
            _is_decoder_only(decoder)
            and find_head(decoder) is None
            and isinstance(decoder.get_input_embeddings(), nn.Module)
        )
    except NotImplementedError:
        return False


def _is_decoder_only(module: nn.Module) -> bool:
    return hasattr(type(module), "get_decoder") and not getattr(module.config, "is_encoder_decoder", False)
