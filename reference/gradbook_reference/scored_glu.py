"""The gated unit of a mixture of experts, times each row's score: m = s · unit(gate, up).

A row of z is gate and then up, or, if `interleaved`, gate and up by turns. Rows that have no expert may hold
anything, in the inputs and in the results.
"""

import torch
from torch import Tensor

from gradbook_reference.glu import Unit, branches
from gradbook_reference.precision import upcast
from gradbook_reference.routing import Routes


def halves(z: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Views of gate and up."""
    width = z.shape[-1] // 2
    return (z[..., ::2], z[..., 1::2]) if interleaved else (z[..., :width], z[..., width:])


def forward(z: Tensor, routes: Routes, unit: Unit, interleaved: bool) -> Tensor:
    """m, [rows, width], in the dtype of z."""
    g, u = halves(upcast(z), interleaved)
    a, _, b, _ = branches(g, u, *unit)
    return (a * b * routes.scores[:, None]).to(z.dtype)  # (eq: scored)


def backward(
    dm: Tensor, z: Tensor, routes: Routes, unit: Unit, interleaved: bool, from_bias: Tensor | None,
    dz: Tensor | None, dscores: Tensor | None, m: Tensor | None,
) -> None:  # fmt: skip
    """From the gradient of forward's result, fill those of the last three tensors that are given.

    `dscores` is contiguous, in the order of the slots. It includes `from_bias`, which is [rows, 1].
    `m` gets forward's result again.
    """
    g, u = halves(upcast(z), interleaved)
    a, a_slope, b, b_slope = branches(g, u, *unit)
    dm, s = upcast(dm), routes.scores[:, None]
    if dz is not None:
        dgate, dup = halves(dz, interleaved)
        dgate.copy_(dm * s * (a_slope * b))  # (eq: scored-dz)
        dup.copy_(dm * s * (a * b_slope))  # (eq: scored-dz)
    if dscores is not None:
        ds = (dm * (a * b)).sum(1)  # (eq: dscore)
        if from_bias is not None:
            ds += from_bias[:, 0]  # (eq: dscore-bias)
        dscores.copy_(torch.where(routes.rows >= 0, ds[routes.rows], 0).view(dscores.shape))
    if m is not None:
        m.copy_(a * b * s)  # (eq: scored)
