"""The ways into the projection, for the public ops, `gradbook.nn` and the Hugging Face patch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.backends import use_triton
from gradbook.ops.core.autocast import autocast_dtype, product_dtype
from gradbook.ops.core.binding import is_recorded, is_tracing, top_hooks
from gradbook.ops.core.checks import check_features
from gradbook.ops.core.rebuilt import has_source
from gradbook.ops.layers.glu import check_halves, check_unit
from gradbook.ops.linear.checks import check_layer
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.fp8_call import joined_in_fp8
from gradbook.ops.linear.fp8_mlp import Fp8Mlp
from gradbook.ops.linear.gather import gather
from gradbook.ops.linear.held import Held
from gradbook.ops.linear.node import run_eagerly
from gradbook.ops.linear.tiles import Tiles
from gradbook.ops.linear.traced import run_traced
from gradbook_reference import tiled_mlp
from gradbook_reference.glu import Unit


def matmul_dtype(layers: Sequence[Projection], x: Tensor, features: int | None = None) -> torch.dtype | None:
    """The dtype of those layers' matmuls. None if they differ in it, or if a layer would refuse `x`.

    Args:
        features: The width of the layers' input, if it is not that of `x`.
    """
    autocast = autocast_dtype(x)
    features = x.shape[-1] if features is None else features
    dtypes = set()
    for format, weight, _, adapters in layers:
        if format.shape(weight)[1] != features or (adapters and adapters[0].a.device != x.device):
            return None
        dtypes.add(format.matmul_dtype(weight, x, autocast))
    return dtypes.pop() if len(dtypes) == 1 else None


def are_plain(layers: Sequence[Projection]) -> bool:
    """Whether each layer is `F.linear` and no more."""
    for layer in layers:  # noqa: SIM110 (a generator costs the host a call for each layer)
        if layer.adapters or not layer.format.is_dense:
            return False
    return True


def _without_a_node(layer: Projection, dtype: torch.dtype, x: Tensor) -> Tensor | None:
    """`F.linear`, which costs the host less, if it does the node's matmuls and keeps no more. Else None."""
    format, weight, bias, adapters = layer
    if adapters or weight is None or not format.is_dense:
        return None
    is_cast = x.dtype != dtype or weight.dtype != dtype or (bias is not None and bias.dtype != dtype)
    if is_cast or not x.is_contiguous() or has_source(x):
        return None
    return F.linear(x, weight, bias)


def project(
    layers: Sequence[Projection], dtype: torch.dtype, x: Tensor, up: Tensor | None = None,
    unit: Unit | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Each layer's output for `x`. Given a `unit`, x is its gate, and the layers get its output.

    Nothing is checked. `dtype` is what `matmul_dtype` gave, and the outputs have it.
    """
    is_traced = is_recorded()
    if not is_traced and unit is None and len(layers) == 1:
        y = _without_a_node(layers[0], dtype, x)
        if y is not None:
            return (y,)
    # A selective checkpoint is shown the matmuls of plain layers, so that its policy can cache them.
    is_watched = is_traced and not is_tracing() and unit is None and are_plain(layers)
    is_traced = is_traced and not is_watched
    call, parameters = gather(layers, dtype, use_triton(x), unit, x, is_traced)
    if layers[0].format.is_fp8:
        call = joined_in_fp8(call, None if is_traced else layers)
    tensors = (x if unit is not None or x.dtype == dtype else x.to(dtype), up, *parameters)
    if is_traced:
        return run_traced(call, tensors)
    if unit is not None and Held.serves(call, parameters[0]):
        return run_eagerly(Held(call), tensors)
    call.is_direct = is_watched or (not call.adapted and top_hooks() is None)
    return run_eagerly(call, tensors, x if unit is None else None)[: len(layers)]


def project_mlp(layers: Sequence[Projection], dtype: torch.dtype, x: Tensor, unit: Unit) -> Tensor:
    """A whole MLP. The layers are gate, up and down, or a packed one and down."""
    *inputs, down = layers
    if down.format.is_fp8 and not is_recorded() and Fp8Mlp.serves(layers):
        work, weights = Fp8Mlp.of(layers, dtype, use_triton(x), unit, x)
        y, _ = run_eagerly(work, (x.to(dtype), *weights))
        return y
    gate, *up = project(inputs, dtype, x)
    (y,) = project([down], dtype, gate, up[0] if up else None, unit)
    return y


def project_in_tiles(
    layers: Sequence[Projection], dtype: torch.dtype, x: Tensor, unit: Unit, tile: int
) -> Tensor:
    """A whole MLP, `tile` tokens at a time. The layers are gate, up and down, or a packed one and down."""
    *inputs, last = layers
    fused = use_triton(x)
    is_traced = is_recorded()
    first, first_parameters = gather(inputs, dtype, fused, None, x, is_traced)
    down, down_parameters = gather([last], dtype, fused, unit, x, is_traced)
    of_first = (x.to(dtype), None, *first_parameters)
    of_down = (None, None, *down_parameters)
    run = run_traced if is_traced else run_eagerly
    (y,) = run(Tiles(joined_in_fp8(first), joined_in_fp8(down), len(of_first), tile), (*of_first, *of_down))
    return y


def default_tile(x: Tensor) -> int:
    """The tokens in a tile, on the device of `x`."""
    return tiled_mlp.CPU_TILE if x.is_cpu else tiled_mlp.TILE


def with_cast_weights(layers: Sequence[Projection], dtype: torch.dtype) -> list[Projection]:
    """The layers of a public op. Their dW is then rounded as in `F.linear`, with or without the compiler."""
    return [
        Projection(
            format, weight.to(dtype) if weight is not None and format.casts_weight else weight, bias, adapters
        )
        for format, weight, bias, adapters in layers
    ]


def projection(
    layers: Sequence[Projection], x: Tensor, up: Tensor | None = None, unit: Unit | None = None,
    op: str = "projection",
) -> tuple[Tensor, ...]:  # fmt: skip
    """`project` for dense layers from a caller: it checks the arguments first, and its errors name `op`."""
    if unit is None:
        check_features(op, "x", x)
    else:
        check_halves(op, x, up)
        unit = check_unit(op, unit)
    is_packed = unit is not None and up is None
    features = x.shape[-1] // 2 if is_packed else x.shape[-1]
    for layer in layers:
        check_layer(op, layer, x, "x" if unit is None else "gate", features)
    dtype = product_dtype(x)
    return project(with_cast_weights(layers, dtype), dtype, x, up, unit)
