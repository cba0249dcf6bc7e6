"""The twin of `gradbook_reference.lora`. The kernels serve 16-bit operands up to `MAX_RANK`."""

import functools
import itertools
import operator
from collections.abc import Sequence
from types import NoneType

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.fused import glu
from gradbook.fused import lora_cublas as cublas
from gradbook.fused import lora_kernels as kernels
from gradbook.runtime.launch import PIPELINED, Card, card, launch, next_power_of_2
from gradbook_reference.dropout import gain, threshold
from gradbook_reference.glu import Pair, Unit, empty_gradients, unpack
from gradbook_reference.lora import Masks, operand_dtype
from gradbook_reference.pieces import ceil_div

MAX_RANK = 64
_NO_MASKS = (None, None, None, None)
_NO_UNIT = Unit("", 1.0, None)
_CUBLAS_ONLY = ("sm70", "sm75")  # `tl.dot` uses no tensor cores there, and these tiles would not fit
# A tile's rows and columns, its warps, the loads in flight, and the programs to start for each SM.
TILES = {
    "shrink": (64, 64, 4, 4, 3),
    "glu_shrink": (64, 64, 4, 3, 3),
    "expand": (64, 128, 4, 3, 4),
    "expand_backward": (64, 256, 8, 3, 1),
    "shrink_backward": (64, 128, 4, 3, 2),
    "masked_shrink_backward": (32, 64, 4, 3, 4),
    "glu_shrink_backward": (16, 128, 4, 3, 6),
}


@functools.lru_cache(maxsize=4096)
def _plan(name: str, n_rows: int, widths: tuple[int, ...], rank: int, gpu: Card):
    """The grid, the shares of a strip, the strips of the widest matrix, the last arguments, and the warps."""
    rows, cols, warps, stages, programs = TILES[name]
    if rank > 32 and name == "expand_backward":  # or registers spill
        cols //= 2
        warps //= 2
    if gpu.arch not in PIPELINED:
        stages = 1
    strips = sum(ceil_div(width, cols) for width in widths)
    length = ceil_div(n_rows, rows)
    if name.endswith("shrink"):  # its strips are rows
        strips, length = length, strips
    wave = programs * gpu.processors
    if wave < 2 * strips < 4 * wave / 3:  # one share of each strip would leave a third of the SMs idle
        wave *= 2
    steps = ceil_div(length, max(wave // strips, 1))
    shares = ceil_div(length, steps)
    last = (strips, steps, max(next_power_of_2(rank), 16), rows, cols, stages)
    return (strips * shares,), shares, ceil_div(max(widths), cols), last, warps


def _fits(wide: Tensor, a: Tensor) -> bool:
    """Whether a kernel serves that matrix and that stack."""
    fits = wide.dtype == a.dtype and a.itemsize == 2 and 0 < a.shape[0] <= MAX_RANK and wide.numel() > 0
    return fits and card(wide).arch not in _CUBLAS_ONLY


@functools.lru_cache(maxsize=4096)
def _stack(gpu: Card, dtype: torch.dtype, *bs: tuple[torch.Size, torch.dtype]):
    """Their widths, the ends of their ranks, the highest rank and their sizes, if a kernel serves them."""
    widths, ranks = zip(*[shape for shape, _ in bs], strict=True)
    fits = dtype.itemsize == 2 and all(operand_dtype(dtype, kind) == dtype for _, kind in bs)
    if gpu.arch in _CUBLAS_ONLY or not (fits and min(*widths, *ranks) > 0 and max(ranks) <= MAX_RANK):
        return None
    return widths, (0, *itertools.accumulate(ranks)), max(ranks), [shape.numel() for shape, _ in bs]


@functools.lru_cache(maxsize=4096)
def _rates(ranks: tuple[int, ...], ps: tuple[float, ...]):
    return (0, *itertools.accumulate(ranks)), tuple(map(threshold, ps)), tuple(map(gain, ps))


def _masks(masks: Masks):
    return masks.seeds, *_rates(masks.ranks, masks.ps)


# The host's time counts here, and `map` over these runs no Python.
_contiguous = operator.methodcaller("contiguous")
_form = operator.attrgetter("shape", "dtype")


def _shrink(x: Tensor, up: Tensor | None, h: Tensor | None, unit: Unit, a: Tensor, masks: Masks | None):
    n_rows, n_cols = x.shape
    rank = a.shape[0]
    grid, shares, _, last, warps = _plan(
        "shrink" if up is None else "glu_shrink", n_rows, (n_cols,), rank, card(x)
    )
    s = x.new_empty((shares, n_rows, rank), dtype=torch.float32)
    dropout = _NO_MASKS if masks is None else _masks(masks)
    launch(kernels.shrink_kernel, grid, x)(
        x, up, h, a.contiguous(), s, *dropout, x.stride(0), unit.gate_cap, unit.up_cap, unit.activation,
        n_rows, n_cols, rank, *last, num_warps=warps,
    )  # fmt: skip
    return s.sum(0)


def shrink(x: Tensor, a: Tensor, masks: Masks | None) -> Tensor:
    if masks is None:  # one product for one read of x: a kernel has nothing to add
        return F.linear(x if x.dtype == a.dtype else x.to(a.dtype), a)
    if not _fits(x, a):
        return cublas.shrink(x, a, masks)
    return _shrink(x.contiguous(), None, None, _NO_UNIT, a, masks)


def expand(
    s: Tensor, bs: Sequence[Tensor], scales: Sequence[float], biases: Sequence[Tensor | None],
    ys: Sequence[Tensor],
) -> None:  # fmt: skip
    n_rows, stack = s.shape
    gpu = card(s)
    if not n_rows or (found := _stack(gpu, ys[0].dtype, *map(_form, bs))) is None:
        return cublas.expand(s, bs, scales, biases, ys)
    widths, ends, rank, _ = found
    grid, _, _, last, warps = _plan("expand", n_rows, widths, rank, gpu)
    given = None
    if set(map(type, biases)) != {NoneType}:  # the kernel takes a bias for every y, or for none
        pairs = zip(biases, widths, strict=True)
        given = tuple([ys[0].new_zeros(n) if bias is None else bias.contiguous() for bias, n in pairs])
    launch(kernels.expand_kernel, grid, s)(
        s, tuple(map(_contiguous, bs)), given, tuple(ys), tuple(scales), widths, ends, n_rows, stack, *last,
        num_warps=warps,
    )  # fmt: skip


def expand_backward(
    dys: Sequence[Tensor], s: Tensor, bs: Sequence[Tensor], scales: Sequence[float], need_ds: bool,
    need_db: bool,
) -> tuple[Tensor | None, Sequence[Tensor | None]]:  # fmt: skip
    n_rows, stack = s.shape
    gpu = card(s)
    if not n_rows or (found := _stack(gpu, dys[0].dtype, *map(_form, bs))) is None:
        return cublas.expand_backward(dys, s, bs, scales, need_ds, need_db)
    widths, ends, rank, sizes = found
    grid, shares, most_strips, last, warps = _plan("expand_backward", n_rows, widths, rank, gpu)
    ds = s.new_empty((most_strips, n_rows, stack), dtype=torch.float32) if need_ds else None
    shape = bs[0].shape if len(bs) == 1 else (sum(sizes),)
    db = s.new_empty((shares, *shape), dtype=torch.float32) if need_db else None
    launch(kernels.expand_backward_kernel, grid, s)(
        tuple(map(_contiguous, dys)), s.contiguous(), tuple(map(_contiguous, bs)), ds, db, tuple(scales),
        widths, ends, most_strips, sum(sizes), n_rows, stack, *last, num_warps=warps,
    )  # fmt: skip
    dbs: Sequence[Tensor | None] = [None] * len(bs)
    if db is not None:
        db = db[0] if shares == 1 else db.sum(0)
        dbs = [db] if len(bs) == 1 else list(map(Tensor.view_as, db.split_with_sizes(sizes), bs))
    return None if ds is None else ds.sum(0), dbs


def shrink_backward(
    ds: Tensor, x: Tensor | None, a: Tensor, masks: Masks | None, dx: Tensor | None
) -> Tensor | None:
    wide = dx if x is None else x
    if wide is None or not _fits(wide, a):
        return cublas.shrink_backward(ds, x, a, masks, dx)
    n_rows, n_cols = wide.shape
    rank = a.shape[0]
    name = "shrink_backward" if masks is None else "masked_shrink_backward"
    grid, shares, _, last, warps = _plan(name, n_rows, (n_cols,), rank, card(a))
    x, da = (None, None) if x is None else (x.contiguous(), ds.new_empty((shares, rank, n_cols)))
    dropout = _NO_MASKS if masks is None else _masks(masks)
    launch(kernels.shrink_backward_kernel, grid, a)(
        x, ds, a.contiguous(), dx, da, *dropout, n_rows, n_cols, rank, *last, num_warps=warps
    )
    return None if da is None else da.sum(0)


def glu_shrink(
    gate: Tensor, up: Tensor | None, unit: Unit, a: Tensor, masks: Masks | None
) -> tuple[Tensor, Tensor]:
    if not _fits(gate, a):
        h = glu.forward(gate, up, unit)
        return h, shrink(h, a, masks)
    gate, up = unpack(gate.contiguous(), up if up is None else up.contiguous())
    h = gate.new_empty(gate.shape)
    return h, _shrink(gate, up, h, unit, a, masks)


def glu_shrink_backward(
    dh: Tensor, ds: Tensor, gate: Tensor, up: Tensor | None, unit: Unit, a: Tensor, masks: Masks | None
) -> tuple[Pair, Tensor | None]:
    if not _fits(gate, a):
        cublas.shrink_backward(ds, None, a, masks, dh, add=True)
        gradients = glu.backward(dh, gate, up, unit, h_out=dh)  # which leaves h in dh
        return gradients, cublas.shrink_backward(ds, dh, a, masks, None)
    n_rows, n_cols = dh.shape
    rank = a.shape[0]
    if up is None:
        gradients, outputs = empty_gradients(gate := gate.contiguous(), None, (True, True))
    else:  # a checkpointed step has its peak here, so dgate takes the place of dh
        gate = gate.contiguous()
        up = up.contiguous()
        gradients = outputs = dh, torch.empty_like(dh)
    gate, up = unpack(gate, up)
    grid, shares, _, last, warps = _plan("glu_shrink_backward", n_rows, (n_cols,), rank, card(dh))
    da = ds.new_empty((shares, rank, n_cols))
    dropout = _NO_MASKS if masks is None else _masks(masks)
    launch(kernels.glu_shrink_backward_kernel, grid, dh)(
        gate, up, dh, *outputs, ds, a.contiguous(), da, *dropout, gate.stride(0), unit.gate_cap,
        unit.up_cap, unit.activation, n_rows, n_cols, rank, *last, num_warps=warps,
    )  # fmt: skip
    return gradients, da.sum(0)
