"""Reads a bitsandbytes 4-bit layer, without importing the package."""

from typing import Any

import torch

from gradbook.ops.adapted import Projection
from gradbook_reference.four_bit import FourBit, Nested


def is_four_bit(layer: Any) -> bool:
    """Whether the forward of `layer` is that of bitsandbytes' `Linear4bit`."""
    code = getattr(type(layer).forward, "__code__", None)  # a wrapper copies a function's names, but not this
    return (
        code is not None and code.co_qualname == "Linear4bit.forward" and "bitsandbytes" in code.co_filename
    )


def describe_four_bit(layer: Any) -> Projection | str:
    """What such a layer computes, or why that cannot be told."""
    weight = layer._parameters["weight"]
    state = getattr(weight, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return "its 4-bit weight is not quantised yet, is sharded, or is repacked for inference on the CPU"
    packed, shape = weight.data, (layer.out_features, layer.in_features)
    if packed.dtype != torch.uint8:  # `quant_storage` disguises the bytes for FSDP
        packed = packed.view(-1).view(torch.uint8)
    nested, floats = None, [state.code, state.absmax]
    if state.nested:
        nested = Nested(state.state2.code, state.state2.absmax, state.offset, state.state2.blocksize)
        floats[1:] = nested[:3]
    if (
        state.quant_type not in ("nf4", "fp4")
        or state.shape != shape
        or packed.numel() != (shape[0] * shape[1] + 1) // 2
        or any(getattr(x, "dtype", None) != torch.float32 or x.device != packed.device for x in floats)
    ):
        return "its 4-bit weight is stored in a way that is not known"
    matrix = FourBit(packed, state.code, state.absmax, state.blocksize, shape, nested)
    return Projection(
        matrix, layer._parameters["bias"], (), layer.compute_dtype if layer.compute_type_is_set else None
    )
