"""`fp8_linear`: a linear layer whose three matmuls are in FP8."""

from torch import Tensor

from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.fp8 import FP8_OF_ANYTHING
from gradbook.ops.linear.projection import projection


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    r"""`F.linear`, with its matmul and both of backward's in FP8.

    $$
    y = \operatorname{fp8}(x) \, \operatorname{fp8}(W)^\top + b
    $$

    Each row of `x`, of the weight and of the output's gradient is scaled so that its largest magnitude is
    448, and rounded to E4M3. That leaves an error of about 4% in each result. The sums are in float32.
    The scales come from the tensors at hand, so there is no state, and a token's output does not depend on
    the other tokens. Backward keeps `x` in FP8, or nothing of it if the weight is frozen.

    Without FP8 tensor cores, as on a CPU or an A100, it rounds in the same way and multiplies in float32,
    which is slower than `F.linear`. Under autocast the result has the autocast dtype.

    Args:
        x: `[..., in]`.
        weight: `[out, in]`.
        bias: `[out]`, or None. It is not rounded to FP8.

    Returns:
        `[..., out]`.

    Raises:
        TypeError: for an argument of the wrong type, or dtypes that `F.linear` would refuse.
        ValueError: for shapes or devices that do not match.

    Examples:
        >>> gb.fp8_linear(torch.tensor([448.0, 99.0]), torch.eye(2)).round()  # E4M3 has 96, and then 104
        tensor([448.,  96.])
    """
    (y,) = projection([Projection(FP8_OF_ANYTHING, weight, bias)], x, op="fp8_linear")
    return y
