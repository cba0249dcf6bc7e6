"""Other libraries' ops, behind our signatures. Each is imported on first use and runs at its defaults,
unless its name says otherwise.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gradbook as gb
from gradbook.bench.compiler import Compiled
from gradbook.measure import eager

DISTRIBUTIONS = (
    "peft", "bitsandbytes", "unsloth", "liger-kernel", "nvidia-cutlass-dsl", "fla-core", "cut-cross-entropy",
    "trl", "flashoptim", "torchao",
)  # fmt: skip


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


def liger_sm90_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Liger's head for Hopper, which is written in CuTe DSL."""
    if not installed("cutlass"):
        raise Unavailable("liger-kernel[cutedsl] is not installed")
    module = load("liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90")
    return module.LigerFusedLinearCrossEntropySM90Function.apply(hidden, weight, target)


def fla_head(hidden: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    return load("fla.modules").FusedLinearCrossEntropyLoss(**options)(hidden[None], target[None], weight)


def cce_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return load("cut_cross_entropy").linear_cross_entropy(hidden, weight, target)


def torch_chunked_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    if options is None:
        raise Unavailable(f"torch {torch.__version__} has no chunked linear_cross_entropy")
    return load("torch.nn.functional").linear_cross_entropy(hidden, weight, target, options=options())


class AutoChunkedHead(Compiled):
    """The eager head, compiled with Inductor's auto-chunker.

    By default that leaves a product whole unless it is 8 times its inputs' size, which a wide head's is not.
    """

    def __init__(self) -> None:
        settings = {"auto_chunker.enable": True, "auto_chunker.amplify_ratio_threshold": 0}
        super().__init__(eager.linear_cross_entropy, inductor=settings)

    def __call__(self, *args: Any) -> Any:
        if not hasattr(load("torch._inductor.config"), "auto_chunker"):
            raise Unavailable(f"torch {torch.__version__} has no auto-chunker")
        return super().__call__(*args)


def trl_logprobs(hidden: Tensor, weight: Tensor, target: Tensor, outputs: tuple[str, ...]) -> Tensor:
    utils = load("trl.trainer.utils")
    function, chunk = utils._ChunkedLogProbFunction, utils._CHUNKED_LOGPROB_CHUNK_SIZE
    return function.apply(hidden, weight, None, target, 1.0, chunk, None, 1.0, outputs)[0]


def trl_head(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return -trl_logprobs(hidden, weight, target, ("log_probs",)).mean()


def trl_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, beta: float
) -> Tensor:
    function = load("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
    return function.apply(hidden, weight, None, teacher_hidden, teacher_weight, None, beta)[0].mean()


@functools.cache
def lift_fla_refusal() -> bool:
    """Lets fla's backward run where it refuses to, so that it can be timed. Returns whether it refused."""
    module = load("fla.ops.common.chunk_o")
    refuses = module.IS_NVIDIA_HOPPER and module.TRITON_ABOVE_3_4_0 and not module.TRITON_ABOVE_3_7_1
    if refuses:
        module.TRITON_ABOVE_3_7_1 = True
    return refuses


def fla_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return load("fla.modules").FusedCrossEntropyLoss()(logits, target)


def fla_causal_conv1d(x: Tensor, weight: Tensor) -> Tensor:
    return load("fla.modules.causal_conv1d").causal_conv1d(x, weight, activation="silu")[0]


def fla_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return load("fla.modules.norm.fused_norm_gate").rms_norm_gated(x, gate, weight, None, eps=1e-6)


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
    "gated_rms_norm": {"fla": fla_gated_rms_norm},
    "causal_conv1d": {"fla": fla_causal_conv1d},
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
        "liger_sm90": liger_sm90_head,
        "torch_chunked": torch_chunked_head,
        "compile_chunked": AutoChunkedHead(),
        "trl": trl_head,
        # fla sums dW in float32 by default, and we do not. So each is also timed at the other's precision.
        "fla": fla_head,
        "gradbook_fp32": functools.partial(gb.linear_cross_entropy, accumulate_fp32=True),
        "fla_bf16": functools.partial(fla_head, accumulate_grad_in_fp32=False),
        "cce": cce_head,
    },
}
