"""The one record of what ran: the counts of fused calls, the reasons for the others, and the warnings."""

import itertools
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradbook.hf.core.decline import Decline


class FusionLostWarning(UserWarning):
    """A layer or a step runs the model's own code. Results are right, but slower or larger."""


class FusionLostError(RuntimeError):
    """What `strict=True` raises in place of `FusionLostWarning`."""


@dataclass
class History:
    """What the calls of one layer did, or the training steps of one decoder.

    Attributes:
        used: How often the op or the option was used.
        declined: How often it was not, by the reason.
        latest: The reason of the latest call, or None if that call used it.
    """

    used: int = 0
    declined: Counter[str] = field(default_factory=Counter)
    latest: str | None = None

    def note(self, reason: Decline | None) -> None:
        if reason is None:
            self.used += 1
            self.latest = None
        else:
            self.declined[reason.text] += 1
            self.latest = reason.text


_records: "weakref.WeakValueDictionary[str, Record]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Record:
    """What all the layers of one patch share.

    Attributes:
        strict, adapters, fuse_compiled, attention: As in `patch`.
        calls: The fused calls, by kind.
        trained: Whether a fused call has been part of a training step.
        compiled: For each kind of layer that torch.compile has traced, its count at that moment.
        probed: For each class of module, the overrides that its probes have given. Siblings copy them.
        key: How compiled code refers to this record. A graph can hold a string, but no object.
    """

    def __init__(
        self,
        strict: bool = False,
        adapters: bool = False,
        fuse_compiled: bool = False,
        attention: bool = True,
    ) -> None:
        self.strict = strict
        self.adapters = adapters
        self.fuse_compiled = fuse_compiled
        self.attention = attention
        self.calls: Counter[str] = Counter()
        self.trained = False
        self.compiled: dict[str, int] = {}
        self.probed: dict[type, list[Any]] = {}
        self._warned: set[str] = set()
        self.key = str(next(_numbers))
        _records[self.key] = self

    def tell(self, what: str, reason: Decline) -> None:
        """Warn, or raise under `strict`, if the reason calls for it.

        Args:
            what: A kind of layer, or options, as in "pack and replay".
        """
        if not reason.warns:
            return
        if self.strict:
            raise FusionLostError(_message(what, reason))
        self.warn(what, reason)

    def warn(self, what: str, reason: Decline) -> None:
        """Warn once for each cause, however many layers it affects."""
        message = _message(what, reason)
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, FusionLostWarning, stacklevel=2)


def _message(what: str, reason: Decline) -> str:
    verb = "cannot run" if what.startswith(("pack", "replay")) else "is not fused"
    return f"gradbook.hf.patch: {what} {verb}: {reason}"


@torch.compiler.assume_constant_result
def note_compiled(key: str, kind: str) -> bool:
    """The compiler runs this while it traces, and leaves nothing of it in the graph."""
    record = _records[key]
    record.compiled[kind] = record.calls[kind]
    return True


@torch.compiler.assume_constant_result
def tell_compiled(key: str, what: str, text: str) -> bool:
    """`Record.tell`, while the compiler traces."""
    _records[key].tell(what, Decline(text))
    return True


@torch.library.custom_op("gradbook::count_head", mutates_args=())
def count_head(loss: Tensor, key: str) -> Tensor:
    """`loss`, after one more call is counted. Counting in traced Python would compile again at every step."""
    record = _records.get(key)
    if record is not None:
        record.calls["head"] += 1
    return loss.clone()


count_head.register_fake(lambda loss, key: torch.empty_like(loss))
count_head.register_autograd(lambda ctx, grad: (grad, None))
