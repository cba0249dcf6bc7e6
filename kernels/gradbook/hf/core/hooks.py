"""Tells a module's hooks apart: those that may look at the tokens, and those that do not."""

from collections.abc import Callable

from torch import nn

Hook = Callable[..., object]


def hooks_of(module: nn.Module) -> list[Hook]:
    """Its forward and backward hooks."""
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]


def is_fsdp(hook: Hook) -> bool:
    """FSDP's hooks only gather and free the weights."""
    return _module_of(hook).startswith("torch.distributed.fsdp")


def has_users_hook(module: nn.Module) -> bool:
    """Whether it has any hook but FSDP's, and those with which transformers collects outputs."""
    return not all(
        is_fsdp(hook) or _module_of(hook) == "transformers.utils.output_capturing"
        for hook in hooks_of(module)
    )


def _module_of(hook: Hook) -> str:
    return getattr(hook, "__module__", None) or ""
