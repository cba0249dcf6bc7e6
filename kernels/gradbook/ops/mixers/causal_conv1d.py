"""`causal_conv1d`."""

from typing import NamedTuple

from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_choice, check_float
from gradbook.ops.mixers.checks import check_boundaries, check_cu_seqlens
from gradbook_reference.causal_conv1d import ACTIVATIONS

_NAME = "causal_conv1d"


class Settings(NamedTuple):
    fused: bool
    activation: str | None


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None


class Outputs(NamedTuple):
    y: Tensor
    position: Tensor


class Saved(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    position: Tensor


class _CausalConv1d(Op[Settings, Inputs, Outputs, Saved]):
    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        x, weight, bias, cu_seqlens = inputs
        check_boundaries(_NAME, s.fused, cu_seqlens, x.shape[1])
        conv = implementation(s.fused).causal_conv1d
        position = conv.positions(x, cu_seqlens)
        return Outputs(conv.forward(x, weight, bias, position, s.activation), position)

    def save(self, inputs: Inputs, outputs: Outputs) -> Saved:
        return Saved(inputs.x, inputs.weight, inputs.bias, outputs.position)

    def backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        dx = saved.x.new_empty(saved.x.shape) if needs.x else None
        conv = implementation(s.fused).causal_conv1d
        return dx, *conv.backward(grad.y, *saved, s.activation, dx, (needs.weight, needs.bias))


CAUSAL_CONV1D = _CausalConv1d(_NAME, Settings, Inputs, Outputs, Saved)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    r"""Convolve each channel with a short filter of its own, over the current token and those before it.

    $$
    y_t = a\Big(b + \sum_{j=0}^{K-1} w_j \odot x_{t-K+1+j}\Big)
    $$

    It is a depthwise `F.conv1d`, with zeros before the first token of each sequence. Backward keeps `x` and
    four bytes for each token.

    Args:
        x: `[batch, seq, channels]`, with any strides.
        weight: `[channels, width]`, in any float dtype. Its last column meets the current token.
        bias: `[channels]`, in any float dtype.
        cu_seqlens: The boundaries of the sequences in a batch of one row: int32, on the device of `x`, rising
            from 0 to `seq`. Sequences may be empty. Nothing crosses a boundary, not even NaN.
        activation: None or `"silu"`.

    Returns:
        A contiguous tensor with the shape and dtype of `x`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a wrong shape or device, or another activation. On a CPU also for bad boundaries,
            which on a GPU trigger a device-side assert.

    Examples:
        >>> x, weight = torch.tensor([[[1.0], [2.0], [3.0], [4.0]]]), torch.tensor([[10.0, 1.0]])
        >>> gb.causal_conv1d(x, weight).flatten()
        tensor([ 1., 12., 23., 34.])
        >>> gb.causal_conv1d(x, weight, cu_seqlens=torch.tensor([0, 2, 4], dtype=torch.int32)).flatten()
        tensor([ 1., 12.,  3., 34.])
    """
    check_float(_NAME, "x", x)
    if x.ndim != 3:
        raise ValueError(f"{_NAME}: x has shape {tuple(x.shape)}, but must have shape [batch, seq, channels]")
    channels = x.shape[2]
    check_float(_NAME, "weight", weight, x)
    if weight.ndim != 2 or weight.shape[0] != channels or weight.shape[1] == 0:
        raise ValueError(
            f"{_NAME}: weight has shape {tuple(weight.shape)}, but must have shape [{channels}, width], "
            "a filter for each channel of x"
        )
    if bias is not None:
        check_float(_NAME, "bias", bias, x)
        if bias.shape != (channels,):
            raise ValueError(
                f"{_NAME}: bias has shape {tuple(bias.shape)}, but must have shape ({channels},)"
            )
    cu_seqlens = check_cu_seqlens(_NAME, cu_seqlens, "x", x)
    check_choice(_NAME, "activation", activation, ACTIVATIONS)
    return CAUSAL_CONV1D(Settings(use_triton(x), activation), Inputs(x, weight, bias, cu_seqlens)).y
