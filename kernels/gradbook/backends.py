"""Which code serves a call: the reference in PyTorch, or its Triton twins."""

import functools
import importlib.util
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

import gradbook_reference as r
from gradbook_reference import protocols
from gradbook_reference.loss import Loss

Backend = Literal["auto", "triton", "reference", "interpret"]
BACKENDS: tuple[str, ...] = get_args(Backend)


def _triton_is_installed() -> bool:
    try:
        return importlib.util.find_spec("triton") is not None
    except ImportError:  # an import hook blocks it
        return False


HAS_TRITON = _triton_is_installed()
_NO_TRITON = (
    "gradbook runs its slower PyTorch reference on this GPU, because Triton is not installed. torch brings "
    "Triton on Linux; on Windows, install triton-windows."
)


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Choose the code that serves every gradbook op called inside the `with` block, on this thread.

    Backward uses the backend that forward used, even after the block has ended.

    Args:
        name: `"auto"` is Triton on a GPU and the reference elsewhere. `"triton"` insists on the compiled
            kernels. `"reference"` is the plain PyTorch derivation, on any device. `"interpret"` runs the
            real Triton kernels on CPU tensors, slowly.

    Raises:
        ValueError: for any other name; and from an op, for a tensor that the backend cannot serve.

    Examples:
        >>> with gb.backend("reference"):
        ...     gb.logsumexp(torch.zeros(4))
        tensor(1.3863)
    """
    if name not in BACKENDS:
        raise ValueError(f"backend: name is {name!r}, but must be one of {BACKENDS}")
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def use_triton(x: Tensor) -> bool:
    """Whether the Triton twins serve `x` under the current backend. The device decides how it then runs."""
    name = _choice.name
    if name == "auto":
        if HAS_TRITON:
            return x.is_cuda
        if x.is_cuda and not torch.compiler.is_compiling():  # Python shows it once
            warnings.warn(_NO_TRITON, stacklevel=1)
        return False
    if name == "reference":
        return False
    if not HAS_TRITON:
        raise ValueError(f"backend {name!r} needs Triton, which is not installed; use 'reference'")
    if name == "triton" and not x.is_cuda:
        raise ValueError(
            f"backend 'triton' needs tensors on a GPU, but got one on {x.device}; "
            "'interpret' runs the same kernels on the CPU"
        )
    if name == "interpret" and not x.is_cpu:
        raise ValueError(f"backend 'interpret' needs tensors on the CPU, but got one on {x.device}")
    return True


class Implementation(NamedTuple):
    """The reference modules, or their twins."""

    glu: protocols.GLU
    rms_norm: protocols.RMSNorm
    rope: protocols.RoPE
    rms_norm_rope: protocols.RMSNormRoPE
    logsumexp: protocols.LogSumExp
    cross_entropy: protocols.CrossEntropy
    linear_cross_entropy: protocols.LinearCrossEntropy
    labels: protocols.LabelReader
    scaling: protocols.Scaling
    Loss: type[Loss]
    divergence: protocols.Divergence
    sparse: protocols.Sparse
    soft_targets: protocols.SoftTargets
    lora: protocols.LoRA
    four_bit: protocols.Dequantiser
    sequences: protocols.Sequences
    attention: protocols.Attention
    delta_rule: protocols.DeltaRule
    causal_conv1d: protocols.CausalConv1d
    gated_rms_norm: protocols.GatedRMSNorm
    routing: protocols.Routing
    grouped: protocols.Grouped
    scored_glu: protocols.ScoredGLU
    fp8: protocols.Fp8Casts
    fp8_glu: protocols.Fp8GLU
    fp8_norm: protocols.Fp8Norm
    adamw: protocols.AdamW


@functools.cache
def implementation(fused: bool) -> Implementation:
    """The twins if `fused`, else the reference. Triton is first imported here."""
    if fused:
        from gradbook import fused as f

        return Implementation(
            f.glu, f.rms_norm, f.rope, f.rms_norm_rope, f.logsumexp, f.cross_entropy, f.linear_cross_entropy,
            f.labels, f.scaling, f.loss.Loss, f.divergence, f.sparse, f.soft_targets, f.lora, f.four_bit,
            f.sequences, f.attention, f.delta_rule, f.causal_conv1d, f.gated_rms_norm,
            f.routing, f.grouped, f.scored_glu, f.fp8, f.fp8_glu, f.fp8_norm, f.adamw,
        )  # fmt: skip
    return Implementation(
        r.glu, r.rms_norm, r.rope, r.rms_norm_rope, r.logsumexp, r.cross_entropy, r.linear_cross_entropy,
        r.labels, r.scaling, r.loss.Loss, r.divergence, r.sparse, r.soft_targets, r.lora, r.four_bit,
        r.sequences, r.attention, r.delta_rule, r.causal_conv1d, r.gated_rms_norm,
        r.routing, r.grouped, r.scored_glu, r.fp8, r.fp8_glu, r.fp8_norm, r.adamw,
    )  # fmt: skip
