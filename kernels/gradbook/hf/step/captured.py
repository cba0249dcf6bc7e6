"""A decoder's forward and backward as two graphs, and the autograd node that replays them."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradbook.hf.core.decline import Decline
from gradbook.ops.core.autocast import is_autocasting
from gradbook.runtime.graphs import Pool

Function = Callable[..., Sequence[Tensor]]
Slot = tuple[dict[str, Any], str, nn.Parameter]  # a module's `_parameters`, a name in it, and that weight


class Shared:
    """What the graphs of one pool have in common.

    Attributes:
        holder: The step whose activations are in the pool now, if any are.
        slots: Where each trained weight is registered.
    """

    def __init__(self, pool: Pool, modules: Sequence[nn.Module], calls: Counter[str]) -> None:
        self.pool = pool
        self.calls = calls
        self.holder: object = None
        self.slots = [
            (module._parameters, name, x)
            for module in modules
            for name, x in module._parameters.items()
            if x is not None and x.requires_grad
        ]
        self._weights = [x for module in modules for x in module._parameters.values() if x is not None]
        self._tensors = self._weights + [x for m in modules for x in m._buffers.values() if x is not None]

    def stamp(self) -> tuple[list[int], list[int]]:
        """A value that changes when a weight is written to, or when a weight or a buffer moves."""
        return [x._version for x in self._weights], list(map(Tensor.data_ptr, self._tensors))


class Captured:
    """One function of some tensors, for one set of their shapes. Making one captures it, and runs nothing.

    It owns no tensor. Its inputs, outputs and gradients lie in the pool, where other graphs write too, so
    each is copied in just before a replay or out just after it.
    """

    def __init__(self, shared: Shared, function: Function, inputs: Sequence[Tensor]) -> None:
        self.shared = shared
        before = shared.calls.copy()
        generators = _host_generators()
        try:
            with _fresh_leaves(shared.slots) as weights:
                leaves, outputs, upstreams = self._capture_forward(function, inputs)
                self.forward_calls = shared.calls - before
                grads = self._capture_backward([*leaves, *weights.values()], outputs, upstreams)
                self.backward_calls = shared.calls - before - self.forward_calls
        finally:
            shared.calls.clear()  # nothing has run
            shared.calls.update(before)
        if _host_generators() != generators:
            raise Decline("it draws random numbers on the host")
        borrow = shared.pool.borrow
        self.inputs = list(map(borrow, leaves))
        self.outputs = list(map(borrow, outputs))
        self.upstreams = list(map(borrow, upstreams))
        input_grads = grads[: len(leaves)]
        weight_grads = grads[len(leaves) :]
        self.weights = [x for x, grad in zip(weights, weight_grads, strict=True) if grad is not None]
        node_grads = input_grads + [grad for grad in weight_grads if grad is not None]
        self.grads: dict[torch.dtype, dict[int, Tensor]] = {}  # by their places among the node's inputs
        for i, grad in enumerate(node_grads):
            if grad is not None:
                self.grads.setdefault(grad.dtype, {})[i] = borrow(grad)

    def _capture_forward(
        self, function: Function, inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        leaves: list[Tensor] = []
        outputs: list[Tensor] = []
        upstreams: list[Tensor] = []
        place_for = self.shared.pool.place_for

        def work() -> None:
            leaves.extend(place_for(x).requires_grad_(x.requires_grad) for x in inputs)
            outputs.extend(y.contiguous() for y in function(*leaves))
            upstreams.extend(map(place_for, outputs))

        # Autocast's cache would hand later eager calls a cast that only a replay makes.
        with torch.autocast(inputs[0].device.type, None, is_autocasting(inputs[0]), cache_enabled=False):
            self._forward = self.shared.pool.capture(work)
        return leaves, outputs, upstreams

    def _capture_backward(
        self, leaves: list[Tensor], outputs: list[Tensor], upstreams: list[Tensor]
    ) -> list[Tensor | None]:
        roots = {y: dy for y, dy in zip(outputs, upstreams, strict=True) if y.requires_grad}
        if not roots:
            raise Decline("nothing in it is trained")
        if not _leaves_of(roots) <= set(leaves):
            raise Decline("it trains a tensor that is not among its parameters")
        device = outputs[0].device
        grads: list[Tensor | None] = []

        def work() -> None:  # not by `autograd.grad`, which a reentrant checkpoint refuses
            torch.autograd.backward(list(roots), list(roots.values()))
            grads.extend(x.grad if x.grad is None else x.grad.contiguous() for x in leaves)
            torch.rand((), device=device)  # or the graph, ending where it began, would read no seed

        with torch.autocast(device.type, enabled=False):
            self._backward = self.shared.pool.capture(work)
        return grads

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """The function's results, by a replay."""
        return _apply_replayed(self, *inputs, *self.weights)

    def forward(self, step: object, inputs: Sequence[Tensor]) -> None:
        for place, x in zip(self.inputs, inputs, strict=True):
            place.copy_(x)
        self._forward()
        self.shared.holder = step
        self.shared.calls.update(self.forward_calls)

    def backward(self, upstreams: Sequence[Tensor]) -> list[Tensor | None]:
        for place, dy in zip(self.upstreams, upstreams, strict=True):
            place.copy_(dy)
        self._backward()
        self.shared.holder = None  # backward reuses the activations' memory
        self.shared.calls.update(self.backward_calls)
        copies: dict[int, Tensor] = {}  # autograd may keep what it is given, as `.grad`
        for alike in self.grads.values():
            copies.update(zip(alike, torch._foreach_mul(list(alike.values()), 1), strict=True))
        return list(map(copies.get, range(len(self.inputs) + len(self.weights))))


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: Captured, *inputs: Tensor) -> tuple[Tensor, ...]:
        inputs = inputs[: len(captured.inputs)]  # the weights follow
        random_state = captured.shared.pool.generator.get_state()
        step = object()
        captured.forward(step, inputs)
        random_state.captured = captured  # type: ignore[attr-defined]  # so backward frees both together
        ctx.save_for_backward(random_state, *inputs)
        ctx.step = step
        ctx.stamp = captured.shared.stamp()
        return tuple(y.clone() for y in captured.outputs)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "gradbook.hf.patch: a replayed step has no second derivative (create_graph=True); patch the "
                "model with replay=False"
            )
        random_state, *inputs = ctx.saved_tensors
        captured = random_state.captured
        shared = captured.shared
        if shared.stamp() != ctx.stamp:
            raise RuntimeError(
                "gradbook.hf.patch: a weight changed between a replayed forward and its backward"
            )
        generator = shared.pool.generator
        now = generator.get_state()
        if shared.holder is not ctx.step:  # another forward has run since, or this is a second backward
            generator.set_state(random_state)
            captured.forward(ctx.step, inputs)
        generator.set_state(random_state)  # a checkpoint counts its dropout's offsets from forward's start
        grads = captured.backward(upstreams)
        generator.set_state(now)
        return None, *grads


# `Function.apply` without its loop over every weight. That serves torch.func, where nothing is replayed.
_apply_replayed = super(torch.autograd.Function, _Replayed).apply  # type: ignore[misc]


@contextmanager
def _fresh_leaves(slots: Sequence[Slot]) -> Iterator[dict[Tensor, Tensor]]:
    """New leaves on the weights' memory. The weights' own hooks and gradients stay out of the capture."""
    leaves: dict[Tensor, Tensor] = {x: nn.Parameter(x.detach()) for *_, x in slots}
    try:
        for parameters, name, x in slots:
            parameters[name] = leaves[x]
        yield leaves
    finally:
        for parameters, name, x in slots:
            parameters[name] = x


def _leaves_of(outputs: Iterable[Tensor]) -> set[Tensor]:
    """The leaves that a backward from `outputs` would reach."""
    seen: set[Node] = set()
    waiting: list[Node | None] = [y.grad_fn for y in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _host_generators() -> tuple[object, list[int]]:
    """The states of Python's random generator, and of PyTorch's for the CPU."""
    return random.getstate(), torch.get_rng_state().tolist()
