"""`gated_delta_rule`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.autocast import AutocastOff, product_operands
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_flag, check_float, check_number, check_same_shape
from gradbook.ops.mixers.checks import check_boundaries, check_cu_seqlens
from gradbook_reference.delta_rule import Inputs

NAME = "gated_delta_rule"


class Settings(NamedTuple):
    fused: bool
    scale: float | None
    normalize_qk: bool


class Outputs(NamedTuple):
    o: Tensor


def _scale(s: Settings, q: Tensor) -> float:
    return q.shape[3] ** -0.5 if s.scale is None else s.scale


def _contiguous_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


class _GatedDeltaRule(Op[Settings, Inputs, Outputs, Inputs]):
    def forward(self, s: Settings, inputs: Inputs, kept: list[Any] | None = None) -> Outputs:
        check_boundaries(NAME, s.fused, inputs.cu_seqlens, inputs.q.shape[1])
        with AutocastOff():
            o = implementation(s.fused).delta_rule.forward(inputs, _scale(s, inputs.q), s.normalize_qk, kept)
        return Outputs(o)

    def save(self, inputs: Inputs, outputs: Outputs) -> Inputs:
        return inputs

    def backward(
        self, s: Settings, needs: Flags, saved: Inputs, grad: Outputs, kept: list[Any] | None = None
    ) -> Tensors:
        rule = implementation(s.fused).delta_rule
        with AutocastOff():
            return rule.backward(grad.o, saved, _scale(s, saved.q), s.normalize_qk, needs[:5], kept)

    # The reference loops over chunks, which would tie a compiled graph to one length.
    def fake_forward(self, s: Settings, inputs: Inputs) -> Outputs:
        return Outputs(_contiguous_like(inputs.v))

    def fake_backward(self, s: Settings, needs: Flags, saved: Inputs, grad: Outputs) -> Tensors:
        return [_contiguous_like(x) if need else None for x, need in zip(saved[:5], needs[:5], strict=True)]


GATED_DELTA_RULE = _GatedDeltaRule(NAME, Settings, Inputs, Outputs, Inputs)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
) -> Tensor:
    r"""The gated delta rule: the linear attention of Gated DeltaNet, Qwen3-Next and Qwen3.5.

    Each head has a state $S$, which is 0 at the start of a sequence. At each token,

    $$
    S \leftarrow e^{g} S, \qquad
    S \leftarrow S + k \big(\beta \, (v - S^\top k)\big)^\top, \qquad
    o = S^\top (\text{scale} \cdot q)
    $$

    The state is kept in float32, and backward keeps only the inputs. Under autocast, `q`, `k` and `v` are
    cast as for a matmul, and `g` and `beta` stay as they are.

    Args:
        q: `[batch, seq, key heads, key width]`, with any strides.
        k: The same shape and dtype.
        v: `[batch, seq, heads, value width]`, in that dtype. `heads` is a multiple of `key heads`, and each
            head of `q` and `k` serves consecutive heads of `v`.
        g: `[batch, seq, heads]`, in any float dtype: the logarithm of the decay, so usually at most 0.
        beta: `[batch, seq, heads]`, in any float dtype: the size of the step.
        cu_seqlens: int32 boundaries from 0 to `seq`, on the device of `q`, for sequences that are packed
            into a batch of 1. A sequence may be empty. Nothing crosses a boundary, not even NaN.
        scale: The queries' factor. The default is `key width ** -0.5`.
        normalize_qk: Whether each head of `q` and `k` is first divided by $\sqrt{\sum x^2 + 10^{-6}}$.

    Returns:
        A contiguous tensor with the shape and dtype of `v`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for shapes or devices that do not match, or boundaries that do not rise from 0 to `seq`.
            On a GPU, wrong boundaries are a device-side assert.

    Examples:
        >>> k = torch.ones(1, 2, 1, 1)  # one key, twice
        >>> v = torch.tensor([4.0, 10.0]).view(1, 2, 1, 1)
        >>> g, beta = torch.zeros(1, 2, 1), torch.full((1, 2, 1), 0.5)
        >>> gb.gated_delta_rule(k, k, v, g, beta).flatten()  # halfway to 4, then halfway from 2 to 10
        tensor([2., 6.])
    """
    _check_shapes(q, k, v, g, beta)
    q, k, v = product_operands((q, k, v))
    for name, x in ("k", k), ("v", v):
        if x.dtype != q.dtype:
            raise TypeError(f"{NAME}: {name} has dtype {x.dtype}, but must have the dtype of q, {q.dtype}")
    inputs = Inputs(q, k, v, g, beta, check_cu_seqlens(NAME, cu_seqlens, "q", q))
    settings = Settings(
        use_triton(q),
        None if scale is None else check_number(NAME, "scale", scale),
        check_flag(NAME, "normalize_qk", normalize_qk),
    )
    return GATED_DELTA_RULE(settings, inputs).o


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
    check_float(NAME, "q", q)
    if q.ndim != 4 or q.shape[2] == 0 or q.shape[3] == 0:
        raise ValueError(
            f"{NAME}: q has shape {tuple(q.shape)}, but must have shape [batch, seq, heads, dim], "
            "with heads and dim above 0"
        )
    check_same_shape(NAME, "k", k, "q", q)
    check_float(NAME, "v", v, q)
    if v.ndim != 4 or v.shape[:2] != q.shape[:2] or v.shape[2] == 0 or v.shape[2] % q.shape[2] != 0:
        raise ValueError(
            f"{NAME}: v has shape {tuple(v.shape)}, but must have shape [{q.shape[0]}, {q.shape[1]}, heads, "
            f"dim], where heads is a multiple of the {q.shape[2]} heads of q"
        )
    for name, x in ("g", g), ("beta", beta):
        check_float(NAME, name, x, q)
        if x.shape != v.shape[:3]:
            raise ValueError(
                f"{NAME}: {name} has shape {tuple(x.shape)}, but must have shape {tuple(v.shape[:3])}: "
                "a number for each head of v"
            )
