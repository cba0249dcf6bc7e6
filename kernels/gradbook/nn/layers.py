"""The norm, the rotary tables and the gated MLP as `torch.nn` modules."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.nn.printing import changed_options
from gradbook.ops.core.checks import check_choice, check_flag, check_integer, check_number, check_tensor
from gradbook.plain import glu_then, project_each
from gradbook_reference.glu import ACTIVATIONS, Unit


class RMSNorm(nn.Module):
    r"""`gradbook.rms_norm` over the last dimension, with a learned weight.

    $$
    y = \frac{x}{\sqrt{\operatorname{mean}(x^2) + \varepsilon}} \, (w + \text{offset})
    $$

    It loads the state dict of `torch.nn.RMSNorm` and of the Hugging Face norms.

    Args:
        dim: The size of the last dimension.
        eps: Added to the mean square.
        weight_offset: Added to the weight, which starts at `1 - weight_offset`. Gemma uses 1.
        round_before_weight: Round the normalised value to the dtype of `x` first, as Llama does.
        device: Where the weight is made.
        dtype: The weight's dtype.

    Examples:
        >>> gb.nn.RMSNorm(2)(torch.tensor([3.0, 4.0])).detach()
        tensor([0.8485, 1.1314])
    """

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        round_before_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim = _check_size("RMSNorm", "dim", dim)
        self.eps = check_number("RMSNorm", "eps", eps, low=0)
        self.weight_offset = check_number("RMSNorm", "weight_offset", weight_offset)
        self.round_before_weight = check_flag("RMSNorm", "round_before_weight", round_before_weight)
        self.weight = nn.Parameter(torch.empty(dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the gain, `weight + weight_offset`, to 1."""
        nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        """Normalise `x`, of shape `[..., dim]`."""
        offset, rounds = self.weight_offset, self.round_before_weight
        return gb.rms_norm(x, self.weight, self.eps, weight_offset=offset, round_before_weight=rounds)

    def extra_repr(self) -> str:
        changed = changed_options(vars(self), {"weight_offset": 0.0, "round_before_weight": False})
        return ", ".join([f"{self.dim}, eps={self.eps}", *changed])


class RotaryEmbedding(nn.Module):
    r"""The tables for `gradbook.rope`, with a column for each feature.

    $$
    \theta_{p,i} = \theta_{p,\,i + d/2} = p \cdot \text{base}^{-2i/d}
    $$

    The module stores no tensor, so the angles and the tables are float32 after `.bfloat16()` and under
    autocast too: bfloat16 cannot tell position 256 from 257.

    Args:
        dim: How many features turn. Even.
        base: The slowest pair turns by about `1 / base` radians a position.
        interleaved: Lay the columns out for `rope(..., interleaved=True)`, whose pairs are `(2i, 2i + 1)`.
        device: Accepted like any module's. The tables are made on the device of the positions.
        dtype: Accepted like any module's. The tables are float32.

    Raises:
        ValueError: if `dim` is odd.

    Examples:
        >>> cos, sin = gb.nn.RotaryEmbedding(4, base=100.0)(torch.arange(2))
        >>> sin
        tensor([[0.0000, 0.0000, 0.0000, 0.0000],
                [0.8415, 0.0998, 0.8415, 0.0998]])
    """

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        *,
        interleaved: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim = _check_size("RotaryEmbedding", "dim", dim)
        if dim % 2:
            raise ValueError(f"RotaryEmbedding: dim is {dim}, but must be even: features turn in pairs")
        self.base = check_number("RotaryEmbedding", "base", base, positive=True)
        self.interleaved = check_flag("RotaryEmbedding", "interleaved", interleaved)

    def reset_parameters(self) -> None:
        """There is nothing to reset."""

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`(cos, sin)`, each of shape `[*positions.shape, dim]`."""
        check_tensor("RotaryEmbedding", "positions", positions)
        exponent = torch.arange(0, self.dim, 2, dtype=torch.float32, device=positions.device) / self.dim
        angle = positions[..., None].float() * (1.0 / self.base**exponent)
        angle = angle.repeat_interleave(2, dim=-1) if self.interleaved else torch.cat([angle, angle], dim=-1)
        return angle.cos(), angle.sin()

    def extra_repr(self) -> str:
        return ", ".join(
            [f"{self.dim}, base={self.base}", *changed_options(vars(self), {"interleaved": False})]
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Some checkpoints store the frequencies. They load if they are ours, to bfloat16's precision."""
        if (stored := state_dict.pop(prefix + "inv_freq", None)) is not None:
            ours = self.base ** -(torch.arange(0, self.dim, 2, device=stored.device) / self.dim)
            if stored.shape != ours.shape or not torch.allclose(stored.to(ours), ours, 2**-7, 2**-24):
                args[-1].append(f"{prefix}inv_freq holds other frequencies than {self} computes")
        super()._load_from_state_dict(state_dict, prefix, *args)


class GatedMLP(nn.Module):
    r"""A transformer's gated feed-forward block.

    $$
    y = \operatorname{down}(\operatorname{glu}(\operatorname{gate}(x), \operatorname{up}(x)))
    $$

    Of the wide tensors it keeps only gate and up for backward, and recomputes the activation. If `down_proj`
    is wrapped or hooked, by LoRA for example, it is called like any module and keeps its own input.
    It loads the state dict of Llama's MLP, and of Phi-3's with its packed `gate_up_proj`.

    Args:
        hidden: The width of the input and the output.
        intermediate: The width of gate and up.
        activation: `"swiglu"`, `"geglu"` (the tanh form), `"geglu_exact"` or `"situ_glu"`.
        bias: Whether the three projections have a bias.
        device: Where the parameters are made.
        dtype: Their dtype.

    Raises:
        ValueError: for any other activation.

    Examples:
        >>> gb.nn.GatedMLP(4, 16)(torch.ones(3, 4)).shape
        torch.Size([3, 4])
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        activation: Literal["swiglu", "geglu", "geglu_exact", "situ_glu"] = "swiglu",
        bias: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden = _check_size("GatedMLP", "hidden", hidden)
        self.intermediate = _check_size("GatedMLP", "intermediate", intermediate)
        check_choice("GatedMLP", "activation", activation, ACTIVATIONS)
        check_flag("GatedMLP", "bias", bias)
        self.activation = activation
        self.gate_proj = nn.Linear(hidden, intermediate, bias, device, dtype)
        self.up_proj = nn.Linear(hidden, intermediate, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate, hidden, bias, device, dtype)

    def reset_parameters(self) -> None:
        """Initialise the three projections as `nn.Linear` does."""
        for projection in (self.gate_proj, self.up_proj, self.down_proj):
            projection.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        """Map `[..., hidden]` to `[..., hidden]`."""
        gate, up = project_each((self.gate_proj, self.up_proj), x)
        return glu_then(self.down_proj, gate, up, Unit(self.activation))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for kind in ("weight", "bias"):
            if (packed := state_dict.pop(f"{prefix}gate_up_proj.{kind}", None)) is not None:
                gate, up = packed.chunk(2)
                state_dict[f"{prefix}gate_proj.{kind}"], state_dict[f"{prefix}up_proj.{kind}"] = gate, up
        super()._load_from_state_dict(state_dict, prefix, *args)


def _check_size(module: str, name: str, value: Any) -> int:
    check_number(module, name, check_integer(module, name, value), positive=True)
    return int(value)
