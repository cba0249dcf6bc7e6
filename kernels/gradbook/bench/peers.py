"""Other libraries' ops, behind our signatures. Each is imported on first use and runs at its defaults."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gradbook as gb

DISTRIBUTIONS = ("peft", "bitsandbytes", "unsloth", "liger-kernel", "fla-core", "cut-cross-entropy", "trl")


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


def liger(name: str, *last: Any, **options: Any) -> Callable[..., Any]:
    """Liger's function `liger_<name>`, with those final arguments."""
    module, function = "liger_kernel.transformers.functional", f"liger_{name}"
    return lambda *tensors: getattr(load(module), function)(*tensors, *last, **options)


def fla_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return load("fla.modules").FusedLinearCrossEntropyLoss()(hidden[None], target[None], weight)


def cce_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return load("cut_cross_entropy").linear_cross_entropy(hidden, weight, target)


def torch_chunked_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    if options is None:
        raise Unavailable(f"torch {torch.__version__} has no chunked linear_cross_entropy")
    return load("torch.nn.functional").linear_cross_entropy(hidden, weight, target, options=options())


def trl_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, beta: float
) -> Tensor:
    function = load("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
    return function.apply(hidden, weight, None, teacher_hidden, teacher_weight, None, beta)[0].mean()


def fla_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return load("fla.modules").FusedCrossEntropyLoss()(logits, target)


def torch_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def liger_rms_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> Any:
    """Liger's two ops. As in a model, the norm comes before the transpose, where it needs no copy."""
    norm = liger("rms_norm", 1e-6)
    q, k = (norm(x.transpose(1, 2), w).transpose(1, 2) for x, w in ((q, q_weight), (k, k_weight)))
    return liger("rope")(q, k, cos, sin)


# The candidates that are timed beside gradbook, `compile` and `eager`. An op needs no entry.
BY_OP: dict[str, dict[str, Callable[..., Any]]] = {
    "rms_norm": {"liger": liger("rms_norm", 1e-6), "torch_native": torch_rms_norm},
    "add_rms_norm": {"liger": liger("fused_add_rms_norm", 1e-6)},
    "rope": {"liger": liger("rope")},
    "rms_norm_rope": {"liger": liger_rms_norm_rope},
    "swiglu": {"liger": liger("swiglu")},
    "geglu": {"liger": liger("geglu")},
    "cross_entropy": {
        "gradbook_inplace": functools.partial(gb.cross_entropy, inplace_backward=True),
        "liger": liger("cross_entropy"),
        "fla": fla_cross_entropy,
    },
    "linear_cross_entropy": {
        "liger": liger("fused_linear_cross_entropy"),
        "liger_tuned": liger("fused_linear_cross_entropy", chunk_mem_const=8),  # faster, in more memory
        "torch_chunked": torch_chunked_head,
        "fla": fla_head,
        "cce": cce_head,
    },
}
