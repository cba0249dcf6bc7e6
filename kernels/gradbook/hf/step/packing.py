"""Where a batch's real tokens are, and how they are moved into one row and back."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.hf.core.decline import Decline
from gradbook.hf.layers.steering import Rows
from gradbook.runtime.reading import later

Array = np.ndarray

# The buckets from 32 to 64, which are scaled by powers of two. Each is within about 6% of the one before.
_RUNGS = (34, 36, 38, 40, 42, 44, 46, 48, 51, 54, 57, 60, 64)
MOST_TOKENS = 8192  # in a graph: beyond this the host waits for the GPU, and a pool would only take memory


def bucket(tokens: int) -> int:
    """The least size that holds that many tokens and has a graph of its own. It is a multiple of 16."""
    if tokens > MOST_TOKENS:
        return tokens
    if tokens <= 512:
        return -(-tokens // 32) * 32
    unit = _power_of_two(tokens) // 64
    return next(rung * unit for rung in _RUNGS if rung * unit >= tokens)


class Packing(NamedTuple):
    """One batch, packed. Filler follows the real tokens: copies of the first, whose outputs are dropped."""

    shape: torch.Size  # of the batch: [rows, length]
    real: int  # how many tokens are not padding
    source: Tensor | None  # where each packed token was in the flattened batch; None if nothing moves
    positions: Tensor  # [1, tokens]; or [rows, length], if nothing moves. Any axes come first.
    rows: Rows

    def pack(self, x: Tensor) -> Tensor:
        """From [rows, length, ...] to [1, tokens, ...]."""
        return x if self.source is None else x.flatten(0, 1).index_select(0, self.source)[None]

    def unpack(self, x: Tensor, check: bool = False) -> Tensor:
        """Back again, with zeros for padding. With `check`, backward raises if padding has a gradient."""
        if self.source is None:
            return x
        if self.real == self.shape.numel():
            return x[0, : self.real].unflatten(0, self.shape)
        return _Unpack.apply(x[0], self.source[: self.real], self.shape, check)


def whole_rows(shape: torch.Size, positions: Tensor, bucketed: bool) -> Packing:
    """The packing of a batch in which each row is one sequence, without padding. It reads no tensor."""
    rows, length = shape
    if not bucketed or rows > 1 or length % 256 == 0 or length == bucket(length):
        return Packing(shape, rows * length, None, positions, Rows(None, length))
    # One row needs no boundary: attention is causal, so no real token sees the filler after it.
    index = F.pad(torch.arange(length, device=positions.device), (0, bucket(length) - length))
    return Packing(shape, length, index, positions[..., index], Rows(None, len(index)))


def packing_of(real: Array, first: Array, positions: Array, bucketed: bool, device: torch.device) -> Packing:
    """The packing of a batch, from three arrays of its shape. It uses NumPy for speed, as the GPU is idle.

    Args:
        real: True where a token is not padding.
        first: True where a sequence starts.
        positions: Each token's position, which it keeps. Several axes are one more dimension, in front.
    """
    index = np.flatnonzero(real)
    count = len(index)
    kept = positions.reshape(-1, real.size)[:, index]
    furthest = int(positions.max())
    if count == 0:
        raise Decline("the batch is all padding", warns=False)
    size = count
    if int(kept.max()) < furthest:  # some rotary tables depend on the furthest position, so filler keeps it
        size += 1
    if bucketed:
        size = bucket(size)
    starts = np.append(np.flatnonzero(first.take(index)), count)
    slots = len(starts) if size > count else len(starts) - 1  # the filler is one more sequence
    if bucketed:  # empty sequences let more batches share a graph
        slots = 1 + _power_of_two(max(len(starts) - 1, len(real)))
    places = np.full((len(kept), size), furthest)
    places[:, :count] = kept
    filled = (  # three arrays with their filler, so that one copy sends them all
        index,
        np.full(size - count, index[0]),
        places.ravel(),
        starts,
        np.full(slots + 1 - len(starts), size),
    )
    sent = torch.from_numpy(np.concatenate(filled, dtype=np.int64)).to(device, non_blocking=True)
    source, moved, ends = sent.split_with_sizes([size, places.size, slots + 1])
    moved = moved.view(*positions.shape[:-2], 1, size)
    return Packing(torch.Size(real.shape), count, source, moved, Rows(ends.int(), size))


def _power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


class _Unpack(torch.autograd.Function):
    """Scatters the real tokens into a batch of zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, shape: torch.Size, check: bool) -> Tensor:
        ctx.save_for_backward(index)
        ctx.filler = len(x) - len(index)
        ctx.check = check
        out = x.new_zeros(*shape, x.shape[1])
        out.flatten(0, 1).index_copy_(0, index, x[: len(index)])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (index,) = ctx.saved_tensors
        grad = grad.flatten(0, 1)
        if ctx.check:
            _refuse_stray_gradient(grad, index)
        return F.pad(grad.index_select(0, index), (0, 0, 0, ctx.filler)), None, None, None


def _refuse_stray_gradient(grad: Tensor, index: Tensor) -> None:
    """Raise at the end of backward if a row outside `index` has a gradient."""
    sizes = torch.linalg.vector_norm(grad.detach(), math.inf, dim=1)
    stray = later(sizes.index_fill_(0, index, 0).amax())

    def check() -> None:
        if 0 < stray() < math.inf:  # an overflow in loss scaling gives NaN everywhere
            raise RuntimeError(
                "gradbook.hf.patch: the loss depends on padded positions, which packing left out, so these "
                "gradients are wrong; mask them, or patch with pack=False"
            )

    torch.autograd.Variable._execution_engine.queue_callback(check)  # once the rest has been launched
