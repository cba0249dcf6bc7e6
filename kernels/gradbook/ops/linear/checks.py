"""The argument checks of the ops that take a linear layer's tensors."""

from typing import cast

import torch
from torch import Tensor

from gradbook.ops.core.autocast import product_dtype
from gradbook.ops.core.checks import check_float
from gradbook.ops.linear.description import Projection


def check_layer(op: str, layer: Projection, x: Tensor, x_name: str, features: int) -> None:
    """A dense layer fits an input of that many features, with the dtype and device of `x`."""
    weight = cast(Tensor, layer.weight)  # None is refused like any other type
    check_operand(op, "weight", weight, x, x_name)
    _check_shape(op, "weight", weight, "out", features)
    if layer.bias is not None:
        check_operand(op, "bias", layer.bias, x, x_name)
        _check_shape(op, "bias", layer.bias, weight.shape[0])
    for adapter in layer.adapters:
        check_operand(op, "a", adapter.a, x, x_name, may_be_float32=True)
        check_operand(op, "b", adapter.b, x, x_name, may_be_float32=True)
        _check_shape(op, "a", adapter.a, "rank", features)
        _check_shape(op, "b", adapter.b, weight.shape[0], adapter.a.shape[0])


def check_operand(
    op: str, name: str, operand: Tensor, x: Tensor, x_name: str, may_be_float32: bool = False
) -> None:
    """`operand` has the device of `x`, and would have its dtype inside `F.linear`."""
    check_float(op, name, operand, x)
    dtype = product_dtype(x)
    may_be_float32 = may_be_float32 and dtype.itemsize == 2
    if product_dtype(operand) != dtype and not (may_be_float32 and operand.dtype == torch.float32):
        needed = f"the dtype of {x_name}, {dtype}" + (", or float32" if may_be_float32 else "")
        raise TypeError(f"{op}: {name} has dtype {operand.dtype}, but must have {needed}")


def _check_shape(op: str, name: str, x: Tensor, *sizes: int | str) -> None:
    """A size that is given by a name may be anything."""
    pairs = zip(sizes, x.shape, strict=False)
    if x.ndim != len(sizes) or any(not isinstance(size, str) and size != got for size, got in pairs):
        needed = f"({sizes[0]},)" if len(sizes) == 1 else f"[{', '.join(map(str, sizes))}]"
        raise ValueError(f"{op}: {name} has shape {tuple(x.shape)}, but must have shape {needed}")
