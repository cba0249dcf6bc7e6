"""Finds a model's decoders, and overrides them."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from gradbook.hf.core import hub
from gradbook.hf.core.override import REPLACED
from gradbook.hf.core.record import Tally
from gradbook.hf.core.subclass import override_of
from gradbook.hf.head.model import RootOverride
from gradbook.hf.head.probe import find_head
from gradbook.hf.step.decoder import FusedDecoder

_NO_DECODER = "it has no decoder that can be called alone"


def fuse_decoders(
    model: nn.Module, tally: Tally, pack: bool, replay: bool, trust_code: bool
) -> Iterator[tuple[str, FusedDecoder | str]]:
    """Each decoder's name, with its override or the reason why it has none."""
    options = " and ".join(name for name, on in {"pack": pack, "replay": replay}.items() if on)
    names = {module: name for name, module in model.named_modules()} if options else {}
    for decoder, root in _decoders(names).items():
        if decoder not in names or not _can_run_alone(decoder):
            tally.report_loss(options, _NO_DECODER)
            yield names[root], _NO_DECODER
        elif override_of(decoder) is not None or hub.has_foreign_forward(decoder):
            tally.report_loss(options, REPLACED)
            yield names[decoder], REPLACED
        else:
            if find_head(root) is not None and override_of(root) is None:
                above = RootOverride(root)
                above.shows_labels = True
                above.install(root, tally, True)
            override = FusedDecoder(decoder, pack, replay, trust_code)
            override.install(decoder, tally, False)
            yield names[decoder], override


def _decoders(modules: Iterable[Any]) -> dict[Any, Any]:
    """Each decoder, with the model around it: a language model if there is one, or else the outermost."""
    candidates = [module for module in modules if _is_decoder_only(module)]
    decoders: dict[Any, Any] = {}
    for module in candidates:
        if find_head(module) is not None:
            decoders.setdefault(module.get_decoder(), module)
    if candidates and not decoders:
        decoders[candidates[0].base_model] = candidates[0]
    return decoders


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
