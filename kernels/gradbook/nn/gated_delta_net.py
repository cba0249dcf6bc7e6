"""The Gated DeltaNet layer, and its gated norm, as `torch.nn` modules."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.nn.layers import _check_size as check_size
from gradbook.ops.core.checks import check_choice, check_float, check_number
from gradbook.ops.mixers.checks import check_cu_seqlens
from gradbook.ops.mixers.delta_layer import Filter, Heads, Norm, delta_layer, gates, without_norm
from gradbook.plain import has_hooks, project_each
from gradbook_reference.gated_rms_norm import ACTIVATIONS


class GatedRMSNorm(nn.Module):
    r"""`gradbook.gated_rms_norm` over the last dimension, with a learned weight.

    $$
    y = \operatorname{rms\_norm}(x, w) \odot a(\text{gate})
    $$

    Args:
        dim: The size of the last dimension.
        eps: Added to the mean square.
        activation: `"silu"` or `"sigmoid"`.
        device: Where the weight is made.
        dtype: The weight's dtype.

    Examples:
        >>> gb.nn.GatedRMSNorm(2, activation="sigmoid")(torch.tensor([1.0, 7.0]), torch.zeros(2)).detach()
        tensor([0.1000, 0.7000])
    """

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        *,
        activation: Literal["silu", "sigmoid"] = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim = check_size("GatedRMSNorm", "dim", dim)
        self.eps = check_number("GatedRMSNorm", "eps", eps, low=0)
        check_choice("GatedRMSNorm", "activation", activation, ACTIVATIONS)
        self.activation = activation
        self.weight = nn.Parameter(torch.empty(dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the weight to 1."""
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        """Normalise `x`, of shape `[..., dim]`, and multiply it by the activation of `gate`."""
        return gb.gated_rms_norm(x, gate, self.weight, self.eps, activation=self.activation)

    def extra_repr(self) -> str:
        return f"{self.dim}, eps={self.eps}, activation={self.activation!r}"


class GatedDeltaNet(nn.Module):
    r"""The linear attention layer of Qwen3.5, for training. It loads that layer's state dict.

    $$
    q, k, v = \operatorname{silu}(\operatorname{conv}(x W_{qkv}^\top)), \qquad
    g = -e^{A} \operatorname{softplus}(x W_a^\top + \text{dt\_bias}), \qquad
    \beta = \sigma(x W_b^\top)
    $$

    $$
    y = \operatorname{gated\_rms\_norm}(\operatorname{gated\_delta\_rule}(q, k, v, g, \beta),\; x W_z^\top)
    \, W_o^\top
    $$

    The rule normalises each head of $q$ and $k$. The layer keeps no cache. A projection or a norm that is
    wrapped or hooked, by LoRA for example, is called like any module. Of `conv1d`, only the weight is used.

    Args:
        hidden: The width of the input and the output.
        key_heads: The heads of q and k.
        value_heads: The heads of v, a multiple of `key_heads`. By default as many.
        key_dim: The width of a head of q and k.
        value_dim: The width of a head of v. By default `key_dim`.
        conv_width: How many tokens the convolution sees.
        eps: The norm's.
        device: Where the parameters are made.
        dtype: Their dtype.

    Raises:
        ValueError: for a size that is not positive, or value heads that the key heads do not divide.

    Examples:
        >>> layer = gb.nn.GatedDeltaNet(16, key_heads=2, value_heads=4, key_dim=8)
        >>> layer(torch.ones(1, 5, 16), cu_seqlens=torch.tensor([0, 2, 5], dtype=torch.int32)).shape
        torch.Size([1, 5, 16])
    """

    def __init__(
        self,
        hidden: int,
        key_heads: int,
        value_heads: int | None = None,
        key_dim: int = 128,
        value_dim: int | None = None,
        *,
        conv_width: int = 4,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden = check_size("GatedDeltaNet", "hidden", hidden)
        self.key_heads = check_size("GatedDeltaNet", "key_heads", key_heads)
        self.key_dim = check_size("GatedDeltaNet", "key_dim", key_dim)
        self.value_heads = self.key_heads
        if value_heads is not None:
            self.value_heads = check_size("GatedDeltaNet", "value_heads", value_heads)
        self.value_dim = self.key_dim
        if value_dim is not None:
            self.value_dim = check_size("GatedDeltaNet", "value_dim", value_dim)
        if self.value_heads % self.key_heads != 0:
            raise ValueError(
                f"GatedDeltaNet: value_heads is {value_heads}, but must be a multiple of key_heads, "
                f"{key_heads}"
            )
        conv_width = check_size("GatedDeltaNet", "conv_width", conv_width)
        values = self.value_heads * self.value_dim
        channels = 2 * self.key_heads * self.key_dim + values
        self.in_proj_qkv = nn.Linear(hidden, channels, False, device, dtype)
        self.in_proj_z = nn.Linear(hidden, values, False, device, dtype)
        self.in_proj_b = nn.Linear(hidden, self.value_heads, False, device, dtype)
        self.in_proj_a = nn.Linear(hidden, self.value_heads, False, device, dtype)
        self.conv1d = nn.Conv1d(
            channels, channels, conv_width, padding=conv_width - 1, groups=channels, bias=False,
            device=device, dtype=dtype,
        )  # fmt: skip
        self.A_log = nn.Parameter(torch.empty(self.value_heads, device=device, dtype=dtype))
        self.dt_bias = nn.Parameter(torch.empty(self.value_heads, device=device, dtype=dtype))
        self.norm = GatedRMSNorm(self.value_dim, eps, device=device, dtype=dtype)
        self.out_proj = nn.Linear(values, hidden, False, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw $e^A$ from 1 to 16, and softplus(dt_bias) log-uniformly from 0.001 to 0.1, as Mamba-2 does.

        The children are initialised as their classes do it.
        """
        for child in self.children():
            child.reset_parameters()  # type: ignore[operator]
        with torch.no_grad():
            draw = torch.empty_like(self.A_log, dtype=torch.float32)
            self.A_log.copy_(draw.uniform_(1, 16).log())
            self.dt_bias.copy_(draw.uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log())

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        """Map `[batch, seq, hidden]` to that shape. `cu_seqlens` divides a batch of 1 into sequences."""
        check_float("GatedDeltaNet", "x", x)
        if x.ndim != 3 or x.shape[2] != self.hidden:
            raise ValueError(
                f"GatedDeltaNet: x has shape {tuple(x.shape)}, but must be [batch, seq, {self.hidden}]"
            )
        cu_seqlens = check_cu_seqlens("GatedDeltaNet", cu_seqlens, "x", x)
        if hasattr(self.conv1d, "base_layer"):
            raise TypeError("GatedDeltaNet: conv1d is never called, so an adapter on it would do nothing")
        heads = Heads(self.key_heads, self.key_dim, self.value_heads, self.value_dim)
        qkv, z, b, a = project_each((self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a), x)
        g, beta = gates((b, a), self.A_log, self.dt_bias, heads)
        conv = Filter(self.conv1d.weight.squeeze(1), self.conv1d.bias, "silu", cu_seqlens)
        norm = self.norm
        if type(norm) is GatedRMSNorm and not has_hooks(norm) and "forward" not in norm.__dict__:
            y = delta_layer(
                (qkv, z), g, beta, heads, conv, Norm(norm.weight, norm.eps, norm.activation), cu_seqlens
            )
        else:
            y = norm(*without_norm((qkv, z), g, beta, heads, conv, cu_seqlens)).reshape(z.shape)
        return self.out_proj(y)

    def extra_repr(self) -> str:
        sizes = ("key_heads", "value_heads", "key_dim", "value_dim")
        return ", ".join(f"{name}={getattr(self, name)}" for name in sizes)
