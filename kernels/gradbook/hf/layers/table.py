"""The kinds of layer that the patch fuses. A new kind needs its own file, and a row here."""

from torch import nn

from gradbook.hf.core import hub, probe
from gradbook.hf.core.decline import REPLACED
from gradbook.hf.core.override import Override
from gradbook.hf.core.record import Record
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers.attention import FusedAttention
from gradbook.hf.layers.delta_layer import FusedDeltaLayer
from gradbook.hf.layers.experts import FusedExperts
from gradbook.hf.layers.mlp import FusedMLP
from gradbook.hf.layers.norm import FusedNorm
from gradbook.hf.layers.short_conv import FusedShortConv

# In the order of the report. A module is probed as the first kind for which it is a candidate.
LAYERS: list[type[Override]] = [
    FusedNorm,
    FusedAttention,
    FusedDeltaLayer,
    FusedShortConv,
    FusedMLP,
    FusedExperts,
]


def kind_of(module: nn.Module) -> type[Override] | None:
    """The row that `module` is a candidate for, if any."""
    for kind in LAYERS:
        if kind.is_candidate(module):
            return kind
    return None


def probed(kind: type[Override], module: nn.Module, record: Record) -> Override:
    """An override for `module`, or else `Decline`. Layers that are alike share one probe."""
    is_replaced = hub.has_foreign_forward(module) if kind.method == "forward" else kind.method in vars(module)
    if is_replaced and not kind.may_be_wrapped:
        raise REPLACED.copy()
    earlier = record.probed.setdefault(stock_class(module), [])
    with probe.declining():
        for each in earlier:
            sibling = each.for_sibling(module) if type(each) is kind else None
            if sibling is not None:
                return sibling
        earlier.append(kind(module))
    return earlier[-1].copy()
