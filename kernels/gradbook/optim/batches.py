"""Sorts a group's weights into batches that one kernel can serve, and checks them against their state.

On small tensors this is most of a step's time. So whole lists go through `map`, which runs in C, and the
sorting and the checks are repeated only when `Forms` finds a change.
"""

from collections import defaultdict
from itertools import compress, count, repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.backends import implementation, use_triton
from gradbook.optim import forms, groups, shards, state
from gradbook.optim.groups import Group
from gradbook_reference import protocols
from gradbook_reference.adamw import Notes, Slot, Slots

_SHARDS = 2**20  # apart in their seeds: more than there are tensors


class Batch(NamedTuple):
    """Weights of one group, with one device, one dtype and one form of state."""

    group: Group
    slots: Slots
    mesh: Any = None
    cuts: tuple[int, ...] = ()  # the mesh's dimensions along which ranks hold different parts
    has_addresses: bool = True  # a subclass that wraps other tensors has none
    notes: Notes | None = None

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


class Sorter:
    """Sorts one group at each step, and remembers how."""

    def __init__(self) -> None:
        self.forms: forms.Forms | None = None
        self.kinds: list[tuple[list[bool], Notes]] = []  # for each batch: which slots it has

    def sort(
        self, group: Group, first_number: int, states: dict[Tensor, state.State]
    ) -> tuple[list[Batch], list[Tensor]]:
        """The batches of the weights that have a gradient, and the tensors that they will write to."""
        slots = _gather(group, first_number, states)
        if self.forms is not None and self.forms.match(slots):
            return self._batches(group, slots), list(slots.weights)
        if any(map(attrgetter("is_sparse"), slots.grads)):
            raise RuntimeError("AdamW does not support sparse gradients; use torch.optim.SparseAdam")
        self.forms, self.kinds = None, [(choice, {}) for choice in _by_kind(slots)]
        batches, written = [], list(slots.weights)
        for batch in self._batches(group, slots):
            if _are_plain(batch.slots):
                batches.append(batch)
            else:
                batches += (parts := _unwrapped(group, batch.slots))
                written += [weight for part in parts for weight in part.slots.weights]
        for batch in batches:
            forms.check(batch.slots)
        if _are_plain(slots):  # a subclass's form says nothing of the tensors that it wraps
            self.forms = forms.Forms(slots)
        return batches, written

    def _batches(self, group: Group, slots: Slots) -> list[Batch]:
        def chosen(choice: list[bool]) -> Slots:
            return slots if len(self.kinds) == 1 else Slots._make(list(compress(x, choice)) for x in slots)

        return [Batch(group, chosen(choice), notes=notes) for choice, notes in self.kinds]


def _gather(group: Group, first_number: int, states: dict[Tensor, state.State]) -> Slots:
    """The slots of all the weights that have a gradient. A weight's first gradient makes its state."""
    weights = group["params"]
    grads = list(map(attrgetter("grad"), weights))
    present = [grad is not None for grad in grads]
    weights, grads = list(compress(weights, present)), list(compress(grads, present))
    numbers = list(compress(count(first_number), present))
    own = [states[weight] or _fill(states[weight], weight, group) for weight in weights]
    firsts, seconds, steps = (list(map(itemgetter(name), own)) for name in ("first", "second", "step"))
    remainders, scales = (list(map(dict.get, own, repeat(name))) for name in ("remainder", "scales"))
    return Slots(weights, grads, remainders, firsts, seconds, scales, steps, numbers)


def _fill(its: state.State, weight: Tensor, group: Group) -> state.State:
    if is_capturing(weight.device):
        raise RuntimeError("AdamW: take a step before capturing one, or each replay would zero the state")
    groups.check_weights([weight])
    its.update(state.new(weight, group["moment_bits"]))
    return its


def _by_kind(slots: Slots) -> list[list[bool]]:
    """For each combination of dtypes and device, which slots have it."""
    dtypes = [map(attrgetter("dtype"), x) for x in (slots.weights, slots.grads, slots.seconds)]
    kinds = list(zip(*dtypes, map(attrgetter("device"), slots.weights), strict=True))
    return [[kind == chosen for kind in kinds] for chosen in dict.fromkeys(kinds)]


def _are_plain(slots: Slots) -> bool:
    return {*map(type, slots.weights), *map(type, slots.grads)} <= {nn.Parameter, Tensor}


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
