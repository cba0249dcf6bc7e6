"""Reads a batch as the stock model would: which tokens are padding, and where each sequence starts."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradbook.hf.core.decline import Decline
from gradbook.hf.core.reader import Reader
from gradbook.hf.core.subclass import override_of
from gradbook.hf.layers.attention_mask import Spans, spans_of
from gradbook.hf.step.call import CUMULATIVE, LONGEST, Call
from gradbook.hf.step.packing import Array, Packing, packing_of, whole_rows

_JOINED = "the model's own attention would let the sequences of a flattened row see each other"
_CARRIED = "the model's own recurrent layers would carry each sequence of a flattened row into the next"

Masks = Mapping[str, Tensor | None]


class Splitting(NamedTuple):
    """How the stock model finds the sequences of a flattened row.

    Attributes:
        flash: Whether it uses FlashAttention, which takes boundaries in place of a mask.
        by_positions: Whether its attention, or the mask for it, is given `position_ids`.
        windows: The window of each type of attention layer.
        mixers: The `splits_by` of its other layers that mix tokens.
        sdpa: Whether it uses SDPA, which is causal without a mask. Eager attention is not.
        by_axes: The numbers of axes of `position_ids` with which its mask splits a row, by the first axis.
        by_boundaries: Whether its mask splits a row by `cu_seq_lens_q`.
        budget: If its attention is sparse, the longest sequence in which no key is left out.
        masked: Its recurrent layers, if each is given the padding mask.
    """

    flash: bool
    by_positions: bool = False
    windows: Mapping[str | None, int | None] = {}
    mixers: frozenset[tuple[str, ...] | None] = frozenset()
    sdpa: bool = False
    by_axes: frozenset[int] = frozenset()
    by_boundaries: bool = False
    budget: int | None = None
    masked: tuple[nn.Module, ...] = ()


def read(call: Call, reader: Reader, splitting: Splitting, pack: bool, bucketed: bool) -> Packing:
    """The packing of the call's batch. Given a mask or positions, it waits once for the GPU.

    Without `pack`, it raises `Decline` unless each row is one whole sequence. No token then moves.
    """
    shape = call.batch.shape[:2]
    device = call.batch.device
    positions = torch.arange(shape[1], device=device) if call.positions is None else call.positions
    positions = positions.expand(*positions.shape[:-2], *shape)
    if not (call.layout() or call.masks):
        _check_budget(shape[1], splitting)
        return whole_rows(shape, positions, bucketed and pack)
    mask = _real_tokens(call.masks, shape) if call.masks else call.mask
    real, scored, on_host = _to_host(mask, reader, positions)
    spans = functools.cache(functools.partial(_spans, shape=shape))  # each reading waits for the GPU
    if not real.all():
        first = _starts_in_padded_rows(call, real, scored, reader)
    elif call.masks:
        first = spans(_any_built(call.masks)).starts()
        _check_boundaries(call, first)
    else:
        first = _starts_in_full_rows(call, on_host, splitting)
    if call.masks:
        _check_masks(call.masks, spans, real, first, splitting)
    if splitting.budget is not None:
        _check_budget(np.bincount(first[real].cumsum()).max(initial=0), splitting)
    if splitting.mixers:
        _check_mixers(call, real, first, splitting)
    if real.all() and not first[:, 1:].any():
        return whole_rows(shape, positions, bucketed and pack)
    if not pack:
        raise Decline("pack is off", warns=False)
    return packing_of(real, first, on_host, bucketed, device)


def _to_host(mask: Tensor | None, reader: Reader, positions: Tensor) -> tuple[Array, Array, Array]:
    """Which tokens are real, which are scored, and their positions."""
    if mask is None:
        everywhere = np.ones(positions.shape[-2:], bool)
        return everywhere, everywhere, positions.cpu().numpy()
    levels = mask != 0 if mask.is_floating_point() else mask
    arrays = torch.stack([levels, reader.scored(mask), *positions.reshape(-1, *mask.shape)]).cpu().numpy()
    if arrays[0].max() > 1:  # some libraries number a row's sequences there, and make attention read that
        raise Decline("attention_mask has other values than 0 and 1")
    return arrays[0] != 0, arrays[1] != 0, arrays[2:].reshape(positions.shape)


def _real_tokens(masks: Masks, shape: torch.Size) -> Tensor | None:
    """True at each token that sees itself. None if no mask is built."""
    mask = _any_built(masks)
    if mask is None:
        return None
    diagonal = mask[:, 0].diagonal(dim1=1, dim2=2)
    return (diagonal if diagonal.dtype == torch.bool else diagonal == 0).expand(shape)


def _any_built(masks: Masks) -> Tensor | None:
    return next((x for x in masks.values() if x is not None), None)


def _spans(mask: Tensor | None, shape: tuple[int, ...]) -> Spans:
    """Without a mask, SDPA is causal, and has no window."""
    return Spans(np.zeros(shape, int), np.ones(shape, bool)) if mask is None else spans_of(mask, shape[0])


def _check_masks(
    masks: Masks, spans: Callable[[Tensor | None], Spans], real: Array, first: Array, splitting: Splitting
) -> None:
    """Raise unless each mask shows the real tokens what packed attention does."""
    for kind, window in splitting.windows.items():
        if kind is None or kind not in masks:
            raise Decline("its masks are not named after its types of layer")
        mask = masks[kind]
        if mask is None and not splitting.sdpa:
            raise Decline("a mask is None, so that attention is not causal")
        if not spans(mask).agree_with(first, window)[real].all():
            raise Decline("a mask is not causal, as among the tokens of an image", warns=False)


def _check_budget(longest: int, splitting: Splitting) -> None:
    if splitting.budget is not None and longest > splitting.budget:
        raise Decline(
            f"a sequence is longer than the {splitting.budget:,} keys that its sparse attention picks",
            warns=False,
        )


def _check_mixers(call: Call, real: Array, first: Array, splitting: Splitting) -> None:
    """Raise unless the layers that mix tokens without attention would start afresh with each sequence."""
    if not real.all():
        if first[:, 1:].any() and (call.masks or not _all_forget_padding(splitting.masked)):
            raise Decline("left padding passes through its recurrent layers", warns=False)
    elif first[:, 1:].any():
        for needed in splitting.mixers:
            if needed is None or not call.boundaries.keys() >= set(needed):
                raise Decline(_CARRIED + (f"; pass {' and '.join(needed)}" if needed else ""))


def _all_forget_padding(mixers: tuple[nn.Module, ...]) -> bool:
    return bool(mixers) and all(override_of(mixer).forgets_padding(mixer) for mixer in mixers)


def _starts_in_padded_rows(call: Call, real: Array, scored: Array, reader: Reader) -> Array:
    """True at each row's first real token. Raises `Decline` if dropping the padding could change the loss."""
    if call.boundaries:
        raise Decline(f"the call has {next(iter(call.boundaries))} beside padding")
    if reader.returns_logits:
        raise Decline("the head is not fused, so the logits of padding may be read; see trust_code")
    first = real.copy()
    first[:, 1:] &= ~real[:, :-1]
    if (first.sum(1) > 1).any():
        raise Decline("a row has padding between its tokens", warns=False)
    if (scored & ~real).any():
        if not reader.has_labels:
            raise Decline("without labels, the last position of left padding may be scored", warns=False)
        raise Decline(
            "a padded position is scored: it has a label, or it predicts the first token after left padding",
            warns=False,
        )
    return first


def _starts_in_full_rows(call: Call, positions: Array, splitting: Splitting) -> Array:
    """True where a sequence starts. A collator may have joined several: the positions restart with each."""
    if positions.ndim == 3:
        positions = positions[0]
    first = np.ones(positions.shape, bool)
    has_text_axis = call.positions is not None and (call.axes != 3 or 3 in splitting.by_axes)
    reads_positions = has_text_axis and (splitting.flash or call.mask is None)
    first[:, 1:] = reads_positions & (np.diff(positions) != 1)
    if first[:, 1:].any():
        if (positions[:, 1:][first[:, 1:]] != positions.min()).any():
            raise Decline("position_ids jump, and do not start again", warns=False)
        _check_split(call, splitting)
    _check_boundaries(call, first)
    return first


def _check_split(call: Call, splitting: Splitting) -> None:
    """Raise unless the stock model, too, would keep the sequences apart."""
    if splitting.by_boundaries and "cu_seq_lens_q" in call.boundaries and not call.fills_cache:
        return
    if splitting.flash:
        is_told = all(name in call.boundaries for name in (*CUMULATIVE, *LONGEST))
        if not (is_told or (splitting.by_positions and len(call.batch) == 1)):
            raise Decline(f"without cu_seq_lens, {_JOINED}")
    elif not (splitting.by_positions if call.axes is None else call.axes in splitting.by_axes):
        raise Decline(_JOINED)
    elif call.fills_cache:
        raise Decline(f"with a cache, {_JOINED}; pass use_cache=False")


def _check_boundaries(call: Call, first: Array) -> None:
    """Raise unless all of a collator's arguments agree with `first`. The stock model may read any of them."""
    starts = np.append(np.flatnonzero(first), first.size)
    for name, value in call.boundaries.items():
        if name in CUMULATIVE:
            agrees = np.array_equal(np.unique(value.cpu().numpy()), starts)  # a sequence may be empty
        elif name in LONGEST:
            agrees = value >= np.diff(starts).max()
        else:
            agrees = np.array_equal(np.diff(value.cpu().numpy()) != 0, first[:, 1:])
        if not agrees:
            raise Decline(f"{name} does not agree with position_ids and attention_mask")
