"""The projection as a pair of custom ops, for the compiler and for selective checkpointing.

Both run the same `Work` as an eager call. It reaches them encoded, as a string and its `Leaves`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradbook.ops.core.autocast import AutocastOff
from gradbook.ops.core.binding import Tensors, as_stored, first_derivatives, from_list, to_list
from gradbook.ops.core.transforms import refusal, transforms_are_active
from gradbook.ops.linear.encoding import Leaves, decode, encode
from gradbook.ops.linear.node import NAME
from gradbook.ops.linear.work import Work

_WORK = "str work, Tensor[] constants, SymInt[] integers, float[] floats"
_FORWARD = f"(Tensor[] present, bool[] is_present, {_WORK}) -> Tensor[]"
_BACKWARD = f"(Tensor?[] kept, Tensor? s, Tensor?[] dys, bool[] needs, SymInt features, {_WORK}) -> Tensor[]"


def run_traced(work: Work, tensors: Tensors) -> tuple[Tensor, ...]:
    """The outputs."""
    if transforms_are_active():
        raise refusal(NAME)
    present = [x for x in tensors if x is not None]  # autograd ignores a list that has a None
    leaves = Leaves([], [], [])
    text = encode(work, leaves)
    is_present = [x is not None for x in tensors]
    *outputs, _ = torch.ops.gradbook.projection.default(present, is_present, text, *leaves)
    return tuple(outputs)


def _spread(present: Sequence[Tensor], is_present: Sequence[bool]) -> Tensors:
    """The tensors, with the Nones back in their places."""
    remaining = iter(present)
    return [next(remaining) if flag else None for flag in is_present]


@torch.library.custom_op("gradbook::projection", mutates_args=(), schema=_FORWARD)
def _forward(present: list[Tensor], is_present: list[bool], text: str, *leaves: list) -> list[Tensor]:
    """The outputs, then s."""
    work = decode(text, Leaves(*leaves))
    tensors = _spread(present, is_present)
    with AutocastOff():
        outputs, kept, s, finish = work.begin(tensors)
        if finish is not None:
            finish()
    if s is not None:  # a kernel leaves s in float32, where the compiler expects the dtype of `a`
        s = s.to(work.named(kept).a.dtype)
    return to_list([*outputs, s])


@_forward.register_fake
def _fake_forward(present: list[Tensor], is_present: list[bool], text: str, *leaves: list) -> list[Tensor]:
    work: Work = decode(text, Leaves(*leaves))
    outputs, s = work.allocate(_spread(present, is_present))
    return to_list([*outputs, s])


@torch.library.custom_op("gradbook::projection_backward", mutates_args=(), schema=_BACKWARD)
def _backward(
    kept: Tensors, s: Tensor | None, dys: Tensors, needs: list[bool], features: int, text: str, *leaves: list
) -> list[Tensor]:
    """The gradients that are needed. Each is contiguous, has its tensor's dtype, and shares no memory."""
    work: Work = decode(text, Leaves(*leaves))
    with AutocastOff():
        gradients = work.backward(needs, work.keep(kept), s, dys)
    results: list[Tensor] = []
    for gradient, like, need in zip(gradients, kept, needs, strict=True):
        if need and gradient is None:  # its layer's output was not used
            results.append(like.new_zeros(like.shape))
        elif need:
            dtype = work.dtype if like is None else like.dtype
            is_part = gradient.untyped_storage().nbytes() > gradient.nbytes
            results.append(gradient.to(dtype, copy=is_part).contiguous())
    return results


@_backward.register_fake
def _fake_backward(
    kept: Tensors, s: Tensor | None, dys: Tensors, needs: list[bool], features: int, text: str, *leaves: list
) -> list[Tensor]:
    x, *others = kept
    if x is None:
        dy = next(dy for dy in dys if dy is not None)
        x = dy.new_empty((*dy.shape[:-1], features))
    return [like.new_empty(like.shape) for like, need in zip((x, *others), needs, strict=True) if need]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    present, is_present, text, constants, integers, floats = inputs
    work: Work = decode(text, Leaves(constants, integers, floats))
    x, *others = _spread(present, is_present)
    *_, s = from_list(output)
    ctx.needs = [tensor is not None and tensor.requires_grad for tensor in (x, *others)]
    ctx.features = x.shape[-1]
    ctx.is_present = is_present
    ctx.encoded = text, constants, integers, floats
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[-1])
    # An exported graph may be run with other matrices trained than when it was traced.
    keeps_x = work.keeps_x or any(tensor.ndim == 2 and tensor.requires_grad for tensor in present[1:])
    ctx.save_for_backward(x if keeps_x else None, *others, s)


def _differentiate(ctx: Any, grads: Tensors) -> tuple:
    *dys, _ = as_stored(grads)
    gradients: Tensors = [None] * len(ctx.needs)
    if any(dy is not None for dy in dys):
        *kept, s = ctx.saved_tensors
        with torch.no_grad():
            needed = _backward(kept, s, dys, ctx.needs, ctx.features, *ctx.encoded)
        gradients = _spread(needed, ctx.needs)
        if torch.is_grad_enabled():  # create_graph=True
            gradients = first_derivatives(NAME, gradients, (*kept, *dys))
    present = [gradient for gradient, flag in zip(gradients, ctx.is_present, strict=True) if flag]
    # PyTorch takes an empty list for a list of tensors, and wants a list back.
    _, constants, integers, floats = ctx.encoded
    return present, None, None, [None] * len(constants), None if integers else [], None if floats else []


_forward.register_autograd(_differentiate, setup_context=_save)
