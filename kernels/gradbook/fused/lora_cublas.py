"""LoRA's thin products by cuBLAS, for what the kernels leave: high ranks, float32, float64 and old cards.

The functions are those of `gradbook_reference.lora`. Each product reads its wide operand again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradbook.fused import dropout
from gradbook.runtime.matmul import matmul
from gradbook_reference.dropout import Dropout, gain
from gradbook_reference.lora import Masks, each_mask, operand_dtype, runs
from gradbook_reference.precision import compute_dtype


def _drop(x: Tensor, mask: Dropout | None) -> Tensor:
    return x if mask is None else dropout.forward(x, mask)


def _product(left: Tensor, right: Tensor, dtype: torch.dtype, factor: float = 1.0) -> Tensor:
    out = left.new_empty(left.shape[0], right.shape[1], dtype=compute_dtype(dtype))
    matmul(left.to(dtype), right.to(dtype), out)
    return out if factor == 1 else out.mul_(factor)


def shrink(x: Tensor, a: Tensor, masks: Masks) -> Tensor:
    parts = zip(each_mask(masks), masks.ps, strict=True)
    return torch.cat([_product(_drop(x, mask), a[run].t(), a.dtype, gain(p)) for (run, mask), p in parts], 1)


def expand(
    s: Tensor, bs: Sequence[Tensor], scales: Sequence[float], biases: Sequence[Tensor | None],
    ys: Sequence[Tensor],
) -> None:  # fmt: skip
    for run, b, scale, bias, y in zip(runs([b.shape[1] for b in bs]), bs, scales, biases, ys, strict=True):
        dtype = operand_dtype(y.dtype, b.dtype)
        term = y if dtype == y.dtype else torch.empty_like(y, dtype=dtype)
        plus, beta = (term, 0) if bias is None else (bias.to(dtype), 1)
        y.copy_(torch.addmm(plus, s[:, run].to(dtype), b.to(dtype).t(), beta=beta, alpha=scale, out=term))


def expand_backward(
    dys: Sequence[Tensor], s: Tensor, bs: Sequence[Tensor], scales: Sequence[float], need_ds: bool,
    need_db: bool,
) -> tuple[Tensor | None, Sequence[Tensor | None]]:  # fmt: skip
    ds, dbs = [], []
    for run, dy, b, scale in zip(runs([b.shape[1] for b in bs]), dys, bs, scales, strict=True):
        dtype = operand_dtype(dy.dtype, b.dtype)
        ds += [_product(dy, b, dtype, scale)] if need_ds else []
        dbs.append(_product(dy.t(), s[:, run], dtype, scale) if need_db else None)
    return torch.cat(ds, 1) if need_ds else None, dbs


def shrink_backward(
    ds: Tensor, x: Tensor | None, a: Tensor, masks: Masks | None, dx: Tensor | None, add: bool = False
) -> Tensor | None:
    """With `add`, the adapters' term is added to dx."""
    das = []
    for run, mask in each_mask(masks):
        scaled = (ds if mask is None else gain(mask.p) * ds[:, run]).to(a.dtype)
        if dx is not None and mask is None and dx.dtype == a.dtype:
            dx.addmm_(scaled, a, beta=int(add))
        elif dx is not None:
            (dx.add_ if add else dx.copy_)(_drop(scaled @ a[run], mask))
        das += [] if x is None else [_product(scaled.t(), _drop(x, mask), a.dtype)]
        add = True
    return torch.cat(das) if das else None
