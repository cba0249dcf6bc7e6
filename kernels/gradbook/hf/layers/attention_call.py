"""What an attention layer's children answer, while its own code runs on a view of it.

The first projection of the input computes its siblings too, so that they share one gradient. A norm on each
head answers with a `DeferredNorm`. Used in any other way, each does what the child would have done, or
raises. So `attention_probe` only says where they are worth trying.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from gradbook.hf.core.context import context
from gradbook.hf.core.override import Override
from gradbook.hf.core.view import view
from gradbook.hf.layers.deferred_norm import DeferredNorm, fused_norm
from gradbook.hf.layers.norm import FusedNorm
from gradbook.hf.linear import run
from gradbook.hf.linear.describe import describe_all, projections_of
from gradbook.ops.core.binding import top_hooks
from gradbook.ops.linear.description import Projection
from gradbook.plain import has_hooks, modes

Views = dict[str, nn.Module]  # of some of a layer's children, by name
Answer = Callable[["AttentionCall", nn.Module, Any], object]  # a child's output, or None to call the child


class AttentionCall:
    """One call of an attention layer.

    Attributes:
        outputs: Those that the siblings have computed, and that the layer has not asked for yet.
    """

    def __init__(self, module: nn.Module, override: Override) -> None:
        self.module = module
        self.override = override
        self.hooks = top_hooks()
        self.x: Tensor | None = None
        self.state: object = None
        self.outputs: dict[nn.Module, Tensor] = {}


def projection_views(module: nn.Module, siblings: Sequence[str]) -> Views:
    """Views of the projections that can be described. `siblings` names those of one input."""
    children = projections_of(module)
    views = {}
    if not has_hooks(*module.modules()):  # a hook could change a projection before its turn
        for name, child in children.items():
            layers = None if name in siblings else describe_all([child])
            if layers is not None:
                views[name] = _answering(child, functools.partial(_alone, layers))
    if siblings and children.keys() >= set(siblings):
        modules = [children[name] for name in siblings]
        layers = describe_all(modules)
        if layers is not None:
            answer = functools.partial(_together, modules, layers)
            views |= {name: _answering(children[name], answer) for name in siblings}
    return views


def norm_views(module: nn.Module, names: Sequence[str]) -> Views:
    """Views of those of the norms that the rotation can take in."""
    views = {}
    for name in names:
        child = module._modules.get(name)
        norm = fused_norm(child)
        if child is not None and norm is not None:
            views[name] = _answering(child, functools.partial(_deferred, norm))
    return views


def _answering(child: nn.Module, answer: Answer) -> nn.Module:
    def call(*args: Any, **kwargs: Any) -> object:
        current = context.attention
        # Other saved-tensor hooks mean a checkpointed region, which must do the same when it runs again.
        is_here = current is not None and top_hooks() == current.hooks
        output = answer(current, child, args[0]) if is_here and len(args) == 1 and not kwargs else None
        return child(*args, **kwargs) if output is None else output

    return view(child, {"__call__": call})


def _alone(layers: list[Projection], call: AttentionCall, child: nn.Module, x: object) -> Tensor | None:
    """The output of a projection that has no siblings, such as o_proj."""
    outputs = run.shared([child], layers, x)
    return None if outputs is None else outputs[0]


def _together(
    modules: list[nn.Module], layers: list[Projection], call: AttentionCall, child: nn.Module, x: Any
) -> Tensor | None:
    """The output of one of the projections of one input. The first to be called computes them all."""
    if call.x is None:
        outputs = None if _watches_gradients(layers) else run.shared(modules, layers, x)
        if outputs is None:
            return None
        call.x = x
        call.state = x._version, modes(x)
        call.outputs = dict(zip(modules, outputs, strict=True))
    elif child not in call.outputs or x is not call.x or call.state != (x._version, modes(x)):
        return None
    return call.outputs.pop(child)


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


def _deferred(norm: FusedNorm, call: AttentionCall, child: nn.Module, x: Any) -> DeferredNorm | None:
    fits = norm.refusal(child, x) is None and not x.is_inference()
    return DeferredNorm(child, x) if fits else None
