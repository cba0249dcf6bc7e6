"""`tiled_mlp`: a whole gated MLP that keeps only its input, and holds one tile of tokens at a time."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.autocast import no_autocast, product_dtype, product_operands
from gradbook.ops.binding import Flags, Op, Tensors
from gradbook.ops.checks import check_choice, check_features, check_float, check_integer
from gradbook.ops.glu import check_caps
from gradbook.runtime.matmul import matmul
from gradbook_reference import tiled_mlp as reference
from gradbook_reference.glu import ACTIVATIONS
from gradbook_reference.lora import Unit


class Settings(NamedTuple):
    fused: bool
    tile: int
    activation: str
    gate_cap: float
    up_cap: float | None

    @property
    def kind(self) -> Unit:
        return self.activation, self.gate_cap, self.up_cap


class Inputs(NamedTuple):
    """Already cast for autocast."""

    x: Tensor
    gate_weight: Tensor
    up_weight: Tensor | None
    down_weight: Tensor


class Outputs(NamedTuple):
    y: Tensor


class _TiledMLP(Op[Settings, Inputs, Outputs, Inputs]):
    saves_early = reuses_buffers = True

    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        self.finish(s, inputs, outputs := self.begin(s, inputs))
        return outputs

    def begin(self, s: Settings, inputs: Inputs) -> Outputs:
        return Outputs(inputs.x.new_empty(*inputs.x.shape[:-1], inputs.down_weight.shape[0]))

    fake_forward = begin  # a loop over the tiles would fix the number of tokens

    def finish(self, s: Settings, inputs: Inputs, outputs: Outputs) -> None:
        with no_autocast(inputs.x):
            reference.forward(*inputs, s.kind, s.tile, implementation(s.fused).glu, outputs.y)

    def save(self, inputs: Inputs, outputs: Outputs) -> Inputs:
        return inputs

    def backward(self, s: Settings, needs: Flags, saved: Inputs, grad: Outputs) -> Tensors:
        unit, add = implementation(s.fused).glu, partial(matmul, add=True)
        with no_autocast(saved.x):
            return reference.backward(grad.y, *saved, s.kind, s.tile, needs, unit, add)

    def fake_backward(self, s: Settings, needs: Flags, saved: Inputs, grad: Outputs) -> Tensors:
        return [
            x.new_empty(x.shape) if need and x is not None else None
            for x, need in zip(saved, needs, strict=True)
        ]


TILED_MLP = _TiledMLP("tiled_mlp", Settings, Inputs, Outputs, Inputs)


def default_tile(x: Tensor) -> int:
    """The tokens in a tile, on the device of `x`."""
    return reference.CPU_TILE if x.is_cpu else reference.TILE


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
    check_choice(op, "activation", activation, ACTIVATIONS)
    check_float(op, "down_weight", down_weight, x)
    if down_weight.ndim != 2:
        raise ValueError(f"{op}: down_weight has shape {tuple(down_weight.shape)}, but must be a matrix")
    shape = down_weight.shape[1] * (2 if up_weight is None else 1), x.shape[-1]
    weights = {"down_weight": down_weight, "gate_weight": gate_weight}
    for name, weight in (weights if up_weight is None else weights | {"up_weight": up_weight}).items():
        check_float(op, name, weight, x)
        if name != "down_weight" and weight.shape != shape:
            raise ValueError(
                f"{op}: {name} has shape {tuple(weight.shape)}, but must have shape {shape}, to fit x and "
                "down_weight"
            )
        if product_dtype(weight) != product_dtype(x):
            raise TypeError(f"{op}: {name} has dtype {weight.dtype}, but must have the dtype of x, {x.dtype}")
    tile = default_tile(x) if tile is None else check_integer(op, "tile", tile)
    if tile < 1:
        raise ValueError(f"{op}: tile is {tile}, but must be at least 1")
    settings = Settings(use_triton(x), tile, activation, *check_caps(op, gate_cap, up_cap))
    return TILED_MLP(settings, Inputs(*product_operands([x, gate_weight, up_weight, down_weight]))).y
