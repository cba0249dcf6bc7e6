"""The twin of `gradbook_reference.gated_rms_norm`: the kernels of `rms_norm`, given a gate."""

from collections.abc import Sequence

from torch import Tensor

from gradbook.fused import rms_norm


def forward(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, activation: str = "silu"
) -> tuple[Tensor, Tensor]:
    y, rstd, _ = rms_norm.launch_forward(x, weight, eps, gate=gate, activation=activation)
    return y, rstd


def backward(
    dy: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    activation: str,
    dgate: Tensor | None,
    needs: Sequence[bool] = (True, True),
) -> tuple[Tensor | None, Tensor | None]:
    return rms_norm.launch_backward(dy, x, weight, rstd, needs, gate=gate, dgate=dgate, activation=activation)
