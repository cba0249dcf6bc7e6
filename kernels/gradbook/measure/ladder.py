"""RMSNorm from a first attempt to the shipped op, one change at a time; and copies that show a GPU's limits.

The suite `ladder` times them, and lessons 03 and 08 show the results.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gradbook as gb
from gradbook.measure import eager
from gradbook.measure.workloads import Workload


@dataclass(frozen=True)
class Rung:
    """A version of the op. Call it as `rung(x, weight)`, on a contiguous matrix."""

    dw: str = "rows"  # how dw is summed: from a term for each of the "rows", "atomic", or in a "loop"
    per_sm: int = 1  # the loop's programs for each SM
    stages: int = 1
    warps: int = 4
    own_sum: bool = False  # the second stage is the shipped kernel, and not `Tensor.sum`

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return _Norm.apply(x, weight, self)


RUNGS: dict[str, Callable[..., Tensor]] = {
    "1_first": Rung(),
    "2_atomic": Rung("atomic"),
    "3_loop": Rung("loop"),
    "4_two_per_sm": Rung("loop", per_sm=2),
    "5_pipelined": Rung("loop", per_sm=2, stages=3),
    "6_eight_warps": Rung("loop", per_sm=2, stages=3, warps=8),
    "7_own_sum": Rung("loop", per_sm=2, stages=3, warps=8, own_sum=True),
    "8_shipped": gb.rms_norm,
}
WARPS, STRIDES, PROGRAMS_PER_SM = (1, 2, 4, 8, 16, 32), (1, 2, 4, 8), (1, 2, 4, 8, 16)
SHAPE, COPIED, BLOCK = (16384, 4096), 2**26, 1024


def forward(x: Tensor, weight: Tensor, rung: Rung) -> tuple[Tensor, Tensor]:
    from gradbook.measure.ladder_kernels import forward_kernel
    from gradbook.runtime.launch import next_power_of_2

    rows, width = x.shape
    y, rstd = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
    block = next_power_of_2(width)
    gb.launch(forward_kernel, (rows,), x, weight, y, rstd, width, 1e-6, block, num_warps=rung.warps)
    return y, rstd


def backward(dy: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, rung: Rung) -> tuple[Tensor, Tensor]:
    from gradbook.fused.rms_norm import sum_partials
    from gradbook.measure.ladder_kernels import loop_backward_kernel, row_backward_kernel
    from gradbook.runtime.launch import card, next_power_of_2

    rows, width = x.shape
    dx = torch.empty_like(x)
    tensors = x, weight, rstd, dy.contiguous(), dx
    settings = {"BLOCK": next_power_of_2(width), "num_warps": rung.warps}
    if rung.dw == "loop":
        programs = min(rows, rung.per_sm * card(x).processors)
        partial_dw = rstd.new_empty((programs, width))
        gb.launch(
            loop_backward_kernel, (programs,), *tensors, partial_dw, rows, width, rung.stages, **settings
        )
    else:
        atomic = rung.dw == "atomic"
        partial_dw = rstd.new_zeros((1, width)) if atomic else rstd.new_empty((rows, width))
        gb.launch(row_backward_kernel, (rows,), *tensors, partial_dw, width, atomic, **settings)
    if not rung.own_sum:
        return dx, partial_dw.sum(0).to(weight.dtype)
    dw = torch.empty_like(weight)
    sum_partials(partial_dw, dw)
    return dx, dw


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rung: Rung) -> Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        y, rstd = forward(x, weight, rung)
        ctx.save_for_backward(x, weight, rstd)
        ctx.rung = rung
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, rstd = ctx.saved_tensors
        return *backward(dy, x, weight, rstd, ctx.rung), None


def copy(x: Tensor, stride: int = 1, per_sm: int | None = None) -> Tensor:
    """`x[::stride]`, by a program for each block, or by `per_sm` programs for each SM."""
    from gradbook.measure.ladder_kernels import copy_kernel
    from gradbook.runtime.launch import card

    y = x.new_empty(len(x) // stride)
    programs = per_sm * card(x).processors if per_sm else -(-len(y) // BLOCK)
    gb.launch(copy_kernel, (programs,), x, y, len(y), stride, BLOCK, num_warps=4)
    return y


def norm_inputs(shape: tuple[int, int], dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    """x and the weight; and dy."""
    x, weight = (torch.randn(size, dtype=dtype, requires_grad=True) for size in (shape, shape[1]))
    return [x, weight], [torch.randn_like(x)]


def workloads(tiny: bool = False) -> Iterator[Workload]:
    """The cases of the suite `ladder`."""
    shape, copied = ((8, 64), 64) if tiny else (SHAPE, COPIED)
    norm = partial(
        Workload,
        shape=f"{shape[0]}x{shape[1]}",
        make=partial(norm_inputs, shape),
        eager=eager.rms_norm,
        moved=5 * 2 * shape[0] * shape[1],
    )
    yield norm("rungs", candidates={"eager": eager.rms_norm} | {f"gradbook_{k}": f for k, f in RUNGS.items()})
    yield norm("warps", candidates={f"gradbook_{n}": Rung("loop", 2, 3, n) for n in WARPS})

    def copies(case: str, stride: int, candidates: dict[str, Callable[..., Tensor]]) -> Workload:
        def make(_: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
            return [torch.randn(stride * copied)], []

        return Workload(case, str(copied), make, lambda x: x[::stride], candidates, 2 * 4 * copied)

    for stride in STRIDES:
        yield copies(f"stride_{stride}", stride, {"gradbook_copy": partial(copy, stride=stride)})
    yield copies("programs_per_sm", 1, {f"gradbook_{n}": partial(copy, per_sm=n) for n in PROGRAMS_PER_SM})
