"""Reads a materialised attention mask as the op's sequences and window."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary


class Spans(NamedTuple):
    """What each query sees. Both arrays are [rows, length].

    Attributes:
        first: Its first key.
        is_causal: Whether it sees every key from that one to itself, and no other. Padding does not.
    """

    first: np.ndarray
    is_causal: np.ndarray

    def starts(self) -> np.ndarray:
        """True at each query that sees itself alone."""
        return self.is_causal & (self.first == np.arange(self.first.shape[1]))

    def agree_with(self, starts: np.ndarray, window: int | None) -> np.ndarray:
        """True at each query that sees what it would with those sequences and that window."""
        index = np.arange(self.first.shape[1])
        first = np.maximum.accumulate(np.where(starts, index, 0), axis=1)
        if window is not None:
            first = np.maximum(first, index - window + 1)
        return self.is_causal & (self.first == first)


class Layout(NamedTuple):
    """A mask in the op's terms.

    Attributes:
        cu_seqlens: The boundaries in the flattened batch. None if each row is one sequence.
        others: The positions that hold all the queries that the op would get wrong, such as padding. None if
            there is no such query.
    """

    cu_seqlens: Tensor | None
    others: slice | None


def is_square(mask: object, rows: int, length: int) -> bool:
    """Whether `mask` is an ordinary tensor, with one matrix for all the heads of a row."""
    shapes = (rows, 1, length, length), (1, 1, length, length)
    return type(mask) is Tensor and mask.shape in shapes and not (mask.requires_grad or mask.is_meta)


def spans_of(mask: Tensor, rows: int) -> Spans:
    """It waits for the GPU. A mask of floats has 0 for a visible key, and else its dtype's least value."""
    mask = mask[:, 0]
    sees = mask if mask.dtype == torch.bool else mask == 0
    keys = torch.arange(mask.shape[-1], device=mask.device)
    first = sees.view(torch.uint8).argmax(-1)
    expected = (keys >= first[..., None]) & (keys <= keys[:, None])
    agrees = sees == expected
    if mask.dtype != torch.bool:  # any other value is a bias, and so is any integer
        agrees &= (sees | (mask <= torch.finfo(mask.dtype).min)) if mask.is_floating_point() else sees
    is_causal = agrees.all(-1) & sees.diagonal(dim1=1, dim2=2)
    on_host = torch.stack([first, is_causal]).expand(2, rows, -1).cpu().numpy()
    return Spans(on_host[0], on_host[1] != 0)


_layouts = WeakTensorKeyDictionary()  # a step's layers share a mask, so it is read once


def layout_of(mask: Tensor, rows: int, window: int | None, layer: int) -> Layout:
    """The layout of a mask that `is_square`, for the layer with that window and that number.

    An inference tensor counts no writes, so it is read again whenever the layers start again.
    """
    version = None if mask.is_inference() else mask._version
    key = version, rows, window, torch.is_inference_mode_enabled()  # its boundaries could not be saved
    known, latest, layout = _layouts.get(mask, (None, None, None))
    if known != key or (version is None and layer <= latest):
        layout = _layout(spans_of(mask, rows), window, mask.device)
    _layouts[mask] = key, layer, layout
    return layout


def _layout(spans: Spans, window: int | None, device: torch.device) -> Layout:
    starts = spans.starts()
    starts[:, 0] = True
    wrong = np.flatnonzero(~spans.agree_with(starts, window).all(0))
    others = slice(int(wrong[0]), int(wrong[-1]) + 1) if len(wrong) else None
    if not starts[:, 1:].any():
        return Layout(None, others)
    boundaries = np.append(np.flatnonzero(starts), starts.size)
    return Layout(torch.tensor(boundaries, dtype=torch.int32, device=device), others)
