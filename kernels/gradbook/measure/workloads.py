"""Inputs at the sizes that are timed, for the benchmark and for a lesson on the reader's GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.measure.catalogue import Benchmark, Function, Op
from gradbook.measure.inputs import Size, draw
from gradbook.measure.tensors import tensors_in

_HEADS, _KEY_HEADS, _SEQUENCE = 32, 8, 2048


class Workload(NamedTuple):
    """A case of the benchmark, at one shape.

    Attributes:
        make: Takes a 16-bit dtype. Returns the arguments and the upstream gradients, on the default device.
        eager: What every candidate must agree with.
        moved: The bytes that must cross to or from HBM, or 0 if they do not set the floor.
    """

    case: str
    shape: str
    make: Callable[[torch.dtype], tuple[list[Tensor], list[Tensor]]]
    eager: Function
    candidates: Mapping[str, Function]
    moved: int = 0


def step(function: Function, arguments: Sequence[Tensor], upstream: Sequence[Tensor]) -> Any:
    """Forward; and backward, if there are upstream gradients."""
    outputs = tensors_in(function(*arguments))
    leaves = [x for x in tensors_in(arguments) if x.requires_grad]
    roots = [y for y in outputs if y.requires_grad]
    return torch.autograd.grad(roots, leaves, upstream, allow_unused=True) if upstream else outputs


def shape_name(op: Op, tokens: int, *widths: int) -> str:
    if "q" in op.inputs:
        return f"{tokens}x{_HEADS}+{_KEY_HEADS}x{widths[0] // (_HEADS + _KEY_HEADS)}"
    return "x".join(map(str, (tokens, *widths)))


def tensors(
    op: Op, bench: Benchmark, tokens: int, *widths: int, dtype: torch.dtype = torch.bfloat16
) -> list[Tensor]:
    """The arguments in `dtype`, then the upstream gradients."""
    size = Size(tokens, widths[0], widths[-1], widths[-1], _HEADS, widths[0] // (_HEADS + _KEY_HEADS))
    tables = []
    if "table" in op.inputs:  # a real cos and sin, whose halves repeat: Liger reads only the first half
        size = size._replace(tokens=min(tokens, _SEQUENCE), batch=max(tokens // _SEQUENCE, 1))
        angles = (torch.rand(1, size.tokens, size.head_dim // 2) * 2 * torch.pi).repeat(1, 1, 2)
        tables = [angles.cos().to(dtype), angles.sin().to(dtype)]

    def make(kind: str, scale: float = 1.0) -> Tensor:
        if kind in ("table", "loss"):
            return tables.pop(0) if kind == "table" else torch.ones(())
        x = draw(kind, size, torch.float32 if kind == "per_token" else dtype, scale)
        if kind in ("q", "k"):  # transposed views of the projections, as in attention
            return x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
        return x

    arguments = [make(op.inputs[0], bench.scale), *map(make, op.inputs[1:])]
    return arguments + [make(kind).detach() for kind in bench.upstream]
