"""The inputs and outputs of a decoder that have an entry for each token, and so move when it is packed."""

import inspect
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Keywords
from gradbook.hf.core.view import view
from gradbook.hf.step.packing import Packing

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

PER_LAYER = "per_layer_inputs"  # Gemma 4's second embedding, of which each layer reads a slice
# Qwen3-VL adds a vision tower's features to the image tokens, after each of its first layers.
IMAGE_TOKENS = "visual_pos_masks"
IMAGE_FEATURES = "deepstack_visual_embeds"
ARGUMENTS = ("input_ids", "inputs_embeds", PER_LAYER, IMAGE_TOKENS, IMAGE_FEATURES)


def inputs_of(decoder: "PreTrainedModel", given: Keywords) -> dict[str, Tensor]:
    """What `for_forward` takes in place of the given `ARGUMENTS`. Each is [rows, length, ...].

    The embeddings run here, so that no graph holds a table's gradient.
    """
    ids = given.get("input_ids")
    x = given["inputs_embeds"] if ids is None else decoder.get_input_embeddings()(ids)
    inputs = {"inputs_embeds": x}
    if PER_LAYER in given:
        inputs[PER_LAYER] = given[PER_LAYER]
    elif ids is not None and getattr(decoder, "hidden_size_per_layer_input", None):
        takes_embeddings = "inputs_embeds" in inspect.signature(decoder.get_per_layer_inputs).parameters
        inputs[PER_LAYER] = decoder.get_per_layer_inputs(*[ids, x] if takes_embeddings else [ids])
    if given.get(IMAGE_FEATURES):
        features = torch.stack(list(given[IMAGE_FEATURES]), dim=1).to(x.device)
        spread = features.new_zeros(*x.shape[:2], *features.shape[1:])
        inputs[IMAGE_FEATURES] = spread.masked_scatter(given[IMAGE_TOKENS][..., None, None], features)
    return inputs


def for_forward(decoder: nn.Module, inputs: dict[str, Tensor]) -> tuple[nn.Module, Keywords]:
    """The `self` and the keywords with which the decoder's own forward takes those inputs."""
    if IMAGE_FEATURES not in inputs:
        return decoder, inputs
    # Its own method indexes by the mask, and so waits for the GPU.
    adding = view(decoder, {"_deepstack_process": lambda hidden, mask, x: hidden + x.to(hidden.dtype)})
    return adding, {**inputs, IMAGE_FEATURES: inputs[IMAGE_FEATURES].unbind(2)}


def unpacked(output: "ModelOutput", packing: Packing, check: bool) -> "ModelOutput":
    """`output`, with each tensor in the shape of the batch. `check` is that of `Packing.unpack`."""
    if packing.source is None:
        return output
    if output.get("router_logits"):  # always checked: a loss that balances the experts must mask the padding
        output.router_logits = _split(packing.unpack(_joined(output), check=True), _widths(output))
    output.last_hidden_state = packing.unpack(output.last_hidden_state, check)
    if output.get("hidden_states") is not None:
        output.hidden_states = tuple(
            x if x is None else packing.unpack(x, check) for x in output.hidden_states
        )
    return output


def tensors_of(output: "ModelOutput") -> list[Tensor]:
    """A decoder's output as a graph's: the last hidden state, and the routers' logits if there are any."""
    others = output.keys() - {"last_hidden_state", "router_logits"}
    if others:
        raise Decline(f"it also returns {max(others)}")
    return [output.last_hidden_state, _joined(output)] if output.get("router_logits") else [output[0]]


class Form:
    """What it takes to make a decoder's output again from `tensors_of` it."""

    def __init__(self, output: "ModelOutput") -> None:
        self._kind = type(output)
        self._widths = _widths(output) if "router_logits" in output else None

    def filled(self, hidden: Tensor, routers: Tensor | None = None) -> "ModelOutput":
        if self._widths is None:
            return self._kind(last_hidden_state=hidden)
        router_logits = () if routers is None else _split(routers, self._widths)
        return self._kind(last_hidden_state=hidden, router_logits=router_logits)


def _joined(output: "ModelOutput") -> Tensor:
    """The logits of all the routers side by side, as [rows, length, experts of every layer]."""
    rows, length = output.last_hidden_state.shape[:2]
    return torch.cat([x.reshape(rows, length, x.shape[-1]) for x in output.router_logits], dim=-1)


def _widths(output: "ModelOutput") -> list[tuple[int, bool]]:
    """For each router: its experts, and whether its logits are flat, with a row for each token."""
    return [(x.shape[-1], x.dim() == 2) for x in output.router_logits]


def _split(joined: Tensor, widths: list[tuple[int, bool]]) -> tuple[Tensor, ...]:
    pieces = joined.split([width for width, _ in widths], dim=-1)
    return tuple(x.flatten(0, 1) if is_flat else x for x, (_, is_flat) in zip(pieces, widths, strict=True))
