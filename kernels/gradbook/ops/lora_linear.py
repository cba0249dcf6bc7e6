"""`lora_linear`: a linear layer and its low-rank adapter."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.autocast import no_autocast, product_dtype
from gradbook.ops.binding import Flags, Op, Tensors
from gradbook.ops.checks import check_features, check_float, check_number
from gradbook_reference import lora_linear as reference
from gradbook_reference.dropout import draw_seeds
from gradbook_reference.lora import Masks
from gradbook_reference.pieces import as_rows


class Settings(NamedTuple):
    fused: bool
    scale: float
    dropout: float


class Inputs(NamedTuple):
    x: Tensor  # like the weight and the bias, already cast for autocast
    weight: Tensor
    a: Tensor
    b: Tensor
    bias: Tensor | None
    seed: Tensor | None


class Outputs(NamedTuple):
    y: Tensor
    shrunk: Tensor  # s


class Saved(NamedTuple):
    x: Tensor
    shrunk: Tensor
    weight: Tensor
    a: Tensor
    b: Tensor
    seed: Tensor | None


def _masks(s: Settings, a: Tensor, seed: Tensor | None) -> Masks | None:
    return None if seed is None else Masks((a.shape[0],), (s.dropout,), seed.contiguous())


class _LoRALinear(Op[Settings, Inputs, Outputs, Saved]):
    reuses_buffers = saves_early = True

    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        x, weight, a, b, bias, seed = inputs
        thin = implementation(s.fused).lora
        with no_autocast(x):
            y, shrunk = reference.forward(as_rows(x), weight, a, b, bias, s.scale, _masks(s, a, seed), thin)
        return Outputs(
            y.view(*x.shape[:-1], weight.shape[0]).detach(), shrunk
        )  # a view cannot change in place

    def begin(self, s: Settings, inputs: Inputs) -> Outputs:
        x, weight, a, _, _, seed = inputs
        with no_autocast(x):
            shrunk = reference.shrink(as_rows(x), a, _masks(s, a, seed), implementation(s.fused).lora)
        return Outputs(x.new_empty(*x.shape[:-1], weight.shape[0]), shrunk)

    def finish(self, s: Settings, inputs: Inputs, outputs: Outputs) -> None:
        (x, weight, _, b, bias, _), thin = inputs, implementation(s.fused).lora
        with no_autocast(x):
            reference.add_up(as_rows(x), outputs.shrunk, weight, b, bias, s.scale, as_rows(outputs.y), thin)

    def save(self, inputs: Inputs, outputs: Outputs) -> Saved:
        return Saved(inputs.x, outputs.shrunk, inputs.weight, inputs.a, inputs.b, inputs.seed)

    def backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        (x, shrunk, weight, a, b, seed), thin = saved, implementation(s.fused).lora
        with no_autocast(x):
            dx, *gradients = reference.backward(
                as_rows(grad.y),
                as_rows(x),
                shrunk,
                weight,
                a,
                b,
                s.scale,
                _masks(s, a, seed),
                needs[:5],
                thin,
            )
        return None if dx is None else dx.view(x.shape), *gradients


LORA_LINEAR = _LoRALinear("lora_linear", Settings, Inputs, Outputs, Saved)


def as_adapter(x: Tensor) -> Tensor:
    """`a` or `b`, as the op takes it. Kernels round to bfloat16 as they load, so that needs no cast."""
    return x.half() if product_dtype(x) == torch.float16 else x


def _check_shape(name: str, x: Tensor, *sizes: int | str) -> None:
    if x.ndim != len(sizes) or any(
        not isinstance(n, str) and n != m for n, m in zip(sizes, x.shape, strict=True)
    ):
        needed = ", ".join(map(str, sizes))
        raise ValueError(f"lora_linear: {name} has shape {tuple(x.shape)}, but must have shape [{needed}]")


def lora_linear(
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    r"""A linear layer with a LoRA adapter, with no pass over memory for the casts, the scale or the sum.

    $$
    y = x W^\top + \text{bias} + \text{scale} \cdot \operatorname{dropout}(x) \, A^\top B^\top
    $$

    Backward keeps `x` and `rank` numbers for each token. Dropout's mask is made again from a seed, which is
    drawn from torch's generator; it is not the mask that `F.dropout` would draw. Under autocast the matmuls
    take the autocast dtype.

    Args:
        x: `[..., in]`.
        weight: `[out, in]`.
        a: `[rank, in]`, in the dtype of `x` or in float32. Beside bfloat16 it is rounded to that for the
            matmuls, as autocast would do, and its gradient is summed and returned in float32.
        b: `[out, rank]`, likewise.
        bias: `[out]`, or None.
        scale: LoRA's alpha / rank.
        dropout: The probability that the adapter misses an element of `x`. Pass 0 in evaluation.

    Returns:
        `[..., out]`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for shapes or devices that do not match, a scale that is not finite, or a dropout outside
            0 to 1.

    Examples:
        >>> x, weight, a, b = torch.randn(3, 8), torch.randn(4, 8), torch.randn(2, 8), torch.randn(4, 2)
        >>> torch.allclose(gb.lora_linear(x, weight, a, b, scale=2.0), x @ (weight + 2 * b @ a).T, atol=1e-4)
        True
    """
    op = "lora_linear"
    check_features(op, "x", x)
    dtype = product_dtype(x)
    for name, tensor in ("weight", weight), ("a", a), ("b", b), ("bias", x if bias is None else bias):
        check_float(op, name, tensor, x)
        may_be_wide = name in ("a", "b") and dtype.itemsize == 2
        if product_dtype(tensor) != dtype and not (may_be_wide and tensor.dtype == torch.float32):
            needed = f"the dtype of x, {dtype}" + ", or float32" * may_be_wide
            raise TypeError(f"{op}: {name} has dtype {tensor.dtype}, but must have {needed}")
    _check_shape("weight", weight, "out", x.shape[-1])
    _check_shape("a", a, "rank", x.shape[-1])
    _check_shape("b", b, weight.shape[0], a.shape[0])
    if bias is not None:
        _check_shape("bias", bias, weight.shape[0])
        bias = bias.to(dtype)
    scale, dropout = check_number(op, "scale", scale), check_number(op, "dropout", dropout, low=0, high=1)
    settings, seed = Settings(use_triton(x), scale, dropout), draw_seeds(1, x) if dropout > 0 else None
    return LORA_LINEAR(
        settings, Inputs(x.to(dtype), weight.to(dtype), as_adapter(a), as_adapter(b), bias, seed)
    ).y
