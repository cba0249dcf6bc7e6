"""`glu_linear`: a gated unit and the projection after it, without keeping the tensor between them."""

from torch import Tensor

from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.projection import projection
from gradbook_reference.glu import Unit


def glu_linear(
    gate: Tensor,
    up: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "swiglu",
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
) -> Tensor:
    r"""The second half of a gated MLP: `F.linear(glu(gate, up), weight, bias)`, with a third less saved.

    $$
    y = \operatorname{glu}(g, u) \, W^\top + b
    $$

    The weight's gradient needs the unit's output. Autograd would keep it; here the unit's backward kernel
    writes it again, over a buffer that it has just read. Under autocast the products take the autocast dtype.

    Args:
        gate: `[..., features]`, or packed as `[..., gate | up]` with `up=None`.
        up: The same shape as `gate`, or None.
        weight: `[out, features]`.
        bias: `[out]`, or None.
        activation: `"swiglu"`, `"geglu"` (the tanh form), `"geglu_exact"` or `"situ_glu"`.
        gate_cap: As in `situ_glu`. The other activations ignore it.
        up_cap: Likewise.

    Returns:
        `[..., out]`.

    Raises:
        TypeError: for an argument of the wrong type, or dtypes that `F.linear` would refuse.
        ValueError: for shapes or devices that do not match, an unknown activation, or a bad cap.

    Examples:
        >>> gate, up, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(4, 8)
        >>> torch.allclose(gb.glu_linear(gate, up, weight), gb.swiglu(gate, up) @ weight.T)
        True
    """
    unit = Unit(activation, gate_cap, up_cap)
    (y,) = projection([Projection(DENSE, weight, bias)], gate, up, unit, "glu_linear")
    return y
