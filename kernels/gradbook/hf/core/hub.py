"""Tells a kernel from the Hugging Face Hub from any other replaced `forward`.

transformers installs Hub kernels when it loads a model, and again at each `train()` and `eval()`. Such a
kernel promises to compute what its layer's class does, so an op that matches the class may take its place.
"""

from types import MethodType
from typing import Any

from torch import nn

REPOSITORY = "_kernel_repo"  # `kernels` notes here where the layer's kernel came from


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether the instance's `forward` is a Hub kernel: a method borrowed from a class without state."""
    forward = module.__dict__.get("forward")
    if not isinstance(forward, MethodType) or not hasattr(type(module), "kernel_layer_name"):
        return False
    function: Any = forward.__func__
    owner, _, name = getattr(function, "__qualname__", "").rpartition(".")
    if name != "forward" or not owner or owner.endswith("<locals>"):
        return False
    if REPOSITORY in module.__dict__:
        return True
    return function.__globals__.get(owner).__init__ is nn.Module.__init__  # older versions leave no note


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the instance has a `forward` that may not compute what its class does."""
    forward = module.__dict__.get("forward")
    if forward is None or getattr(forward, "__func__", None) is type(module).forward:
        return False
    return not has_hub_kernel(module)
