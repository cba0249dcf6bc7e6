"""`activation_bytes="auto"`: the card's free memory, less what the rest of the step will need."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradbook.hf.core.subclass import override_of
from gradbook.ops.core.autocast import product_dtype
from gradbook_reference import planner
from gradbook_reference.step_memory import USABLE


@functools.cache
def stepped_optimizers() -> "weakref.WeakSet[Any]":
    """The optimizers that have stepped since the first call of this. Their state is allocated already."""
    found: weakref.WeakSet[Any] = weakref.WeakSet()
    register_optimizer_step_post_hook(lambda optimizer, args, kwargs: found.add(optimizer))
    return found


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate, with PyTorch's cache and within any cap on its allocator."""
    free, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (stats[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes"))
    cap = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return min(free + reserved, cap) - allocated


def trained_weights(model: nn.Module) -> list[Tensor]:
    """`parameters()` builds every name, which takes milliseconds of each step."""
    modules: list[Any] = [model]
    for module in modules:
        modules += filter(lambda child: child is not None, module._modules.values())
    found = {id(p): p for module in modules for p in module._parameters.values() if p is not None}
    return [p for p in found.values() if p.requires_grad]


def unborn_bytes(trained: list[Tensor]) -> int:
    """The gradients that do not exist yet, and Adam's two moments for each weight not yet stepped."""
    stepped = {
        id(p) for optimizer in stepped_optimizers() for g in optimizer.param_groups for p in g["params"]
    }
    return sum(
        getattr(p, "_local_tensor", p).nbytes * ((p.grad is None) + 2 * (id(p) not in stepped))
        for p in trained
    )


def head_bytes(model: Any, x: Tensor) -> int:
    """What the head and its loss hold at once, for hidden states like `x`."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    vocab, size = getattr(head, "out_features", 0), product_dtype(x).itemsize
    tokens, hidden = x.shape[:-1].numel(), x.shape[-1]
    if getattr(override_of(model), "kind", None) != "head":
        return tokens * vocab * (size + 3 * 4)  # the logits, and the loss's three float32 copies
    trains = any(p.requires_grad for p in head.parameters()) if head is not None else False
    problem = planner.Problem(tokens, hidden, vocab, size, planner.PARTIAL_SUMS if trains else None)
    copies = trains + (size != x.itemsize)  # dW before it is added to `.grad`, and autocast's copy of W
    return planner.plan(problem).scratch_bytes + copies * vocab * hidden * x.itemsize + 2 * x.nbytes


def room(model: nn.Module, x: Tensor, trained: list[Tensor]) -> tuple[int, int]:
    """The bytes left for a step whose first layer has the input `x`, and how many of them the head takes."""
    return int(USABLE * free_bytes(x.device)) - unborn_bytes(trained), head_bytes(model, x)
