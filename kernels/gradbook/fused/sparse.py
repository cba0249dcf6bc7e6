"""Log-probabilities at K ids for each token: their logits, and their entries of the gradient.

Every [tokens, K] tensor here is contiguous.
"""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.cross_entropy import IGNORED
from gradbook.fused.elementary import exp, upcast
from gradbook.fused.logsumexp import INF
from gradbook.fused.matrix import at
from gradbook.fused.softcap import scale_and_cap, slope
from gradbook.fused.tiling import along_rows, these_rows
from gradbook.runtime.launch import INTERPRETER, card, launch
from gradbook_reference.pieces import ceil_div
from gradbook_reference.precision import compute_dtype
from gradbook_reference.sparse import SparseStatistics, SparseTerms
from gradbook_reference.statistics import Classes


@triton.jit(do_not_specialize=["n_slots", "K"])
def id_logits_kernel(
    X, W, BIAS, IDS, U, classes, n_slots, K, width, hidden, x_strides, w_strides,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    slot = these_rows(ROWS)
    col = tl.load(IDS + slot, slot < n_slots, IGNORED) - classes.first
    here = (col >= 0) & (col < width)
    z = tl.zeros((ROWS,), U.dtype.element_ty)
    for start in range(0, hidden, BLOCK):
        k = start + tl.arange(0, BLOCK)[None, :]
        x = tl.load(at(X, slot[:, None] // K, k, x_strides), here[:, None] & (k < hidden), 0)
        w = tl.load(at(W, col[:, None], k, w_strides), here[:, None] & (k < hidden), 0)
        z += tl.sum(upcast(x) * upcast(w), 1)
    if BIAS is not None:
        z += upcast(tl.load(BIAS + col, here, 0))
    tl.store(U + slot, tl.where(here, scale_and_cap(z, classes.scale, classes.cap), -INF), slot < n_slots)


@triton.jit(do_not_specialize=["n_slots", "K"])
def chain_kernel(stats, ANCHOR, D, out, classes, n_slots, K, ROWS: tl.constexpr):
    slot = these_rows(ROWS)
    row, inside = slot // K, slot < n_slots
    id_ = tl.load(out.ids + slot, inside, IGNORED)
    own = tl.zeros((ROWS,), D.dtype.element_ty)
    rest = tl.zeros_like(own)
    for k in range(K):  # in order, so slots with the same id get the same bits
        other = tl.load(out.ids + row * K + k, inside, IGNORED)
        d = tl.where(other != IGNORED, tl.load(D + row * K + k, inside, 0), 0)
        own, rest = own + tl.where(other == id_, d, 0), rest + tl.where(other == id_, 0, d)
    anchor, top = tl.load(ANCHOR + row, inside, IGNORED), tl.load(stats.top + row, inside)
    other_sum, u_target = tl.load(stats.other_sum + row, inside), tl.load(stats.u_target + row, inside)
    u = tl.where(id_ == anchor, u_target, tl.load(stats.u_ids + slot, inside))
    e, S = exp(u - top), other_sum + exp(u_target - top)
    du = (own * tl.where(id_ == anchor, other_sum, S - e) - rest * e) / S  # (eq: d-sparse)
    dz = tl.where(id_ != IGNORED, du * slope(u, classes.scale, classes.cap), 0)
    tl.store(out.entries + slot, dz, inside)
    softmax = tl.where(anchor != IGNORED, -(own + rest) / S, 0)  # (eq: d-sparse)
    tl.store(out.softmax + row, softmax, inside & (slot == row * K))


@triton.jit(do_not_specialize=["n_slots", "K"])
def write_entries_kernel(G, IDS, ENTRIES, SCALE, classes, n_slots, K, width, strides, ROWS: tl.constexpr):
    slot = these_rows(ROWS)
    col = tl.load(IDS + slot, slot < n_slots, IGNORED) - classes.first
    here = (col >= 0) & (col < width)
    entry = tl.load(ENTRIES + slot, here)
    if SCALE is not None:
        scale = tl.load(SCALE + slot // K, here)
        entry = tl.where(scale != 0, entry / scale, 0)
    tl.store(at(G, slot // K, col, strides), entry, here)


def _over_slots(ids: Tensor) -> tuple[tuple[int], int]:
    slots = 4096 if card(ids) is INTERPRETER else 128
    return (ceil_div(ids.numel(), slots),), slots


def id_logits(x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, classes: Classes) -> Tensor:
    u = x.new_empty(ids.shape, dtype=compute_dtype(x.dtype))
    grid, settings = along_rows(x[:1].expand(ids.numel(), -1))  # a row for each slot
    launch(id_logits_kernel, grid, x)(
        x, weight, bias, ids, u, classes, ids.numel(), ids.shape[1], *weight.shape, x.stride(),
        weight.stride(), **settings,
    )  # fmt: skip
    return u


def chain(stats: SparseStatistics, ids: Tensor, anchor: Tensor, d: Tensor, classes: Classes) -> SparseTerms:
    terms = SparseTerms(stats.top, d.new_empty(len(d)), ids, d.new_empty(d.shape))
    stats = stats._replace(u_ids=stats.u_ids.contiguous())
    grid, slots = _over_slots(ids)
    launch(chain_kernel, grid, d)(
        stats, anchor, d.contiguous(), terms, classes, ids.numel(), ids.shape[1], ROWS=slots
    )
    return terms


def write_entries(g: Tensor, terms: SparseTerms, classes: Classes, scale: Tensor | None) -> None:
    ids = terms.ids
    grid, slots = _over_slots(ids)
    launch(write_entries_kernel, grid, g)(
        g, ids, terms.entries, scale, classes, ids.numel(), ids.shape[1], g.shape[1], g.stride(), ROWS=slots
    )
