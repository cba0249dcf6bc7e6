"""A decoder's arguments, if every one of them is understood."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradbook.hf.core.context import context
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Keywords
from gradbook.hf.layers.attention_mask import is_square
from gradbook.hf.step import obstacles, tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LAYOUT = ("attention_mask", "position_ids")
# With these a collator says where its sequences start.
CUMULATIVE = ("cu_seq_lens_q", "cu_seq_lens_k")
LONGEST = ("max_length_q", "max_length_k")
_BOUNDARIES = (*CUMULATIVE, *LONGEST, "seq_idx")
# A model hands these down to its decoder, which does not use them.
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "ignore_index", "logits_to_keep")
# Each with the values that are understood.
_SWITCHES = {"output_attentions": (False,), "output_router_logits": (False, True), "is_causal": (True,)}
_UNDERSTOOD = frozenset(
    {*tokens.ARGUMENTS, *_LAYOUT, *_BOUNDARIES, *_FOR_THE_LOSS, "return_dict", "output_hidden_states"}
)


@dataclass(frozen=True)
class Call:
    """One call of a decoder.

    Attributes:
        batch: The token ids, [rows, length], or their embeddings, [rows, length, width].
        tokens: The arguments that have an entry for each token, `batch` among them.
        masks: The masks that an outer model has built, by the type of layer. `mask` is None then.
        positions: [rows or 1, length]; or with 3 or 4 axes in front, for images.
        boundaries: The arguments with which a collator says where its sequences start.
        switches: The arguments that override a setting of the config, such as `output_attentions=False`.
        hidden_states: Its `output_hidden_states`.
        fills_cache: Whether the stock decoder would return a KV cache, because its config asks for one.
    """

    batch: Tensor
    tokens: Keywords
    mask: Tensor | None
    masks: dict[str, Tensor | None]
    positions: Tensor | None
    boundaries: Keywords
    switches: Keywords
    hidden_states: object
    return_dict: bool
    fills_cache: bool

    @property
    def returns_hidden_states(self) -> bool:
        return self.hidden_states is not False and self.hidden_states is not None  # 0 selects a layer

    @property
    def axes(self) -> int | None:
        """How many axes its positions have, if they have several."""
        return len(self.positions) if self.positions is not None and self.positions.dim() == 3 else None

    @property
    def extras(self) -> list[str]:
        """What only some decoders take. The probe must have shown that it moves with the tokens."""
        extras = [tokens.IMAGE_FEATURES] if self.tokens.get(tokens.IMAGE_FEATURES) else []
        if self.axes is not None:
            extras.append(axes(self.axes))
        return extras

    def obstacle_to_replay(self, is_packed: bool) -> Decline | None:
        """Why this call cannot be replayed, or None. A graph has fixed outputs, and fills no cache."""
        if self.returns_hidden_states:
            return Decline("the call has output_hidden_states")
        if self.masks and not is_packed:
            return Decline("its masks are built outside the decoder, and the step is not packed", warns=False)
        is_flattened = self.boundaries or (self.positions is not None and self.mask is None)
        if self.fills_cache and is_flattened and not is_packed:
            return Decline("transformers reads a flattened row otherwise with a cache; pass use_cache=False")
        return None

    def layout(self) -> Keywords:
        """The arguments that say how the tokens lie in the batch."""
        given = {"attention_mask": self.mask, "position_ids": self.positions}
        return {name: x for name, x in given.items() if x is not None} | self.boundaries


def axes(count: int) -> str:
    """The name of that extra."""
    return f"position_ids with {count} axes"


def understand(decoder: "PreTrainedModel", arguments: Keywords) -> Call:
    """The call with those arguments, by name. Raises `Decline` if any is not understood."""
    config = decoder.config
    given = {name: x for name, x in arguments.items() if x is not None}
    switches = {name: x for name, x in given.items() if type(x) is bool and x in _SWITCHES.get(name, ())}
    if "output_attentions" not in given and getattr(config, "output_attentions", False):
        raise Decline("the call has output_attentions")
    use_cache = given.pop("use_cache", getattr(config, "use_cache", False))
    if use_cache and arguments.get("use_cache") and context.unasked_cache is None:
        raise Decline("the call has use_cache")
    for name in given:
        if name not in _UNDERSTOOD and name not in switches:
            raise Decline(f"the call has {name}")
    if ("input_ids" in given) == ("inputs_embeds" in given):
        raise Decline("the call needs one of input_ids and inputs_embeds")
    batch = given["input_ids"] if "input_ids" in given else given["inputs_embeds"]
    masks = _take_masks(decoder, batch, given)
    _check_tensors(batch, given)
    checkpoints = getattr(decoder, "gradient_checkpointing", False) and decoder.training
    return Call(
        batch=batch,
        tokens={name: given[name] for name in tokens.ARGUMENTS if name in given},
        mask=given.get("attention_mask"),
        masks=masks,
        positions=given.get("position_ids"),
        boundaries={name: given[name] for name in _BOUNDARIES if name in given},
        switches=switches,
        hidden_states=given.get("output_hidden_states", config.output_hidden_states),
        return_dict=given.get("return_dict", config.return_dict),
        fills_cache=use_cache and not checkpoints,
    )


def _take_masks(decoder: "PreTrainedModel", batch: Tensor, given: Keywords) -> dict[str, Tensor | None]:
    """Take a mask for each type of layer out of `given`. FlashAttention's padding mask stays there."""
    if type(given.get("attention_mask")) is not dict:
        return {}
    masks = given.pop("attention_mask")
    built = [x for x in masks.values() if x is not None]
    if not obstacles.uses_flash(decoder):
        if not (masks and all(is_square(x, *batch.shape[:2]) for x in built)):
            raise Decline("its masks are not all square matrices")
        return masks
    if not built:
        given["attention_mask"] = torch.ones(batch.shape[:2], dtype=torch.bool, device=batch.device)
    elif all(type(x) is Tensor and torch.equal(x, built[0]) for x in masks.values()):
        given["attention_mask"] = built[0]
    else:
        raise Decline("its masks are not ordinary tensors")
    return {}


def _check_tensors(batch: Tensor, given: Keywords) -> None:
    dimensions = {"input_ids": 2, "inputs_embeds": 3, "attention_mask": 2, "position_ids": 2, "seq_idx": 2}
    dimensions |= {tokens.PER_LAYER: 4, tokens.IMAGE_TOKENS: 2}
    for name, dims in (dimensions | dict.fromkeys(CUMULATIVE, 1)).items():
        x = given.get(name)
        if x is None:
            continue
        if name == "position_ids" and type(x) is Tensor and x.dim() == 3 and len(x) in (3, 4):
            x = x[0]
        if type(x) is not Tensor or x.dim() != dims or x.device != batch.device or x.numel() == 0:
            raise Decline(f"{name} is not an ordinary tensor of {dims} dimensions, on the batch's device")
        rows = (len(batch), 1) if name == "position_ids" else (len(batch),)
        if dims > 1 and (len(x) not in rows or x.shape[1] != batch.shape[1]):
            raise Decline(f"{name} does not have the shape of the batch")
    if batch.is_meta:
        raise Decline("the batch is on the meta device")
    if "position_ids" in given and torch.is_floating_point(given["position_ids"]):
        raise Decline("position_ids are not integers")
    for name in LONGEST:
        if type(given.get(name, 0)) is not int:
            raise Decline(f"{name} is not an int")
