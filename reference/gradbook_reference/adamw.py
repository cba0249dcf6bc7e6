"""AdamW on a narrow state: widen it to float32, take the textbook step, and round it again at random.

    m ← β₁·m + (1 − β₁)·g
    v ← β₂·v + (1 − β₂)·g²
    w ← w − lr·λ·w − lr·(m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

The noise is a hash of the tensor's seed, its step and the element's place. So replicas round alike, and a
resumed run rounds as an unbroken one does.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook_reference import narrow
from gradbook_reference.narrow import BLOCK, as_blocks
from gradbook_reference.pieces import ceil_div, has_values, spans
from gradbook_reference.precision import compute_dtype, upcast


class Slot(NamedTuple):
    """A weight with its gradient and its state. The state is contiguous, whatever the weight's strides."""

    weight: Tensor
    grad: Tensor
    remainder: Tensor | None  # int8, for a 16-bit weight
    first: Tensor  # m: int8, bfloat16, or the dtype of a wider weight
    second: Tensor  # v: uint8, bfloat16, or the dtype of a wider weight
    scales: Tensor | None  # float32 [blocks, 3], for 8-bit moments
    step: Tensor  # int32: the steps taken
    seed: int


class Slots(NamedTuple):
    """Several slots, as a list for each field."""

    weights: Sequence[Tensor]
    grads: Sequence[Tensor]
    remainders: Sequence[Tensor | None]
    firsts: Sequence[Tensor]
    seconds: Sequence[Tensor]
    scales: Sequence[Tensor | None]
    steps: Sequence[Tensor]
    seeds: Sequence[int]

    @staticmethod
    def of(slots: Sequence[Slot]) -> "Slots":
        return Slots._make(zip(*slots, strict=True))

    def each(self) -> Iterator[Slot]:
        return map(Slot, *self)


# What a twin may keep from one step to the next. The caller passes the same dict for as long as nothing
# has changed in the slots but values, and the addresses of the gradients.
Notes = dict[str, Any]


class Settings(NamedTuple):
    """What one step is told. The tensors are scalars on the weights' device."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    factor: Tensor | None = None  # multiplies each gradient: clipping, and the inverse of a loss scale
    skip: Tensor | None = None  # nothing changes unless it is 0


class Coefficients(NamedTuple):
    """The scalars of one tensor's step."""

    factor: Tensor
    decay: Tensor  # lr·λ
    rate: Tensor  # lr / (1 − β₁ᵗ)
    correction: Tensor  # 1 / √(1 − β₂ᵗ)


class Stored(NamedTuple):
    """Some blocks of a weight and of its state."""

    weight: Tensor
    remainder: Tensor | None
    first: Tensor
    second: Tensor
    scales: Tensor | None


def definition(
    w: Tensor, g: Tensor, m: Tensor, v: Tensor, c: Coefficients, s: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """The new weight and moments, with nothing narrow."""
    g = g * c.factor
    m = s.beta1 * m + (1 - s.beta1) * g  # (eq: moments)
    v = s.beta2 * v + (1 - s.beta2) * g * g  # (eq: moments)
    change = c.decay * w + c.rate * m / (v.sqrt() * c.correction + s.eps)  # (eq: update)
    return w - change, m, v  # (eq: update)


def read_moments(first: Tensor, second: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """m and v in float32 or wider, from blocks in any form."""
    if scales is not None:
        return narrow.dequantise_moments(first, second, scales)
    return upcast(first), upcast(second)


def write_moments(
    m: Tensor, v: Tensor, form: torch.dtype, noise: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The blocks of `first`, `second` and `scales`, where `second` has the dtype `form`."""
    if form == torch.uint8:
        return narrow.quantise_moments(m.float(), v.float(), noise)
    if form == torch.bfloat16:
        return narrow.to_bfloat16(m.float(), noise >> 8), narrow.to_bfloat16(v.float(), noise >> 16), None
    return m.to(form), v.to(form), None


def update(old: Stored, grad: Tensor, rows: Tensor, columns: Tensor, c: Coefficients, s: Settings) -> Stored:
    """One step of some blocks. `rows` and `columns` are the keys of their noise."""
    noise = rows ^ columns
    w = old.weight if old.remainder is None else narrow.join_weight(old.weight, old.remainder)
    m, v = read_moments(old.first, old.second, old.scales)
    w, m, v = definition(w, grad.to(w.dtype), m.to(w.dtype), v.to(w.dtype), c, s)
    w = torch.where(old.weight.isinf(), old.weight, w)  # its decay would be ∞ − ∞
    moments = write_moments(m, v, old.second.dtype, noise)
    if old.remainder is None:
        return Stored(w, None, *moments)
    weight, remainder = narrow.split_weight(w, old.weight.dtype, noise)
    return Stored(weight, remainder, *moments)


def coefficients(step: Tensor, s: Settings, dtype: torch.dtype) -> Coefficients:
    """The scalars for step number `step`. 1 − βᵗ cancels, so it is taken in float64 where there is one."""
    t = step.to(torch.float32 if step.is_mps else torch.float64)
    one = torch.ones_like(t)
    lr = one * s.lr
    factor = one if s.factor is None else s.factor
    scalars = factor, lr * s.weight_decay, lr / (1 - s.beta1**t), torch.rsqrt(1 - s.beta2**t)
    return Coefficients(*(x.to(dtype) for x in scalars))


def pieces(x: Tensor) -> Iterator[tuple[slice, slice]]:
    """Runs of blocks, with their elements. On a CPU a run's temporaries stay in the cache."""
    for blocks in spans(ceil_div(x.numel(), BLOCK), (2**18 if x.is_cpu else 2**23) // BLOCK):
        yield blocks, slice(blocks.start * BLOCK, blocks.stop * BLOCK)


def step(slots: Slots, settings: Settings, notes: Notes | None = None) -> None:
    """Update each weight and its state in place. The slots share their device and their dtypes."""
    for slot in slots.each():
        if has_values(slot.weight):
            _step_one(slot, settings)


def _step_one(slot: Slot, s: Settings) -> None:
    slot.step.add_(1 if s.skip is None else s.skip == 0)
    c = coefficients(slot.step, s, compute_dtype(slot.weight.dtype))
    rows, columns = narrow.noise_keys(ceil_div(slot.weight.numel(), BLOCK), slot.seed, slot.step)
    weight, grad = slot.weight.contiguous(), slot.grad.reshape(-1)
    vectors = [None if x is None else x.view(-1) for x in (weight, slot.remainder, slot.first, slot.second)]
    for blocks, elements in pieces(weight):
        places = [None if x is None else x[elements] for x in vectors]
        scales = None if slot.scales is None else slot.scales[blocks]
        old = Stored._make([*(None if x is None else as_blocks(x) for x in places), scales])
        new = update(old, as_blocks(grad[elements]), rows[blocks], columns, c, s)
        for place, value in zip([*places, scales], new, strict=True):
            if place is not None and value is not None:
                value = value.view(-1)[: place.numel()].view(place.shape)
                place.copy_(value if s.skip is None else torch.where(s.skip == 0, value, place))
    if weight is not slot.weight:
        slot.weight.copy_(weight)


def sum_of_squares(grads: Sequence[Tensor], factor: Tensor | None = None) -> Tensor:
    """Σ (factor·g)² over tensors that share their device and their dtype, in float32 or wider."""
    sums = [grads[0].new_zeros((), dtype=compute_dtype(grads[0].dtype))]
    for grad in filter(has_values, grads):
        flat = grad.reshape(-1)
        for _, elements in pieces(flat):
            g = upcast(flat[elements])
            sums.append((g if factor is None else g * factor).square().sum())
    return torch.stack(sums).sum()
