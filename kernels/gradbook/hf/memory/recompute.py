"""Records what one layer saves for backward, so that any of it can be dropped afterwards and recomputed.

This is a non-reentrant checkpoint that decides late. `torch.utils.checkpoint` must be told before a layer
runs, when its bytes can only be guessed; here they have been counted.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError, get_device_states, set_device_states

from gradbook import backends
from gradbook.hf.memory.held import Held
from gradbook.ops.core import rebuilt
from gradbook.ops.core.binding import top_hooks
from gradbook_reference.budget import KEEP, LAYER, MLP

_DIFFERS = "gradbook.hf.patch: a layer saved other tensors when it was recomputed than in its forward pass"

Hooks = list[tuple[dict[int, Any], dict[int, Any]]]  # modules' tables of hooks, each with a copy


def hooks_below(layer: nn.Module) -> Hooks:
    """The forward hooks in a layer. They may be gone by backward: PEFT passes some arguments that way."""
    modules: list[Any] = [layer]
    tables = []
    for m in modules:  # `modules()` builds every name, which takes several times as long
        modules += [child for child in m._modules.values() if child is not None]
        if m is not layer and (m._forward_pre_hooks or m._forward_hooks):
            tables += [m._forward_pre_hooks, m._forward_pre_hooks_with_kwargs]
            tables += [m._forward_hooks, m._forward_hooks_with_kwargs]
    return [(table, table.copy()) for table in tables]


def _refill(table: dict[int, Any], hooks: dict[int, Any]) -> None:
    table.clear()
    table.update(hooks)


class _Slot:
    """One saved tensor, which the graph owns. It is `held`, or else `again` once it has been recomputed."""

    __slots__ = ("__weakref__", "again", "form", "held", "mlp")

    def __init__(self, x: Tensor, held: Held, mlp: int | None) -> None:
        self.form, self.mlp = (x.shape, x.dtype), mlp
        self.held: Held | None = held
        self.again: Tensor | None = None


class _Done(Exception):
    """Stops a recomputation at its last saved tensor, so that the last matmul is not repeated."""


class _Region:
    """A call that can be repeated with the same random numbers, autocast, backend and hooks."""

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Held | None], like: Tensor, hooks: Hooks
    ) -> None:
        self.hooks = hooks
        self.function, self.inputs, self.requires_grad = function, inputs, like.requires_grad
        self.slots: list[weakref.ref[_Slot]] = []
        self.device = kind = like.device.type
        self.random = torch.get_rng_state(), get_device_states(like)
        self.autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.backend: Any = backends._choice.name

    @contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        on_cpu, (devices, states) = self.random
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices, device_type=self.device))
            torch.set_rng_state(on_cpu)
            set_device_states(devices, states, device_type=self.device)
            stack.enter_context(torch.autocast(self.device, *self.autocast))
            stack.enter_context(backends.backend(self.backend))
            stack.enter_context(torch.enable_grad())
            for table, hooks in self.hooks:
                stack.callback(_refill, table, table.copy())
                _refill(table, hooks)
            yield

    def repeat(self) -> None:
        """Fill the slots that are still in the graph."""
        waiting = self.slots[::-1]

        def pack(x: Tensor) -> None:
            if (slot := waiting.pop()()) is not None:
                if slot.form != (x.shape, x.dtype):
                    raise CheckpointError(_DIFFERS)
                slot.again = x.detach()
            if not waiting:
                raise _Done

        inputs = [held and held.get().detach() for held in self.inputs]
        with self._as_in_forward(), saved_tensors_hooks(pack, lambda x: x), suppress(_Done):  # type: ignore[arg-type]
            self.function(self.requires_grad, *inputs)
            raise CheckpointError(_DIFFERS)


class Recording:
    """One call of a layer. The graph owns it, and it refers to the graph's slots weakly.

    Attributes:
        level: KEEP, MLP or LAYER: what has been dropped.
    """

    def __init__(self, layer: Callable[[Tensor], Any], x: Tensor, held: Held, hooks: Hooks) -> None:
        self.level, self._x, self._outer_hooks = KEEP, weakref.ref(x), top_hooks()
        self._layer = _Region(lambda grad, x: layer(x.requires_grad_(grad)), [held], x, hooks)
        self._mlps: list[_Region] = []
        self._inside: int | None = None

    def hooks(self) -> saved_tensors_hooks:
        """Run the layer under these."""
        return saved_tensors_hooks(self._pack, self._unpack)

    def run_mlp(self, mlp: Callable[[Tensor], Any], x: Tensor) -> Any:
        """`mlp(x)`, as a part of the layer that can be dropped alone."""
        if (top_hooks() or [None])[0] != self._pack or self._inside is not None:
            return mlp(x)
        tensors, recipe = rebuilt.source_of(x)
        dtype = x.dtype

        def again(grad: bool, *held: Tensor) -> None:
            x = rebuilt.rebuild(held, recipe, dtype).requires_grad_(grad)
            if recipe is not None:
                rebuilt.remember(x, rebuilt.Source(held, recipe))
            mlp(x)

        self._inside = len(self._mlps)
        inputs = [self._hold(t) for t in tensors]
        self._mlps.append(_Region(again, inputs, x, self._layer.hooks))
        try:
            return mlp(x)
        finally:
            self._inside = None

    def _hold(self, x: Tensor) -> Held:
        if x is self._x():
            return self._layer.inputs[0]  # type: ignore[return-value]
        return Held(x, is_weight=isinstance(x if x._base is None else x._base, nn.Parameter))

    def _pack(self, x: Tensor) -> _Slot:
        slot = _Slot(x, self._hold(x), self._inside)
        self._layer.slots.append(reference := weakref.ref(slot))
        if self._inside is not None:
            self._mlps[self._inside].slots.append(reference)
        return slot

    def _unpack(self, slot: _Slot) -> Tensor:
        if slot.held is not None:
            return slot.held.get()
        if slot.again is None:
            (self._layer if self.level == LAYER else self._mlps[slot.mlp]).repeat()  # type: ignore[index]
        x, slot.again = slot.again, None
        return x  # type: ignore[return-value]

    def _slots(self) -> list[_Slot]:
        return [slot for reference in self._layer.slots if (slot := reference()) is not None]

    def held_at(self, level: int) -> set[Held]:
        """What has to be held at that level."""
        if not (slots := self._slots()):  # nothing in the layer needs a gradient
            return set()
        held = set(self._layer.inputs)
        if level < LAYER:
            held.update(slot.held for slot in slots if level == KEEP or slot.mlp is None)
            held.update(x for mlp in self._mlps for x in mlp.inputs)
        return {x for x in held if x is not None}

    def drop(self, level: int) -> None:
        """Free what that level recomputes."""
        self.level = level
        for slot in self._slots():
            if level == LAYER or (level == MLP and slot.mlp is not None):
                slot.held = None
        if level == LAYER:
            self._mlps.clear()

    def settle(self) -> None:
        """Nothing more will be dropped. What is left goes to the caller's saved-tensor hooks, if any."""
        if self.level == KEEP:
            self._mlps.clear()
        if self._outer_hooks is not None:
            for held in self.held_at(self.level):
                held.hand_to(*self._outer_hooks)
        if self.level < LAYER:
            self._layer.inputs = ()
