"""A decoder layer under `activation_bytes` or `offload`, which replace the model's own checkpointing."""

import copy
import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from gradbook.hf.core.context import context
from gradbook.hf.core.decline import EVALUATING, Decline
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock, on_backward
from gradbook.hf.core.record import note_compiled, tell_compiled
from gradbook.hf.core.subclass import override_of
from gradbook.hf.core.view import view
from gradbook.hf.layers.experts import ExpertsCost
from gradbook.hf.layers.mlp import FusedMLP, tiled
from gradbook.hf.linear.describe import is_projection
from gradbook.hf.memory import caches, collectives
from gradbook.hf.memory.budget import Budget
from gradbook.hf.memory.forward_pass import ForwardPass
from gradbook.hf.memory.held import Offloaded
from gradbook.hf.memory.recompute import Recording, hooks_below
from gradbook.ops.core.autocast import product_dtype
from gradbook.ops.core.binding import is_checkpointing
from gradbook.ops.linear.projection import default_tile
from gradbook_reference.budget import KEEP, LAYER, MLP, Cost, backward_bytes, is_long

_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "moe")
_COMPILED = Decline("under torch.compile every layer that may be recomputed is, and nothing is offloaded")
_NO_VALUES = Decline("its input is no tensor with values")
_CHECKPOINTED = Decline("another library checkpoints the layer")
_CACHED = Decline("it continues from a cache, so it cannot be recomputed")
_COLLECTIVE = Decline(
    "it exchanges data with other ranks, so each of them recomputes all of it, whatever the budget"
)
_DETAILS = {"nothing": "keeps everything", "mlp": "recomputes its MLP", "layer": "recomputes the layer"}


class BudgetedLayer(Override):
    """Runs the layer's own code, and records what it saves.

    Attributes:
        mlp_name: The attribute that holds the layer's MLP, if it has one.
        mlp_weights: The number of weights in gate and up, to estimate the work of recomputing them. A shared
            expert counts. Stacked experts tell their own work.
        other_weights: The number of weights outside the MLP, likewise.
    """

    kind = "memory"
    switch = "memory"
    recomputes = True  # so the layer's own checkpointing is off

    def __init__(self, module: nn.Module, budget: Budget, index: int) -> None:
        super().__init__(module)
        self.budget = budget
        self.index = index
        self.mlp_name = next((name for name in _MLP_NAMES if module._modules.get(name) is not None), None)
        others = [child for name, child in module.named_children() if name != self.mlp_name]
        self.other_weights = sum(map(_count_weights, others))
        mlp = module.get_submodule(self.mlp_name) if self.mlp_name else nn.Module()
        self.mlp_weights = 2 * sum(map(_count_weights, filter(FusedMLP.is_candidate, mlp.modules()))) // 3

    def options(self) -> Keywords:
        return {"budget": self.budget, "index": self.index}

    def enter(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        if torch.compiler.is_compiling():
            return self._compiled_call(module, stock, args, kwargs)
        self.visits += 1
        trains = torch.is_grad_enabled() and (module.training or self.budget.model_trains())
        caches.refuse_unfilled(args, kwargs, context.forward_pass if trains else None)
        if trains:
            return self.call(module, stock, args, kwargs)
        output = stock(module, *args, **kwargs)
        on_backward(output, lambda: self.lose(EVALUATING))
        return output

    def _compiled_call(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        """The compiler cannot trace a recording, so this is a plain checkpoint."""
        if module.training and torch.is_grad_enabled():
            note_compiled(self.record.key, self.kind)
            tell_compiled(self.record.key, self.kind, _COMPILED.text)
            if self._may_recompute(module):
                args, kwargs = caches.without(args, kwargs)
                return checkpoint(functools.partial(stock, module, **kwargs), *args, use_reentrant=False)
        return stock(module, *args, **kwargs)

    def _may_recompute(self, module: nn.Module) -> bool:
        return self.budget.limit is not None or module.__dict__.get("gradient_checkpointing", False)

    def call(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if not isinstance(x, Tensor) or x.is_meta:
            return self.decline(_NO_VALUES, module, stock, args, kwargs)
        if is_checkpointing():
            return self.decline(_CHECKPOINTED, module, stock, args, kwargs)

        forward = context.forward_pass
        context.forward_pass = None  # until the layer has run, so that an exception ends the pass
        if forward is None or not forward.includes(self.budget, self.index):
            if self._may_recompute(module) and caches.is_filled(args, kwargs):
                return self.decline(_CACHED, module, stock, args, kwargs)
            forward = ForwardPass(self.budget, x, _tensors(args, kwargs))
        self.history.note(None)
        forward.index = self.index
        if self._may_recompute(module):
            args, kwargs = caches.without(args, kwargs, forward)
        if forward.reused_plan is not None:
            output = stock(module, *args, **kwargs)
        else:
            output = self._record(forward, module, stock, x, args, kwargs)
        if self.index == self.budget.layers - 1:
            forward.finish()
        else:
            context.forward_pass = forward
        return output

    def _record(
        self,
        forward: ForwardPass,
        module: nn.Module,
        stock: Stock,
        x: Tensor,
        args: Arguments,
        kwargs: Keywords,
    ) -> Any:
        """Run the layer, and add what it saved to the pass."""
        # The recording must not refer to x, which it may offload.
        other_args = args[1:]
        other_kwargs = {name: y for name, y in kwargs.items() if args or name != "hidden_states"}
        forward.share(_tensors(other_args, other_kwargs))

        checkpointed = self.budget.limit is None and self._may_recompute(module)
        tokens = x.shape[:-1].numel()
        itemsize = product_dtype(x).itemsize
        mlp_bytes = tokens * itemsize * self._gated_width(module) if is_long(tokens, default_tile(x)) else 0
        in_tiles = mlp_bytes > 0 and (checkpointed or forward.drops_next_mlp(x, mlp_bytes))

        run = functools.partial(self._run, module, stock, bool(args), in_tiles)
        as_given = _with_own_containers(other_args, other_kwargs)

        def rerun(x: Tensor) -> Any:
            return run(*_with_own_containers(*as_given), x)

        held = forward.hold(x)
        recording = Recording(rerun, x, held, hooks_below(module))
        watch = None if self.budget.limit is None else collectives.Watch()
        experts: list[ExpertsCost] = []
        with recording.hooks(), context.having("expert_costs", experts):
            output = run(other_args, other_kwargs, x, recording)
        if isinstance(held, Offloaded):
            held.leave_device()

        kept = forward.count(recording)
        if not any(kept):  # backward will not reach it
            forward.add(recording, Cost((0, 0, 0), (0, 0, 0)), KEEP, 0)
            return output
        tile_bytes = mlp_bytes * default_tile(x) // tokens if in_tiles else 0
        workspace = backward_bytes(kept[KEEP], tile_bytes)
        workspace += max((cost.scratch_bytes for cost in experts), default=0)
        if in_tiles:
            kept[KEEP] = kept[MLP] + mlp_bytes  # what it would have kept without tiles

        mlp_work = tokens * self.mlp_weights + sum(cost.work for cost in experts)
        if mlp_work == 0:  # in an MLP that is not known, each saved value is about one dot product
            mlp_work = (kept[KEEP] - kept[MLP]) // itemsize * x.shape[-1]
        attention_work = tokens * x.shape[-2:].numel()
        layer_work = mlp_work + tokens * self.other_weights + attention_work

        if watch is not None and watch.communicates(module):
            level = LAYER  # the one level that every rank reaches, whatever its own plan
            self.lose(_COLLECTIVE)
        elif checkpointed:
            level = LAYER
        elif in_tiles:
            level = MLP
        else:
            level = KEEP
        forward.add(recording, Cost(tuple(kept), (0, mlp_work, layer_work)), level, workspace)
        return output

    def _gated_width(self, module: nn.Module) -> int:
        """The features of gate and up together, if the MLP can run in tiles. Otherwise 0."""
        mlp = module._modules.get(self.mlp_name) if self.mlp_name else None
        if mlp is None:
            return 0
        override = override_of(mlp)
        return override.tiled_width(mlp) if isinstance(override, FusedMLP) else 0

    def _run(
        self,
        module: nn.Module,
        stock: Stock,
        by_position: bool,
        in_tiles: bool,
        other_args: Arguments,
        other_kwargs: Keywords,
        x: Tensor,
        recording: Recording | None = None,
    ) -> Any:
        """Run the layer's own code on `x`, with its MLP recorded or tiled. A rerun has no `recording`."""
        mlp = module._modules.get(self.mlp_name) if self.mlp_name else None
        layer = module
        if mlp is not None:

            def call_mlp(*args: Any, **kwargs: Any) -> Any:
                if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
                    return mlp(*args, **kwargs)
                function = functools.partial(tiled, mlp) if in_tiles else mlp
                return function(*args) if recording is None else recording.run_mlp(function, *args)

            layer = view(module, {str(self.mlp_name): view(mlp, {"__call__": call_mlp})})
        if by_position:
            return stock(layer, x, *other_args, **other_kwargs)
        return stock(layer, hidden_states=x, **other_kwargs)

    def state(self, module: nn.Module) -> tuple[bool, str]:
        if self.kind in self.record.compiled and not self.visits:
            return False, _COMPILED.text
        if self.history.latest is not None:
            return False, self.history.latest
        return True, self.describe(module)

    def describe(self, module: nn.Module) -> str:
        budget = self.budget
        latest = budget.latest
        # The lengths differ if the model skipped or repeated layers.
        if latest is None or len(latest.recomputed) != budget.layers:
            return f"activation_bytes={budget.limit!r}, offload={budget.offload}"
        notes = [_DETAILS[latest.recomputed[self.index]]]
        if budget.limit == "auto" and not budget.on_gpu:
            notes.append('"auto" sets no limit without a CUDA GPU')
        if budget.offload and budget.on_gpu:
            notes.append("inputs are offloaded")
        elif budget.offload:
            notes.append("offload does nothing without a CUDA GPU")
        return "; ".join(notes)


def _with_own_containers(args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """The arguments, with a copy of each list and mapping. Layers write to those to share their keys."""

    def own(x: object) -> object:
        return copy.copy(x) if isinstance(x, list | MutableMapping) else x

    return tuple(map(own, args)), {name: own(x) for name, x in kwargs.items()}


def _tensors(args: Arguments, kwargs: Keywords) -> list[Tensor]:
    values = [dict(x) if isinstance(x, Mapping) else x for x in (*args, *kwargs.values())]
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _count_weights(module: Any) -> int:
    """The weights of all projections in `module`, which may be any library's linear layer."""
    if is_projection(module):
        return module.in_features * module.out_features
    return sum(map(_count_weights, module.children()))
