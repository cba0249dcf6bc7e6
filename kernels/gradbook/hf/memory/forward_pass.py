"""Holds one forward pass to the budget: counts what each layer saves, and drops what the planner says."""

import math
import weakref

import torch
from torch import Tensor, UntypedStorage, nn

from gradbook.hf.memory import collectives, free_memory
from gradbook.hf.memory.budget import Budget, MemoryPlan
from gradbook.hf.memory.held import Held, Offloaded
from gradbook.hf.memory.recompute import Recording
from gradbook.ops.core import rebuilt
from gradbook.ops.core.autocast import product_dtype
from gradbook_reference.budget import KEEP, LAYER, LEVELS, MLP, Cost, backward_bytes, ends_bytes, plan

_LEVEL_NAMES = {KEEP: "nothing", MLP: "mlp", LAYER: "layer"}
_UNCOUNTED_BYTES = 3 * 4  # for each hidden value, in a module outside the layers: three float32 copies


def _price(cost: Cost) -> float:
    """The work of recomputing the whole layer, per byte freed."""
    return cost.work[LAYER] / max(cost.kept[KEEP] - cost.kept[LAYER], 1)


class ForwardPass:
    """One forward pass through the decoder. It keeps no tensor alive, so a failed step leaks nothing.

    It drops tensors only while the layers so far exceed the budget. It plans for the whole decoder, and
    assumes that the remaining layers cost what the latest did.

    Attributes:
        index: The layer that is running, or ran last.
        reused_plan: The plan of an earlier batch of this kind, if "auto" has room for twice what that kept.
            The layers then run unrecorded, which saves about a tenth of the host's time. With other ranks it
            is always None, since a layer may start to communicate at any step.
    """

    def __init__(self, budget: Budget, x: Tensor, arguments: list[Tensor]) -> None:
        """`x` is the first layer's input, and `arguments` are all the tensors that the layer is given."""
        self.budget = budget
        self.index = -1
        self._batch_shape = tuple(x.shape[:-1])
        budget.on_gpu = x.is_cuda

        trained = free_memory.trained_weights(budget.model() or nn.Module()) if budget.limit == "auto" else []
        self._room, self._workspace = budget.room(x, trained)
        self._fixed_bytes = ends_bytes(x.shape[:-1].numel(), x.nbytes)  # what no level frees
        self._fixed_bytes += budget.uncounted * _UNCOUNTED_BYTES * x.numel()
        self._shared: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._offloaded_bytes = 0
        self._last_offloaded: weakref.ref[Offloaded] | None = None
        self._latest_cost: Cost | None = None

        # One entry for each layer that has run.
        self._recordings: list[weakref.ref[Recording]] = []
        self._costs: list[Cost] = []  # from its current level on
        self._prices: list[float] = []
        self._levels: list[int] = []

        trained_key = hash(tuple(map(id, trained)))  # unfreezing a lower layer adds to what is kept
        self._batch_key = (trained_key, x.dtype, product_dtype(x), x.shape, *(y.shape for y in arguments))
        self.reused_plan: MemoryPlan | None = None
        if not collectives.has_other_ranks() and self._batch_key in budget.kept_everything:
            earlier_plan, workspace = budget.kept_everything[self._batch_key]
            if 2 * earlier_plan.kept <= self._room - workspace:
                self.reused_plan = earlier_plan
                self._workspace = workspace

    def includes(self, budget: Budget, index: int) -> bool:
        """Whether a call of that layer belongs to this pass. Some models loop over their layers again."""
        if budget is not self.budget:
            return False
        return index > self.index or any(reference() is not None for reference in self._recordings)

    def _spare_bytes(self, workspace: int = 0) -> float:
        """The budget for the layers' own tensors, if one layer's backward takes `workspace` more bytes."""
        return self._room - self._workspace_with(workspace) - self._fixed_bytes

    def _workspace_with(self, workspace: int) -> int:
        """Only "auto" reserves a workspace. The head and the layers use it in turn, so the largest counts."""
        return max(self._workspace, workspace) if self.budget.limit == "auto" else 0

    def _plan(self, expected: Cost, remaining: int, spare: float) -> dict[int, int]:
        """Each layer's level by its index, in the order of dropping. `remaining` layers have yet to run.

        `plan` drops the earliest layers first, which is best if all are alike. A hybrid model may do better
        to start with the layers that are cheapest to recompute, so both orders are tried.
        """
        costs = self._costs + [expected] * remaining
        prices = self._prices + [_price(expected)] * remaining
        earliest = list(range(len(costs)))
        cheapest = sorted(earliest, key=prices.__getitem__)
        orders = [earliest] if cheapest == earliest else [earliest, cheapest]
        plans = [dict(zip(order, plan([costs[i] for i in order], spare), strict=True)) for order in orders]
        return min(plans, key=lambda levels: sum(costs[i].work[level] for i, level in levels.items()))

    def drops_next_mlp(self, x: Tensor, mlp_bytes: int) -> bool:
        """Whether the layer that is about to run will have to recompute its MLP."""
        expected = self._latest_cost
        if expected is None:
            expected = Cost(kept=(x.nbytes + mlp_bytes, x.nbytes, x.nbytes), work=(0, 1, 1))
        workspace = backward_bytes(expected.kept[KEEP], 0)  # a kept MLP has no tiles in backward either
        levels = self._plan(expected, self.budget.layers - self.index, self._spare_bytes(workspace))
        return levels[len(self._costs)] >= MLP

    def hold(self, x: Tensor) -> Held:
        """Keep a layer's input for backward, in host memory if `offload` asks for that and it helps."""
        if not (self.budget.offload and x.is_cuda and type(x) is Tensor):
            return Held(x)
        # Backward needs the last layer's input at once, and autograd keeps a leaf on the device anyway.
        if self.index == self.budget.layers - 1 or x.is_leaf:
            return Held(x)
        earlier = None if self._last_offloaded is None else self._last_offloaded()
        held = Offloaded(x, earlier)
        self._last_offloaded = weakref.ref(held)
        self._offloaded_bytes += x.nbytes
        return held

    def share(self, tensors: list[Tensor]) -> None:
        """Count a layer's other arguments, such as the mask and the rotary tables, once for all layers.

        A norm's output keeps the norm's input alive, so that counts too.
        """
        bases = [x if x._base is None else x._base for x in tensors]
        sources = [source for x in bases for source in rebuilt.source_of(x).tensors]
        for storage in {x.untyped_storage() for x in tensors + sources if x.layout == torch.strided}:
            if storage not in self._shared:
                self._shared.add(storage)
                self._fixed_bytes += storage.nbytes()

    def count(self, recording: Recording) -> list[int]:
        """The bytes that the layer keeps at each level."""
        by_level = [{held.storage() for held in recording.held_at(level)} for level in LEVELS]
        sizes: dict[UntypedStorage | None, int] = {
            storage: storage.nbytes()
            for storage in by_level[KEEP]
            if storage is not None and storage not in self._shared
        }
        return [sum(sizes.get(storage, 0) for storage in storages) for storages in by_level]

    def add(self, recording: Recording, cost: Cost, level: int, workspace: int) -> None:
        """Add a layer that has just run, then drop tensors until the pass is within its budget.

        Args:
            level: What the layer recomputes, whatever the budget.
            workspace: The extra bytes that its backward takes.
        """
        self._recordings.append(weakref.ref(recording))
        self._costs.append(cost)
        self._prices.append(_price(cost))
        self._levels.append(KEEP)
        if cost.kept[KEEP]:  # a frozen layer says nothing about the trained ones above it
            self._latest_cost = cost
        self._drop(-1, level)
        self._workspace = self._workspace_with(workspace)

        spare = self._spare_bytes()
        excess = self._kept_bytes(KEEP) - spare
        if excess > 0:
            levels = self._plan(cost, self.budget.layers - self.index - 1, spare)
            for i, wanted in levels.items():
                if excess > 0 and i < len(self._costs) and self._costs[i].kept[KEEP]:
                    excess -= self._drop(i, wanted)

    def _kept_bytes(self, level: int) -> int:
        return sum(cost.kept[level] for cost in self._costs)

    def _drop(self, i: int, level: int) -> int:
        """Make layer `i` recompute at `level`. Returns the bytes freed."""
        if level <= self._levels[i]:
            return 0
        recording = self._recordings[i]()
        if recording is not None:
            recording.drop(level)
        before = self._costs[i]
        self._costs[i] = before.from_level(level)
        self._levels[i] = level
        return before.kept[KEEP] - before.kept[level]

    def finish(self) -> None:
        """Check the budget and publish the plan. The least budget is known only after the last layer."""
        budget = self.budget
        least = self._fixed_bytes + self._kept_bytes(LAYER)
        limit = self._room - self._workspace
        if least > limit and budget.limit != "auto":
            raise ValueError(
                f"gradbook.hf.patch: activation_bytes is too small for a batch of shape {self._batch_shape}: "
                f"with every layer recomputed, it must be at least {least}"
            )
        for reference in self._recordings:
            recording = reference()
            if recording is not None:
                recording.settle()

        bound = None if limit == math.inf else max(int(limit), 0)
        latest = self.reused_plan
        if latest is None:
            latest = MemoryPlan(
                recomputed=tuple(_LEVEL_NAMES[level] for level in self._levels),
                kept=self._fixed_bytes + self._kept_bytes(KEEP),
                budget=bound,
                least=least,
                offloaded=self._offloaded_bytes,
            )
        budget.latest = latest._replace(budget=bound)
        if budget.limit == "auto" and not budget.offload and all(level == KEEP for level in self._levels):
            budget.kept_everything[self._batch_key] = (latest, self._workspace)
