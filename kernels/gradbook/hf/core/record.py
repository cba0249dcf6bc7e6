"""What the layers of one patch share: the count of fused calls, and the warnings given so far."""

import itertools
import warnings
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor


class FusionLostWarning(UserWarning):
    """A layer or a step runs the model's own code. Results are right, but slower or larger."""


class FusionLostError(RuntimeError):
    """What `strict=True` raises in place of `FusionLostWarning`."""


_tallies: "weakref.WeakValueDictionary[str, Tally]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Tally:
    """Counts fused calls, and reports lost ones.

    Attributes:
        key: How compiled code refers to it. A graph can hold a string, but no object.
        trained: Whether a fused call has been part of a training step.
        compiled: For each kind of layer that torch.compile has traced, its count at that moment.
        adapters: Whether PEFT's layers are patched, and `fuse_compiled` as in `patch`, for those added later.
    """

    adapters = fuse_compiled = False

    def __init__(self, strict: bool = False) -> None:
        self.strict, self.trained = strict, False
        self.calls: Counter[str] = Counter()
        self.compiled: dict[str, int] = {}
        self._warned: set[str] = set()
        self._register()

    def _register(self) -> None:
        self.key = str(next(_numbers))
        _tallies[self.key] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, compiled={})
        self._register()

    def report_loss(self, kind: str, reason: str) -> None:
        """Warn, or raise under `strict`. `kind` may be several, as in "pack and replay"."""
        if self.strict:
            raise FusionLostError(_message(kind, reason))
        self.warn(kind, reason)

    def warn(self, kind: str, reason: str) -> None:
        """Warn once for each cause, however many layers it affects."""
        message = _message(kind, reason)
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, FusionLostWarning, stacklevel=2)


def _message(kind: str, reason: str) -> str:
    verb = "cannot run" if kind.startswith(("pack", "replay")) else "is not fused"
    return f"gradbook.hf.patch: {kind} {verb}: {reason}"


@torch.compiler.assume_constant_result
def note_compiled(key: str, kind: str) -> bool:
    """The compiler runs this while it traces, and leaves nothing of it in the graph."""
    tally = _tallies[key]
    tally.compiled[kind] = tally.calls[kind]
    return True


@torch.compiler.assume_constant_result
def report_compiled(key: str, kind: str, reason: str, what: str | None = None) -> bool:
    """`note_compiled`, for a kind of layer that loses something by it. `what` names that in the warning."""
    _tallies[key].report_loss(what or kind, reason)
    return note_compiled(key, kind)


@torch.library.custom_op("gradbook::count_head", mutates_args=())
def count_head(loss: Tensor, key: str) -> Tensor:
    """`loss`, after one more call is counted. Counting in traced Python would compile again at every step."""
    if (tally := _tallies.get(key)) is not None:
        tally.calls["head"] += 1
    return loss.clone()


count_head.register_fake(lambda loss, key: torch.empty_like(loss))
count_head.register_autograd(lambda ctx, grad: (grad, None))
