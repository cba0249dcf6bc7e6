"""`logsumexp`."""

import math
from typing import NamedTuple

from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_float
from gradbook.ops.losses.checks import check_scale_and_cap
from gradbook_reference.precision import compute_dtype


class _Settings(NamedTuple):
    fused: bool
    scale: float
    cap: float | None


class _Inputs(NamedTuple):
    x: Tensor


class _Outputs(NamedTuple):
    lse: Tensor
    top: Tensor
    total: Tensor


class _Saved(NamedTuple):
    x: Tensor
    top: Tensor
    total: Tensor


class _LogSumExp(Op[_Settings, _Inputs, _Outputs, _Saved]):
    def forward(self, s: _Settings, inputs: _Inputs) -> _Outputs:
        return _Outputs(*implementation(s.fused).logsumexp.forward(inputs.x, s.scale, s.cap))

    def save(self, inputs: _Inputs, outputs: _Outputs) -> _Saved:
        return _Saved(inputs.x, outputs.top, outputs.total)

    def backward(self, s: _Settings, needs: Flags, saved: _Saved, grad: _Outputs) -> Tensors:
        return (implementation(s.fused).logsumexp.backward(grad.lse, *saved, s.scale, s.cap),)

    def fake_forward(self, s: _Settings, inputs: _Inputs) -> _Outputs:
        x = inputs.x
        return _Outputs(*[x.new_empty(x.shape[0], dtype=compute_dtype(x.dtype)) for _ in _Outputs._fields])

    def fake_backward(self, s: _Settings, needs: Flags, saved: _Saved, grad: _Outputs) -> Tensors:
        return (saved.x.new_empty(saved.x.shape),)


LOGSUMEXP = _LogSumExp("logsumexp", _Settings, _Inputs, _Outputs, _Saved)


def logsumexp(x: Tensor, *, logit_scale: float = 1.0, softcap: float | None = None) -> Tensor:
    r"""The log of the sum of exponentials over the last dimension, in one pass at any width.

    $$
    \operatorname{lse}(x) = \log \sum_j e^{u_j}, \qquad u = c \tanh(s\,x / c)
    $$

    Backward keeps `x` and two numbers for each row. A row that is all `-inf` gives `-inf`, with a gradient
    of 0.

    Args:
        x: `[..., width]`.
        logit_scale: $s$, above 0.
        softcap: $c$, above 0. With None, $u = s\,x$.

    Returns:
        `[...]`, in float32 (float64 for float64).

    Raises:
        TypeError: if `x` is not a float tensor.
        ValueError: if `x` has no dimension, or an option is out of range.

    Examples:
        >>> gb.logsumexp(torch.tensor([[1000.0, 1000.0], [0.0, -torch.inf]]))
        tensor([1000.6932,    0.0000])
    """
    check_float("logsumexp", "x", x)
    if x.dim() == 0:
        raise ValueError("logsumexp: x has shape (), but needs a last dimension to sum over")
    settings = _Settings(use_triton(x), *check_scale_and_cap("logsumexp", logit_scale, softcap))
    leading = x.shape[:-1]
    return LOGSUMEXP(settings, _Inputs(x.reshape(math.prod(leading), x.shape[-1]))).lse.view(leading)
