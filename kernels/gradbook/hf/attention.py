"""What can be saved between an attention layer's input and its rotation.

The layer's own code runs, with stand-ins for some children. The first projection of the input computes its
siblings too, so that they share one gradient. A norm on each head answers with a `DeferredNorm`, for the
rotation to take along. A stand-in that is used in any other way does what the child would have done, or
raises. So `attention_probe` only says where they are worth trying.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.deferred import Deferred, real
from gradbook.hf.norm import FusedNorm
from gradbook.hf.override import override_in
from gradbook.plain import can_share, has_hooks, modes, shared_projections


class Approach(NamedTuple):
    """The children that lie on the way to the rotation."""

    projections: tuple[str, ...] = ()  # those of one input, if there are several
    norms: tuple[str, ...] = ()  # those whose outputs go straight to the rotation, for q and for k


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
        return self.norm.run(self.x)

    def transpose(self, dim0: int, dim1: int) -> Any:
        if self.is_pending() and 0 <= min(dim0, dim1) <= max(dim0, dim1) < self.x.ndim - 1:
            return DeferredNorm(self.norm, self.x.transpose(dim0, dim1), (self, dim0, dim1))
        return self.tensor().transpose(dim0, dim1)


def _whereabouts() -> tuple[Any, ...]:
    """This thread, and its hooks on saved tensors: a checkpointed region runs again without the stand-ins."""
    return threading.get_ident(), torch._C._autograd._top_saved_tensors_default_hooks(True)


class _StandIn:
    """Stands for a child during one call of the layer. `answer(child, x)` is its output, or None."""

    def __init__(self, child: nn.Module, answer: Callable[[Any, Any], Any], home: tuple[Any, ...]) -> None:
        vars(self).update(_child=child, _answer=answer, _home=home)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._child)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._child, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        answers = len(args) == 1 and not kwargs and _whereabouts() == self._home
        output = self._answer(self._child, args[0]) if answers else None
        return self._child(*args, **kwargs) if output is None else output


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

    def answer(self, layer: nn.Module, x: Any) -> Tensor | None:
        if self.x is None and can_share(self.layers, x) and not any(map(_watches_gradients, self.layers)):
            self.x, self.state = x, (x._version, modes(x))
            self.outputs = dict(zip(self.layers, shared_projections(self.layers, x), strict=True))
        elif layer not in self.outputs or x is not self.x or self.state != (x._version, modes(x)):
            return None
        return self.outputs.pop(layer)


def fused_norm(child: Any) -> FusedNorm | None:
    """The override that a call of `child` would reach, if it would run nothing else."""
    override = override_in(getattr(child, "forward", None))
    return (
        override if isinstance(override, FusedNorm) and override.weighted and not has_hooks(child) else None
    )


def _defer(child: nn.Module, x: Any) -> DeferredNorm | None:
    norm = fused_norm(child)
    return DeferredNorm(norm, x) if norm is not None and norm.takes(x) and not x.is_inference() else None


def call_with_stand_ins(forward: Any, module: Any, approach: Approach, args: Any, kwargs: Any) -> Any:
    """`forward(module, ...)`, during which the attributes of `module` are stand-ins for those children.

    Its registry of children is untouched, and another thread that meets a stand-in gets the child.
    """
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():  # neither counts versions
        return forward(module, *args, **kwargs)
    children, own, home = module._modules, vars(module), _whereabouts()
    rotates = kwargs.get("position_embeddings", ()) is not None
    answers: dict[str, Any] = dict.fromkeys(approach.norms, _defer) if rotates else {}
    if torch.is_grad_enabled() and all(name in children for name in approach.projections):
        siblings = _Siblings([children[name] for name in approach.projections])
        answers |= dict.fromkeys(approach.projections, siblings.answer)
    own.update({name: _StandIn(children[name], f, home) for name, f in answers.items() if name in children})
    try:
        output = forward(module, *args, **kwargs)
    finally:
        for name in answers:
            own.pop(name, None)
    return tuple(map(real, output)) if type(output) is tuple else real(output)
