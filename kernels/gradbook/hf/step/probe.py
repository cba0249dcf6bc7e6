"""Proves that a decoder gives the same results on packed rows, and that they do not leak into each other.

The decoder's own code runs, on a `Miniature`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.layers import steering
from gradbook.hf.step import attention, call, masks, tokens
from gradbook.hf.step.miniature import Miniature, MixerStandIn
from gradbook.hf.step.packing import packing_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MASK = ((1, 1, 1, 1, 1, 1, 1, 1, 1), (0, 0, 1, 1, 1, 1, 1, 1, 1), (1, 1, 1, 1, 1, 1, 1, 0, 0))
_NOT_ATTENTION = ("conv", "linear", "mamba", "recurrent", "hybrid")  # in a config's `layer_types`
_NAME = "gradbook_probed"  # in transformers' `AttentionInterface`
_DIFFERS = "packed rows give other results than padded ones"

Inputs = dict[str, Tensor]


class _NoNumbering(torch.overrides.TorchFunctionMode):
    """Distorts `arange(tokens)`, to expose a model that takes a token's index in the row for its position.

    In a row as short as the probe's, that mistake might not show otherwise.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.arange and len(result) == self.tokens:
            return result * 1009 + 100_003
        return result


def _attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Packed attention, out of the reach of `_NoNumbering`: the op's reference does number the tokens."""
    with torch._C.DisableTorchFunction():
        return attention.packed_attention(*args, **kwargs)


@contextmanager
def _probing() -> Iterator[None]:
    with probe.declining(), probe.isolated(), torch.no_grad():
        yield


class Trial:
    """Making one shows that the decoder may be given embeddings in place of ids, or raises `Decline`.

    Attributes:
        seen: After `packed`, what each of its attention functions is given.
        mask_has_positions: After `packed`, whether its masks keep a flattened row's sequences apart.
        masks_mixers: After `packed`, whether each recurrent layer is given the padding mask.
        splitting_axes: After `packed`, the numbers of axes of positions with which they do so.
        mask_has_boundaries: After `packed`, whether those of a sparse model do so, given `cu_seq_lens_q`.
        extras: After `packed`, those of `Call.extras` that move with the tokens.
    """

    mask_has_positions = False
    mask_has_boundaries = False
    masks_mixers = False

    def __init__(self, decoder: "PreTrainedModel") -> None:
        self.seen: list[masks.Seen] = []
        self.extras: set[str] = set()
        self.splitting_axes: set[int] = set()
        with _probing():
            self.miniature = Miniature(decoder)
            self.model = self.miniature.model
            self.real = torch.tensor(_MASK, dtype=torch.bool)
            self.positions = torch.arange(self.real.shape[1]).expand(self.real.shape)
            pad = getattr(decoder.config, "pad_token_id", None) or 0  # RoBERTa's positions skip that id
            ids = torch.randint(3, 16, self.real.shape).masked_fill(~self.real, pad)
            self.inputs = tokens.inputs_of(self.model, {"input_ids": ids})
            if not self._agree(self._run_padded(self.inputs), self._run_padded({"input_ids": ids})):
                raise Decline("it needs the token ids, and not only their embeddings")

    def packed(self) -> list[str]:
        """The names of the decoder's attention layers. Raises `Decline` if its rows cannot be packed."""
        from transformers import AttentionInterface

        AttentionInterface.register(steering.NAME, attention.packed_attention)
        AttentionInterface.register(_NAME, _attention)
        mixers = [module for module in self.model.modules() if isinstance(module, MixerStandIn)]
        self._check_mixers(are_fused=bool(mixers))
        names = self.miniature.names
        layers = [m for m, name in names.items() if name and "config" in vars(m) and hasattr(m, "is_causal")]
        if not layers:
            raise Decline("it has no attention layer that transformers' interface serves")
        with _probing():
            self.seen = masks.check(self.miniature, _cloned(self.inputs), self.real.long())
            self.miniature.shorten_windows()
            _calm(names)
            expected = self._run_padded(self.inputs)
            self.masks_mixers = all(x.mask is not None and x.mask.bool().equal(self.real) for x in mixers)
            with_extras = list(self._run_with_extras())
            self.mask_has_positions = self._splits_a_flattened_row()
            sparse = [layer for layer in layers if steering.budget_of(layer) is not None]
            if sparse:
                starts = self.real.shape[1] * torch.arange(3, dtype=torch.int32)
                self.mask_has_boundaries = self._splits_a_flattened_row(cu_seq_lens_q=starts)
            for layer in sparse:
                vars(layer)["indexer"] = steering.no_indices
            for layer in layers:
                vars(layer)["config"] = steering.PackedConfig(layer.config, _NAME)
            self._check_packed(expected)
            if any(mixer.rows is None for mixer in mixers):
                raise Decline("its layers do not pass the boundaries on to its recurrent layers")
            for name, inputs, positions, padded in with_extras:
                with suppress(Decline), probe.declining():
                    if self._agree(self._run_packed(inputs, positions), padded):
                        self.extras.add(name)
            self._check_training()
        return [names[layer] for layer in layers]

    def _check_mixers(self, are_fused: bool) -> None:
        """Decline other layers that mix tokens. They would fail later, with an unclear error."""
        for kind in getattr(self.model.config, "layer_types", None) or ():
            if not are_fused and any(word in kind for word in _NOT_ATTENTION):
                raise Decline(f"its {kind} layers would carry each row into the next")
        if any(isinstance(module, nn.Conv1d) for module in self.miniature.names):
            raise Decline("its convolutions would carry each row into the next")

    def _run_with_extras(self) -> Iterator[tuple[str, Inputs, Tensor, Tensor]]:
        """For each extra that the decoder takes: its name, the inputs, the positions and the stock result."""
        has_axes = "mrope" in str(getattr(self.model.config, "rope_parameters", ""))
        if has_axes or any(hasattr(module, "mrope_section") for module in self.miniature.names):
            for count in 3, 4:
                positions = torch.randint(9, (count, *self.real.shape))
                with suppress(Decline), probe.declining():
                    padded = self._run_padded(self.inputs | {"position_ids": positions})
                    if self._splits_a_flattened_row(count):
                        self.splitting_axes.add(count)
                    yield call.axes(count), self.inputs, positions, padded
        if hasattr(self.model, "_deepstack_process"):
            where = self.real & (torch.rand(self.real.shape) < 0.5)
            features = list(torch.randn(2, int(where.sum()), self.inputs["inputs_embeds"].shape[2]).float())
            given = self.inputs | {tokens.IMAGE_TOKENS: where, tokens.IMAGE_FEATURES: features}
            with suppress(Decline), probe.declining():
                padded = self._run_padded(given)
                yield tokens.IMAGE_FEATURES, tokens.inputs_of(self.model, given), self.positions, padded

    def _check_packed(self, expected: Tensor) -> None:
        if self._leaks():
            raise Decline("its rows leak into each other when they are packed")
        if not self._agree(self._run_packed(self.inputs, self.positions), expected):
            raise Decline(_DIFFERS)
        twice = {name: x[[0, 0]] for name, x in self.inputs.items()}  # rows without padding are not joined
        rows = steering.Rows(None, self.real.shape[1])
        whole = self.model(**twice, **attention.arguments(self.model, self.positions[:2], rows))[0]
        if not _close(whole[1], expected[0]):
            raise Decline(_DIFFERS)

    def _check_training(self) -> None:
        before = [x.clone() for x in self.model.buffers()]
        self.model.train()
        if self._leaks():
            raise Decline("in training, its rows leak into each other when they are packed")
        if not all(map(torch.equal, self.model.buffers(), before)):
            raise Decline("it keeps statistics of its tokens in a buffer, and padding counts in them")

    def _splits_a_flattened_row(self, *axes: int, **boundaries: Tensor) -> bool:
        """Whether a sequence gives the same results after another one as alone, with that many axes."""
        row = {name: x[:1] for name, x in self.inputs.items()}
        both = {name: torch.cat([x.flip(1), x], 1) for name, x in row.items()}
        positions = self.positions[:1].expand(*axes, 1, -1)
        alone = self.model(**_cloned(row), position_ids=positions, use_cache=False)[0]
        after = self.model(**both, position_ids=positions.tile(2), use_cache=False, **boundaries)[0]
        return _close(after[:, positions.shape[-1] :], alone)

    def _agree(self, hidden: Tensor, expected: Tensor) -> bool:
        return _close(hidden[self.real], expected[self.real])

    def _leaks(self) -> bool:
        """Whether NaN in the middle row reaches a neighbour. Even the faintest leak carries it."""
        poisoned = self.inputs["inputs_embeds"].index_fill(0, torch.tensor([1]), torch.nan)
        output = self._run_packed(self.inputs | {"inputs_embeds": poisoned}, self.positions)
        return not output[::2].isfinite().all()

    def _run_padded(self, arguments: dict[str, Any]) -> Tensor:
        return self.model(**_cloned(arguments), attention_mask=self.real.long(), use_cache=False)[0]

    def _run_packed(self, inputs: Inputs, positions: Tensor) -> Tensor:
        real = self.real
        first = real & (real.cumsum(1) == 1)
        packing = packing_of(real.numpy(), first.numpy(), positions.numpy(), False, real.device)
        packed = {name: packing.pack(x) for name, x in inputs.items()}
        arguments = attention.arguments(self.model, packing.positions, packing.rows)
        decoder, given = tokens.for_forward(self.model, packed)
        with _NoNumbering(packing.real):
            output = decoder(**given, **arguments)
        return packing.unpack(output[0])


def _calm(modules: Iterable[Any]) -> None:
    """Gemma 4 does not scale its scores, and shrinks its residual stream after each layer.

    With random weights, the first amplifies float32's rounding, and the second hides an early layer's error.
    """
    for module in modules:
        if getattr(module, "scaling", None) == 1 and hasattr(module, "head_dim"):
            module.scaling = module.head_dim**-0.5
        if isinstance(getattr(module, "layer_scalar", None), Tensor):
            module.layer_scalar.fill_(1)


def _cloned(arguments: dict[str, Any]) -> dict[str, Any]:
    """Some decoders write over their input."""
    return {name: x.clone() if isinstance(x, Tensor) else x for name, x in arguments.items()}


def _close(x: Tensor, expected: Tensor) -> bool:
    return bool((x - expected).norm() <= 1e-4 * expected.norm())
