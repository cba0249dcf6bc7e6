"""`rope`."""

from typing import NamedTuple

import torch
from torch import Size, Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_choice, check_constant, check_flag, check_float, check_integer
from gradbook_reference.pieces import has_values


class Settings(NamedTuple):
    fused: bool
    interleaved: bool
    heads_dim: int
    rotary_dim: int
    swapped: bool  # q is a view with dimensions 1 and 2 transposed; its gradient should be one too


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    cos: Tensor
    sin: Tensor


class Outputs(NamedTuple):
    q: Tensor
    k: Tensor


class Tables(NamedTuple):
    cos: Tensor
    sin: Tensor


class _RoPE(Op[Settings, Inputs, Outputs, Tables]):
    differentiable = 2

    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        forward = implementation(s.fused).rope.forward
        return Outputs(*forward(*inputs, s.interleaved, s.heads_dim, s.rotary_dim))

    def save(self, inputs: Inputs, outputs: Outputs) -> Tables:
        return Tables(inputs.cos, inputs.sin)

    def backward(self, s: Settings, needs: Flags, saved: Tables, grad: Outputs) -> Tensors:
        dq_out = grad.q if needs.q else None
        dk_out = grad.k if needs.k else None
        backward = implementation(s.fused).rope.backward
        return backward(dq_out, dk_out, *saved, s.interleaved, s.heads_dim, s.rotary_dim, s.swapped)


ROPE = _RoPE("rope", Settings, Inputs, Outputs, Tables)


def check_operands(op: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_dim: int) -> int:
    """q, k and the tables go together, whatever the tables' width. Returns `heads_dim` as an int."""
    check_float(op, "q", q)
    check_float(op, "k", k, q)
    for name, table in ("cos", cos), ("sin", sin):
        check_float(op, name, table, q)
        check_constant(op, name, table)
    heads_dim = check_integer(op, "heads_dim", heads_dim)
    check_choice(op, "heads_dim", heads_dim, (1, 2))
    _check_shapes(op, q.shape, k.shape, cos.shape, sin.shape, heads_dim)
    return heads_dim


def _check_shapes(op: str, q: Size, k: Size, cos: Size, sin: Size, heads_dim: int) -> None:
    form = "[batch, heads, seq, dim]" if heads_dim == 1 else "[batch, seq, heads, dim]"
    if len(q) != 4:
        raise ValueError(f"{op}: q has shape {tuple(q)}, but must have the four dimensions {form}")
    batch = q[0]
    seq = q[3 - heads_dim]
    if len(k) != 4 or k[0] != batch or k[3 - heads_dim] != seq or k[3] != q[3]:
        raise ValueError(
            f"{op}: k has shape {tuple(k)}, but must match q, {tuple(q)}, in all of {form} except heads "
            f"(heads_dim is {heads_dim})"
        )
    if not (len(cos) == 2 or (len(cos) == 3 and (cos[0] == 1 or cos[0] == batch))) or cos[-2] != seq:
        raise ValueError(
            f"{op}: cos has shape {tuple(cos)}, but must have shape [seq, w] or [1 or batch, seq, w], "
            f"where q has batch {batch} and seq {seq} (is heads_dim right?)"
        )
    if sin != cos:
        raise ValueError(f"{op}: sin has shape {tuple(sin)}, but must have the shape of cos, {tuple(cos)}")


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    heads_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    r"""Turn each pair of features of the queries and keys by its position's angle.

    $$
    y_1 = x_1 \cos\theta - x_2 \sin\theta, \qquad y_2 = x_1 \sin\theta + x_2 \cos\theta
    $$

    Both are read through their strides, in one launch. Backward keeps only the tables.

    Args:
        q: `[batch, heads, seq, dim]`, or `[batch, seq, heads, dim]` with `heads_dim=2`; or
            `[tokens, heads, dim]`, which is one row of `seq` tokens.
        k: The same, with any number of heads.
        cos: `[seq, w]` or `[1 or batch, seq, w]`, in any float dtype. `w` is `rotary_dim`, a column for each
            feature as in Hugging Face models, or half of it, a column for each pair.
        sin: The same shape as `cos`.
        interleaved: Pair feature `2i` with `2i + 1`, instead of `i` with `i + rotary_dim / 2`.
        heads_dim: 1 or 2: the dimension that counts the heads.
        rotary_dim: How many features turn, from the first; the others are copied. It defaults to `w`, so
            tables with a column for each pair need it.

    Returns:
        New tensors with the shapes, dtypes and memory order of `q` and `k`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for shapes or devices that do not match, an odd `rotary_dim`, or a table that requires
            grad.
        RuntimeError: without `rotary_dim`, if the tables are half as wide as a head and do not hold each
            angle twice. On a GPU this trips a device-side assert.

    Examples:
        >>> q = torch.tensor([[[[1.0, 2.0]]]])
        >>> cos, sin = torch.zeros(1, 2), torch.ones(1, 2)  # a quarter turn
        >>> gb.rope(q, q, cos, sin)[0]
        tensor([[[[-2.,  1.]]]])

        A complex table, such as torchtitan's `freqs_cis`, has a column for each pair of neighbours.

        >>> q, freqs_cis = torch.tensor([[[[1.0, 2.0, 3.0, 4.0]]]]), torch.tensor([[1j, 1j]])
        >>> gb.rope(q, q, freqs_cis.real, freqs_cis.imag, interleaved=True, heads_dim=2, rotary_dim=4)[0]
        tensor([[[[-2.,  1., -4.,  3.]]]])
    """
    if isinstance(q, Tensor) and isinstance(k, Tensor) and q.dim() == k.dim() == 3 and heads_dim == 1:
        q, k = rope(q[None], k[None], cos, sin, interleaved=interleaved, heads_dim=2, rotary_dim=rotary_dim)
        return q.squeeze(0), k.squeeze(0)
    heads_dim = check_operands("rope", q, k, cos, sin, heads_dim)
    dim = q.shape[3]
    width = cos.shape[-1]
    strides = q.stride()
    n = width if rotary_dim is None else check_integer("rope", "rotary_dim", rotary_dim)
    if n % 2 != 0 or not 0 < n <= dim:
        name = "rotary_dim (by default the width of cos)" if rotary_dim is None else "rotary_dim"
        raise ValueError(f"rope: {name} is {n}, but must be even, and from 2 to the head size, {dim}")
    if width != n and 2 * width != n:
        raise ValueError(f"rope: cos is {width} wide, but must be {n} or {n // 2} wide for rotary_dim={n}")
    if rotary_dim is None and 2 * width == dim:  # the shape that a column for each pair would have too
        message = "rope: the tables seem to have a column for each pair of features; pass rotary_dim"
        check_pairs_agree(sin, interleaved, message)
    swapped = True if strides[1] < strides[2] else False  # noqa: SIM210 (settles a symbolic comparison)
    settings = Settings(use_triton(q), check_flag("rope", "interleaved", interleaved), heads_dim, n, swapped)
    q_out, k_out = ROPE(settings, Inputs(q, k, cos, sin))
    return q_out, k_out


def check_pairs_agree(sin: Tensor, interleaved: bool, message: str) -> None:
    """The two features of each pair have one angle. On a GPU the check is a device-side assert."""
    first, second = sin.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else sin.chunk(2, -1)
    agree = (first == second).all()
    if sin.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(agree, f"gradbook: {message}")
    elif has_values(sin) and not agree.tolist():  # a recording of the ops would refuse `item`
        raise ValueError(message)
