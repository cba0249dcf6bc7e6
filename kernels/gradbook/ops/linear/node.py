"""The projection's autograd node, outside the compiler.

A checkpoint's recomputation stops once its last tensor is saved, and a `Function` saves only after its
forward has returned. So under saved-tensor hooks the wide matmuls run after that, and a recomputation that
ends with this node skips them.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gradbook.ops.core.autocast import AutocastOff
from gradbook.ops.core.binding import Tensors, as_stored, first_derivatives, top_hooks
from gradbook.ops.core.rebuilt import Source, rebuild, source_of
from gradbook.ops.core.transforms import hand_written, refusal, transforms_are_active
from gradbook.ops.linear.work import Work

NAME = "projection"
_AS_IT_IS = nullcontext()

Unfinished = list[Callable[[], object]]


@hand_written(NAME)
class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: tuple[Work, Tensor | None, Unfinished], *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        work, given, unfinished = how
        with AutocastOff():
            outputs, (x, *kept), s, finish = work.begin(tensors)
            if finish is not None and top_hooks() is None:
                finish()
            elif finish is not None:
                unfinished.append(finish)
        source = Source(())
        if work.keeps_x:
            source = Source((x,)) if given is None else source_of(given, x)
        ctx.work = work
        ctx.recipe = source.recipe
        ctx.n_sources = len(source.tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*source.tensors, *kept, s)
        return outputs

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> Tensors:
        for dy in dys:
            if dy is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        dys = tuple(as_stored(dys))
        sources = saved[: ctx.n_sources]
        *kept, s = saved[ctx.n_sources :]
        creates_graph = torch.is_grad_enabled()
        with torch.no_grad() if creates_graph else _AS_IT_IS, AutocastOff():
            x = sources[0] if sources else None
            if ctx.recipe is not None:
                x = rebuild(sources, ctx.recipe, ctx.work.dtype)
            gradients = ctx.work.backward(ctx.needs_input_grad[1:], (x, *kept), s, dys)
        if creates_graph:
            gradients = first_derivatives(NAME, gradients, (*saved, *dys))
        return None, *gradients


# `Function.apply`, less its preamble for torch.func's transforms.
_apply = super(torch.autograd.Function, _Projection).apply  # type: ignore[misc]


def run_eagerly(work: Work, tensors: Tensors, given: Tensor | None = None) -> tuple[Tensor, ...]:
    """The outputs.

    Args:
        given: x before its cast. If a norm made it, backward keeps the norm's input instead of x.
    """
    if transforms_are_active():
        raise refusal(NAME)
    if torch.is_inference_mode_enabled() and torch.is_grad_enabled():  # it records no graph, even so
        with torch.no_grad():
            return run_eagerly(work, tensors)
    unfinished: Unfinished = []
    outputs = _apply((work, given, unfinished), *as_stored(tensors))
    for finish in unfinished:
        with torch.no_grad(), AutocastOff():
            finish()
    return outputs
