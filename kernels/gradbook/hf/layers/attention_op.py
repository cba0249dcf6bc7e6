"""Calls `gb.attention` for an attention layer, and keeps that layer's line of the report."""

from typing import Any

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock
from gradbook.hf.core.record import History
from gradbook.hf.core.subclass import override_of
from gradbook.hf.layers.shared_keys import with_shared_keys

KIND = "attention"
WIDEST_FOR_PYTORCH = 256  # the widest head of its fast kernels
WIDEST = 512


class AttentionOverride(Override):
    """What the overrides of attention layers share.

    Attributes:
        attention: What became of the calls that PyTorch has no fast kernel for.
        attention_options: The names of the op's options in its latest call.
    """

    def _reset(self) -> None:
        super()._reset()
        self.attention = History()
        self.attention_options: list[str] = []

    def around(self, module: nn.Module, call: Stock, args: Arguments, kwargs: Keywords) -> Any:
        return with_shared_keys(module, call, args, kwargs)

    def lose_attention(self, reason: Decline) -> None:
        self.attention.note(reason)
        self.record.tell(KIND, reason)

    def attention_state(self) -> tuple[bool, str] | None:
        """As `state`, for the op. None if no call has needed it."""
        if self.attention.latest is not None:
            return False, self.attention.latest
        return (True, f"attention({', '.join(self.attention_options)})") if self.attention.used else None


def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """From [rows, heads, length, width] to [rows, length, heads, width], as transformers' functions do.

    `cu_seqlens` counts the tokens of all the rows.
    """
    override = override_of(module)
    if override is not None:  # a probe's layer has none
        override.record.calls[KIND] += 1
        override.attention.note(None)
        override.attention_options = [
            name for name, x in options.items() if x is not None and name != "scale"
        ]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if options["cu_seqlens"] is None or len(q) == 1:
        return gb.attention(q, k, v, **options)
    out = gb.attention(*(x.flatten(0, 1)[None] for x in (q, k, v)), **options)
    return out[0].unflatten(0, q.shape[:2])


def window_of(sliding_window: int | None, longest: int) -> int | None:
    """A layer's window, if it is shorter than the longest sequence."""
    return sliding_window if sliding_window is not None and sliding_window < longest else None


def check_call(q: Tensor, v: Tensor, dropout: float, warns: bool) -> None:
    """Raise `Decline` for what the op cannot do."""
    if dropout:
        raise Decline("its attention has dropout", warns)
    if max(q.shape[3], v.shape[3]) > WIDEST:
        raise Decline(f"its heads are wider than {WIDEST}", warns)


def is_capturing() -> bool:
    """Whether this thread is capturing a CUDA graph, so that no tensor can be read."""
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # there is no CUDA
        return False
