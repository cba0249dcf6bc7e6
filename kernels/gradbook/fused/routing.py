"""A counting sort with no atomics, and each token's sum. The twin of `gradbook_reference.routing`.

The slots are cut into a few parts. One kernel counts each part's ids. From those counts, every expert and
part knows its first row, so all can place their slots at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import upcast
from gradbook.fused.matrix import block
from gradbook.runtime.launch import INTERPRETER, card, launch, next_power_of_2
from gradbook_reference.pieces import ceil_div
from gradbook_reference.routing import TILE, Routes, empty_routes


@triton.jit(do_not_specialize=["n", "part"])
def count_kernel(IDS, BELOW, n, part, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """BELOW[e, p] is how many ids of part p are less than e."""
    e, p = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    count = tl.zeros([BLOCK], tl.int32)
    for first in range(p * part, (p + 1) * part):
        slots = block(first, BLOCK)
        count += (tl.load(IDS + slots, slots < n, e) < e).to(tl.int32)  # (eq: starts)
    tl.store(BELOW + tl.program_id(0), tl.sum(count))


@triton.jit(do_not_specialize=["n", "part"])
def place_kernel(IDS, BELOW, SLOTS, n, part, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """Gives a row to each slot of part p that names expert e."""
    e, p = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    parts = tl.arange(0, PARTS)
    # Before these rows come those of earlier experts, and this expert's from earlier parts.
    row = tl.sum(tl.load(BELOW + tl.where(parts < p, e + 1, e) * PARTS + parts))  # (eq: starts)
    for first in range(p * part, (p + 1) * part):
        slots = block(first, BLOCK)
        mine = tl.load(IDS + slots, slots < n, -1) == e
        rows = row + tl.cumsum(mine.to(tl.int32), 0) - 1  # (eq: sort)
        tl.store(SLOTS + rows, slots, mine)
        row += tl.sum(mine.to(tl.int32))


@triton.jit
def ids_below(BELOW, e, PARTS: tl.constexpr):
    total = tl.load(BELOW + e * PARTS)
    for p in tl.static_range(1, PARTS):
        total += tl.load(BELOW + e * PARTS + p)
    return total


@triton.jit(do_not_specialize=["n", "n_tiles"])
def tile_kernel(
    SCORES, BELOW, SLOTS, TOKENS, SORTED_SCORES, ROWS, STARTS, FIRST_TILES, TILES, VALID, n, n_tiles,
    experts, top, PARTS: tl.constexpr, TILE: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Describes expert e's rows and tiles. The last program clears the unused tiles, and checks the ids."""
    e, others = tl.program_id(0), tl.arange(0, EXPERTS)
    earlier = tl.minimum(others, e)
    sizes = ids_below(BELOW, tl.minimum(others + 1, e), PARTS) - ids_below(BELOW, earlier, PARTS)
    first_tile = tl.sum(tl.cdiv(sizes, TILE))
    start, stop = ids_below(BELOW, e, PARTS), ids_below(BELOW, e + 1, PARTS)
    tl.store(STARTS + e, start)
    tl.store(FIRST_TILES + e, first_tile)
    used = e < experts
    for first in range(start, stop, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        slots = tl.load(SLOTS + rows, rows < stop, 0)
        tl.store(TOKENS + rows, slots // top, rows < stop)
        tl.store(SORTED_SCORES + rows, upcast(tl.load(SCORES + slots, rows < stop, 0)), rows < stop)
        tl.store(ROWS + slots, tl.where(used, rows, -1), rows < stop)
    count = tl.where(used, tl.cdiv(stop - start, TILE), n_tiles - first_tile)
    for done in range(0, count, BLOCK):
        i = done + tl.arange(0, BLOCK)
        entry = TILES + 4 * (first_tile + i)
        tl.store(entry, tl.where(used, e, 0), i < count)
        tl.store(entry + 1, tl.where(used, start + i * TILE, 0), i < count)
        tl.store(entry + 2, tl.where(used, stop, 0), i < count)
        tl.store(entry + 3, tl.where(used, start, 0), i < count)
    if e == experts:
        tl.store(VALID, (tl.sum(sizes) == start) & (stop == n))  # no id is below 0, and all are below E + 1


@triton.jit
def combine_kernel(VALUES, ROWS, OUT, width, TOP: tl.constexpr, COLS: tl.constexpr):
    across = tl.cdiv(width, COLS)
    token, cols = (tl.program_id(0) // across).to(tl.int64), block(tl.program_id(0) % across, COLS)
    total = upcast(tl.zeros([COLS], VALUES.dtype.element_ty))
    for k in tl.static_range(TOP):
        row = tl.load(ROWS + token * TOP + k).to(tl.int64)
        total += upcast(tl.load(VALUES + row * width + cols, (cols < width) & (row >= 0), 0))  # (eq: combine)
    tl.store(OUT + token * width + cols, total, cols < width)


@triton.jit
def spread_kernel(VALUES, ROWS, OUT, width, TOP: tl.constexpr, COLS: tl.constexpr):
    across = tl.cdiv(width, COLS)
    token, cols = (tl.program_id(0) // across).to(tl.int64), block(tl.program_id(0) % across, COLS)
    x = tl.load(VALUES + token * width + cols, cols < width)
    for k in tl.static_range(TOP):
        row = tl.load(ROWS + token * TOP + k).to(tl.int64)
        tl.store(OUT + row * width + cols, x, (cols < width) & (row >= 0))


def route(ids: Tensor, scores: Tensor, experts: int) -> tuple[Routes, Tensor]:
    routes, valid = empty_routes(scores, experts), ids.new_empty((), dtype=torch.bool)
    ids, scores, n = ids.contiguous(), scores.contiguous(), ids.numel()
    parts, size = (2, 128) if card(ids) is INTERPRETER else (16, 1024)
    part = ceil_div(n, parts * size)  # in blocks
    below = routes.starts.new_empty(experts + 2, parts)
    launch(count_kernel, (below.numel(),), ids)(ids, below, n, part, parts, size)
    launch(place_kernel, ((experts + 1) * parts,), ids)(ids, below, routes.slots, n, part, parts, size)
    launch(tile_kernel, (experts + 1,), ids)(
        scores, below, *routes, valid, n, routes.tiles.shape[0], experts, ids.shape[1], parts, TILE,
        next_power_of_2(experts), size,
    )  # fmt: skip
    return routes, valid


def combine(values: Tensor, routes: Routes, out: Tensor) -> None:
    _for_each_token(combine_kernel, values, routes, out)


def spread(values: Tensor, routes: Routes) -> Tensor:
    """`values[routes.tokens]`, reading each token once. Rows that have no expert hold anything."""
    out = values.new_empty(routes.slots.numel(), values.shape[1])
    _for_each_token(spread_kernel, values.contiguous(), routes, out)
    return out


def _for_each_token(kernel: triton.JITFunction, values: Tensor, routes: Routes, out: Tensor) -> None:
    (count, top), width = routes.rows.shape, values.shape[1]
    cols = min(next_power_of_2(width), 1024)
    launch(kernel, (count * ceil_div(width, cols),), out)(values, routes.rows, out, width, top, cols)
