"""`tiled_mlp` for projections with adapters, biases or 4-bit weights: each tile takes `adapted`'s steps."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradbook.ops.adapted import Projection, _Call, prepare
from gradbook.ops.autocast import no_autocast
from gradbook.ops.binding import _as_stored, _FirstDerivative
from gradbook.ops.transforms import hand_written
from gradbook.runtime.matmul import matmul
from gradbook_reference.lora import Unit
from gradbook_reference.pieces import as_rows, spans
from gradbook_reference.precision import compute_dtype


def _from_row(call: _Call, start: int) -> _Call:
    """The call, for a tile. A mask hashes the row plus a seed, so the tiles' masks make up the whole one."""
    if (masks := call.masks) is not None:
        call, seeds = copy.copy(call), masks.seeds.clone()
        seeds[:, 0] += start
        call.masks = masks._replace(seeds=seeds)
    return call


class _Tiles:
    """The two calls of an MLP. Each has its tensors as `prepare` lists them, the first `split` of them."""

    def __init__(self, calls: Sequence[_Call], split: int, up_first: bool, tile: int) -> None:
        self.calls, self.split, self.order, self.tile = calls, split, -1 if up_first else 1, tile

    def _halves(self, call: _Call, x: Tensor, tensors: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
        """gate and up, then their adapters' `a` as an operand, and s."""
        _, a, s = call.shrink(x, None, tensors[0])
        call.fill(
            halves := [x.new_empty(len(x), width) for width in call.widths], x, s, tensors[1 : self.split]
        )
        return halves[:: self.order][0], halves[:: self.order][1] if halves[1:] else None, a, s

    def fill(self, y: Tensor, x: Tensor, tensors: Sequence[Any]) -> None:
        for rows in spans(len(x), self.tile):
            first, down = (_from_row(call, rows.start) for call in self.calls)
            h, _, s = down.shrink(*self._halves(first, x[rows], tensors)[:2], tensors[self.split])
            down.fill([y[rows]], h, s, tensors[self.split + 1 :])
            del h

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, tensors: Sequence[Any]) -> list[Any]:
        """dx, then the tensors' gradients, which are summed over the tiles in the compute dtype."""
        dx = x.new_empty(x.shape) if needs[0] else None
        sums = [
            t.new_zeros(t.shape, dtype=compute_dtype(t.dtype)) if need else None
            for t, need in zip(tensors, needs[1:], strict=True)
        ]
        for rows in spans(len(x), self.tile):
            calls = [_from_row(call, rows.start) for call in self.calls]
            part = self._one_tile(calls, needs[0], dy[rows], x[rows], tensors, sums)
            if dx is not None:
                dx[rows] = part
        return [dx, *sums]

    def _one_tile(
        self, calls: Sequence[_Call], need_dx: bool, dy: Tensor, x: Tensor, tensors: Sequence[Any],
        sums: Sequence[Any],
    ) -> Any:  # fmt: skip
        """The tile's dx. Its other gradients are added to `sums`."""
        (first, down), n = calls, self.split
        gate, up, a, s = self._halves(first, x, tensors)
        thin = (None, None) if tensors[n] is None else down.shrink(gate, up, tensors[n])[1:]
        saved = [gate, up, *thin, *tensors[n + 1 :: 3], *tensors[n + 3 :: 3]]
        dgate, dup = _backward(down, (True, up is not None), saved, [dy], sums[n:])
        del gate, up, saved
        dys = [dgate] if dup is None else [dgate, dup][:: self.order]
        saved = [x, None, a, s, *tensors[1:n:3], *tensors[3:n:3]]
        return _backward(first, (need_dx, False), saved, dys, sums[:n])[0]


def _backward(
    call: _Call, needs: tuple[bool, bool], saved: Sequence[Any], dys: Sequence[Tensor], sums: Sequence[Any]
) -> list[Any]:
    """The gradients of the call's x and up. The others are added to `sums`, without rounding to 16 bits."""
    for dy, dw, dbias in zip(dys, sums[1::3], sums[2::3], strict=True):
        if dw is not None:
            matmul(dy.t(), call.shrink(saved[0], saved[1], None)[0], dw, add=True)
        if dbias is not None:
            dbias += dy.sum(0, dtype=dbias.dtype)
    adapters = [total is not None and i % 3 == 0 for i, total in enumerate(sums)]  # a, and each b
    gradients = call.backward([*needs, *adapters], saved, dys)
    for total, part in zip(sums[::3], gradients[2::3], strict=True):
        if total is not None:
            total += part
    return gradients[:2]


@hand_written("tiled_mlp")
class _Tiled(torch.autograd.Function):
    """Forward leaves its output to be filled, so that a recomputation stops before any matmul."""

    @staticmethod
    def forward(ctx: Any, tiles: _Tiles, x: Tensor, *tensors: Any) -> Tensor:
        ctx.tiles = tiles
        ctx.save_for_backward(x, *tensors)
        return x.new_empty(*x.shape[:-1], tiles.calls[1].widths[0])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (x, *tensors), (dy,), needs = ctx.saved_tensors, _as_stored(grads), ctx.needs_input_grad[1:]
        with no_autocast(dy), torch.no_grad():
            dx, *results = ctx.tiles.backward(needs, as_rows(dy), as_rows(x), tensors)
        results = [dx if dx is None else dx.view(x.shape), *results]
        if torch.is_grad_enabled():  # create_graph=True
            tie = _FirstDerivative.apply
            results = [g if g is None else tie("tiled_mlp", [g], x, dy, *tensors) for g in results]
        return None, *results


def adapted_tiles(
    layers: Sequence[Projection], dtype: torch.dtype, x: Tensor, up_first: bool, unit: Unit, tile: int
) -> Tensor:
    """A whole MLP, from the projections of x and then the last. Nothing is checked, as in `adapted`."""
    (first, of_first), (down, of_down) = prepare(layers[:-1], dtype, x), prepare(layers[-1:], dtype, x, unit)
    tiles, tensors, x = _Tiles((first, down), len(of_first), up_first, tile), of_first + of_down, x.to(dtype)
    y = _Tiled.apply(tiles, x, *tensors)
    with no_autocast(x), torch.no_grad():
        tiles.fill(as_rows(y), as_rows(x), tensors)
    return y
