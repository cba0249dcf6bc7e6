"""`activation_bytes="auto"`: the card's free memory, less what the rest of the step will need."""

import functools
import weakref

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from gradbook.hf.core.subclass import override_of
from gradbook.ops.core.autocast import product_dtype
from gradbook.optim.adamw import state_to_come
from gradbook_reference import planner
from gradbook_reference.step_memory import usable


@functools.cache
def stepped_optimizers() -> weakref.WeakSet[Optimizer]:
    """The optimizers that have stepped, and so have allocated their state. The first call starts watching."""
    found: weakref.WeakSet[Optimizer] = weakref.WeakSet()
    register_optimizer_step_post_hook(lambda optimizer, args, kwargs: found.add(optimizer))
    return found


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate, with PyTorch's cache and within any cap on its allocator."""
    free, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved = stats["reserved_bytes"]["all"]["current"]
    allocated = stats["allocated_bytes"]["all"]["current"]
    cap = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return min(free + reserved, cap) - allocated


def trained_weights(model: nn.Module) -> list[Tensor]:
    """The weights that need a gradient. Faster than `parameters()`, which builds every name."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    found = {id(p): p for module in modules for p in module._parameters.values() if p is not None}
    return [p for p in found.values() if p.requires_grad]


def unallocated_bytes(trained: list[Tensor]) -> int:
    """The gradients that do not exist yet, and the optimizer's state for each weight not yet stepped.

    gradbook's AdamW knows its bytes. Any other optimizer is taken to need two moments like the weight.
    """
    ours = state_to_come()
    groups = [group for optimizer in stepped_optimizers() for group in optimizer.param_groups]
    stepped = {id(weight) for group in groups for weight in group["params"]}
    total = 0
    for weight in trained:
        shard_bytes = getattr(weight, "_local_tensor", weight).nbytes
        if weight.grad is None:
            total += shard_bytes
        if id(weight) not in stepped:
            total += ours.get(id(weight), 2 * shard_bytes)
    return total


def head_bytes(model: nn.Module, x: Tensor) -> int:
    """The peak memory of the head and its loss, for hidden states like `x`."""
    get_head = getattr(model, "get_output_embeddings", None)
    head = None if get_head is None else get_head()
    vocab = getattr(head, "out_features", 0)
    itemsize = product_dtype(x).itemsize
    tokens = x.shape[:-1].numel()
    hidden = x.shape[-1]
    if getattr(override_of(model), "kind", None) != "head":
        return tokens * vocab * (itemsize + 3 * 4)  # the logits, and the loss's three float32 copies

    weights = () if head is None else head.named_parameters()
    trains = any(p.requires_grad and "lora_" not in name for name, p in weights)  # an adapter needs no dW
    problem = planner.Problem(tokens, hidden, vocab, itemsize, planner.PARTIAL_SUMS if trains else None)
    weight_bytes = vocab * hidden * x.itemsize
    total = planner.plan(problem).scratch_bytes + 2 * x.nbytes
    if trains:
        total += weight_bytes  # dW, before it is added to `.grad`
        if getattr(override_of(model), "fp8", False):  # the casts of W, and of the logits' gradient both ways
            total += vocab * hidden + planner.plan(problem).scratch_bytes
    if itemsize != x.itemsize:
        total += weight_bytes  # autocast's copy of W
    return total


def room(model: nn.Module, x: Tensor, trained: list[Tensor]) -> tuple[int, int]:
    """The bytes left for a step whose first layer has the input `x`, and how many of them the head takes."""
    return usable(free_bytes(x.device)) - unallocated_bytes(trained), head_bytes(model, x)
