"""The twin of `gradbook_reference.lora`.

The kernels serve 16-bit operands up to `MAX_RANK`. cuBLAS does the products that are wider.
"""

import functools

import torch
from torch import Tensor

from gradbook.fused import dropout, glu
from gradbook.fused import lora_kernels as kernels
from gradbook.runtime.launch import Card, card, launch, next_power_of_2
from gradbook.runtime.matmul import matmul
from gradbook_reference.dropout import Dropout
from gradbook_reference.glu import empty_gradients, unpack
from gradbook_reference.lora import UNMASKED, Masks, Pair, Unit, operand_dtype
from gradbook_reference.pieces import ceil_div
from gradbook_reference.precision import compute_dtype

MAX_RANK = 64
# A tile's rows and columns, its warps, the loads in flight, and the programs to start for each SM.
TILES = {
    "shrink": (64, 128, 4, 3, 4),
    "glu_shrink": (64, 64, 4, 3, 4),
    "expand": (64, 128, 4, 2, 8),
    "expand_backward": (64, 256, 4, 3, 2),
    "shrink_backward": (64, 128, 4, 3, 2),
    "glu_shrink_backward": (64, 64, 4, 3, 4),
}


@functools.lru_cache(maxsize=4096)
def _plan(name: str, n_rows: int, n_cols: int, rank: int, gpu: Card):
    """The strips across and the shares along, the steps in a share, and the kernel's settings."""
    rows, cols, warps, stages, programs = TILES[name]
    across, along = ceil_div(n_cols, cols), ceil_div(n_rows, rows)
    if name.endswith("shrink"):  # it walks along rows
        across, along = along, across
    steps = ceil_div(along, max(programs * gpu.processors // across, 1))
    settings = {"RANK": max(next_power_of_2(rank), 16), "ROWS": rows, "COLS": cols, "num_warps": warps}
    settings["STAGES"] = stages if gpu.arch in ("sm80", "sm90", "sm100") else 1  # less shared memory
    return across, ceil_div(along, steps), steps, settings


def _fits(wide: Tensor, dtype: torch.dtype, rank: int) -> bool:
    """Whether a kernel serves that matrix, with operands of that dtype."""
    return wide.dtype == dtype and dtype.itemsize == 2 and 0 < rank <= MAX_RANK and wide.numel() > 0


def _matrices(*tensors: Tensor | None):
    return [x if x is None else (x, x.stride(1), x.stride(0)) for x in tensors]


def _mask(mask: Dropout | None):
    return (None, 0, 1.0) if mask is None else (mask.seed, mask.threshold, mask.gain)


def _drop(x: Tensor, mask: Dropout | None) -> Tensor:
    return x if mask is None else dropout.forward(x, mask)


def _product(left: Tensor, right: Tensor, dtype: torch.dtype, factor: float = 1.0) -> Tensor:
    out = left.new_empty(len(left), right.shape[1], dtype=compute_dtype(dtype))
    matmul(left.to(dtype), right.to(dtype), out)
    return out if factor == 1 else out.mul_(factor)


def _shrink(x: Tensor, up: Tensor | None, h: Tensor | None, unit: Unit, a: Tensor, mask: Dropout | None):
    (n_rows, n_cols), rank = x.shape, len(a)
    across, shares, steps, settings = _plan("shrink" if up is None else "glu_shrink", *x.shape, rank, card(x))
    s = x.new_empty(shares, n_rows, rank, dtype=torch.float32)
    launch(kernels.shrink_kernel, (across * shares,), x)(
        *_matrices(x, up, h, a), s, *_mask(mask), n_rows, n_cols, rank, steps, *unit[1:], unit[0], **settings
    )
    return s.sum(0)


def shrink(x: Tensor, a: Tensor, masks: Masks = ()) -> Tensor:
    if not masks:  # one product for one read of x: a kernel has nothing to add
        return _product(x, a.t(), a.dtype)
    parts = [
        _shrink(x, None, None, Unit("", 1.0, None), part, mask)
        if _fits(x, a.dtype, len(part := a[ranks]))
        else _product(_drop(x, mask), part.t(), a.dtype, _mask(mask)[2])
        for ranks, mask in masks
    ]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def expand(s: Tensor, b: Tensor, scale: float, bias: Tensor | None, y: Tensor) -> None:
    dtype, rank = operand_dtype(y.dtype, b.dtype), b.shape[1]
    if not _fits(y, dtype, rank):
        term = y if dtype == y.dtype else torch.empty_like(y, dtype=dtype)
        plus = term if bias is None else bias.to(dtype)
        y.copy_(
            torch.addmm(plus, s.to(dtype), b.to(dtype).t(), beta=int(bias is not None), alpha=scale, out=term)
        )
        return
    across, shares, steps, settings = _plan("expand", *y.shape, rank, card(y))
    row = None if bias is None else (bias, bias.stride(0), 0)
    launch(kernels.expand_kernel, (across * shares,), y)(
        *_matrices(s, b), row, *_matrices(y), scale, *y.shape, rank, steps, **settings
    )


def expand_backward(
    dy: Tensor, s: Tensor, b: Tensor, scale: float, ds: Tensor | None, need_db: bool
) -> Tensor | None:
    dtype, rank = operand_dtype(dy.dtype, b.dtype), b.shape[1]
    if not _fits(dy, dtype, rank):
        if ds is not None:
            torch.mul(_product(dy, b, dtype), scale, out=ds)
        return _product(dy.t(), s, dtype, scale) if need_db else None
    across, shares, steps, settings = _plan("expand_backward", *dy.shape, rank, card(dy))
    ds_shares = None if ds is None else s.new_empty(across, *s.shape)
    db_shares = s.new_empty(shares, *b.shape) if need_db else None
    launch(kernels.expand_backward_kernel, (across * shares,), dy)(
        *_matrices(dy, s, b), ds_shares, db_shares, scale, *dy.shape, rank, steps, **settings
    )
    if ds_shares is not None:
        torch.sum(ds_shares, 0, out=ds)
    return None if db_shares is None else db_shares.sum(0)


def _shrink_backward(
    ds: Tensor, x: Tensor | None, a: Tensor, mask: Dropout | None, dx: Tensor | None, add: bool
) -> Tensor | None:
    wide, gain = dx if x is None else x, _mask(mask)[2]
    if wide is None:
        return None
    if not _fits(wide, a.dtype, len(a)):
        if dx is not None and mask is None and dx.dtype == a.dtype:
            dx.addmm_(ds.to(a.dtype), a, beta=int(add))
        elif dx is not None:
            (dx.add_ if add else dx.copy_)(_drop((gain * ds).to(a.dtype) @ a, mask))
        return None if x is None else _product(ds.t(), _drop(x, mask), a.dtype, gain)
    across, shares, steps, settings = _plan("shrink_backward", *wide.shape, len(a), card(a))
    da = None if x is None else ds.new_empty(shares, *a.shape)
    launch(kernels.shrink_backward_kernel, (across * shares,), a)(
        *_matrices(x, ds, a, dx), da, *_mask(mask), *wide.shape, len(a), steps, add, **settings
    )
    return None if da is None else da.sum(0)


def shrink_backward(
    ds: Tensor, x: Tensor | None, a: Tensor, masks: Masks, dx: Tensor | None, add: bool = False
) -> Tensor | None:
    if len(masks) < 2:
        return _shrink_backward(ds, x, a, (masks or UNMASKED)[0][1], dx, add)
    parts = [
        _shrink_backward(ds[:, ranks], x, a[ranks], mask, dx, add or i > 0)
        for i, (ranks, mask) in enumerate(masks)
    ]
    return None if x is None else torch.cat([part for part in parts if part is not None])


def glu_shrink(gate: Tensor, up: Tensor | None, unit: Unit, a: Tensor, masks: Masks) -> tuple[Tensor, Tensor]:
    if len(masks) > 1 or not _fits(gate, a.dtype, len(a)):
        h = glu.forward(gate, up, *unit)
        return h, shrink(h, a, masks)
    gate, up = unpack(gate, up)
    h = gate.new_empty(gate.shape)
    return h, _shrink(gate, up, h, unit, a, (masks or UNMASKED)[0][1])


def glu_shrink_backward(
    dh: Tensor, ds: Tensor, gate: Tensor, up: Tensor | None, unit: Unit, a: Tensor, masks: Masks
) -> tuple[Pair, Tensor | None]:
    if len(masks) > 1 or not _fits(gate, a.dtype, len(a)):
        da = shrink_backward(ds, glu.forward(gate, up, *unit), a, masks, dh, add=True)
        return glu.backward(dh, gate, up, *unit), da
    gradients, (dgate, dup) = empty_gradients(gate, up, (True, True))
    across, shares, steps, settings = _plan("glu_shrink_backward", *dh.shape, len(a), card(dh))
    da = ds.new_empty(shares, *a.shape)
    launch(kernels.glu_shrink_backward_kernel, (across * shares,), dh)(
        *_matrices(*unpack(gate, up), dh, dgate, dup, ds, a), da, *_mask((masks or UNMASKED)[0][1]),
        *dh.shape, len(a), steps, *unit[1:], unit[0], **settings,
    )  # fmt: skip
    return gradients, da.sum(0)
