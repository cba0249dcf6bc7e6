"""A whole gated MLP as a loop over tiles of tokens, around the two calls that make it up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from gradbook.ops.core.binding import Tensors
from gradbook.ops.linear.call import Call
from gradbook.ops.linear.encoding import Record
from gradbook.ops.linear.operands import Inputs, Operands
from gradbook.ops.linear.work import Begun
from gradbook_reference.pieces import as_rows, spans
from gradbook_reference.precision import compute_dtype

T = TypeVar("T")


@dataclass
class Tiles(Record):
    """The `Work` of an MLP that keeps only its input. Backward computes each tile's gate and up again.

    Attributes:
        first: The call that gives gate and up, or the two packed.
        down: The call that has the unit.
        split: How many of the tensors are `first`'s. The rest are `down`'s, which has no x or up among them.
        tile: The tokens in a tile.
    """

    first: Call
    down: Call
    split: int
    tile: int

    keeps_x = True

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype

    def _halves(self, both: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        return both[: self.split], both[self.split :]

    def _operands(self, tensors: Tensors) -> tuple[Operands, Operands]:
        of_first, of_down = self._halves(tensors)
        return self.first.operands(of_first), self.down.operands(of_down)

    def keep(self, tensors: Tensors) -> Tensors:
        of_first, of_down = self._operands(tensors)
        return *of_first.flat(), *of_down.flat()

    def allocate(self, tensors: Tensors) -> tuple[tuple[Tensor, ...], None]:
        x, *_ = tensors
        return self.down.empty_outputs(x), None

    def begin(self, tensors: Tensors) -> Begun:
        of_first, of_down = self._operands(tensors)
        outputs = self.down.empty_outputs(of_first.x)
        kept = (*of_first.flat(), *of_down.flat())
        return Begun(outputs, kept, None, partial(self._fill, of_first, of_down, *outputs))

    def _fill(self, of_first: Operands, of_down: Operands, y: Tensor) -> None:
        xs = as_rows(of_first.x)
        ys = as_rows(y)
        for rows in spans(len(xs), self.tile):
            down = _from_row(self.down, rows.start)
            gate, up, _ = _gate_and_up(_from_row(self.first, rows.start), of_first._replace(x=xs[rows]))
            gated = of_down._replace(x=gate, up=up)
            h, s = down.shrink(gated)
            down.multiply(gated, h, s, [ys[rows]])
            del gate, up, gated, h  # before the next tile's are made

    def backward(self, needs: Sequence[bool], kept: Tensors, s: Tensor | None, dys: Tensors) -> Tensors:
        """The parameters' gradients are summed over the tiles in the compute dtype, and returned so."""
        x, *parameters = kept
        need_dx, *parameters_need = needs
        totals = [x.new_empty(x.shape) if need_dx else None]
        for parameter, need in zip(parameters, parameters_need, strict=True):
            dtype = compute_dtype(parameter.dtype) if need else None
            totals.append(parameter.new_zeros(parameter.shape, dtype=dtype) if need else None)
        operands = self._operands(kept)
        dy = as_rows(*dys)
        for rows in spans(len(dy), self.tile):
            self._one_tile(rows, needs, *operands, dy[rows], totals)
        return totals

    def _one_tile(
        self, rows: slice, needs: Sequence[bool], of_first: Operands, of_down: Operands, dy: Tensor,
        totals: Tensors,
    ) -> None:  # fmt: skip
        """Write those rows of dx, and add their part of every other gradient."""
        first = _from_row(self.first, rows.start)
        down = _from_row(self.down, rows.start)
        first_needs, down_needs = self._halves(needs)
        first_totals, down_totals = self._halves(totals)
        of_first = of_first._replace(x=as_rows(of_first.x)[rows])
        gate, up, first_s = _gate_and_up(first, of_first)
        of_down = of_down._replace(x=gate, up=up)
        down_s = down.shrink(of_down)[1]

        goes_on = any(first_needs)
        wanted = down.named(down_needs)._replace(x=goes_on, up=goes_on and up is not None)
        dgate, dup = _add_gradients(down, wanted, of_down, down_s, [dy], down.named(down_totals))
        del gate, up, of_down
        if goes_on:
            sums = first.named(first_totals)
            sums = sums if sums.x is None else sums._replace(x=as_rows(sums.x)[rows])
            halves = [dgate] if dup is None else [dgate, dup]
            _add_gradients(first, first.named(first_needs), of_first, first_s, halves, sums)


def _from_row(call: Call, start: int) -> Call:
    """The call, for a tile. A mask hashes the row plus a seed, so the tiles' masks make up the whole one."""
    if call.masks is None:
        return call
    seeds = call.masks.seeds.clone()
    seeds[:, 0] += start
    return replace(call, masks=call.masks._replace(seeds=seeds))


def _gate_and_up(first: Call, operands: Operands) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A tile's gate and up, and their adapters' s."""
    h, s = first.shrink(operands)
    gate, *up = first.multiply(operands, h, s, first.empty_outputs(operands.x))
    return gate, up[0] if up else None, s


def _add_gradients(
    call: Call, needs: Inputs[bool], operands: Operands, s: Tensor | None, dys: Sequence[Tensor | None],
    totals: Operands,
) -> tuple[Tensor | None, Tensor | None]:  # fmt: skip
    """Add a tile's gradients to `totals`. Returns those of the call's x and up."""
    gradients = call.gradients(needs, operands, s, dys, totals)
    for total, part in zip((totals.a, *totals.bs), (gradients.a, *gradients.bs), strict=True):
        if total is not None and part is not None:
            total += part
    return gradients.x, gradients.up
