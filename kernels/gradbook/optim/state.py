"""The state of one weight: its form, a new one, and one that is loaded.

| key | holds |
|---|---|
| `step` | The steps taken, as an int32 on the weight's device. |
| `remainder` | For a 16-bit weight, its next 8 bits. |
| `first`, `second` | The moments, in the forms of `gradbook_reference.narrow`. |
| `scales`, `layout` | For 8-bit moments: each block's scales, and `shards.block_layout`. |

The names differ from PyTorch's, so that its AdamW refuses this state instead of reading codes as moments.
"""

from typing import Any

import torch
from torch import Tensor

from gradbook.optim import shards
from gradbook_reference import adamw, narrow
from gradbook_reference.narrow import BLOCK, SIXTEEN_BITS, as_blocks
from gradbook_reference.pieces import ceil_div

VERSION = 1

State = dict[str, Any]

_SHAPED = ("remainder", "first", "second")


def moment_dtypes(dtype: torch.dtype, moment_bits: int) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes of `first` and `second`, for a weight of that dtype."""
    if moment_bits == 8:
        return torch.int8, torch.uint8
    return (torch.bfloat16, torch.bfloat16) if dtype in SIXTEEN_BITS else (dtype, dtype)


def bytes_for(weight: Tensor, moment_bits: int) -> int:
    """The size of this rank's state for that weight."""
    size = shards.local(weight).numel()
    each = sum(dtype.itemsize for dtype in moment_dtypes(weight.dtype, moment_bits))
    each += weight.dtype in SIXTEEN_BITS
    scales = 12 * ceil_div(shards.largest_shard(weight), BLOCK) if moment_bits == 8 else 0
    return size * each + scales + 4


def new(weight: Tensor, moment_bits: int) -> State:
    """The state before the first step."""
    part = shards.local(weight)

    def zeros(dtype: torch.dtype) -> Tensor:
        return shards.like_weight(weight, torch.zeros(part.shape, dtype=dtype, device=part.device))

    first, second = moment_dtypes(weight.dtype, moment_bits)
    state: State = {"step": torch.zeros((), dtype=torch.int32, device=part.device)}
    state |= {"first": zeros(first), "second": zeros(second)}
    if weight.dtype in SIXTEEN_BITS:
        state["remainder"] = zeros(torch.int8)
    if moment_bits == 8:
        blocks = ceil_div(shards.largest_shard(weight), BLOCK)
        scales = torch.zeros((blocks, 3), dtype=torch.float32, device=part.device)
        state |= {"scales": shards.stacked(weight, scales), "layout": shards.block_layout(weight)}
    return state


def master_weight(weight: Tensor, state: State) -> Tensor:
    """A copy of the weight, with the bits that the state keeps."""
    part = shards.local(weight).detach()
    if "remainder" in state:
        joined = narrow.join_weight(part, shards.local(state["remainder"]))
        return shards.like_weight(weight, torch.where(part.isinf(), part, joined))
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)


def moments(weight: Tensor, state: State) -> tuple[Tensor, Tensor]:
    """Copies of m and v, in float32 or wider."""
    first, second = shards.local(state["first"]), shards.local(state["second"])
    scales = shards.local(state["scales"])[: ceil_div(first.numel(), BLOCK)] if "scales" in state else None
    blocks = adamw.read_moments(as_blocks(first.view(-1)), as_blocks(second.view(-1)), scales)
    m, v = (shards.like_weight(weight, x.view(-1)[: first.numel()].view(first.shape).clone()) for x in blocks)
    return m, v


def loaded(weight: Tensor, saved: State, moment_bits: int, seed: int) -> State:
    """A new state with the values of a saved one: ours in any form, or `torch.optim.AdamW`'s.

    Raises:
        ValueError: if it is another optimizer's or another weight's, or its blocks were cut for other ranks.
    """
    if saved.keys() == {"step", "exp_avg", "exp_avg_sq"}:
        saved = {"step": saved["step"], "first": saved["exp_avg"], "second": saved["exp_avg_sq"]}
    _check(weight, saved)
    state = new(weight, moment_bits)
    state["step"].copy_(torch.as_tensor(saved["step"]))
    if "remainder" in state and "remainder" in saved:
        shards.local(state["remainder"]).copy_(shards.placed_like(weight, saved["remainder"]))
    first, second = (shards.placed_like(weight, saved[name]) for name in ("first", "second"))
    scales = None
    if "scales" in saved:
        scales = shards.placed_like(shards.stacked(weight, torch.empty(1, 3)), saved["scales"])
        if scales.shape != (ceil_div(shards.largest_shard(weight), BLOCK), 3):
            raise ValueError(
                f"its scales have the shape {tuple(scales.shape)}, which does not fit the weight"
            )
    if (first.dtype, second.dtype) == (state["first"].dtype, state["second"].dtype):
        shards.local(state["first"]).copy_(first)
        shards.local(state["second"]).copy_(second)
        if scales is not None:
            shards.local(state["scales"]).copy_(scales)
    else:
        _convert(first.reshape(-1), second.reshape(-1), scales, state, seed)
    return state


def _check(weight: Tensor, saved: State) -> None:
    required = {"step", "first", "second"}
    if "second" in saved and saved["second"].dtype == torch.uint8:
        required |= {"scales", "layout"}
    if saved.keys() - {"remainder"} != required:
        raise ValueError(f"it has {sorted(saved)}, so it is neither gradbook's nor torch.optim.AdamW's")
    for name in saved.keys() & _SHAPED:
        if saved[name].shape != weight.shape:
            raise ValueError(f"it is for the shape {tuple(saved[name].shape)}, not {tuple(weight.shape)}")
    if "layout" in saved and saved["layout"] != shards.block_layout(weight):
        raise ValueError(
            "its 8-bit moments are in blocks that were cut for another number of ranks. Resume on as many "
            "ranks as saved it; loaded there with moment_bits=16 and saved again, it suits any number"
        )


def _convert(first: Tensor, second: Tensor, scales: Tensor | None, state: State, seed: int) -> None:
    """Write moments of another form into `state`, a piece at a time."""
    new_first, new_second = (shards.local(state[name]).view(-1) for name in ("first", "second"))
    device = new_first.device
    rows, columns = narrow.noise_keys(ceil_div(len(first), BLOCK), ~seed, state["step"])
    for blocks, elements in adamw.pieces(new_first):
        old = [as_blocks(x[elements].to(device)) for x in (first, second)]
        m, v = adamw.read_moments(old[0], old[1], None if scales is None else scales[blocks].to(device))
        *values, new_scales = adamw.write_moments(m, v, new_second.dtype, rows[blocks] ^ columns)
        for place, value in zip((new_first[elements], new_second[elements]), values, strict=True):
            place.copy_(value.view(-1)[: len(place)])
        if new_scales is not None:
            shards.local(state["scales"])[blocks] = new_scales
