"""Records what one layer saves for backward, so that any of it can be dropped afterwards and recomputed.

This is a non-reentrant checkpoint that decides late. `torch.utils.checkpoint` must be told before a layer
runs, when its bytes can only be guessed; here they have been counted.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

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

HookTable = dict[int, Any]  # one of a module's private dicts of hooks
Hooks = list[tuple[HookTable, HookTable]]  # each table, and a copy of it from forward


def hooks_below(layer: nn.Module) -> Hooks:
    """The forward hooks in a layer. They may be gone by backward: PEFT passes some arguments that way."""
    modules = [layer]
    tables: list[HookTable] = []
    for module in modules:  # `modules()` builds every name, which takes several times as long
        modules += [child for child in module._modules.values() if child is not None]
        if module is not layer and (module._forward_pre_hooks or module._forward_hooks):
            tables += [module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs]
            tables += [module._forward_hooks, module._forward_hooks_with_kwargs]
    return [(table, table.copy()) for table in tables]


def _refill(table: HookTable, hooks: HookTable) -> None:
    table.clear()
    table.update(hooks)


class _Slot:
    """One saved tensor. The autograd graph owns the slot.

    Attributes:
        mlp: The index of the MLP call that saved it, or None if it was saved outside the MLP.
        held: The tensor, until it is dropped.
        recomputed: A dropped tensor, from its recomputation until backward takes it.
    """

    __slots__ = ("__weakref__", "dtype", "held", "mlp", "recomputed", "shape")

    def __init__(self, x: Tensor, held: Held, mlp: int | None) -> None:
        self.shape = x.shape
        self.dtype = x.dtype
        self.mlp = mlp
        self.held: Held | None = held
        self.recomputed: Tensor | None = None


class _Done(Exception):
    """Stops a recomputation at its last saved tensor, so that the last matmul is not repeated."""


class _Region:
    """A call that can be repeated with the same random numbers, autocast, backend and hooks.

    Args:
        function: Takes whether `x` required a gradient, then the tensors of `inputs`.
        x: The call's input in forward. It is not kept.
    """

    def __init__(
        self, function: Callable[..., object], inputs: Sequence[Held], x: Tensor, hooks: Hooks
    ) -> None:
        self.function = function
        self.inputs = inputs
        self.requires_grad = x.requires_grad
        self.hooks = hooks
        self.slots: list[weakref.ref[_Slot]] = []
        self.device_type = x.device.type
        self.random_states = (torch.get_rng_state(), get_device_states(x))
        self.autocast_dtype = torch.get_autocast_dtype(self.device_type)
        self.autocast_enabled = torch.is_autocast_enabled(self.device_type)
        self.backend = cast("backends.Backend", backends._choice.name)

    @contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        on_cpu, (devices, on_devices) = self.random_states
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices, device_type=self.device_type))
            torch.set_rng_state(on_cpu)
            set_device_states(devices, on_devices, device_type=self.device_type)
            stack.enter_context(torch.autocast(self.device_type, self.autocast_dtype, self.autocast_enabled))
            stack.enter_context(backends.backend(self.backend))
            stack.enter_context(torch.enable_grad())
            for table, hooks in self.hooks:
                stack.callback(_refill, table, table.copy())
                _refill(table, hooks)
            yield

    def repeat(self) -> None:
        """Run the call again, and fill the slots that are still in the graph."""
        waiting = self.slots[::-1]

        def pack(x: Tensor) -> None:
            reference = waiting.pop()
            slot = reference()
            if slot is not None:
                if slot.shape != x.shape or slot.dtype != x.dtype:
                    raise CheckpointError(_DIFFERS)
                slot.recomputed = x.detach()
            if not waiting:
                raise _Done

        inputs = [held.get().detach() for held in self.inputs]
        with self._as_in_forward(), saved_tensors_hooks(pack, lambda x: x), suppress(_Done):  # type: ignore[arg-type]
            self.function(self.requires_grad, *inputs)
            raise CheckpointError(_DIFFERS)


class Recording:
    """The tensors that one call of a layer saved. The graph owns it, and it refers to the slots weakly.

    Attributes:
        level: KEEP, MLP or LAYER: what has been dropped.
    """

    def __init__(self, layer: Callable[[Tensor], object], x: Tensor, held: Held, hooks: Hooks) -> None:
        def rerun(requires_grad: bool, x: Tensor) -> None:
            layer(x.requires_grad_(requires_grad))

        self.level = KEEP
        self._input = weakref.ref(x)
        self._outer_hooks = top_hooks()
        self._layer = _Region(rerun, [held], x, hooks)
        self._mlps: list[_Region] = []
        self._running_mlp: int | None = None  # an index into `_mlps`

    def hooks(self) -> saved_tensors_hooks:
        """The saved-tensor hooks to run the layer under."""
        return saved_tensors_hooks(self._pack, self._unpack)

    def run_mlp(self, mlp: Callable[[Tensor], Any], x: Tensor) -> Any:
        """`mlp(x)`, as a part of the layer that can be dropped alone."""
        hooks = top_hooks()
        is_recording = hooks is not None and hooks[0] == self._pack
        if not is_recording or self._running_mlp is not None:
            return mlp(x)
        tensors, recipe = rebuilt.source_of(x)
        dtype = x.dtype

        def rerun(requires_grad: bool, *held: Tensor) -> None:
            x = rebuilt.rebuild(held, recipe, dtype).requires_grad_(requires_grad)
            if recipe is not None:
                rebuilt.remember(x, rebuilt.Source(held, recipe))
            mlp(x)

        self._running_mlp = len(self._mlps)
        inputs = [self._hold(t) for t in tensors]
        self._mlps.append(_Region(rerun, inputs, x, self._layer.hooks))
        try:
            return mlp(x)
        finally:
            self._running_mlp = None

    def _hold(self, x: Tensor) -> Held:
        if x is self._input():
            return self._layer.inputs[0]
        base = x if x._base is None else x._base
        return Held(x, is_weight=isinstance(base, nn.Parameter))

    def _pack(self, x: Tensor) -> _Slot:
        slot = _Slot(x, self._hold(x), self._running_mlp)
        reference = weakref.ref(slot)
        self._layer.slots.append(reference)
        if self._running_mlp is not None:
            self._mlps[self._running_mlp].slots.append(reference)
        return slot

    def _unpack(self, slot: _Slot) -> Tensor:
        if slot.held is not None:
            return slot.held.get()
        if slot.recomputed is None:
            region = self._layer if self.level == LAYER or slot.mlp is None else self._mlps[slot.mlp]
            region.repeat()
        x = slot.recomputed
        slot.recomputed = None
        return x  # type: ignore[return-value]

    def _live_slots(self) -> list[_Slot]:
        return [slot for reference in self._layer.slots if (slot := reference()) is not None]

    def held_at(self, level: int) -> set[Held]:
        """The tensors that must stay in memory at that level."""
        slots = self._live_slots()
        if not slots:  # nothing in the layer needs a gradient
            return set()
        held: set[Held | None] = set(self._layer.inputs)
        if level < LAYER:
            held.update(slot.held for slot in slots if level == KEEP or slot.mlp is None)
            held.update(x for mlp in self._mlps for x in mlp.inputs)
        return {x for x in held if x is not None}

    def drop(self, level: int) -> None:
        """Free what that level recomputes."""
        self.level = level
        for slot in self._live_slots():
            if level == LAYER or (level == MLP and slot.mlp is not None):
                slot.held = None
        if level == LAYER:
            self._mlps.clear()

    def settle(self) -> None:
        """Fix the level for good, and hand what is left to the caller's saved-tensor hooks, if any."""
        if self.level == KEEP:
            self._mlps.clear()
        if self._outer_hooks is not None:
            for held in self.held_at(self.level):
                held.hand_to(*self._outer_hooks)
        if self.level < LAYER:
            self._layer.inputs = ()
