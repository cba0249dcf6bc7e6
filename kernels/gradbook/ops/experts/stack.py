"""One linear layer for each expert, and the checks of its tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.ops.core.checks import check_choice, check_constant, check_float, check_number, check_tensor
from gradbook.ops.linear.checks import check_operand
from gradbook.ops.linear.description import Adapter
from gradbook_reference.experts import Layer
from gradbook_reference.four_bit import LEVELS, FourBitStack


class Stack(NamedTuple):
    """For expert e: `x @ weight[e].T + bias[e]`, plus each adapter's `scale * x @ a[e].T @ b[e].T`."""

    weight: Tensor | FourBitStack  # [E, out, in]
    bias: Tensor | None = None  # [E, out]
    adapters: tuple[Adapter, ...] = ()  # a is [E, rank, in], and b is [E, out, rank]

    def as_layer(self, dtype: torch.dtype) -> Layer:
        """The stack with its weight in `dtype`, and its adapters side by side as one."""
        weight = self.weight.to(dtype) if isinstance(self.weight, Tensor) else self.weight
        if not self.adapters:
            return Layer(weight, self.bias)
        if len(self.adapters) == 1:
            (adapter,) = self.adapters
            return Layer(weight, self.bias, adapter.a, adapter.b, float(adapter.scale))
        a = torch.cat([adapter.a for adapter in self.adapters], 1)
        b = torch.cat([adapter.b * adapter.scale for adapter in self.adapters], 2)
        return Layer(weight, self.bias, a, b)


def check_weight(op: str, name: str, weight: Tensor | FourBitStack, x: Tensor) -> None:
    """`weight` is a stack of matrices that can multiply `x`, whatever their shape."""
    if isinstance(weight, FourBitStack):
        _check_four_bit(op, name, weight, x)
        return
    check_operand(op, name, weight, x, "x")
    if weight.ndim != 3:
        raise ValueError(
            f"{op}: {name} has shape {tuple(weight.shape)}, but must have shape [experts, out, in]"
        )


def check_stack(op: str, name: str, stack: Stack, x: Tensor, shape: tuple[int, int, int]) -> None:
    """The weight, which has passed `check_weight`, has that shape, and the other tensors fit it."""
    experts, out, features = shape
    _check_shape(op, name, stack.weight, shape)
    if stack.bias is not None:
        check_float(op, f"{name}_bias", stack.bias, x)
        _check_shape(op, f"{name}_bias", stack.bias, (experts, out))
    for adapter in stack.adapters:
        if adapter.dropout or adapter.bias is not None:
            raise ValueError(f"{op}: an adapter of {name} has dropout or a bias, but must have neither")
        check_number(op, "lora_scale", adapter.scale)
        check_float(op, f"{name}_lora's a", adapter.a, x)
        check_float(op, f"{name}_lora's b", adapter.b, x)
        rank = max(adapter.a.shape[1], 1) if adapter.a.ndim > 1 else 1
        _check_shape(op, f"{name}_lora's a", adapter.a, (experts, rank, features))
        _check_shape(op, f"{name}_lora's b", adapter.b, (experts, out, rank))


def _check_shape(op: str, name: str, x: Tensor | FourBitStack, shape: tuple[int, ...]) -> None:
    if tuple(x.shape) != shape:
        raise ValueError(f"{op}: {name} has shape {tuple(x.shape)}, but must have shape {shape}")


def _check_four_bit(op: str, name: str, weight: FourBitStack, x: Tensor) -> None:
    packed, scales, kind = weight
    check_choice(op, f"{name}.kind", kind, tuple(LEVELS))
    _check_bytes(op, f"{name}.packed", packed, x)
    (_check_bytes if kind == "mxfp4" else check_float)(op, f"{name}.scales", scales, x)
    check_constant(op, f"{name}.scales", scales)
    has_rows = packed.ndim == scales.ndim == 3 and packed.shape[:2] == scales.shape[:2]
    if not has_rows or not any(packed.shape[2] == scales.shape[2] * 2**n for n in range(10)):
        raise ValueError(
            f"{op}: {name} has shapes {tuple(packed.shape)} and {tuple(scales.shape)}, but must have "
            "[experts, out, in / 2] and [experts, out, in / block], for a block of 2, 4, ... or 1024"
        )


def _check_bytes(op: str, name: str, tensor: Tensor, x: Tensor) -> None:
    check_tensor(op, name, tensor, x)
    if tensor.dtype != torch.uint8:
        raise TypeError(f"{op}: {name} has dtype {tensor.dtype}, but must be uint8")
