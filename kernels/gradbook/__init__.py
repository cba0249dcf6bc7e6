"""The memory-hungry steps of LLM training: derived in PyTorch, shipped as Triton kernels.

Importing this package needs torch alone. Triton is loaded by the first call that uses it.
"""

from gradbook import nn, optim
from gradbook.backends import backend
from gradbook.ops.core.launch import launch
from gradbook.ops.experts.experts import experts
from gradbook.ops.head.causal_lm_loss import causal_lm_loss
from gradbook.ops.head.linear_cross_entropy import linear_cross_entropy
from gradbook.ops.head.linear_divergence import linear_divergence
from gradbook.ops.head.linear_soft_cross_entropy import linear_soft_cross_entropy
from gradbook.ops.head.linear_token_stats import linear_logprobs, linear_token_stats
from gradbook.ops.layers.gated_rms_norm import gated_rms_norm
from gradbook.ops.layers.glu import clamped_swiglu, geglu, situ_glu, swiglu
from gradbook.ops.layers.rms_norm import add_rms_norm, rms_norm
from gradbook.ops.layers.rms_norm_rope import rms_norm_rope
from gradbook.ops.layers.rope import rope
from gradbook.ops.linear.fp8_linear import fp8_linear
from gradbook.ops.linear.glu_linear import glu_linear
from gradbook.ops.linear.lora_linear import lora_linear
from gradbook.ops.linear.tiled_mlp import tiled_mlp
from gradbook.ops.losses.cross_entropy import cross_entropy
from gradbook.ops.losses.logsumexp import logsumexp
from gradbook.ops.mixers.attention import attention
from gradbook.ops.mixers.causal_conv1d import causal_conv1d
from gradbook.ops.mixers.delta_rule import gated_delta_rule
from gradbook_reference.four_bit import FourBitStack
from gradbook_reference.loss import LossStats
from gradbook_reference.token_stats import TokenStats

__version__ = "0.2.0"

__all__ = [
    "FourBitStack",
    "LossStats",
    "TokenStats",
    "add_rms_norm",
    "attention",
    "backend",
    "causal_conv1d",
    "causal_lm_loss",
    "clamped_swiglu",
    "cross_entropy",
    "experts",
    "fp8_linear",
    "gated_delta_rule",
    "gated_rms_norm",
    "geglu",
    "glu_linear",
    "launch",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_logprobs",
    "linear_soft_cross_entropy",
    "linear_token_stats",
    "logsumexp",
    "lora_linear",
    "nn",
    "optim",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "situ_glu",
    "swiglu",
    "tiled_mlp",
]
