"""`rms_norm_rope`."""

from typing import NamedTuple

from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_flag, check_float, check_number
from gradbook.ops.layers.rope import Outputs, check_operands
from gradbook_reference.rms_norm_rope import Variant

WIDEST = 1024  # a program holds whole heads


class Settings(NamedTuple):
    fused: bool
    variant: Variant


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    q_weight: Tensor
    k_weight: Tensor
    cos: Tensor
    sin: Tensor


class _RMSNormRoPE(Op[Settings, Inputs, Outputs, Inputs]):
    differentiable = 2

    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        return Outputs(*implementation(s.fused).rms_norm_rope.forward(*inputs, s.variant))

    def save(self, inputs: Inputs, outputs: Outputs) -> Inputs:
        return inputs

    def backward(self, s: Settings, needs: Flags, saved: Inputs, grad: Outputs) -> Tensors:
        wanted = needs.q, needs.k, needs.q_weight, needs.k_weight
        return implementation(s.fused).rms_norm_rope.backward(grad.q, grad.k, saved, s.variant, wanted)


RMS_NORM_ROPE = _RMSNormRoPE("rms_norm_rope", Settings, Inputs, Outputs, Inputs)


def rms_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    interleaved: bool = False,
    heads_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    r"""RMSNorm on each head of the queries and keys, then RoPE, as in Qwen3 and Gemma 3.

    $$
    y = \operatorname{rope}\big(\operatorname{rms\_norm}(x, w)\big)
    $$

    The normalised heads never reach memory and are never rounded, so this moves five ninths of the bytes
    that [`rms_norm`][gradbook.rms_norm] and [`rope`][gradbook.rope] would. Backward keeps only the inputs.
    Whole heads turn; to turn a part of each, call those two.

    Args:
        q: `[batch, heads, seq, dim]`, or `[batch, seq, heads, dim]` with `heads_dim=2`. `dim` is even, and at
            most 1,024.
        k: The same, with any number of heads, in the dtype of `q`.
        q_weight: `[dim]`, in any float dtype.
        k_weight: Likewise.
        cos: `[seq, w]` or `[1 or batch, seq, w]`, where `w` is `dim` or half of it.
        sin: The same shape as `cos`.
        eps: As in `rms_norm`.
        weight_offset: As in `rms_norm`.
        round_before_weight: As in `rms_norm`.
        interleaved: As in `rope`.
        heads_dim: As in `rope`.

    Returns:
        New tensors with the shapes, dtypes and memory order of `q` and `k`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for shapes or devices that do not match, a negative `eps`, or a table that requires grad.

    Examples:
        >>> q, weight = torch.tensor([[[[1.0, 7.0]]]]), torch.ones(2)
        >>> cos, sin = torch.zeros(1, 2), torch.ones(1, 2)  # a quarter turn
        >>> gb.rms_norm_rope(q, q, weight, weight, cos, sin)[0]
        tensor([[[[-1.4000,  0.2000]]]])
    """
    op = "rms_norm_rope"
    heads_dim = check_operands(op, q, k, cos, sin, heads_dim)
    dim = q.shape[3]
    width = cos.shape[-1]
    if k.dtype != q.dtype:
        raise TypeError(f"{op}: k has dtype {k.dtype}, but must have the dtype of q, {q.dtype}")
    if dim % 2 != 0 or not 0 < dim <= WIDEST:
        raise ValueError(f"{op}: q has heads of size {dim}, but the size must be even, from 2 to {WIDEST}")
    if width != dim and 2 * width != dim:
        raise ValueError(f"{op}: cos is {width} wide, but must be {dim} or {dim // 2} wide: whole heads turn")
    for name, weight in ("q_weight", q_weight), ("k_weight", k_weight):
        check_float(op, name, weight, q)
        if weight.shape != (dim,):
            raise ValueError(f"{op}: {name} has shape {tuple(weight.shape)}, but must have shape ({dim},)")
    variant = Variant(
        check_number(op, "eps", eps, low=0),
        check_number(op, "weight_offset", weight_offset),
        check_flag(op, "round_before_weight", round_before_weight),
        check_flag(op, "interleaved", interleaved),
        heads_dim,
    )
    inputs = Inputs(q, k, q_weight, k_weight, cos, sin)
    q_out, k_out = RMS_NORM_ROPE(Settings(use_triton(q), variant), inputs)
    return q_out, k_out
