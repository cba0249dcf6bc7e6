"""Logits that have not been computed yet.

In a fused step the head answers with a `DeferredLogits`, and the model's own code carries on with it.
Scaling, capping, casting and flattening are only noted. If it then reaches `F.cross_entropy`, the fused op
computes the loss from the hidden states. Anything else computes the real logits first. So it is the model's
own code that shifts the labels and divides the loss, and no use of the logits can be missed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.hf.core.deferred import OPERATORS, Deferred, real
from gradbook.ops.core.checks import FLOATS


class LogitsUnavailableError(RuntimeError, AttributeError):
    """The logits of a fused step were asked for. It is an `AttributeError` too, so that `hasattr` works."""


def unavailable(*args: Any, **kwargs: Any) -> NoReturn:
    raise LogitsUnavailableError(
        "This step has no logits: gradbook.hf.patch fused the head with the loss, which never stores them. "
        "To get them, call the model without labels, or after model.eval() (unless fuse_evaluation is on), "
        "or patch it with head=False."
    )


class NoLogits:
    """Logits that were never computed. Any use raises `LogitsUnavailableError`."""

    __getattr__ = unavailable
    __torch_function__ = classmethod(unavailable)

    def __repr__(self) -> str:
        return "<no logits: the head was fused with the loss>"


class _NoEvaluationLogits(Tensor):
    """`NoLogits` for evaluation. Trainer gathers the logits there, and accepts only tensors."""

    __repr__ = NoLogits.__repr__  # type: ignore[assignment]
    dtype = torch.float32  # accelerate asks, to convert 16-bit outputs
    __torch_function__ = classmethod(unavailable)  # type: ignore[assignment]


def no_logits() -> Tensor | NoLogits:
    """What a fused step returns as its logits."""
    is_evaluation = not (torch.compiler.is_compiling() or torch.is_grad_enabled())
    return torch.empty(0).as_subclass(_NoEvaluationLogits) if is_evaluation else NoLogits()


def is_no_logits(x: object) -> bool:
    return isinstance(x, NoLogits | _NoEvaluationLogits)


class Transform(NamedTuple):
    """`outer * z`, or `outer * tanh(inner * z)`, of the raw logits z."""

    outer: float = 1.0
    inner: float | None = None

    def options(self) -> dict[str, float]:
        """This transform as keywords. The op computes `softcap * tanh(logit_scale * z / softcap)`."""
        if self.inner is None:
            return {"logit_scale": self.outer}
        scale = self.inner * self.outer
        return {"logit_scale": 1.0 if abs(scale - 1) < 1e-15 else scale, "softcap": self.outer}


Step = Callable[[Tensor], Tensor]  # one operation that the model applied to its logits


class DeferredLogits(Deferred):
    """A function of the head's output, known by its shape, dtype and `Transform`.

    Args:
        call: The postponed call of the head: a `HeadCall`, or the probe's imitation of one.
        source: The logits that these come from, and the step between them. None for the head's own output.
    """

    switch = "head"

    def __init__(
        self,
        call: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        transform: Transform,
        source: "tuple[DeferredLogits, Step] | None" = None,
    ) -> None:
        self.call = call
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self.transform = transform
        self.source = source
        self.device = call.hidden.device
        self.ndim = len(shape)
        self.had_grad = call.had_grad
        self.value = None

    def compute(self) -> Tensor:
        if self.source is None:
            return self.call.logits()
        source, step = self.source
        return step(source.tensor())

    def _then(
        self,
        step: Step,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        transform: Transform | None = None,
    ) -> "Logits":
        """The result of `step`, still deferred if possible. The other arguments say what `step` changes."""
        if self.call.real is not None or torch.is_grad_enabled() != self.had_grad:
            return step(self.tensor())
        return DeferredLogits(
            self.call, shape or self.shape, dtype or self.dtype, transform or self.transform, (self, step)
        )

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Logits":
        return self._then(lambda z: z.contiguous())

    def float(self) -> "Logits":
        return self.to(torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> "Logits":
        wanted = [*args, *kwargs.values()]
        if len(wanted) == 1 and isinstance(wanted[0], torch.dtype) and wanted[0] in FLOATS:
            return self._then(lambda z: z.to(wanted[0]), dtype=wanted[0])
        if len(wanted) == 1 and isinstance(wanted[0], torch.device) and wanted[0] == self.device:
            return self
        return self.tensor().to(*args, **kwargs)

    def reshape(self, *shape: Any) -> "Logits":
        if len(shape) == 2 and shape[0] == -1 and shape[1] == self.shape[-1]:
            return self._then(lambda z: z.reshape(shape), shape=(math.prod(self.shape[:-1]), shape[1]))
        return self.tensor().reshape(*shape)

    view = reshape

    def tanh(self) -> "Logits":
        if self.transform.inner is not None:
            return self.tensor().tanh()
        return self._then(torch.tanh, transform=Transform(1.0, self.transform.outer))

    def __mul__(self, factor: Any) -> "Logits":
        if not _is_positive(factor):
            return self.tensor() * real(factor)
        scaled = Transform(self.transform.outer * factor, self.transform.inner)
        return self._then(lambda z: z * factor, transform=scaled)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Logits":
        if not _is_positive(divisor):
            return self.tensor() / real(divisor)
        scaled = Transform(self.transform.outer / divisor, self.transform.inner)
        return self._then(lambda z: z / divisor, transform=scaled)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        if function is F.cross_entropy and isinstance(args[0], cls):
            return args[0]._cross_entropy(*args[1:], **kwargs)
        return super().__torch_function__(function, types, args, kwargs)

    def _cross_entropy(self, target: Any, *args: Any, **kwargs: Any) -> Tensor:
        options = {"ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0}
        unknown = [value for name, value in kwargs.items() if name not in options and value is not None]
        is_labels = type(target) is not DeferredLogits and target.dtype == torch.int64
        if args or unknown or not (is_labels and target.shape == self.shape[:1] and self.ndim == 2):
            return F.cross_entropy(self.tensor(), real(target), *args, **kwargs)
        options = {name: kwargs.get(name, default) for name, default in options.items()}
        loss = None
        if self.call.is_pending():
            loss = self.call.loss(target, **options, **self.transform.options())
        if loss is None:
            return F.cross_entropy(self.tensor(), target, **kwargs)
        return loss.to(torch.float64 if self.dtype == torch.float64 else torch.float32)


Logits = Tensor | DeferredLogits


def _is_positive(number: object) -> bool:
    return isinstance(number, int | float) and 0 < number < math.inf


for _name in OPERATORS:
    setattr(NoLogits, _name, unavailable)
