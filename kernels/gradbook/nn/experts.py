"""`Experts`."""

import torch
from torch import Tensor, nn

from gradbook.nn.layers import _check_size
from gradbook.ops.core.checks import check_flag
from gradbook.ops.experts.experts import mixture, named_unit
from gradbook.ops.experts.stack import Stack


class Experts(nn.Module):
    """The experts of a mixture, without its router: `gradbook.experts` with its own weights.

    The parameters have the names and shapes that most of transformers' experts have: `gate_up_proj` is
    `[experts, 2 * intermediate, hidden]`, gate first, and `down_proj` is `[experts, hidden, intermediate]`.

    Args:
        experts: How many there are.
        hidden: The width of the input and the output.
        intermediate: The width of each expert's gate and up.
        activation: As in `gradbook.experts`.
        bias: Whether there are `gate_up_proj_bias` and `down_proj_bias`.
        device: Where the parameters are made.
        dtype: Their dtype.
        options: The activation's numbers, as in `gradbook.experts`, such as `limit`.

    Raises:
        ValueError: for a size that is not positive, an unknown activation, or a number that it does not take.

    Examples:
        >>> router, layer = torch.nn.Linear(4, 8), gb.nn.Experts(8, 4, 16)
        >>> x = torch.ones(3, 4)
        >>> scores, ids = router(x).softmax(-1).topk(2)
        >>> layer(x, ids, scores).shape
        torch.Size([3, 4])
    """

    def __init__(
        self,
        experts: int,
        hidden: int,
        intermediate: int,
        activation: str = "swiglu",
        bias: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: float,
    ) -> None:
        super().__init__()
        self.experts = _check_size("Experts", "experts", experts)
        self.hidden = _check_size("Experts", "hidden", hidden)
        self.intermediate = _check_size("Experts", "intermediate", intermediate)
        self.unit = named_unit("Experts", activation, **options)
        check_flag("Experts", "bias", bias)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(experts, *shape, device=device, dtype=dtype))

        self.gate_up_proj = parameter(2 * intermediate, hidden)
        self.down_proj = parameter(hidden, intermediate)
        self.gate_up_proj_bias = parameter(2 * intermediate) if bias else None
        self.down_proj_bias = parameter(hidden) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise each expert's layers as `nn.Linear` does."""
        for weight, bias in (
            (self.gate_up_proj, self.gate_up_proj_bias),
            (self.down_proj, self.down_proj_bias),
        ):
            bound = weight.shape[2] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def forward(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """Map `[..., hidden]` to `[..., hidden]`, by the router's `ids` and `scores`, both `[..., K]`."""
        gate_up = Stack(self.gate_up_proj, self.gate_up_proj_bias)
        down = Stack(self.down_proj, self.down_proj_bias)
        return mixture(x, ids, scores, gate_up, down, self.unit)

    def extra_repr(self) -> str:
        sizes = f"{self.experts}, {self.hidden}, {self.intermediate}"
        return f"{sizes}, activation={self.unit}, bias={self.down_proj_bias is not None}"
