"""Checkpoints around attention layers that read an earlier layer's keys and values, as Gemma 4's do.

transformers passes those in a mapping, which a checkpoint neither saves nor differentiates. So the stock
model's gradients can be wrong in two ways.
"""

import torch
from torch import nn

from gradbook.hf.core.override import Keywords, is_training

_READ = "_gradbook_read"  # on the mapping: what it held in each reader's forward pass, by the reader's id


def guard_recomputation(module: nn.Module, kwargs: Keywords) -> None:
    """Give a recomputed layer the keys of its forward pass, which a later layer may have replaced.

    Raises:
        RuntimeError: under a reentrant checkpoint of the layer, where they were made without a graph.
    """
    shared = kwargs.get("shared_kv_states")
    if shared is None or torch.compiler.is_compiling():
        return
    if not (vars(module).get("is_kv_shared_layer") and is_training(module)):
        return
    read = getattr(shared, "__dict__", {}).setdefault(_READ, {})
    backward = torch._C._current_autograd_node()
    if backward is None:
        read[id(module)] = dict(shared)
        return
    shared.update(read.get(id(module), {}))
    is_reentrant = backward.name() == "CheckpointFunctionBackward"
    if is_reentrant and not any(x.requires_grad for pair in shared.values() for x in pair):
        raise RuntimeError(
            "gradbook.hf.patch: this model's layers share their keys and values, and a reentrant checkpoint "
            'loses their gradient. Call model.gradient_checkpointing_enable({"use_reentrant": False}).'
        )
