"""A decoder's forward and backward as two graphs, and the autograd node that replays them."""

import random
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradbook.hf.core.decline import Decline
from gradbook.hf.step import loan
from gradbook.hf.step.gather import gathering
from gradbook.ops.core.autocast import is_autocasting
from gradbook.ops.core.binding import graph_is_retained
from gradbook.runtime.graphs import Pool
from gradbook.runtime.spare import Offer

Function = Callable[..., Sequence[Tensor]]
Slot = tuple[dict[str, Any], str, nn.Parameter]  # a module's `_parameters`, a name in it, and that weight


class Shared:
    """What the graphs of one pool have in common.

    Attributes:
        holder: The step whose activations are in the pool now, if any are.
        offer: The part of the pool that those leave idle.
        steps: Those whose backward may still run.
        lends: Whether gradients may stay in the pool.
        loan: Those that may be there now.
        slots: Where each trained weight is registered.
    """

    def __init__(self, pool: Pool, modules: Sequence[nn.Module], calls: Counter[str], lends: bool) -> None:
        self.pool = pool
        self.calls = calls
        self.lends = lends
        self.holder: _Step | None = None
        self.offer: Offer | None = None
        self.steps: weakref.WeakSet[_Step] = weakref.WeakSet()
        self.loan: loan.Loan | None = None
        self.slots = [
            (module._parameters, name, x)
            for module in modules
            for name, x in module._parameters.items()
            if x is not None and x.requires_grad
        ]
        self._weights = [x for module in modules for x in module._parameters.values() if x is not None]
        self._tensors = self._weights + [x for m in modules for x in m._buffers.values() if x is not None]

    def recall(self) -> bool:
        """Take back any gradients that were lent. If this is False, no graph may ever run again."""
        return self.loan is None or self.loan.recall()

    def stamp(self) -> tuple[list[int], list[int]]:
        """A value that changes when a weight is written to, or when a weight or a buffer moves."""
        return [x._version for x in self._weights], list(map(Tensor.data_ptr, self._tensors))


class Captured:
    """One function of some tensors, for one set of their shapes. Making one captures it, and runs nothing.

    It owns no tensor. Its inputs, outputs and gradients lie in the pool, where other graphs write too, so
    each is copied in just before a replay or out just after it. Large gradients of weights are lent instead.
    """

    def __init__(self, shared: Shared, function: Function, inputs: Sequence[Tensor]) -> None:
        self.shared = shared
        self.outputs: list[Tensor] = []
        self.upstreams: list[Tensor] = []
        before = shared.calls.copy()
        generators = _host_generators()
        try:
            with _fresh_leaves(shared.slots) as weights:
                leaves, root = self._capture_forward(function, inputs)
                self.forward_calls = shared.calls - before
                self._kept = shared.pool.in_use()  # what backward reads
                with gathering(weights.values() if shared.pool.is_one_range else ()):
                    grads = self._capture_backward([*leaves, *weights.values()], root)
                self.backward_calls = shared.calls - before - self.forward_calls
        finally:
            shared.calls.clear()  # nothing has run
            shared.calls.update(before)
        if _host_generators() != generators:
            raise Decline("it draws random numbers on the host")
        self.inputs = list(map(shared.pool.borrow, leaves))
        self.input_grads = grads[: len(leaves)]
        weight_grads = grads[len(leaves) :]
        self.weights = [x for x, grad in zip(weights, weight_grads, strict=True) if grad is not None]
        self.weight_grads = [grad for grad in weight_grads if grad is not None]
        self._are_large = sum(x.nbytes for x in self.weight_grads) >= loan.LEAST_BYTES

    def find_spare(self) -> None:
        """Find the memory that is idle between forward and backward. It may grow with the pool."""
        self._spare = self.shared.pool.largest_gap(self._kept)

    def _capture_forward(self, function: Function, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The inputs' places, and a scalar whose backward goes on to the outputs."""
        pool = self.shared.pool
        leaves: list[Tensor] = []
        roots: list[Tensor] = []

        def work() -> None:
            leaves.extend(pool.place_for(x).requires_grad_(x.requires_grad) for x in inputs)
            outputs = [y.contiguous() for y in function(*leaves)]
            self.outputs = list(map(pool.borrow, outputs))
            roots.append(_Root.apply(self._place_upstreams, *outputs))

        # Autocast's cache would hand later eager calls a cast that only a replay makes.
        with torch.autocast(inputs[0].device.type, None, is_autocasting(inputs[0]), cache_enabled=False):
            self._forward = pool.capture(work)
        return leaves, roots[0]

    def _place_upstreams(self) -> list[Tensor]:
        upstreams = list(map(self.shared.pool.place_for, self.outputs))
        self.upstreams = list(map(self.shared.pool.borrow, upstreams))
        return upstreams

    def _capture_backward(self, leaves: list[Tensor], root: Tensor) -> list[Tensor | None]:
        if not root.requires_grad:
            raise Decline("nothing in it is trained")
        if not _leaves_of(root) <= set(leaves):
            raise Decline("it trains a tensor that is not among its parameters")
        grads: list[Tensor | None] = []

        def work() -> None:  # not by `autograd.grad`, which a reentrant checkpoint refuses
            root.backward(root.detach())
            grads.extend(x.grad if x.grad is None else x.grad.contiguous() for x in leaves)
            torch.rand((), device=root.device)  # or the graph, ending where it began, would read no seed

        with torch.autocast(root.device.type, enabled=False):
            self._backward = self.shared.pool.capture(work)
        return [x if x is None else self.shared.pool.borrow(x) for x in grads]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """The function's results, by a replay."""
        return _apply_replayed(self, *inputs, *self.weights)

    def forward(self, step: "_Step", inputs: Sequence[Tensor]) -> None:
        shared = self.shared
        if shared.loan is not None:  # nothing holds those gradients, but another stream may still read them
            shared.pool.synchronize()
            shared.loan = None
        for place, x in zip(self.inputs, inputs, strict=True):
            place.copy_(x)
        self._forward()
        shared.holder = step
        shared.offer = Offer(self._spare)
        shared.calls.update(self.forward_calls)

    def backward(self, upstreams: Sequence[Tensor], is_last: bool) -> list[Tensor | None]:
        """`is_last` says that no other backward can follow before a new forward."""
        shared = self.shared
        shared.holder = None  # backward reuses the activations' memory
        shared.offer = None
        for place, dy in zip(self.upstreams, upstreams, strict=True):
            place.copy_(dy)
        self._backward()
        shared.calls.update(self.backward_calls)
        input_grads = [x if x is None else x.clone() for x in self.input_grads]
        if not (is_last and shared.lends and self._are_large):
            return [*input_grads, *loan.copies(self.weight_grads)]
        shared.loan = loan.Loan(shared.pool, self.weights, self.weight_grads)
        return [*input_grads, *shared.loan.tensors()]


class _Step:
    """Stands for one replayed forward."""


class _Root(torch.autograd.Function):
    """Backward starts here. It holds no output, and the outputs' gradients only until they have been read."""

    @staticmethod
    def forward(ctx: Any, upstreams: Callable[[], list[Tensor]], *outputs: Tensor) -> Tensor:
        ctx.upstreams = upstreams
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.upstreams()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: Captured, *inputs: Tensor) -> tuple[Tensor, ...]:
        inputs = inputs[: len(captured.inputs)]  # the weights follow
        random_state = captured.shared.pool.generator.get_state()
        step = _Step()
        captured.forward(step, inputs)
        captured.shared.steps.add(step)
        random_state.replay = captured, step  # type: ignore[attr-defined]  # so backward frees them together
        ctx.save_for_backward(random_state, *inputs)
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
        captured, step = random_state.replay
        shared = captured.shared
        if shared.stamp() != ctx.stamp:
            raise RuntimeError(
                "gradbook.hf.patch: a weight changed between a replayed forward and its backward"
            )
        generator = shared.pool.generator
        now = generator.get_state()
        if shared.holder is not step:  # another forward has run since, or this is a second backward
            generator.set_state(random_state)
            captured.forward(step, inputs)
        generator.set_state(random_state)  # a checkpoint counts its dropout's offsets from forward's start
        grads = captured.backward(upstreams, is_last=len(shared.steps) == 1 and not graph_is_retained())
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
        for leaf in leaves.values():  # a layer's plan may still hold it
            leaf.grad = None


def _leaves_of(root: Tensor) -> set[Tensor]:
    """The leaves that a backward from `root` would reach."""
    seen: set[Node] = set()
    waiting: list[Node | None] = [root.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _host_generators() -> tuple[object, list[int]]:
    """The states of Python's random generator, and of PyTorch's for the CPU."""
    return random.getstate(), torch.get_rng_state().tolist()
