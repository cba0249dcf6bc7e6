"""Matmuls that are summed in float32 and rounded once, whatever the operands' dtypes."""

import functools

import torch
from torch import Tensor

from gradbook_reference.pieces import has_values, spans
from gradbook_reference.precision import compute_dtype

_TILE = 512
# Below this many elements a result leaves a GPU idle, so cuBLAS may split the sum and round each part.
_SMALL = 2**22


def matmul(a: Tensor, b: Tensor, out: Tensor, *, add: bool = False) -> Tensor:
    """out = a @ b, or out += a @ b. Returns `out`."""
    wide = compute_dtype(out.dtype)
    if not torch_serves(a, b):
        return _by_tiles(a, b, out if add else None, out)
    if even := _even_part(a.T):
        matmul(a[:even], b, out[:even], add=add)
        matmul(a[even:], b, out[even:], add=add)
        return out
    if out.dtype == wide and (even := _even_part(a)):
        return matmul(a[:, even:], b[even:], matmul(a[:, :even], b[:even], out, add=add), add=True)
    if out.dtype != a.dtype:
        return torch.addmm(out, a, b, beta=int(add), out_dtype=wide, out=out)
    if out.dtype != wide and out.numel() < _SMALL:
        whole = torch.mm(a, b, out_dtype=wide)
        return out.add_(whole) if add else out.copy_(whole)
    return torch.addmm(out, a, b, beta=int(add), out=out)


def logits(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """out = x @ weightᵀ + bias. Returns `out`."""
    if x.dtype != out.dtype or not torch_serves(x, weight.T):
        return _by_tiles(x, weight.T, None if bias is None else bias.expand(out.shape), out)
    if even := _even_part(out):
        for cols in slice(even), slice(even, None):
            logits(x, weight[cols], None if bias is None else bias[cols], out[:, cols])
        return out
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def product(x: Tensor, weight: Tensor, out: Tensor, *, add: bool = False) -> Tensor:
    """out = x @ weightᵀ, or += with `add`. An `out` in the compute dtype has no rounding. Returns `out`."""
    even = _even_part(out)
    for cols in (slice(even), slice(even, None)) if even else (slice(None),):
        matmul(x, weight[cols].T, out[:, cols], add=add)
    return out


def column_sums(g: Tensor, scale: Tensor | None) -> Tensor:
    """scale @ g in the compute dtype, with no wide copy of g. None stands for ones."""
    if scale is None:
        parts = g.new_ones(1, len(g))
    else:  # two 16-bit numbers hold what one would round away
        high = scale.to(g.dtype)
        parts = torch.stack([high, (scale - high).to(g.dtype)])
    return matmul(parts, g, g.new_empty(len(parts), g.shape[1], dtype=compute_dtype(g.dtype))).sum(0)


def _even_part(x: Tensor) -> int:
    """Where to cut the columns of a matrix with aligned rows but a ragged width; 0 if there is no need.

    cuBLAS is five times slower on a vocabulary of 50,257 than on 50,240 and the other 17 apart.
    """
    ragged = x.stride(1) == 1 and x.stride(0) % 8 == 0 and x.shape[1] % 8 != 0
    return x.shape[1] - x.shape[1] % 64 if ragged else 0


def is_aligned(x: Tensor) -> bool:
    """Whether a tensor descriptor can address this matrix."""
    start = x.data_ptr() if has_values(x) else 0
    row_stride, step = x.stride()
    width, in_16_bytes = x.shape[1], 16 // x.itemsize
    is_even = width % in_16_bytes == 0 and row_stride % in_16_bytes == 0 and start % 16 == 0
    return step == 1 and row_stride >= width > 0 and is_even


def torch_serves(a: Tensor, b: Tensor) -> bool:
    """16-bit matrices are multiplied into float32 on GPUs alone, and bfloat16 ones from sm80 on."""
    if a.dtype != b.dtype or a.numel() == 0 or not has_values(a):
        return False
    if a.element_size() > 2:
        return True
    if a.dtype == torch.float16:  # with that setting, PyTorch sums in float16 and refuses a float32 result
        return a.is_cuda and not torch.backends.cuda.matmul.allow_fp16_accumulation
    return a.is_cuda and _generation(a.get_device()) >= 8


@functools.cache
def _generation(gpu: int) -> int:
    return torch.cuda.get_device_properties(gpu).major


def _by_tiles(a: Tensor, b: Tensor, plus: Tensor | None, out: Tensor) -> Tensor:
    """Upcast a tile at a time: a wide copy of the whole weight would cost more than the head saves."""
    if not has_values(out):
        return out
    wide, tile = compute_dtype(out.dtype), _TILE if a.is_cpu else 4 * _TILE
    for rows in spans(out.shape[0], tile):
        for cols in spans(out.shape[1], tile):
            part = out[rows, cols]
            total = (
                torch.zeros_like(part, dtype=wide) if plus is None else plus[rows, cols].to(wide, copy=True)
            )
            for inner in spans(a.shape[1], tile):
                total.addmm_(a[rows, inner].to(wide), b[inner, cols].to(wide))
            part.copy_(total)
    return out
