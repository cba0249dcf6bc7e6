"""Sorts a group's weights into batches that one kernel can serve, and checks them against their state.

On small tensors this is most of a step's time. So whole lists go through `map`, which runs in C.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.backends import implementation, use_triton
from gradbook.optim import groups, shards, state
from gradbook.optim.groups import Group
from gradbook_reference import protocols
from gradbook_reference.adamw import Slot, Slots
from gradbook_reference.narrow import SIXTEEN_BITS

_SHARDS = 2**20  # apart in their seeds: more than there are tensors


class Batch(NamedTuple):
    """Weights of one group, with one device, one dtype and one form of state."""

    group: Group
    slots: Slots
    mesh: Any = None
    cuts: tuple[int, ...] = ()  # the mesh's dimensions along which ranks hold different parts
    has_addresses: bool = True  # a subclass that wraps other tensors has none

    @property
    def device(self) -> torch.device:
        return self.slots.weights[0].device

    @property
    def code(self) -> protocols.AdamW:
        return implementation(self.has_addresses and use_triton(self.slots.weights[0])).adamw


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def seed_of(number: int, weight: Tensor) -> int:
    """For the optimizer's weight with that number. No two tensors or shards share a seed, and replicas do."""
    return number + _SHARDS * shards.shard_number(weight)


def sort(
    group: Group, first_number: int, states: dict[Tensor, state.State]
) -> tuple[list[Batch], list[Tensor]]:
    """The batches of the weights that have a gradient, and the tensors that they will write to."""
    batches = []
    written: list[Tensor] = []
    for slots in _by_kind(_gather(group, first_number, states)):
        _check(slots)
        written += slots.weights
        if {*map(type, slots.weights), *map(type, slots.grads)} <= {nn.Parameter, Tensor}:
            batches.append(Batch(group, slots))
        else:
            for batch in _unwrapped(group, slots):
                batches.append(batch)
                written += batch.slots.weights
    return batches, written


def _gather(group: Group, first_number: int, states: dict[Tensor, state.State]) -> Slots:
    """The slots of all the weights that have a gradient. A weight's first gradient makes its state."""
    weights = group["params"]
    grads = list(map(attrgetter("grad"), weights))
    present = [grad is not None for grad in grads]
    weights, grads = list(compress(weights, present)), list(compress(grads, present))
    numbers = list(compress(count(first_number), present))
    own = [states[weight] or _fill(states[weight], weight, group) for weight in weights]
    firsts, seconds, steps = (list(map(itemgetter(name), own)) for name in ("first", "second", "step"))
    remainders, scales = ([its.get(name) for its in own] for name in ("remainder", "scales"))
    return Slots(weights, grads, remainders, firsts, seconds, scales, steps, numbers)


def _fill(its: state.State, weight: Tensor, group: Group) -> state.State:
    if is_capturing(weight.device):
        raise RuntimeError("AdamW: take a step before capturing one, or each replay would zero the state")
    groups.check_weights([weight])
    its.update(state.new(weight, group["moment_bits"]))
    return its


def _by_kind(slots: Slots) -> list[Slots]:
    traits = [list(map(attrgetter("dtype"), x)) for x in (slots.weights, slots.grads, slots.seconds)]
    traits.append(list(map(Tensor.get_device, slots.weights)))
    if all(len(set(trait)) == 1 for trait in traits):
        return [slots]
    kinds = list(zip(*traits, strict=True))
    choices = [[kind == chosen for kind in kinds] for chosen in dict.fromkeys(kinds)]
    return [Slots._make(list(compress(field, choice)) for field in slots) for choice in choices]


def _check(slots: Slots) -> None:
    """The kernels trust the addresses that they are given, so each tensor must still be what it was."""
    weights, grads, seconds, dtype = slots.weights, slots.grads, slots.seconds, slots.weights[0].dtype
    if any(map(attrgetter("is_sparse"), grads)):
        raise RuntimeError("AdamW does not support sparse gradients; use torch.optim.SparseAdam")
    sizes = [list(map(Tensor.numel, tensors)) for tensors in (weights, grads, seconds)]
    fits = (
        sizes[0] == sizes[1] == sizes[2]
        and set(map(Tensor.get_device, seconds)) == {weights[0].get_device()}
        and seconds[0].dtype in [state.moment_dtypes(dtype, bits)[1] for bits in (16, 8)]
        and {x is None for x in slots.remainders} == {dtype not in SIXTEEN_BITS}
    )
    if not fits:
        raise RuntimeError(
            "AdamW: a parameter's size, dtype or device has changed since its state was made. After a move "
            "or a cast, optimizer.load_state_dict(optimizer.state_dict()) makes the state follow"
        )
    bits = 8 if seconds[0].dtype == torch.uint8 else 16
    forms: list[tuple[Sequence[Any], torch.dtype]] = [
        (slots.firsts, state.moment_dtypes(dtype, bits)[0]),
        (slots.remainders, torch.int8),
        (slots.scales, torch.float32),
        (slots.steps, torch.int32),
    ]
    for tensors, form in forms:
        if tensors[0] is None:
            continue
        if set(map(attrgetter("dtype"), tensors)) != {form} or tensors[0].device != weights[0].device:
            raise RuntimeError("AdamW: part of the state has been cast or moved; it must keep its own form")


def _unwrapped(group: Group, slots: Slots) -> list[Batch]:
    """For subclasses of Tensor: batches of the tensors that hold this rank's values."""
    by_kind = defaultdict(list)
    for slot in slots.each():
        weight: Any = slot.weight
        mesh, cuts = None, shards.cutting_dimensions(weight)
        if shards.is_sharded(weight):
            mesh, grad = weight.device_mesh, shards.placed_like(weight, slot.grad)
            fields: Any = map(shards.local, slot._replace(grad=grad, seed=seed_of(slot.seed, weight)))
            slot = Slot(*fields)
        has_addresses = all(type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ for x in slot[:2])
        by_kind[mesh, cuts, has_addresses].append(slot)
    return [Batch(group, Slots.of(members), *kind) for kind, members in by_kind.items()]
