"""`experts`."""

import torch
from torch import Tensor

from gradbook.backends import use_triton
from gradbook.ops.core.autocast import product_dtype
from gradbook.ops.core.checks import check_choice, check_features, check_flag, check_same_shape, check_tensor
from gradbook.ops.experts.node import run
from gradbook.ops.experts.stack import Stack, check_stack, check_weight
from gradbook.ops.layers.glu import check_clamped, check_unit
from gradbook.ops.linear.description import Adapter
from gradbook_reference.four_bit import FourBitStack
from gradbook_reference.glu import SWIGLU, UNITS, Unit

_OP = "experts"


def mixture(
    x: Tensor, ids: Tensor, scores: Tensor, gate_up: Stack, down: Stack, unit: Unit = SWIGLU,
    interleaved: bool = False,
) -> Tensor:  # fmt: skip
    """`experts`, for stacks with any number of adapters."""
    check_features(_OP, "x", x)
    _check_slots(ids, scores, x)
    check_weight(_OP, "gate_up", gate_up.weight, x)
    check_weight(_OP, "down", down.weight, x)
    count, _, width = down.weight.shape
    hidden = x.shape[-1]
    check_stack(_OP, "down", down, x, (max(count, 1), hidden, width))
    check_stack(_OP, "gate_up", gate_up, x, (count, 2 * width, hidden))
    dtype = product_dtype(x)
    layers = gate_up.as_layer(dtype), down.as_layer(dtype)
    return run(use_triton(x), x.to(dtype), ids, scores, *layers, unit, interleaved)


def _check_slots(ids: Tensor, scores: Tensor, x: Tensor) -> None:
    check_tensor(_OP, "ids", ids, x)
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{_OP}: ids has dtype {ids.dtype}, but must be int64 or int32")
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        needed = ", ".join([*map(str, x.shape[:-1]), "K"])
        raise ValueError(f"{_OP}: ids has shape {tuple(ids.shape)}, but must have shape [{needed}]")
    check_same_shape(_OP, "scores", scores, "ids", ids)


def _adapters(name: str, pair: tuple[Tensor, Tensor] | None, scale: float) -> tuple[Adapter, ...]:
    if pair is None:
        return ()
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(
            f"{_OP}: {name} is of type {type(pair).__name__}, but must be a pair of tensors, (a, b)"
        )
    return (Adapter(pair[0], pair[1], scale),)


def named_unit(
    op: str, activation: str, gate_cap: float = 4.0, up_cap: float | None = 25.0, limit: float = 7.0,
    alpha: float = 1.702, up_offset: float = 1.0,
) -> Unit:  # fmt: skip
    """The checked unit with that name. It takes the numbers that are its own."""
    check_choice(op, "activation", activation, UNITS)
    if activation != "situ_glu" and (gate_cap, up_cap) != (4.0, 25.0):
        raise ValueError(f"{op}: gate_cap and up_cap need activation='situ_glu', not {activation!r}")
    if activation == "clamped_swiglu":
        return check_clamped(op, limit, alpha, up_offset)
    if (limit, alpha, up_offset) != (7.0, 1.702, 1.0):
        raise ValueError(
            f"{op}: limit, alpha and up_offset need activation='clamped_swiglu', not {activation!r}"
        )
    return check_unit(op, Unit(activation, gate_cap, up_cap))


def experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    gate_up: Tensor | FourBitStack,
    down: Tensor | FourBitStack,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    activation: str = "swiglu",
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
    limit: float = 7.0,
    alpha: float = 1.702,
    up_offset: float = 1.0,
    gate_up_lora: tuple[Tensor, Tensor] | None = None,
    down_lora: tuple[Tensor, Tensor] | None = None,
    lora_scale: float = 1.0,
) -> Tensor:
    r"""A mixture of experts: each token goes through the K gated MLPs that its router chose.

    $$
    y = \sum_k \text{scores}_k \cdot \operatorname{MLP}_{\text{ids}_k}(x)
    $$

    Backward keeps the input, the routing, and each slot's gate and up. Frozen experts cost no gradient.
    The host never waits for the GPU, and every run gives the same bits.

    Args:
        x: `[..., H]`.
        ids: `[..., K]`, int64 or int32. A token may name an expert twice. The id `E` marks a slot that
            another rank serves: it adds nothing, and its score's gradient is 0.
        scores: `[..., K]`, in any float dtype.
        gate_up: `[E, 2I, H]`, gate first, with any strides: for `[E, H, 2I]`, pass `gate_up.mT`. It has the
            dtype of `x`, unless autocast casts both. Or a frozen `FourBitStack`.
        down: `[E, H, I]`. Likewise.
        gate_up_bias: `[E, 2I]`.
        down_bias: `[E, H]`. The score multiplies it too.
        interleaved: The rows of `gate_up` are gate and up by turns, as in gpt-oss.
        activation: `"swiglu"`, `"geglu"`, `"geglu_exact"`, `"situ_glu"` or `"clamped_swiglu"`.
        gate_cap: As in `situ_glu`, for that activation.
        up_cap: Likewise.
        limit: As in `clamped_swiglu`, for that activation.
        alpha: Likewise.
        up_offset: Likewise.
        gate_up_lora: An adapter `(a, b)`, of shapes `[E, rank, H]` and `[E, 2I, rank]`, in any float dtype.
            Expert `e` acts as if `lora_scale * b[e] @ a[e]` were added to its weight. That sum is never made.
        down_lora: Likewise, of shapes `[E, rank, I]` and `[E, H, rank]`.
        lora_scale: The scale of both adapters.

    Returns:
        `[..., H]`, in the dtype of `x`, or in autocast's.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for shapes or devices that do not fit, a number that the activation does not take, or an
            id outside 0 to `E`. On a GPU that id is a device-side assert.

    Examples:
        >>> x, gate_up, down = torch.randn(5, 8), torch.randn(4, 32, 8), torch.randn(4, 8, 16)
        >>> scores, ids = torch.randn(5, 4).softmax(-1).topk(2)
        >>> gb.experts(x, ids, scores, gate_up, down).shape
        torch.Size([5, 8])
    """
    unit = named_unit(_OP, activation, gate_cap, up_cap, limit, alpha, up_offset)
    first = Stack(gate_up, gate_up_bias, _adapters("gate_up_lora", gate_up_lora, lora_scale))
    second = Stack(down, down_bias, _adapters("down_lora", down_lora, lora_scale))
    return mixture(x, ids, scores, first, second, unit, check_flag(_OP, "interleaved", interleaved))
