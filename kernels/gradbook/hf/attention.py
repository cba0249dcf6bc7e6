"""What can be saved between an attention layer's input and its rotation.

The layer's own code runs on a view of the layer, in which some children answer differently. The first
projection of the input computes its siblings too, so that they share one gradient. A norm on each head
answers with a `DeferredNorm`, for the rotation to compute. Used in any other way, each does what the child
would have done, or raises. So `attention_probe` only says where they are worth trying.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf import projections
from gradbook.hf.deferred import Deferred, real
from gradbook.hf.hub import has_foreign_forward
from gradbook.hf.norm import FusedNorm
from gradbook.hf.subclass import is_ours, override_of
from gradbook.hf.view import view
from gradbook.plain import can_share, has_hooks, modes, shared_projections


class BeforeRotation(NamedTuple):
    """The children that lie on the way to the rotation."""

    projections: tuple[str, ...] = ()  # those of one input, if there are several
    norms: tuple[str, ...] = ()  # those whose outputs go straight to the rotation, for q and for k


Approach = BeforeRotation  # its name in pickles of the first form


class DeferredNorm(Deferred):
    """`norm(x)`. It may be transposed: a norm does not mind the order of its leading dimensions.

    Args:
        source: For a transpose, what it is a view of, and the two dimensions.
    """

    switch = "norm"

    def __init__(self, norm: Any, x: Tensor, source: Any = None) -> None:
        self.norm, self.x, self.source = norm, x, source
        self.had_grad, self.version = torch.is_grad_enabled(), x._version
        self.value: Tensor | None = None

    def is_pending(self) -> bool:
        """Whether the norm has yet to run, and would run now as it would have when it was called."""
        same = (self.had_grad, self.version) == (torch.is_grad_enabled(), self.x._version)
        return same and self.value is None and (self.source is None or self.source[0].is_pending())

    def compute(self) -> Tensor:
        if self.source is not None:
            return self.source[0].tensor().transpose(*self.source[1:])
        if self.x._version != self.version:
            raise RuntimeError(
                "gradbook.hf.patch: an attention layer changed a norm's input in place, after the patch had "
                "put that norm off; patch it with norm=False or rope=False"
            )
        return override_of(self.norm).run(self.norm, self.x)

    def transpose(self, dim0: int, dim1: int) -> Any:
        if self.is_pending() and 0 <= min(dim0, dim1) <= max(dim0, dim1) < self.x.ndim - 1:
            return type(self)(self.norm, self.x.transpose(dim0, dim1), (self, dim0, dim1))
        return self.tensor().transpose(dim0, dim1)


def _context() -> tuple[Any, ...]:
    """This thread, and its hooks on saved tensors. A checkpointed region must do the same when it reruns."""
    return threading.get_ident(), torch._C._autograd._top_saved_tensors_default_hooks(True)


def _watches_gradients(layer: nn.Module) -> bool:
    """If this call went on to skip the layer, a hook on one of its parameters would be handed None."""
    return any(p is not None and p._backward_hooks for p in layer._parameters.values())


class _Siblings:
    """The projections of one input. The first to be called computes them all."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.x: Any = None
        self.state: Any = None
        self.outputs: dict[nn.Module, Tensor] = {}

    def _project(self, x: Any) -> Sequence[Tensor] | None:
        if can_share(self.layers, x):
            return None if any(map(_watches_gradients, self.layers)) else shared_projections(self.layers, x)
        return projections.shared(self.layers, x)

    def answer(self, layer: nn.Module, x: Any) -> Tensor | None:
        if self.x is None and (outputs := self._project(x)) is not None:
            self.x, self.state = x, (x._version, modes(x))
            self.outputs = dict(zip(self.layers, outputs, strict=True))
        elif layer not in self.outputs or x is not self.x or self.state != (x._version, modes(x)):
            return None
        return self.outputs.pop(layer)


def fused_norm(child: Any) -> FusedNorm | None:
    """The override that a call of `child` would reach, if it would run nothing else."""
    override = override_of(child) if isinstance(child, nn.Module) else None
    if not isinstance(override, FusedNorm) or has_hooks(child) or has_foreign_forward(child):
        return None
    return override if override.weighted and is_ours(type(child).forward) else None


def _defer(child: nn.Module, x: Any) -> DeferredNorm | None:
    norm = fused_norm(child)
    fits = norm is not None and norm.refusal(child, x) is None and not x.is_inference()
    return DeferredNorm(child, x) if fits else None


def call_on_a_view(forward: Any, module: Any, before: BeforeRotation, args: Any, kwargs: Any) -> Any:
    """`forward(module, ...)`, with shared projections and deferred norms."""
    if torch.is_inference_mode_enabled():  # it counts no versions
        return forward(module, *args, **kwargs)
    children, context = module._modules, _context()
    rotates = kwargs.get("position_embeddings", ()) is not None
    answers: dict[str, Any] = dict.fromkeys(before.norms, _defer) if rotates else {}
    trains = torch.is_grad_enabled() or module.training  # both passes of a reentrant checkpoint must agree
    if trains and all(name in children for name in before.projections):
        siblings = _Siblings([children[name] for name in before.projections])
        answers |= dict.fromkeys(before.projections, siblings.answer)

    def call(child: nn.Module, answer: Callable[[Any, Any], Any], *args: Any, **kwargs: Any) -> Any:
        output = answer(child, args[0]) if len(args) == 1 and not kwargs and _context() == context else None
        return child(*args, **kwargs) if output is None else output

    views = {
        name: view(child, {"__call__": functools.partial(call, child, answer)})
        for name, answer in answers.items()
        if (child := children.get(name)) is not None
    }
    output = forward(view(module, views) if views else module, *args, **kwargs)
    return tuple(map(real, output)) if type(output) is tuple else real(output)
