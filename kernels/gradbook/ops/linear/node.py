"""The projection's autograd node, outside the compiler.

A checkpoint's recomputation stops once its last tensor is saved, and a `Function` saves only after its
forward has returned. So under saved-tensor hooks the wide matmuls run after that, and a recomputation that
ends with this node skips them.

Each tensor that a checkpoint is given costs the host as much as a launch. Parameters outlive the step, and
recomputation would only hand them back, so under a checkpoint the node holds those itself.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradbook.ops.core.autocast import AutocastOff
from gradbook.ops.core.binding import Tensors, as_stored, first_derivatives, is_checkpointing, top_hooks
from gradbook.ops.core.rebuilt import rebuild, source_of
from gradbook.ops.core.transforms import hand_written, refusal, transforms_are_active
from gradbook.ops.linear.work import EagerWork

NAME = "projection"
_AS_IT_IS = nullcontext()

with AutocastOff(), torch._C._AutoDispatchBelowADInplaceOrView():
    _SKIPPED = torch._C._dispatch_tls_local_exclude_set()

Unfinished = list[Callable[[], object]]


def _bare() -> AbstractContextManager[object]:
    """A context with no autocast, and none of the records of views and writes that even `no_grad` keeps.

    The work writes only to tensors that it has made. A dispatch mode is shown the ops as they usually are.
    """
    if torch._C._len_torch_dispatch_stack() > 0:
        return AutocastOff()
    return torch._C._ExcludeDispatchKeyGuard(_SKIPPED)


@hand_written(NAME)
class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: tuple[EagerWork, Tensor | None, Unfinished], *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        work, given, unfinished = how
        with _bare():
            outputs, (x, *kept), s, finish = work.begin(tensors)
            if finish is not None and top_hooks() is None:
                finish()
            elif finish is not None:
                unfinished.append(finish)
        sources: Tensors = (x,) if work.keeps_x else ()
        recipe = None
        parameters = {}
        if is_checkpointing():
            for i, tensor in enumerate(kept):
                if type(tensor) is Parameter:
                    parameters[i] = tensor
                    kept[i] = None
        elif sources and given is not None:
            sources, recipe = source_of(given, x)
        ctx.work = work
        ctx.recipe = recipe
        ctx.n_sources = len(sources)
        ctx.parameters = parameters
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*sources, *kept, s)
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
        for i, parameter in ctx.parameters.items():
            kept[i] = parameter
        creates_graph = torch.is_grad_enabled()
        with torch.no_grad() if creates_graph else _AS_IT_IS, _bare():
            x = sources[0] if sources else None
            if ctx.recipe is not None:
                x = rebuild(sources, ctx.recipe, ctx.work.dtype)
            gradients = ctx.work.backward(ctx.needs_input_grad[1:], (x, *kept), s, dys)
        if creates_graph:
            gradients = first_derivatives(NAME, gradients, (*sources, *kept, s, *dys))
        return None, *gradients


# `Function.apply`, less its preamble for torch.func's transforms.
_apply = super(torch.autograd.Function, _Projection).apply  # type: ignore[misc]


def run_eagerly(work: EagerWork, tensors: Tensors, given: Tensor | None = None) -> tuple[Tensor, ...]:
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
        with torch.set_grad_enabled(False), _bare():
            finish()
    return outputs
