"""`swiglu`, `geglu`, `situ_glu` and `clamped_swiglu`."""

from typing import NamedTuple

from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_choice, check_features, check_number, check_same_shape
from gradbook_reference.glu import ACTIVATIONS, SWIGLU, UNITS, Unit, clamped


class Settings(NamedTuple):
    fused: bool
    unit: Unit


class Inputs(NamedTuple):
    gate: Tensor
    up: Tensor | None


class Outputs(NamedTuple):
    h: Tensor


class _GLU(Op[Settings, Inputs, Outputs, Inputs]):
    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        return Outputs(implementation(s.fused).glu.forward(*inputs, s.unit))

    def save(self, inputs: Inputs, outputs: Outputs) -> Inputs:
        return inputs

    def backward(self, s: Settings, needs: Flags, saved: Inputs, grad: Outputs) -> Tensors:
        return implementation(s.fused).glu.backward(grad.h, *saved, s.unit, needs)


GLU = _GLU("glu", Settings, Inputs, Outputs, Inputs)


def check_halves(op: str, gate: Tensor, up: Tensor | None) -> None:
    """`up` matches `gate`, or is None and `gate` can be halved."""
    check_features(op, "gate", gate)
    if up is not None:
        check_same_shape(op, "up", up, "gate", gate)
    elif gate.shape[-1] % 2 != 0:
        raise ValueError(
            f"{op}: gate has shape {tuple(gate.shape)}, but with up=None it is packed as [..., gate | up], "
            "so its last dimension must be even"
        )


def check_unit(op: str, unit: Unit) -> Unit:
    """`unit` with its caps as floats. Its activation must be known, and its caps positive."""
    check_choice(op, "activation", unit.activation, ACTIVATIONS)
    gate_cap = check_number(op, "gate_cap", unit.gate_cap, positive=True)
    up_cap = None if unit.up_cap is None else check_number(op, "up_cap", unit.up_cap, positive=True)
    return Unit(unit.activation, gate_cap, up_cap)


def check_clamped(op: str, limit: float, alpha: float, up_offset: float) -> Unit:
    """The clamped unit. Its numbers must be finite, and its limit positive."""
    limit = check_number(op, "limit", limit, positive=True)
    return clamped(limit, check_number(op, "alpha", alpha), check_number(op, "up_offset", up_offset))


def glu(gate: Tensor, up: Tensor | None, unit: Unit, op: str = "glu") -> Tensor:
    """The output of any gated unit. Errors name `op`."""
    check_halves(op, gate, up)
    check_choice(op, "activation", unit.activation, UNITS)
    return GLU(Settings(use_triton(gate), unit), Inputs(gate, up)).h


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    r"""The gated unit of Llama, Mistral and Qwen.

    $$
    h = g \, \sigma(g) \cdot u
    $$

    Backward keeps the inputs, and recomputes everything else.

    Args:
        gate: `[..., features]`. With `up=None` it is packed, `[..., gate | up]`, and so is its gradient.
        up: The same shape as `gate`, or None.

    Returns:
        `[..., features]`, in the dtype of `gate`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for shapes or devices that differ, or a packed input of odd width.

    Examples:
        >>> gb.swiglu(torch.tensor([0.0, 1.0]), torch.tensor([3.0, 2.0]))
        tensor([0.0000, 1.4621])
        >>> gb.swiglu(torch.tensor([0.0, 1.0, 3.0, 2.0]))
        tensor([0.0000, 1.4621])
    """
    return glu(gate, up, SWIGLU, "swiglu")


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    r"""The gated unit of Gemma.

    $$
    h = g \, \Phi(g) \cdot u, \qquad
    \Phi(g) \approx \tfrac12 + \tfrac12 \tanh\left(\sqrt{2/\pi} \, (g + 0.044715 \, g^3)\right)
    $$

    Args:
        gate: As in `swiglu`.
        up: As in `swiglu`.
        approximate: `"tanh"` for the approximation above, or `"none"` for the normal distribution function.

    Returns:
        `[..., features]`, in the dtype of `gate`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: as in `swiglu`, or for any other `approximate`.

    Examples:
        >>> gb.geglu(torch.ones(1), torch.ones(1)), gb.geglu(torch.ones(1), torch.ones(1), approximate="none")
        (tensor([0.8412]), tensor([0.8413]))
    """
    check_choice("geglu", "approximate", approximate, ("tanh", "none"))
    activation = "geglu" if approximate == "tanh" else "geglu_exact"
    return glu(gate, up, Unit(activation), "geglu")


def situ_glu(
    gate: Tensor, up: Tensor | None = None, *, gate_cap: float = 4.0, up_cap: float | None = 25.0
) -> Tensor:
    r"""SwiGLU with both branches softly capped, so that the output is bounded by `gate_cap * up_cap`.

    $$
    h = c_g \tanh(g / c_g) \, \sigma(g) \cdot c_u \tanh(u / c_u)
    $$

    Args:
        gate: As in `swiglu`.
        up: As in `swiglu`.
        gate_cap: $c_g$, above 0.
        up_cap: $c_u$, above 0. None leaves `up` uncapped.

    Returns:
        `[..., features]`, in the dtype of `gate`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: as in `swiglu`, or for a cap that is not finite and positive.

    Examples:
        >>> gb.situ_glu(torch.tensor([1.0, 1e6]), torch.tensor([1.0, 1e6]))
        tensor([  0.7158, 100.0000])
    """
    return glu(gate, up, check_unit("situ_glu", Unit("situ_glu", gate_cap, up_cap)), "situ_glu")


def clamped_swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    limit: float = 7.0,
    alpha: float = 1.702,
    up_offset: float = 1.0,
) -> Tensor:
    r"""The gated unit of gpt-oss: SwiGLU with the gate clamped from above, and up from both sides.

    $$
    h = c \, \sigma(\alpha c) \cdot (\operatorname{clamp}(u, \pm L) + o), \qquad c = \min(g, L)
    $$

    An input beyond the limit gets no gradient. At the limit itself, it gets what `torch.clamp` gives.

    Args:
        gate: As in `swiglu`.
        up: As in `swiglu`.
        limit: $L$, above 0.
        alpha: $\alpha$. With 1 the gate's branch is SiLU.
        up_offset: $o$.

    Returns:
        `[..., features]`, in the dtype of `gate`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: as in `swiglu`, or for a number that is not finite, or a limit that is not positive.

    Examples:
        >>> gb.clamped_swiglu(torch.tensor([1.0, 1e6]), torch.tensor([1.0, 1e6]))
        tensor([ 1.6916, 55.9996])
    """
    return glu(gate, up, check_clamped("clamped_swiglu", limit, alpha, up_offset), "clamped_swiglu")
