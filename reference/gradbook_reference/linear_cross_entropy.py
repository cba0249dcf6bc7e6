"""The vocabulary head and its cross-entropy, without ever holding all the logits.

x is [tokens, hidden] and weight is [width, hidden]: all the classes, or a block of them.

`forward` and `backward` are the plain version. The upstream gradient of a scalar loss is one number, so
forward can make the gradients a chunk of tokens at a time, and backward only scales them. `gradbook.head`
runs the same loop with every loss option.

The functions after those are the fast path, and have twins. The tiles of the first matmul are exponentiated
while they are still in float32, and what is stored is

    E = exp(u − top) · du/dz,    so that    dL/dz = diag(scale) · E

once the target's entry is folded in. The row scales then move to the small operands, and the two remaining
matmuls are ordinary ones.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook_reference import cross_entropy
from gradbook_reference.logsumexp import finite
from gradbook_reference.pieces import spans
from gradbook_reference.precision import upcast
from gradbook_reference.scaling import scaled
from gradbook_reference.softcap import scale_and_cap, slope
from gradbook_reference.statistics import IGNORED, Classes, Statistics, Terms

TILE = 128  # the classes that share a sum and a shift
HEADROOM = 32 * math.log(2)  # how far a logit may lie above its shift: E stays below 2³²
DWARF = 2.0**-32  # a softmax term this much smaller than the target's is as good as 0


class Gradients(NamedTuple):
    dx: Tensor | None
    dw: Tensor | None
    db: Tensor | None


def definition(
    hidden: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """The formula, for autograd to differentiate. It holds all the logits."""
    return cross_entropy.definition(logits(hidden, weight, bias), target, **options)


def logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """z = x Wᵀ + b, never rounded to 16 bits."""
    return torch.nn.functional.linear(upcast(x), upcast(weight), None if bias is None else upcast(bias))


def forward(
    hidden: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None, ignore_index: int = -100,
    chunk: int = 2048,
) -> tuple[Tensor, Gradients]:  # fmt: skip
    """The mean loss, and its gradients for an upstream gradient of 1. All are in the compute dtype."""
    counted = (target != ignore_index).nonzero()[:, 0]
    x, w, M = upcast(hidden), upcast(weight), len(counted)
    loss, dx, dw, db = x.new_zeros(()), torch.zeros_like(x), torch.zeros_like(w), w.new_zeros(len(w))
    for rows in spans(M, chunk):
        tokens = counted[rows]
        y = target[tokens, None]
        log_p = logits(x[tokens], w, bias).log_softmax(1)  # (eq: chunk-logits)
        loss -= log_p.gather(1, y).sum() / M
        G = log_p.exp().scatter(1, y, log_p.gather(1, y).expm1()) / M  # (eq: early)
        dx[tokens] = G @ w  # (eq: dx)
        dw += G.T @ x[tokens]  # (eq: dw)
        db += G.sum(0)  # (eq: db)
    return loss, Gradients(dx, dw, None if bias is None else db)


def backward(dloss: Tensor, early: Gradients) -> Gradients:
    """Forward's gradients times the upstream gradient, each in its own dtype."""
    return Gradients(*[None if x is None else scaled(x, dloss).to(x.dtype) for x in early])  # (eq: late)


def tile_of_logits(x: Tensor, weight: Tensor, bias: Tensor | None, cols: slice) -> Tensor:
    """z[:, cols], never rounded to 16 bits."""
    return logits(x, weight[cols], None if bias is None else bias[cols])  # (eq: logits)


def target_logit(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, classes: Classes) -> Tensor:
    """u[target], by one dot product for each token. −∞ if these classes lack the target."""
    y = target - classes.first
    here = (y >= 0) & (y < len(weight))
    y = y.where(here, 0)
    z = (upcast(x) * upcast(weight[y])).sum(1)  # (eq: u-target)
    if bias is not None:
        z += upcast(bias[y])
    return scale_and_cap(z, classes.scale, classes.cap).where(here, -math.inf)


def exp_tiles(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    classes: Classes,
    u_target: Tensor,
    E: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The product and its epilogue. Returns each tile's row sums and shifts, as [tokens, tiles]."""
    sums, shifts = [], []
    for cols in spans(len(weight), TILE):
        col = classes.first + torch.arange(cols.start, cols.stop, device=x.device)
        u = scale_and_cap(tile_of_logits(x, weight, bias, cols), classes.scale, classes.cap)
        others = u.where(col != target[:, None], -math.inf)  # (eq: other-sum)
        high = others.amax(1)  # (eq: shift)
        shift = torch.where(high > u_target + HEADROOM, high, u_target)  # (eq: shift)
        e = torch.exp(others - finite(shift)[:, None])  # (eq: exp)
        sums.append(e.sum(1))  # (eq: other-sum)
        shifts.append(shift)
        if E is not None:
            E[:, cols] = e * slope(u, 1.0, classes.cap)  # (eq: exp)
    return torch.stack(sums, 1), torch.stack(shifts, 1)


def add_tiles(sums: Tensor, shifts: Tensor, u_target: Tensor, E: Tensor | None) -> Statistics:
    """Bring each row's tiles to one shift, and add their sums."""
    top = shifts.amax(1)  # (eq: lift)
    keep = torch.exp(shifts - finite(top)[:, None])  # (eq: lift)
    if E is not None:  # keep is 1, unless some tile of the row took a shift of its own
        for tile, cols in enumerate(spans(E.shape[1], TILE)):
            E[:, cols] = upcast(E[:, cols]) * keep[:, tile, None]  # (eq: lift)
    return Statistics(top, (sums * keep).sum(1), u_target)  # (eq: tile-sums)


def exp_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, classes: Classes, E: Tensor | None,
    live: Tensor | None = None,
) -> Statistics:  # fmt: skip
    """Each row's statistics. E, if given, gets exp(u − top) times the cap's slope, and 0 at the target.

    Only the first `live` rows need a result.
    """
    u_target = target_logit(x, weight, bias, target, classes)
    return add_tiles(*exp_tiles(x, weight, bias, target, classes, u_target, E), u_target, E)


def fold_target(E: Tensor, target: Tensor, classes: Classes, stats: Statistics, terms: Terms) -> Tensor:
    """Write the target's entry of E, and return the row scales for which dL/dz = diag(scale) · E."""
    counted = target != IGNORED
    wanted = terms.target * slope(stats.u_target, 1.0, classes.cap)
    S = stats.other_sum + torch.exp(stats.gap)
    least = wanted.abs() * DWARF / S  # z-loss can make the softmax term 0
    a = torch.where(terms.softmax.abs() > least, terms.softmax, least)  # (eq: fold)
    entry = torch.where(counted & (a != 0), wanted / a, 0).to(E.dtype)  # (eq: fold)
    E.scatter_(1, target.clamp(min=0)[:, None], entry[:, None])
    # The scale absorbs the entry's rounding error, which would otherwise bias every row the same way.
    scale = torch.where(entry != 0, wanted / upcast(entry), a)  # (eq: unbias)
    return torch.where(counted, scale * classes.scale, 0)


def gradient_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    classes: Classes,
    terms: Terms,
    out: Tensor,
) -> None:
    """The product again, with an epilogue that writes the finished dL/dz, for terms known already."""
    for cols in spans(len(weight), TILE):
        z = tile_of_logits(x, weight, bias, cols)
        out[:, cols] = cross_entropy.gradient(z, target, classes.block(cols), terms)  # (eq: g)
