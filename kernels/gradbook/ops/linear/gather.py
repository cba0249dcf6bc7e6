"""From the descriptions of layers to a `Call` and its tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradbook.ops.core.autocast import autocast_dtype
from gradbook.ops.core.binding import Tensors
from gradbook.ops.linear.call import Call
from gradbook.ops.linear.description import Projection, joined
from gradbook_reference.dropout import draw_seeds
from gradbook_reference.glu import Unit
from gradbook_reference.lora import Masks


def gather(
    layers: Sequence[Projection], dtype: torch.dtype, fused: bool, unit: Unit | None, like: Tensor,
    casts_weights: bool,
) -> tuple[Call, Tensors]:  # fmt: skip
    """The call of those layers, and its tensors after x and up. Autograd sees what is stacked or cast here.

    Args:
        like: A tensor on the call's device.
        casts_weights: Cast the weights here and not in the node, so that the compiler sees the casts.
    """
    # For each layer
    formats = []
    widths = []
    weights = []
    weight_dtypes = []
    biases = []
    # For each layer that has adapters
    adapted = []
    scales = []
    bs = []
    # For each adapter
    stack = []
    ranks = []
    dropouts = []

    keeps_x = unit is not None
    for i, layer in enumerate(layers):
        format, weight, bias, adapters = layer
        for adapter in adapters:
            stack.append(adapter.a)
            ranks.append(adapter.a.shape[0])
            dropouts.append(adapter.dropout)
            keeps_x = keeps_x or adapter.a.requires_grad
            if adapter.bias is not None:
                bias = layer.total_bias()
        if adapters:
            b, scale = (adapters[0].b, adapters[0].scale) if len(adapters) == 1 else joined(adapters)
            adapted.append(i)
            scales.append(scale)
            bs.append(b)
        if weight is not None:
            keeps_x = keeps_x or weight.requires_grad
            weight = weight.to(dtype) if casts_weights and format.casts_weight else weight
        formats.append(format)
        widths.append(format.shape(weight)[0])
        weights.append(weight)
        weight_dtypes.append(dtype if weight is None else weight.dtype)
        biases.append(bias if bias is None or bias.dtype == dtype else bias.to(dtype))
    a = masks = None
    if stack:
        a = stack[0] if len(stack) == 1 else torch.cat(stack)
    if a is not None and dtype == torch.float16 and autocast_dtype(a) is not None:
        a = a.half()  # bfloat16 needs no such cast: the kernels round to it as they load
        bs = [b.half() for b in bs]
    if any(dropouts):
        masks = Masks(tuple(ranks), tuple(dropouts), draw_seeds(len(stack), like))
    call = Call(fused, dtype, unit, formats, widths, weight_dtypes, adapted, scales, masks, keeps_x)
    return call, (a, *weights, *biases, *bs)
