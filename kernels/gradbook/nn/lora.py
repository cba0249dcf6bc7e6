"""`LoRALinear`."""

import math

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.nn.layers import _check_size
from gradbook.ops.core.checks import check_flag, check_number
from gradbook.plain import describe_plain
from gradbook_reference.precision import compute_dtype

_NAME = "LoRALinear"


class LoRALinear(nn.Module):
    r"""A frozen linear layer with a LoRA adapter: `gradbook.lora_linear` with its own weights.

    $$
    y = x W^\top + \text{bias} + \frac{\text{alpha}}{\text{rank}} \operatorname{dropout}(x) \, A^\top B^\top
    $$

    `weight` and `bias` are those of `torch.nn.Linear`, and need no gradient. `lora_A` is `[rank, in]` and
    `lora_B` is `[out, rank]`. `lora_B` starts at 0, so a new adapter changes nothing. Beside 16-bit weights
    the adapter is made in float32, so that small updates are not rounded away.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        rank: The adapter's.
        bias: Whether the layer has a bias.
        alpha: The adapter is scaled by `alpha / rank`. The default is `rank`.
        dropout: In training mode, the probability that the adapter misses an element of the input.
        device: Where the parameters are made.
        dtype: The dtype of `weight` and `bias`.

    Raises:
        ValueError: for a size that is not positive, an alpha that is not finite, or a dropout outside 0 to 1.

    Examples:
        >>> linear, x = torch.nn.Linear(8, 4), torch.randn(3, 8)
        >>> layer = gb.nn.LoRALinear.from_linear(linear, rank=2)
        >>> [name for name, parameter in layer.named_parameters() if parameter.requires_grad]
        ['lora_A', 'lora_B']
        >>> torch.allclose(layer(x), linear(x), atol=1e-6)
        True
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        rank: int = 16,
        bias: bool = True,
        *,
        alpha: float | None = None,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = _check_size(_NAME, "in_features", in_features)
        self.out_features = _check_size(_NAME, "out_features", out_features)
        self.rank = _check_size(_NAME, "rank", rank)
        self.alpha = check_number(_NAME, "alpha", rank if alpha is None else alpha)
        self.dropout = check_number(_NAME, "dropout", dropout, low=0, high=1)
        check_flag(_NAME, "bias", bias)

        def frozen(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype), requires_grad=False)

        self.weight = frozen(out_features, in_features)
        self.bias = frozen(out_features) if bias else None
        self._make_adapter()
        self.reset_parameters()

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, rank: int = 16, *, alpha: float | None = None, dropout: float = 0.0
    ) -> "LoRALinear":
        """A layer that shares the weight and the bias of `linear`, and freezes them.

        Raises:
            TypeError: if `linear` does more than `F.linear`, as a quantised or a hooked layer does.
        """
        if describe_plain(linear) is None or not isinstance(linear.weight, nn.Parameter):
            raise TypeError(
                f"{_NAME}: this {type(linear).__name__} is not a plain torch.nn.Linear with no hooks. "
                "Its weight and bias alone would not give its output"
            )
        outputs, inputs = linear.weight.shape
        layer = cls(inputs, outputs, rank, alpha=alpha, dropout=dropout, device="meta")
        linear.requires_grad_(False)
        layer.weight = linear.weight
        layer.bias = linear.bias
        layer._make_adapter()
        layer.reset_adapter()
        return layer.train(linear.training)

    def _make_adapter(self) -> None:
        dtype = compute_dtype(self.weight.dtype)
        self.lora_A = nn.Parameter(self.weight.new_empty(self.rank, self.in_features, dtype=dtype))
        self.lora_B = nn.Parameter(self.weight.new_empty(self.out_features, self.rank, dtype=dtype))

    def reset_parameters(self) -> None:
        """Initialise the weight and the bias as `nn.Linear` does, and the adapter too."""
        self._draw(self.weight)
        if self.bias is not None:
            self._draw(self.bias)
        self.reset_adapter()

    def reset_adapter(self) -> None:
        """Initialise `lora_A` as `nn.Linear` would, and `lora_B` to 0."""
        self._draw(self.lora_A)
        nn.init.zeros_(self.lora_B)

    def _draw(self, parameter: Tensor) -> None:
        bound = 1 / math.sqrt(self.in_features)
        nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        """Map `[..., in_features]` to `[..., out_features]`."""
        scale, dropout = self.alpha / self.rank, self.dropout if self.training else 0.0
        return gb.lora_linear(
            x, self.weight, self.lora_A, self.lora_B, self.bias, scale=scale, dropout=dropout
        )

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        """A new `torch.nn.Linear` with the adapter added into its weight, which is rounded once."""
        dtype = compute_dtype(self.weight.dtype)
        with torch.autocast(self.weight.device.type, enabled=False):
            factors = self.lora_B.to(dtype), self.lora_A.to(dtype)
            weight = torch.addmm(self.weight.to(dtype), *factors, alpha=self.alpha / self.rank)
        linear = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        linear.weight = nn.Parameter(weight.to(self.weight.dtype))
        if self.bias is not None:
            linear.bias = nn.Parameter(self.bias.clone())
        return linear.train(self.training)

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.out_features}, rank={self.rank}, bias={self.bias is not None}"
        return f"{sizes}, alpha={self.alpha:g}, dropout={self.dropout:g}"
