"""Other libraries' ops, behind our signatures. Each is imported on first use and runs at its defaults."""

import functools
import importlib
import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

DISTRIBUTIONS = ("liger-kernel", "fla-core", "cut-cross-entropy")


class Unavailable(Exception):
    """A peer is not installed."""


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@functools.cache
def load(module: str) -> Any:
    """A peer's module. Raises `Unavailable` if its package is not installed."""
    package = module.partition(".")[0]
    if not installed(package):
        raise Unavailable(f"{package} is not installed")
    return importlib.import_module(module)


def _liger() -> Any:
    return load("liger_kernel.transformers.functional")


def liger_head(hidden: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    return _liger().liger_fused_linear_cross_entropy(hidden, weight, target, **options)


def liger_head_tuned(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """With chunks eight times the default's, which trades memory for speed."""
    return liger_head(hidden, weight, target, chunk_mem_const=8)


def fla_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return load("fla.modules").FusedLinearCrossEntropyLoss()(hidden[None], target[None], weight)


def cce_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return load("cut_cross_entropy").linear_cross_entropy(hidden, weight, target)


def torch_chunked_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    if options is None:
        raise Unavailable(f"torch {torch.__version__} has no chunked linear_cross_entropy")
    return load("torch.nn.functional").linear_cross_entropy(hidden, weight, target, options=options())


def liger_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return _liger().liger_cross_entropy(logits, target)


def fla_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return load("fla.modules").FusedCrossEntropyLoss()(logits, target)


def torch_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def liger_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return _liger().liger_rms_norm(x, weight, 1e-6)


def liger_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _liger().liger_fused_add_rms_norm(x, residual, weight, 1e-6)


def liger_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _liger().liger_rope(q, k, cos, sin)


def liger_rms_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> Any:
    """Its two ops, with the norm before the transpose as in a model, where it needs no copy."""
    q, k = (liger_rms_norm(x.transpose(1, 2), w).transpose(1, 2) for x, w in ((q, q_weight), (k, k_weight)))
    return liger_rope(q, k, cos, sin)


def liger_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _liger().liger_swiglu(gate, up)


def liger_geglu(gate: Tensor, up: Tensor) -> Tensor:
    return _liger().liger_geglu(gate, up)
