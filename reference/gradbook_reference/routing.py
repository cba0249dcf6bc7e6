"""Sorts a mixture's work by expert, and sums the results by token.

Each token has K slots, and each slot names an expert. Sorted by expert, the slots become rows, so that each
expert has one run of rows. The id E names no expert: its rows come last, and nothing reads them.
No shape depends on the ids, so the host never has to read them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook_reference.precision import compute_dtype, upcast

TILE = 128  # rows that are multiplied at a time


class Routes(NamedTuple):
    """The sorted slots. All but `scores` are int32."""

    slots: Tensor  # [rows]: each row's slot
    tokens: Tensor  # [rows]: each row's token
    scores: Tensor  # [rows]: each row's score, in its compute dtype
    rows: Tensor  # [tokens, K]: each slot's row, or -1 if it names no expert
    starts: Tensor  # [E + 1]: each expert's first row, then the end of the last run
    first_tiles: Tensor  # [E + 1]: each expert's first tile, then the number of tiles in use
    tiles: Tensor  # [most_tiles, 4]: each tile's expert and first row, and its run's stop and start; or 0


def most_tiles(rows: int, experts: int) -> int:
    """Enough tiles for any routing: each expert has at most one that is not full."""
    return rows // TILE + experts  # (eq: most-tiles)


def empty_routes(scores: Tensor, experts: int) -> Routes:
    """Room for the routes of [tokens, K] slots."""
    n = scores.numel()

    def integers(*shape: int) -> Tensor:
        return scores.new_empty(shape, dtype=torch.int32)

    return Routes(
        integers(n), integers(n), scores.new_empty(n, dtype=compute_dtype(scores.dtype)),
        integers(*scores.shape), integers(experts + 1), integers(experts + 1),
        integers(most_tiles(n, experts), 4),
    )  # fmt: skip


def route(ids: Tensor, scores: Tensor, experts: int) -> tuple[Routes, Tensor]:
    """The routes of [tokens, K] ids and scores, and whether every id is from 0 to `experts`."""
    valid = ((ids >= 0) & (ids <= experts)).all()
    sorted_ids, slots = ids.flatten().long().sort(stable=True)  # (eq: sort)
    rows = torch.where(ids == experts, -1, slots.argsort().view(ids.shape))
    starts = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=ids.device))  # (eq: starts)

    counts = (starts.diff() + TILE - 1) // TILE
    first_tiles = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    tile = torch.arange(most_tiles(ids.numel(), experts), device=ids.device)
    expert = torch.searchsorted(first_tiles, tile, right=True).clamp(max=experts) - 1
    first = starts[expert] + (tile - first_tiles[expert]) * TILE
    tiles = torch.stack([expert, first, starts[expert + 1], starts[expert]], 1)
    tiles = tiles * (tile < first_tiles[-1])[:, None]

    tokens = slots // ids.shape[1]
    return Routes(
        slots.int(), tokens.int(), upcast(scores).flatten()[slots], rows.int().contiguous(), starts.int(),
        first_tiles.int(), tiles.int(),
    ), valid  # fmt: skip


def combine(values: Tensor, routes: Routes, out: Tensor) -> None:
    """Write each token's sum of its rows of `values` to the contiguous `out`, [..., width]."""
    total = upcast(values.new_zeros(len(routes.rows), values.shape[1]))
    for rows in routes.rows.T:
        total += torch.where(rows[:, None] >= 0, values[rows], 0)  # (eq: combine)
    out.copy_(total.view(out.shape))
