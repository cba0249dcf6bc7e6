"""A causal convolution of each channel by itself: z[t] = bias + Σ w[lag] · x[t − lag], and y = a(z).

x is [batch, seq, channels]. The weight is [channels, width], and its last column meets the current token.
A token looks back only as far as its position in its own sequence. Backward needs x, and computes z again.

`forward` and `backward` also take x as [batch, seq, groups, channels in a group], with any strides.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook_reference.glu import silu
from gradbook_reference.precision import upcast
from gradbook_reference.sequences import sequence_ids

ACTIVATIONS = (None, "silu")


def definition(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """y, for autograd to differentiate: each sequence by itself, with zeros before its first token."""
    wide = upcast(x)
    width = weight.shape[1]
    ends = [0, x.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    pieces = [wide[:, :0]]
    for start, stop in itertools.pairwise(ends):
        padded = F.pad(wide[:, start:stop], (0, 0, width - 1, 0))
        windows = torch.stack([padded[:, j : j + stop - start] for j in range(width)], 3)
        pieces.append((windows * weight.to(wide.dtype)).sum(3))
    z = torch.cat(pieces, 1)
    if bias is not None:
        z = z + bias.to(z.dtype)
    return (F.silu(z) if activation == "silu" else z).to(x.dtype)


def positions(x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    """[batch, seq] in int32: how many tokens of its own sequence come before each token of x."""
    batch, seq = x.shape[:2]
    token = torch.arange(seq, dtype=torch.int32, device=x.device)
    if cu_seqlens is not None:
        token = token - cu_seqlens[sequence_ids(cu_seqlens, seq)]  # (eq: position)
    return token.repeat(batch, 1)


def earlier(x: Tensor, lag: int, position: Tensor) -> Tensor:
    """x[t − lag], or 0 if that is another sequence's. It is chosen and not multiplied: 0 · NaN is NaN."""
    return torch.where(position[..., None] >= lag, x.roll(lag, 1), 0)  # (eq: earlier)


def later(dz: Tensor, lag: int, position: Tensor) -> Tensor:
    """dz[t + lag], or 0 if that token does not look back as far as t."""
    return torch.where(position[..., None] >= lag, dz, 0).roll(-lag, 1)  # (eq: later)


def convolve(x: Tensor, taps: Sequence[Tensor], bias: Tensor | None, position: Tensor) -> Tensor:
    z = x * taps[0] if bias is None else x * taps[0] + bias.to(x.dtype)  # (eq: z)
    for lag in range(1, len(taps)):
        z += earlier(x, lag, position) * taps[lag]  # (eq: z)
    return z


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, position: Tensor, activation: str | None = None
) -> Tensor:
    """y, contiguous, with the shape and dtype of x."""
    wide = upcast(x).flatten(2)
    taps = weight.to(wide.dtype).unbind(1)[::-1]  # by lag
    y = convolve(wide, taps, bias, position)
    if activation == "silu":
        y, _ = silu(y)  # (eq: y)
    return x.new_empty(x.shape).copy_(y.reshape(x.shape))


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    position: Tensor,
    activation: str | None,
    dx: Tensor | None,
    needs: Sequence[bool] = (True, True),
) -> tuple[Tensor | None, Tensor | None]:
    """Fills `dx`, if given. Returns dw and dbias, each None unless `needs` asks for it."""
    x = upcast(x).flatten(2)
    taps = weight.to(x.dtype).unbind(1)[::-1]
    lags = range(len(taps))
    dz = dy.to(x.dtype).flatten(2)
    if activation == "silu":
        _, slope = silu(convolve(x, taps, bias, position))
        dz = dz * slope  # (eq: dz)
    if dx is not None:
        total = dz * taps[0]  # (eq: conv-dx)
        for lag in lags[1:]:
            total += later(dz, lag, position) * taps[lag]  # (eq: conv-dx)
        dx.copy_(total.reshape(dx.shape))
    dw = dbias = None
    if needs[0]:
        dtaps = [(dz * earlier(x, lag, position)).sum((0, 1)) for lag in lags]  # (eq: dtaps)
        dw = torch.stack(dtaps[::-1], 1).to(weight.dtype)
    if needs[1] and bias is not None:
        dbias = dz.sum((0, 1)).to(bias.dtype)  # (eq: dbias)
    return dw, dbias
