"""Holds a forward pass to its budget: counts what each layer saved, and drops what the planner says."""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.memory import collectives, free_memory
from gradbook.hf.memory.held import Held, Offloaded
from gradbook.hf.memory.recompute import Recording
from gradbook.ops.core.autocast import product_dtype
from gradbook_reference.budget import KEEP, LAYER, LEVELS, MLP, Cost, backward_bytes, ends_bytes, plan


class MemoryPlan(NamedTuple):
    """What the latest training step did.

    Attributes:
        recomputed: For each layer, `"nothing"`, `"mlp"` or `"layer"`.
        kept: The bytes that the decoder kept on its device between forward and backward.
        budget: The bound on them, which `"auto"` works out at each step. None if there was none.
        least: The smallest budget that this batch could have had.
        offloaded: The bytes that waited in host memory.
    """

    recomputed: tuple[str, ...]
    kept: int
    budget: int | None
    least: int
    offloaded: int


class Budget:
    """What the layers of one decoder share. It refers to the model weakly, so that `del` frees that.

    Attributes:
        uncounted: How many modules outside the layers save hidden states, such as an unfused final norm.
            Each is allowed three float32 copies.
        whole: Under "auto", the plan and the workspace of each form of batch that has kept everything.
    """

    def __init__(self, model: nn.Module, layers: int, limit: Any, offload: bool, uncounted: int) -> None:
        self.model, self.layers = weakref.ref(model), layers
        self.limit, self.offload, self.uncounted = limit, offload, uncounted
        self.latest: MemoryPlan | None = None
        self.on_gpu = True
        self._rooms: dict[Any, tuple[int, int]] = {}
        self.whole: dict[Any, tuple[MemoryPlan, int]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Budget":
        """A copy of a layer, as PEFT makes to repeat it, shares the budget and does not copy the model."""
        if id(self.model()) not in memo:
            return self
        other = Budget(memo[id(self.model())], self.layers, self.limit, self.offload, self.uncounted)
        other.latest = self.latest
        return other

    def model_trains(self) -> bool:
        """Whether the model is in training mode. Its frozen layers may be in evaluation mode all the same."""
        return getattr(self.model(), "training", False)

    def room(self, x: Tensor, trained: list[Tensor]) -> tuple[float, int]:
        """A step's bytes, and the head's share of them. A CUDA graph gets those of its last eager step."""
        if self.limit != "auto":
            return math.inf if self.limit is None else self.limit, 0
        if not x.is_cuda:
            return math.inf, 0
        if (key := (x.shape, x.dtype)) not in self._rooms or not torch.cuda.is_current_stream_capturing():
            self._rooms[key] = free_memory.room(self.model() or nn.Module(), x, trained)
        return self._rooms[key]


def _price(cost: Cost) -> float:
    """The work that recomputing the layer repeats, for each byte that it frees."""
    return cost.work[LAYER] / max(cost.kept[KEEP] - cost.kept[LAYER], 1)


class Pass:
    """One forward pass through the decoder. It keeps no tensor alive, so a failed step leaves nothing behind.

    Tensors are dropped only while the layers so far exceed the budget. Which to drop is planned for the
    whole decoder, with the layers to come taken to be like the latest.

    Attributes:
        ample: The plan of an earlier batch of this form, if "auto" has room for twice what it kept. The
            layers then run unrecorded, which spares the host about a tenth of its time. Beside other ranks
            they are always recorded, since any step may be the first in which a layer communicates.
    """

    def __init__(self, budget: Budget, x: Tensor, others: list[Tensor]) -> None:
        self.budget, self.index, self.shape = budget, -1, tuple(x.shape[:-1])
        trained = free_memory.trained_weights(budget.model() or nn.Module()) if budget.limit == "auto" else []
        self._room, self._workspace = budget.room(x, trained)
        self._offloaded = 0
        self._fixed = ends_bytes(x.shape[:-1].numel(), x.nbytes) + budget.uncounted * 12 * x.numel()
        self._shared: weakref.WeakSet[Any] = weakref.WeakSet()
        self._recordings: list[weakref.ref[Recording]] = []
        self._costs: list[Cost] = []  # of the choices that are left
        self._prices: list[float] = []
        self._levels: list[int] = []
        self._latest: Cost | None = None
        self._last_offloaded: Any = lambda: None
        budget.on_gpu = x.is_cuda
        which = hash(tuple(map(id, trained)))  # unfreezing a lower layer adds to what is kept
        self._form = which, x.dtype, product_dtype(x), x.shape, *(y.shape for y in others)
        self.ample: MemoryPlan | None = None
        known = None if collectives.has_other_ranks() else budget.whole.get(self._form)
        if known and 2 * known[0].kept <= self._room - known[1]:
            self.ample, self._workspace = known

    def goes_on(self, budget: Budget, index: int) -> bool:
        """Whether a call of that layer belongs to this pass. Some models go through their layers in loops."""
        return budget is self.budget and (index > self.index or any(r() for r in self._recordings))

    def _spare(self, workspace: int = 0) -> float:
        """The budget for the layers' own tensors, if one of them takes `workspace` more bytes in backward."""
        return self._room - self._workspace_with(workspace) - self._fixed

    def _workspace_with(self, workspace: int) -> int:
        """Only "auto" leaves room for a layer's backward. The head has finished by then, so they share it."""
        return max(self._workspace, workspace) if self.budget.limit == "auto" else 0

    def _plan(self, like: Cost, to_come: int, spare: float) -> dict[int, int]:
        """Each layer's level, in the order in which to drop them.

        `plan` takes the earliest layers first, which is best if all are alike. A hybrid model may do better
        to start with the layers whose bytes are cheapest.
        """
        costs, prices = self._costs + [like] * to_come, self._prices + [_price(like)] * to_come
        earliest = list(range(len(costs)))
        cheapest = sorted(earliest, key=prices.__getitem__)
        plans = [
            dict(zip(order, plan([costs[i] for i in order], spare), strict=True))
            for order in ([earliest] if cheapest == earliest else [earliest, cheapest])
        ]
        return min(plans, key=lambda levels: sum(costs[i].work[level] for i, level in levels.items()))

    def drops_next_mlp(self, x: Tensor, mlp_bytes: int) -> bool:
        """Whether the layer that is about to run will have to recompute its MLP."""
        like = self._latest or Cost((x.nbytes + mlp_bytes, x.nbytes, x.nbytes), (0, 1, 1))
        spare = self._spare(backward_bytes(like.kept[KEEP], 0))  # a kept MLP has no tiles in backward either
        return self._plan(like, self.budget.layers - self.index, spare)[len(self._costs)] >= MLP

    def hold(self, x: Tensor) -> Held:
        """A layer's input. The last is needed again at once, and autograd keeps a leaf on the device."""
        stays = self.index == self.budget.layers - 1 or x.is_leaf
        if not (self.budget.offload and x.is_cuda and type(x) is Tensor) or stays:
            return Held(x)
        self._last_offloaded = weakref.ref(held := Offloaded(x, self._last_offloaded()))
        self._offloaded += x.nbytes
        return held

    def share(self, tensors: list[Tensor]) -> None:
        """Count a layer's other arguments, such as the mask and the rotary tables, once for all layers."""
        for storage in {x.untyped_storage() for x in tensors if x.layout == torch.strided}:
            if storage not in self._shared:
                self._shared.add(storage)
                self._fixed += storage.nbytes()

    def count(self, recording: Recording) -> list[int]:
        """The bytes that the layer keeps at each level."""
        found = [{held.storage() for held in recording.held_at(level)} - {None} for level in LEVELS]
        sizes = {storage: storage.nbytes() for storage in found[KEEP] if storage not in self._shared}
        return [sum(sizes.get(storage, 0) for storage in storages) for storages in found]

    def add(self, recording: Recording, cost: Cost, level: int, workspace: int) -> None:
        """A layer has run, and is at `level` at best. Its backward will take `workspace` more bytes."""
        self._recordings.append(weakref.ref(recording))
        self._costs.append(cost)
        self._prices.append(_price(cost))
        self._levels.append(KEEP)
        if cost.kept[KEEP]:  # a frozen layer says nothing about the trained ones above it
            self._latest = cost
        self._drop(-1, level)
        self._workspace = self._workspace_with(workspace)
        if (excess := self._total(KEEP) - self._spare()) > 0:
            levels = self._plan(cost, self.budget.layers - self.index - 1, self._spare())
            for i, wanted in levels.items():
                if excess > 0 and i < len(self._costs) and self._costs[i].kept[KEEP]:
                    excess -= self._drop(i, wanted)

    def _total(self, level: int) -> int:
        return sum(cost.kept[level] for cost in self._costs)

    def _drop(self, i: int, level: int) -> int:
        """Returns the bytes freed."""
        if level <= self._levels[i]:
            return 0
        if (recording := self._recordings[i]()) is not None:
            recording.drop(level)
        before, self._costs[i], self._levels[i] = self._costs[i], self._costs[i].from_level(level), level
        return before.kept[KEEP] - before.kept[level]

    def finish(self) -> None:
        """The last layer has run. Only now is the least budget known exactly."""
        least, limit = self._fixed + self._total(LAYER), self._room - self._workspace
        if least > limit and self.budget.limit != "auto":
            raise ValueError(
                f"gradbook.hf.patch: activation_bytes is too small for a batch of shape {self.shape}: with "
                f"every layer recomputed, it must be at least {least}"
            )
        for reference in self._recordings:
            if (recording := reference()) is not None:
                recording.settle()
        names = tuple(("nothing", "mlp", "layer")[level] for level in self._levels)
        bound = None if limit == math.inf else max(int(limit), 0)
        latest = self.ample or MemoryPlan(
            names, self._fixed + self._total(KEEP), bound, least, self._offloaded
        )
        self.budget.latest = latest._replace(budget=bound)
        if self.budget.limit == "auto" and not self.budget.offload and not any(self._levels):
            self.budget.whole[self._form] = latest, self._workspace
