"""Runs an attention layer's projections through the projection op, and puts off its norms on q and k.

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

from gradbook.hf.core.deferred import Deferred, real
from gradbook.hf.core.hub import has_foreign_forward
from gradbook.hf.core.override import Arguments, Keywords
from gradbook.hf.core.subclass import is_ours, override_of
from gradbook.hf.core.view import view
from gradbook.hf.layers.norm import FusedNorm
from gradbook.hf.linear import describe as projections
from gradbook.ops.core.binding import top_hooks
from gradbook.ops.linear.description import Projection
from gradbook.plain import has_hooks, modes

Answer = Callable[[nn.Module, Any], object]  # a child's output for an input, or None to call the child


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


def _watches_gradients(layers: Sequence[Projection]) -> bool:
    """Whether a parameter has a hook, which would be handed None if the model went on to skip its layer."""
    for layer in layers:
        parameters = [layer.weight, layer.bias]
        for adapter in layer.adapters:
            parameters += adapter.b, adapter.bias
        for parameter in parameters:
            if parameter is not None and parameter._backward_hooks:
                return True
    return False


class _Siblings:
    """The projections of one input. The first to be called computes them all."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.x: Tensor | None = None
        self.state: object = None
        self.outputs: dict[nn.Module, Tensor] = {}

    def answer(self, module: nn.Module, x: Any) -> Tensor | None:
        if self.x is None:
            layers = projections.describe_all(self.modules)
            if layers is None or _watches_gradients(layers):
                return None
            outputs = projections.shared(self.modules, layers, x)
            if outputs is None:
                return None
            self.x = x
            self.state = x._version, modes(x)
            self.outputs = dict(zip(self.modules, outputs, strict=True))
        elif module not in self.outputs or x is not self.x or self.state != (x._version, modes(x)):
            return None
        return self.outputs.pop(module)


def _alone(module: nn.Module, x: Any) -> Tensor | None:
    """The output of a projection that has no siblings, such as o_proj."""
    layers = projections.describe_all([module])
    outputs = None if layers is None else projections.shared([module], layers, x)
    return None if outputs is None else outputs[0]


def fused_norm(child: Any) -> FusedNorm | None:
    """The override that a call of `child` would reach, if the rotation can take it in and nothing else runs.

    `rms_norm_rope` computes RMSNorm alone. So this asks for that very class: a subclass may be another norm.
    """
    override = override_of(child) if isinstance(child, nn.Module) else None
    if type(override) is not FusedNorm or has_hooks(child) or has_foreign_forward(child):
        return None
    return override if override.weighted and is_ours(type(child).forward) else None


def _defer(child: nn.Module, x: Any) -> DeferredNorm | None:
    norm = fused_norm(child)
    fits = norm is not None and norm.refusal(child, x) is None and not x.is_inference()
    return DeferredNorm(child, x) if fits else None


def call_on_a_view(
    forward: Callable[..., Any], module: Any, before: BeforeRotation, args: Arguments, kwargs: Keywords
) -> Any:
    """`forward(module, ...)`, with its projections run by the op and its norms deferred."""
    if torch.is_inference_mode_enabled():  # it counts no versions
        return forward(module, *args, **kwargs)
    children = module._modules
    answers: dict[str, Answer] = {}
    if torch.is_grad_enabled() or module.training:  # both passes of a reentrant checkpoint must agree
        for name, child in children.items():
            if child is not None and "out_features" in child.__dict__:
                answers[name] = _alone
        if children.keys() >= set(before.projections):
            siblings = _Siblings(list(map(children.get, before.projections)))
            answers |= dict.fromkeys(before.projections, siblings.answer)
    if kwargs.get("position_embeddings", ()) is not None:
        answers |= dict.fromkeys(before.norms, _defer)
    thread, hooks = threading.get_ident(), top_hooks()

    def call(child: nn.Module, answer: Answer, *args: Any, **kwargs: Any) -> Any:
        # Other saved-tensor hooks mean a checkpointed region, which must do the same when it runs again.
        is_here = threading.get_ident() == thread and top_hooks() == hooks
        output = answer(child, args[0]) if is_here and len(args) == 1 and not kwargs else None
        return child(*args, **kwargs) if output is None else output

    views = {}
    for name, answer in answers.items():
        child = children.get(name)
        if child is not None:
            views[name] = view(child, {"__call__": functools.partial(call, child, answer)})
    output = forward(view(module, views) if views else module, *args, **kwargs)
    return tuple(map(real, output)) if type(output) is tuple else real(output)
