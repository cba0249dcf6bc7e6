"""Reads a bitsandbytes 4-bit layer, without importing the package."""

from typing import Any

import torch

from gradbook.hf.core.decline import Decline
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.four_bit import FourBitFormat


def describe_four_bit(layer: Any, kind: Any = None) -> Projection | Decline | None:
    """What a `Linear4bit` computes, or why that cannot be told. None for any other layer.

    Args:
        kind: The class whose forward runs, if it is not the layer's own.
    """
    forward = (kind or type(layer)).forward
    code = getattr(forward, "__code__", None)  # a wrapper copies a function's names, but not this
    if code is None or code.co_qualname != "Linear4bit.forward" or "bitsandbytes" not in code.co_filename:
        return None
    weight = layer._parameters["weight"]
    state = getattr(weight, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return Decline(
            "its 4-bit weight is not quantised yet, is sharded, or is repacked for inference on the CPU"
        )
    shape = layer.out_features, layer.in_features
    nested = None
    floats = [state.code, state.absmax]
    if state.nested:
        nested = state.state2.code, state.state2.absmax, state.offset, state.state2.blocksize
        floats = [state.code, state.state2.code, state.state2.absmax, state.offset]
    if state.quant_type not in ("nf4", "fp4") or not _is_whole(weight.data, state.shape, shape, floats):
        return Decline("its 4-bit weight is stored in a way that is not known")
    dtype = layer.compute_dtype if layer.compute_type_is_set else None
    format = FourBitFormat(
        weight, state.code, state.absmax, state.blocksize, shape, nested, state.quant_type, dtype
    )
    return Projection(format, None, layer._parameters["bias"])


def _is_whole(
    packed: torch.Tensor, stored_shape: tuple[int, ...], shape: tuple[int, int], floats: list[torch.Tensor]
) -> bool:
    """Whether `packed` holds all of a matrix of that shape, with its tables in float32 on the same device."""
    for x in floats:
        if getattr(x, "dtype", None) != torch.float32 or x.device != packed.device:
            return False
    return stored_shape == shape and packed.numel() * packed.element_size() == (shape[0] * shape[1] + 1) // 2
