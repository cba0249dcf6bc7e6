"""`lora_linear`: a linear layer and its low-rank adapter."""

from torch import Tensor

from gradbook.ops.core.checks import check_number
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Adapter, Projection
from gradbook.ops.linear.projection import projection


def lora_linear(
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    r"""A linear layer with a LoRA adapter, with no pass over memory for the casts, the scale or the sum.

    $$
    y = x W^\top + \text{bias} + \text{scale} \cdot \operatorname{dropout}(x) \, A^\top B^\top
    $$

    Backward keeps `x` and `rank` numbers for each token. Dropout's mask is made again from a seed, which is
    drawn from torch's generator; it is not the mask that `F.dropout` would draw. Under autocast the matmuls
    take the autocast dtype.

    Args:
        x: `[..., in]`.
        weight: `[out, in]`.
        a: `[rank, in]`, in the dtype of `x` or in float32. Beside bfloat16 it is rounded to that for the
            matmuls, as autocast would do, and its gradient is summed and returned in float32.
        b: `[out, rank]`, likewise.
        bias: `[out]`, or None.
        scale: LoRA's alpha / rank.
        dropout: The probability that the adapter misses an element of `x`. Pass 0 in evaluation.

    Returns:
        `[..., out]`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for shapes or devices that do not match, a scale that is not finite, or a dropout outside
            0 to 1.

    Examples:
        >>> x, weight, a, b = torch.randn(3, 8), torch.randn(4, 8), torch.randn(2, 8), torch.randn(4, 2)
        >>> torch.allclose(gb.lora_linear(x, weight, a, b, scale=2.0), x @ (weight + 2 * b @ a).T, atol=1e-4)
        True
    """
    op = "lora_linear"
    scale = check_number(op, "scale", scale)
    dropout = check_number(op, "dropout", dropout, low=0, high=1)
    (y,) = projection([Projection(DENSE, weight, bias, (Adapter(a, b, scale, dropout),))], x, op=op)
    return y
