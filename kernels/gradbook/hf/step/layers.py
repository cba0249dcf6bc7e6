"""The decoder's own forward, from the embeddings on, as a function of tensors that a graph can hold."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradbook.hf.core.override import Stock
from gradbook.hf.layers.steering import Rows
from gradbook.hf.step import attention, tokens
from gradbook.hf.step.call import Call
from gradbook.hf.step.packing import Packing


class Layers(NamedTuple):
    """`run(inputs)` is the decoder's output. `settings` has all else of the call that it depends on."""

    run: Callable[[dict[str, Tensor]], Any]
    inputs: dict[str, Tensor]
    settings: Hashable


def packed(module: nn.Module, stock: Stock, call: Call, packing: Packing) -> Layers:
    """On one row of real tokens, and any filler."""
    longest = packing.rows.longest
    inputs = {name: packing.pack(x) for name, x in tokens.inputs_of(module, call.tokens).items()}
    names = list(inputs)
    inputs["positions"] = packing.positions
    if packing.rows.starts is not None:
        inputs["starts"] = packing.rows.starts

    def run(inputs: dict[str, Tensor]) -> Any:
        arguments = attention.arguments(module, inputs["positions"], Rows(inputs.get("starts"), longest))
        arguments |= call.switches | {"return_dict": True, "output_hidden_states": call.hidden_states}
        decoder, given = tokens.for_forward(module, {name: inputs[name] for name in names})
        return stock(decoder, **given, **arguments)

    return Layers(run, inputs, (longest, *call.switches.items()))


def as_it_is(module: nn.Module, stock: Stock, call: Call) -> Layers:
    """With its padding and its boundaries, so that a graph serves this one shape."""
    tensors = {name: x for name, x in call.layout().items() if isinstance(x, Tensor)}
    constants = {name: x for name, x in call.layout().items() if name not in tensors} | call.switches
    constants |= {"use_cache": False, "return_dict": True, "output_hidden_states": False}

    def run(inputs: dict[str, Tensor]) -> Any:
        decoder, given = tokens.for_forward(module, inputs)
        return stock(decoder, **given, **constants)

    return Layers(run, tokens.inputs_of(module, call.tokens) | tensors, tuple(constants.items()))
