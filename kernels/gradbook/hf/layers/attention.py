"""Attention layers. Their own code runs, with ops for its projections, its rotation and its attention."""

import contextlib
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from gradbook.hf.core import code, hub
from gradbook.hf.core.context import context
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.deferred import real
from gradbook.hf.core.override import Arguments, Keywords, Stock
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.core.view import view
from gradbook.hf.layers.attention_call import AttentionCall, Views, norm_views, projection_views
from gradbook.hf.layers.attention_forward import forward_of, rotary_functions
from gradbook.hf.layers.attention_op import WIDEST_FOR_PYTORCH, AttentionOverride
from gradbook.hf.layers.attention_probe import probe_attention
from gradbook.hf.layers.attention_unpacked import REGISTRY
from gradbook.hf.layers.deferred_norm import fused_norm
from gradbook.hf.layers.steering import steered
from gradbook.hf.linear import adapter


class Plan(NamedTuple):
    obstacle: Decline | None
    projections: Views
    norms: Views


class FusedAttention(AttentionOverride):
    """Runs the layer's own code, on a view of the layer in which some children answer differently."""

    kind = switch = "rope"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.forward = forward_of(stock_class(module))
        self.facts.code = self.forward.code
        self._probe(module)

    @staticmethod
    def is_candidate(module: nn.Module) -> bool:
        """Whether the forward of `module` calls a global function that is named like a rotation."""
        return bool(rotary_functions(stock_class(module).forward))

    def _probe(self, module: nn.Module) -> None:
        self.before, called = probe_attention(module, [*self.forward.rotations, *self.forward.refused])
        if called in self.forward.refused:
            raise self.forward.refused[called].copy()

    def for_sibling(self, module: nn.Module) -> Self | None:
        sibling = super().for_sibling(module)
        if sibling is not None:
            sibling._probe(module)  # some layers of a model may not rotate at all
        return sibling

    def make_plan(self, module: nn.Module) -> Plan:
        obstacle = self.obstacle(module)
        if obstacle is not None or torch.compiler.is_compiling():  # the compiler cannot trace a view
            return Plan(obstacle, {}, {})
        adapter.adopt(module._modules.values(), self.record)
        return Plan(
            None, projection_views(module, self.before.projections), norm_views(module, self.before.norms)
        )

    def call(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        plan = self.plan(module)
        layer = steered(module, kwargs)
        if plan.obstacle is not None:
            return self.decline(plan.obstacle, layer, stock, args, kwargs)
        if torch.compiler.is_compiling():
            return self.forward.function(layer, *args, **kwargs)
        views: Views = {}
        if not torch.is_inference_mode_enabled():  # it counts no versions
            if torch.is_grad_enabled() or module.training:  # both passes of a reentrant checkpoint must agree
                views |= plan.projections
            if kwargs.get("position_embeddings", ()) is not None:
                views |= plan.norms
        outer = context.attention
        context.attention = AttentionCall(module, self)
        try:
            output = self.forward.function(view(layer, views) if views else layer, *args, **kwargs)
            return tuple(map(real, output)) if type(output) is tuple else real(output)
        finally:
            context.attention = outer

    def state(self, module: nn.Module) -> tuple[bool, str]:
        if self.visits and not self.history.used and self.history.latest is None:
            return False, "it does not rotate"
        return super().state(module)

    def describe(self, module: nn.Module) -> str:
        rotations = self.forward.rotations.values()
        norms = self.before.norms
        is_interleaved = any(rotation.convention.interleaved for rotation in rotations)
        name = "rope(interleaved=True)" if is_interleaved else "rope"
        if any(rotation.partial_differs for rotation in rotations):
            name += " for whole heads, not parts of them"
        if norms and all(fused_norm(module._modules.get(norm)) for norm in norms):
            name += f", which takes in {' and '.join(norms)} if whole heads turn"
        return name


class SteeredAttention(AttentionOverride):
    """For an attention layer whose rotation is not fused, to steer its attention or guard its shared keys."""

    kind = "steering"

    @staticmethod
    def may_gain(module: nn.Module) -> bool:
        """Whether `module` is a causal attention layer that may need the op in a call that is not packed."""
        forward = stock_class(module).forward
        if vars(module).get("is_causal") is not True or REGISTRY not in code.globals_read(forward):
            return False
        has_terms = code.mentions(forward, "sliding_window", "attn_logit_softcapping", "sinks")
        is_wide = getattr(module, "head_dim", 0) > WIDEST_FOR_PYTORCH
        return (has_terms or is_wide) and not hub.has_foreign_forward(module)

    def enter(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        layer = steered(module, kwargs)
        kind = stock_class(module)
        if layer is module and not torch.compiler.is_compiling() and stock is kind.forward:
            with contextlib.suppress(Decline):
                stock = forward_of(kind, rotates=False).function
        return stock(layer, *args, **kwargs)

    def bypassed(self, module: nn.Module) -> None:
        """The decoder notices that, before it packs."""
