"""Decoder layers under `activation_bytes` or `offload`, which take the place of the model's checkpointing."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from gradbook.hf.core.context import context
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock
from gradbook.hf.core.record import note_compiled, tell_compiled
from gradbook.hf.core.subclass import override_of
from gradbook.hf.core.view import view
from gradbook.hf.layers.mlp import FusedMLP, tiled
from gradbook.hf.linear.describe import is_projection
from gradbook.hf.memory import caches, collectives
from gradbook.hf.memory.budget import Budget, Pass
from gradbook.hf.memory.held import Offloaded
from gradbook.hf.memory.recompute import Recording, hooks_below
from gradbook.ops.core.autocast import product_dtype
from gradbook.ops.core.binding import is_checkpointing
from gradbook.ops.linear.projection import default_tile
from gradbook_reference.budget import KEEP, LAYER, MLP, Cost, backward_bytes, is_long

_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "moe")
_COMPILED = "under torch.compile every layer that may be recomputed is, and nothing is offloaded"
_CACHED = Decline("it continues from a cache, so it cannot be recomputed")
_COLLECTIVE = Decline(
    "it exchanges data with other ranks, so each of them recomputes all of it, whatever the budget"
)
_DETAILS = {"nothing": "keeps everything", "mlp": "recomputes its MLP", "layer": "recomputes the layer"}


class BudgetedLayer(Override):
    """Runs the layer's own code, and records what it saves.

    Attributes:
        weights: How many the layer has outside its MLP, to estimate the work of recomputing it.
        mlp_weights: How many gate and up have.
    """

    kind = switch = "memory"
    recomputes = True  # so the layer's own checkpointing is off

    def __init__(self, module: nn.Module, budget: Budget, index: int) -> None:
        super().__init__(module)
        self.budget, self.index = budget, index
        self.mlp = next((name for name in _MLP_NAMES if module._modules.get(name) is not None), None)
        self.weights = sum(_weights(child) for name, child in module.named_children() if name != self.mlp)
        mlp = module.get_submodule(self.mlp) if self.mlp else nn.Module()
        self.mlp_weights = 2 * _weights(mlp) // 3 if FusedMLP.is_candidate(mlp) else 0

    def options(self) -> Keywords:
        return {"budget": self.budget, "index": self.index}

    def enter(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        trains = module.training and torch.is_grad_enabled()
        if not torch.compiler.is_compiling():
            self.visits += 1
            trains = trains or (torch.is_grad_enabled() and self.budget.model_trains())
            caches.refuse_unfilled(args, kwargs, context.forward_pass if trains else None)
            return self.call(module, stock, args, kwargs) if trains else stock(module, *args, **kwargs)
        if trains:
            note_compiled(self.record.key, self.kind)
            tell_compiled(self.record.key, self.kind, _COMPILED)
        if trains and self._may_recompute(module):
            args, kwargs = caches.without(args, kwargs)
            return checkpoint(functools.partial(stock, module, **kwargs), *args, use_reentrant=False)
        return stock(module, *args, **kwargs)

    def _may_recompute(self, module: Any) -> bool:
        return self.budget.limit is not None or module.__dict__.get("gradient_checkpointing", False)

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        x: Any = args[0] if args else kwargs.get("hidden_states")
        if (reason := _refusal(x)) is not None:
            return self.decline(reason, module, stock, args, kwargs)
        forward, context.forward_pass = context.forward_pass, None  # an exception ends the pass
        if forward is None or not forward.goes_on(self.budget, self.index):
            if self._may_recompute(module) and caches.is_filled(args, kwargs):
                return self.decline(_CACHED, module, stock, args, kwargs)
            forward = Pass(self.budget, x, _tensors(args, kwargs))
        self.history.note(None)
        forward.index = self.index
        if self._may_recompute(module):
            args, kwargs = caches.without(args, kwargs, forward)
        if forward.ample:
            output = stock(module, *args, **kwargs)
        else:
            output = self._record(forward, module, stock, x, args, kwargs)
        if self.index == self.budget.layers - 1:
            forward.finish()
        else:
            context.forward_pass = forward
        return output

    def _record(
        self, forward: Pass, module: Any, stock: Stock, x: Tensor, args: Arguments, kwargs: Keywords
    ) -> Any:
        """Run the layer, and add what it saved to the pass."""
        # The recording must not refer to x, which it may offload.
        others = args[1:], {name: y for name, y in kwargs.items() if args or name != "hidden_states"}
        forward.share(_tensors(*others))

        checkpointed = self.budget.limit is None and self._may_recompute(module)
        tokens, size = x.shape[:-1].numel(), product_dtype(x).itemsize
        mlp_bytes = tokens * size * self._gated_width(module) if is_long(tokens, default_tile(x)) else 0
        in_tiles = mlp_bytes > 0 and (checkpointed or forward.drops_next_mlp(x, mlp_bytes))
        run = functools.partial(self._run, module, stock, others, bool(args), in_tiles)
        recording = Recording(run, x, held := forward.hold(x), hooks_below(module))
        watch = None if self.budget.limit is None else collectives.Watch()
        with recording.hooks():
            output = run(x, recording)
        if isinstance(held, Offloaded):
            held.leave_device()

        kept = forward.count(recording)
        if not any(kept):  # backward will not reach it
            forward.add(recording, Cost((0, 0, 0), (0, 0, 0)), KEEP, 0)
            return output
        workspace = backward_bytes(kept[KEEP], mlp_bytes * default_tile(x) // tokens if in_tiles else 0)
        if in_tiles:
            kept[KEEP] = kept[MLP] + mlp_bytes
        # Experts have no such count, but each value that they save is about one dot product.
        mlp_work = tokens * self.mlp_weights or (kept[KEEP] - kept[MLP]) // size * x.shape[-1]
        work = 0, mlp_work, mlp_work + tokens * (self.weights + x.shape[-2:].numel())
        level = LAYER if checkpointed else MLP if in_tiles else KEEP
        if watch is not None and watch.communicates(module):
            level = LAYER  # the one level that every rank reaches, whatever its own plan
            self.lose(_COLLECTIVE)
        forward.add(recording, Cost(tuple(kept), work), level, workspace)
        return output

    def _gated_width(self, module: Any) -> int:
        """The features of gate and up together, if the MLP can run in tiles. Otherwise 0."""
        mlp = module._modules.get(self.mlp)
        override = None if mlp is None else override_of(mlp)
        return override.tiled_width(mlp) if isinstance(override, FusedMLP) else 0

    def _run(
        self, module: Any, stock: Stock, others: Any, by_position: bool, in_tiles: bool, x: Tensor,
        recording: Recording | None = None,
    ) -> Any:  # fmt: skip
        """The layer's own code, on a view in which a call of its MLP is recorded, or runs in tiles."""
        mlp, (args, kwargs) = module._modules.get(self.mlp), others

        def call_mlp(*args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
                return mlp(*args, **kwargs)
            function = functools.partial(tiled, mlp) if in_tiles else mlp
            return function(*args) if recording is None else recording.run_mlp(function, *args)

        layer = module if mlp is None else view(module, {str(self.mlp): view(mlp, {"__call__": call_mlp})})
        return stock(layer, x, *args, **kwargs) if by_position else stock(layer, hidden_states=x, **kwargs)

    def state(self, module: Any) -> tuple[bool, str]:
        if self.kind in self.record.compiled and not self.visits:
            return False, _COMPILED
        return (True, self.describe(module)) if self.history.latest is None else (False, self.history.latest)

    def describe(self, module: Any) -> str:
        budget, latest = self.budget, self.budget.latest
        if latest is None or len(latest.recomputed) != budget.layers:  # or some were skipped or repeated
            return f"activation_bytes={budget.limit!r}, offload={budget.offload}"
        notes = [_DETAILS[latest.recomputed[self.index]]]
        if budget.limit == "auto" and not budget.on_gpu:
            notes.append('"auto" sets no limit without a CUDA GPU')
        if budget.offload:
            notes.append(
                "inputs are offloaded" if budget.on_gpu else "offload does nothing without a CUDA GPU"
            )
        return "; ".join(notes)


def _tensors(args: Arguments, kwargs: Keywords) -> list[Tensor]:
    return [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]


def _refusal(x: object) -> Decline | None:
    if not isinstance(x, Tensor) or x.is_meta:
        return Decline("its input is no tensor with values")
    return Decline("another library checkpoints the layer") if is_checkpointing() else None


def _weights(module: Any) -> int:
    if is_projection(module):
        return module.in_features * module.out_features
    return sum(map(_weights, module.children()))
