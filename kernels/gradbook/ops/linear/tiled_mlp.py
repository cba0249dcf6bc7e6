"""`tiled_mlp`: a whole gated MLP that keeps only its input, and holds one tile of tokens at a time."""

from torch import Tensor

from gradbook.ops.core.autocast import product_dtype
from gradbook.ops.core.checks import check_features, check_integer
from gradbook.ops.layers.glu import check_unit
from gradbook.ops.linear.checks import check_operand
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.projection import default_tile, project_in_tiles, with_cast_weights
from gradbook_reference.glu import Unit


def tiled_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    *,
    activation: str = "swiglu",
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
    tile: int | None = None,
) -> Tensor:
    r"""A whole gated MLP, a tile of tokens at a time, so that `[tokens, intermediate]` never exists whole.

    $$
    y = \operatorname{glu}(x W_g^\top, \, x W_u^\top) \, W_d^\top
    $$

    Backward keeps only `x` and computes gate and up again: eleven matmuls in all, in place of nine. The
    weights' gradients are summed over the tiles in float32 and rounded once. Those sums take room, so at
    Llama 8B's widths the op saves memory only from about 11,000 tokens on, unless its weights are frozen.
    Under autocast the matmuls take the autocast dtype.

    Args:
        x: `[..., hidden]`.
        gate_weight: `[intermediate, hidden]`, or gate's rows and then up's, with `up_weight=None`.
        up_weight: The same shape as `gate_weight`, or None.
        down_weight: `[out, intermediate]`.
        activation: As in [`glu_linear`][gradbook.glu_linear].
        gate_cap: Likewise.
        up_cap: Likewise.
        tile: The tokens in a tile. The default is 8,192, or 1,024 on a CPU.

    Returns:
        `[..., out]`.

    Raises:
        TypeError: for an argument of the wrong type, or dtypes that `F.linear` would refuse.
        ValueError: for shapes or devices that do not match, an unknown activation, a bad cap or a bad tile.

    Examples:
        >>> x, (gate, up), down = torch.randn(5, 4), torch.randn(2, 8, 4), torch.randn(4, 8)
        >>> whole = gb.glu_linear(x @ gate.T, x @ up.T, down)
        >>> torch.allclose(gb.tiled_mlp(x, gate, up, down, tile=2), whole, atol=1e-4)
        True
    """
    op = "tiled_mlp"
    check_features(op, "x", x)
    unit = check_unit(op, Unit(activation, gate_cap, up_cap))
    check_operand(op, "down_weight", down_weight, x, "x")
    if down_weight.ndim != 2:
        raise ValueError(f"{op}: down_weight has shape {tuple(down_weight.shape)}, but must be a matrix")
    inputs = {"gate_weight": gate_weight}
    if up_weight is not None:
        inputs["up_weight"] = up_weight
    shape = down_weight.shape[1] * (2 if up_weight is None else 1), x.shape[-1]
    for name, weight in inputs.items():
        check_operand(op, name, weight, x, "x")
        if weight.shape != shape:
            raise ValueError(
                f"{op}: {name} has shape {tuple(weight.shape)}, but must have shape {shape}, to fit x and "
                "down_weight"
            )
    tile = default_tile(x) if tile is None else check_integer(op, "tile", tile)
    if tile < 1:
        raise ValueError(f"{op}: tile is {tile}, but must be at least 1")
    layers = [Projection(DENSE, weight) for weight in (*inputs.values(), down_weight)]
    dtype = product_dtype(x)
    return project_in_tiles(with_cast_weights(layers, dtype), dtype, x, unit, tile)
