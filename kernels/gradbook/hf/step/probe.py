"""Proves that a decoder gives the same results on packed rows, and that they do not leak into each other.

The decoder's own code runs, on a `Miniature`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.layers import steering
from gradbook.hf.step import attention, masks
from gradbook.hf.step.miniature import Miniature
from gradbook.hf.step.packing import Rows, packing_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MASK = ((1, 1, 1, 1, 1, 1, 1, 1, 1), (0, 0, 1, 1, 1, 1, 1, 1, 1), (1, 1, 1, 1, 1, 1, 1, 0, 0))
_NOT_ATTENTION = ("conv", "linear", "mamba", "recurrent", "hybrid")  # in a config's `layer_types`
_DIFFERS = "packed rows give other results than padded ones"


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


@contextmanager
def _probing() -> Iterator[None]:
    with probe.declining(), probe.isolated(), torch.no_grad():
        yield


class Trial:
    """Making one shows that the decoder may be given embeddings in place of ids, or raises `Decline`.

    Attributes:
        attention_has_positions: After `packed`, whether its attention function is given `position_ids`.
        mask_has_positions: After `packed`, whether its masks keep a flattened row's sequences apart.
    """

    attention_has_positions = False
    mask_has_positions = False

    def __init__(self, decoder: "PreTrainedModel") -> None:
        with _probing():
            self.miniature = Miniature(decoder)
            self.model = self.miniature.model
            self.real = torch.tensor(_MASK, dtype=torch.bool)
            pad = getattr(decoder.config, "pad_token_id", None) or 0  # RoBERTa's positions skip that id
            ids = torch.randint(3, 16, self.real.shape).masked_fill(~self.real, pad)
            self.embeddings = self.model.get_input_embeddings()(ids)
            expected = self.model(input_ids=ids, attention_mask=self.real.long(), use_cache=False)[0]
            if not self._agree(self._run_padded(), expected):
                raise Decline("it needs the token ids, and not only their embeddings")

    def packed(self) -> list[str]:
        """The names of the decoder's attention layers. Raises `Decline` if its rows cannot be packed."""
        from transformers import AttentionInterface

        AttentionInterface.register(steering.NAME, attention.packed_attention)
        self._check_mixers()
        names = self.miniature.names
        layers = [m for m, name in names.items() if name and "config" in vars(m) and hasattr(m, "is_causal")]
        if not layers:
            raise Decline("it has no attention layer that transformers' interface serves")
        with _probing():
            self.attention_has_positions = masks.check(
                self.miniature, self.embeddings.clone(), self.real.long()
            )
            self.miniature.shorten_windows()
            expected = self._run_padded()
            self.mask_has_positions = self._splits_a_flattened_row()
            for layer in layers:
                vars(layer)["config"] = steering.PackedConfig(layer.config)
            self._check_packed(expected)
            self._check_training()
        return [names[layer] for layer in layers]

    def _check_mixers(self) -> None:
        """Decline layers that mix tokens without attention. They would fail later, with an unclear error."""
        for kind in getattr(self.model.config, "layer_types", None) or ():
            if any(word in kind for word in _NOT_ATTENTION):
                raise Decline(f"its {kind} layers would carry each row into the next")
        if any(isinstance(module, nn.Conv1d) for module in self.miniature.names):
            raise Decline("its convolutions would carry each row into the next")

    def _check_packed(self, expected: Tensor) -> None:
        if self._leaks():
            raise Decline("its rows leak into each other when they are packed")
        if not self._agree(self._run_packed(self.embeddings), expected):
            raise Decline(_DIFFERS)
        row = self.embeddings[:1].repeat(2, 1, 1)  # rows without padding are not joined
        positions = torch.arange(row.shape[1]).expand(row.shape[:2])
        whole = self.model(**attention.arguments(row, positions, Rows(None, row.shape[1])))[0]
        if not _close(whole[1], expected[0]):
            raise Decline(_DIFFERS)

    def _check_training(self) -> None:
        before = [x.clone() for x in self.model.buffers()]
        self.model.train()
        if self._leaks():
            raise Decline("in training, its rows leak into each other when they are packed")
        if not all(map(torch.equal, self.model.buffers(), before)):
            raise Decline("it keeps statistics of its tokens in a buffer, and padding counts in them")

    def _splits_a_flattened_row(self) -> bool:
        """Whether a sequence gives the same results after another one as alone."""
        row = self.embeddings[:1]
        positions = torch.arange(self.real.shape[1])[None]
        alone = self.model(inputs_embeds=row.clone(), position_ids=positions, use_cache=False)[0]
        both = torch.cat([row.flip(1), row], 1)
        after = self.model(inputs_embeds=both, position_ids=positions.repeat(1, 2), use_cache=False)[0]
        return _close(after[:, row.shape[1] :], alone)

    def _agree(self, hidden: Tensor, expected: Tensor) -> bool:
        return _close(hidden[self.real], expected[self.real])

    def _leaks(self) -> bool:
        """Whether NaN in the middle row reaches a neighbour. Even the faintest leak carries it."""
        poisoned = self.embeddings.index_fill(0, torch.tensor([1]), torch.nan)
        return not self._run_packed(poisoned)[::2].isfinite().all()

    def _run_padded(self) -> Tensor:
        return self.model(
            inputs_embeds=self.embeddings.clone(), attention_mask=self.real.long(), use_cache=False
        )[0]

    def _run_packed(self, embeddings: Tensor) -> Tensor:
        real = self.real
        positions = torch.arange(real.shape[1]).expand(real.shape)
        first = real & (real.cumsum(1) == 1)
        packing = packing_of(real.numpy(), first.numpy(), positions.numpy(), False, embeddings.device)
        with _NoNumbering(packing.real):
            output = self.model(
                **attention.arguments(packing.pack(embeddings), packing.positions, packing.rows)
            )
        return packing.unpack(output[0])


def _close(x: Tensor, expected: Tensor) -> bool:
    return bool((x - expected).norm() <= 1e-4 * expected.norm())
