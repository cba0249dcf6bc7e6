"""Decides at each call whether layers that are marked for FP8 use it.

A matmul's work grows with tokens × in × out, and its casts' with the sizes of the three matrices. So FP8
gains only if all three numbers are large. `gradbook bench --suite fp8` measures where that starts.
A CPU gains nothing at any size. It rounds every layer as FP8 does, for lessons and tests.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.backends import HAS_TRITON
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.record import tell_compiled
from gradbook.hf.core.subclass import override_of
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.fp8 import Fp8

FEWEST_FEATURES = 1024  # of the input, and of the outputs together
FEWEST_TOKENS = 1024
FEWEST_VALUES = 2**22  # tokens × features, or the casts' many launches outweigh the gain
# A head's casts move more bytes for each product, and the host must launch more kernels for each chunk.
HEAD_FEWEST_ROWS = 2048  # tokens, classes and features
HEAD_FEWEST_PRODUCTS = 8e11  # the three multiplied

_NO_FP8 = Decline("FP8 needs Triton and an NVIDIA GPU of compute capability 8.9 or more, so it has 16 bits")
_NARROW = Decline(f"it is too small to gain, with under {FEWEST_FEATURES:,} features in or out", warns=False)
_SHORT = Decline("the batch is too small to gain, at this width", warns=False)


def is_learning(module: nn.Module) -> bool:
    """FP8 is for training. Evaluation and generation score the model as it will be saved."""
    return module.training or torch.is_grad_enabled()


@torch.compiler.assume_constant_result
def has_fp8(device: torch.device) -> bool:
    """Whether that device has the FP8 tensor cores that the kernels use."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return HAS_TRITON and is_nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def emulates(device: torch.device) -> bool:
    """Whether FP8 there is for its rounding, and not for speed."""
    return device.type in ("cpu", "meta")


def obstacle(device: torch.device, features: int, tokens: int) -> Decline | None:
    """Why a matmul stays in 16 bits, if it does. `features` is the lesser of its inputs and its outputs."""
    if emulates(device):
        return None
    if not has_fp8(device):
        return _NO_FP8
    if features < FEWEST_FEATURES:
        return _NARROW
    return _SHORT if tokens < FEWEST_TOKENS or tokens * features < FEWEST_VALUES else None


def foreseen(module: Any) -> Decline | None:
    """`obstacle` for a layer that has not run, as far as it can be told without its siblings and a batch."""
    return obstacle(module.weight.device, module.in_features, FEWEST_VALUES)


def is_likely(module: nn.Module, x: Tensor) -> bool:
    """Whether the layers after `module` are likely to take an input like `x` in FP8."""
    return is_learning(module) and obstacle(x.device, x.shape[-1], x.shape[:-1].numel()) is None


def head_gains(head: Any, labels: object) -> bool:
    """Whether a head's two gradients gain from FP8, for a batch with those labels."""
    weight = head.weight
    if not isinstance(labels, Tensor):
        return False
    tokens = labels.numel()
    is_large = (
        min(tokens, *weight.shape) >= HEAD_FEWEST_ROWS and tokens * weight.numel() >= HEAD_FEWEST_PRODUCTS
    )
    return emulates(weight.device) or (is_large and has_fp8(weight.device))


def chosen(
    modules: Sequence[nn.Module], layers: Sequence[Projection], x: Tensor, width: int
) -> Sequence[Projection]:
    """The layers as they are to run, with that noted in the record. `width` is their outputs together."""
    if is_learning(modules[0]):
        reason = obstacle(x.device, min(x.shape[-1], width), x.shape[:-1].numel())
        for module, layer in zip(modules, layers, strict=True):
            if layer.format.is_fp8:
                _note(module, reason)
        if reason is None:
            return layers
    return [
        layer._replace(format=layer.format.stored) if isinstance(layer.format, Fp8) else layer
        for layer in layers
    ]


def _note(module: nn.Module, reason: Decline | None) -> None:
    """`module` is the marked layer, or a wrapper of it."""
    for part in module.modules():
        override = override_of(part)
        if override is None or override.kind != "fp8":
            continue
        if reason is None:
            override.count(part)
        elif not torch.compiler.is_compiling():
            override.lose(reason)
        elif reason.warns:
            tell_compiled(override.record.key, override.kind, reason.text)
        return
