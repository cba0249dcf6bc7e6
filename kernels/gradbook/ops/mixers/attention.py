"""`attention`."""

from typing import NamedTuple

from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.autocast import no_autocast, product_operands
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_flag, check_float, check_integer, check_number
from gradbook.ops.losses.checks import check_scale_and_cap
from gradbook.ops.mixers.checks import check_boundaries, check_cu_seqlens
from gradbook_reference.attention import Inputs, Variant
from gradbook_reference.precision import compute_dtype

WIDEST = 512  # a program holds whole heads
LONGEST = 2**29  # positions, and sums of two of them, are counted in 32 bits


class Settings(NamedTuple):
    fused: bool
    variant: Variant


class Outputs(NamedTuple):
    out: Tensor
    lse: Tensor


class Saved(NamedTuple):
    inputs: Inputs
    out: Tensor
    lse: Tensor


class _Attention(Op[Settings, Inputs, Outputs, Saved]):
    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        check_boundaries("attention", s.fused, inputs.cu_seqlens, inputs.q.shape[1])
        with no_autocast(inputs.q):
            return Outputs(*implementation(s.fused).attention.forward(inputs, s.variant))

    def save(self, inputs: Inputs, outputs: Outputs) -> Saved:
        return Saved(inputs, outputs.out, outputs.lse)

    def backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        with no_autocast(saved.out):
            return implementation(s.fused).attention.backward(grad.out, *saved, s.variant, needs[:4])

    def fake_forward(self, s: Settings, inputs: Inputs) -> Outputs:
        batch, seq, heads, _ = inputs.q.shape
        out = inputs.q.new_empty(batch, seq, heads, inputs.v.shape[3])
        return Outputs(out, out.new_empty(batch, heads, seq, dtype=compute_dtype(out.dtype)))

    def fake_backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        wanted = zip(saved.inputs[:4], needs, strict=False)
        return [x.new_empty(x.shape) if need and x is not None else None for x, need in wanted]


ATTENTION = _Attention("attention", Settings, Inputs, Outputs, Saved)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    r"""Softmax attention over batched or packed rows, without ever holding the matrix of scores.

    $$
    o_i = \frac{\sum_j e^{u_{ij}} v_j}{e^{\text{sink}} + \sum_j e^{u_{ij}}}, \qquad
    u_{ij} = c \tanh(s \, q_i \cdot k_j / c)
    $$

    The sums run over the keys that token $i$ sees, and tiles with no such key are skipped. Backward keeps the
    inputs, the output, and one number for each token and head. It uses no atomics, so its bits repeat. Under
    autocast, `q`, `k` and `v` take the autocast dtype.

    Args:
        q: `[batch, seq, heads, dim]`. `dim` is at most 512.
        k: `[batch, seq, key_heads, dim]`. Each head serves `heads / key_heads` consecutive heads of `q`.
        v: `[batch, seq, key_heads, value_dim]`. `value_dim` is at most 512.
        cu_seqlens: The boundaries of packed sequences: int32, on the device, from 0 to `seq`. The batch is
            then 1. A sequence may be empty. Nothing crosses a boundary, not even NaN. The host never reads
            it, so a CUDA graph can be replayed with new boundaries.
        max_seqlen: The longest sequence, as FlashAttention takes it. The result never depends on it.
        causal: Whether a token sees only itself and earlier tokens.
        window: A token sees this many positions, itself included. With `causal=False` it sees as far ahead
            as behind.
        scale: $s$. The default is `dim ** -0.5`.
        softcap: $c$, above 0. With None, $u = s \, q \cdot k$.
        sinks: `[heads]`, in any float dtype: one more score in each softmax, which has no value. It is not
            scaled or capped, and it gets a gradient.

    Returns:
        `[batch, seq, heads, value_dim]`, contiguous.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for shapes or devices that do not match, an option out of range, or boundaries that do
            not rise from 0 to `seq`. On a GPU, such boundaries fail a device-side assert.

    Examples:
        >>> q = k = torch.zeros(1, 4, 1, 8)  # equal scores, so each token takes the mean of what it sees
        >>> v = torch.tensor([2.0, 4.0, 6.0, 8.0]).view(1, 4, 1, 1)
        >>> gb.attention(q, k, v).flatten()
        tensor([2., 3., 4., 5.])
        >>> gb.attention(q, k, v, cu_seqlens=torch.tensor([0, 2, 4], dtype=torch.int32)).flatten()
        tensor([2., 3., 6., 7.])
    """
    op = "attention"
    for name, x in ("q", q), ("k", k), ("v", v):
        check_float(op, name, x, q)
    q, k, v = product_operands((q, k, v))
    _check_heads(op, q, k, v)
    if sinks is not None:
        check_float(op, "sinks", sinks, q)
        if sinks.shape != (q.shape[2],):
            raise ValueError(
                f"{op}: sinks has shape {tuple(sinks.shape)}, but must have shape ({q.shape[2]},), "
                "a score for each head of q"
            )
    if max_seqlen is not None:
        check_integer(op, "max_seqlen", max_seqlen)
    variant = check_variant(op, q.shape[3], causal, window, scale, softcap)
    if variant.scale <= 0:  # the kernel takes a row's maximum before it scales, so q takes the sign
        q = -q if variant.scale < 0 else 0 * q
        variant = Variant(variant.causal, variant.window, -variant.scale or 1.0, variant.cap)
    inputs = Inputs(q, k, v, sinks, check_cu_seqlens(op, cu_seqlens, "q", q))
    return ATTENTION(Settings(use_triton(q), variant), inputs).out


def check_variant(
    op: str, dim: int, causal: bool, window: int | None, scale: float | None, softcap: float | None
) -> Variant:
    """The options, as plain Python values."""
    if window is not None:
        window = check_integer(op, "window", window)
        if window < 1:
            raise ValueError(f"{op}: window is {window}, but must be at least 1, or None for no window")
        window = min(window, LONGEST)
    scale = dim**-0.5 if scale is None else check_number(op, "scale", scale)
    _, cap = check_scale_and_cap(op, 1.0, softcap)
    return Variant(check_flag(op, "causal", causal), window, scale, cap)


def _check_heads(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in ("q", q), ("k", k), ("v", v):
        if x.ndim != 4:
            raise ValueError(
                f"{op}: {name} has shape {tuple(x.shape)}, but must have shape [batch, seq, heads, dim]"
            )
        if x.dtype != q.dtype:
            raise TypeError(f"{op}: {name} has dtype {x.dtype}, but must have the dtype of q, {q.dtype}")
        if not 0 < x.shape[3] <= WIDEST:
            raise ValueError(
                f"{op}: {name} has heads of size {x.shape[3]}, but the size must be from 1 to {WIDEST}"
            )
    batch, seq, heads, dim = q.shape
    key_heads = k.shape[2]
    if k.shape != (batch, seq, key_heads, dim):
        raise ValueError(
            f"{op}: k has shape {tuple(k.shape)}, but must have shape ({batch}, {seq}, key_heads, {dim}), "
            "with the batch, seq and dim of q. The order is [batch, seq, heads, dim]"
        )
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(
            f"{op}: v has shape {tuple(v.shape)}, but must have shape ({batch}, {seq}, {key_heads}, "
            "value_dim), with the batch, seq and heads of k"
        )
    if heads == 0 or key_heads == 0 or heads % key_heads != 0:
        raise ValueError(
            f"{op}: q has {heads} heads and k has {key_heads}, but each head of k must serve "
            "the same number of heads of q, at least one"
        )
    if seq > LONGEST:
        raise ValueError(f"{op}: q has rows of {seq} tokens, but the most is {LONGEST}")
