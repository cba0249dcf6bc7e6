"""The memory-hungry steps of LLM training: derived in PyTorch, shipped as Triton kernels.

Importing this package needs torch alone. Triton is loaded by the first call that uses it.
"""

from gradbook import nn
from gradbook.backends import backend
from gradbook.ops.causal_lm_loss import causal_lm_loss
from gradbook.ops.cross_entropy import cross_entropy
from gradbook.ops.glu import geglu, situ_glu, swiglu
from gradbook.ops.glu_linear import glu_linear
from gradbook.ops.launch import launch
from gradbook.ops.linear_cross_entropy import linear_cross_entropy
from gradbook.ops.linear_divergence import linear_divergence
from gradbook.ops.linear_soft_cross_entropy import linear_soft_cross_entropy
from gradbook.ops.linear_token_stats import linear_logprobs, linear_token_stats
from gradbook.ops.logsumexp import logsumexp
from gradbook.ops.lora_linear import lora_linear
from gradbook.ops.rms_norm import add_rms_norm, rms_norm
from gradbook.ops.rms_norm_rope import rms_norm_rope
from gradbook.ops.rope import rope
from gradbook.ops.tiled_mlp import tiled_mlp
from gradbook_reference.loss import LossStats
from gradbook_reference.token_stats import TokenStats

__version__ = "0.2.0"

__all__ = [
    "LossStats",
    "TokenStats",
    "add_rms_norm",
    "backend",
    "causal_lm_loss",
    "cross_entropy",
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
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "situ_glu",
    "swiglu",
    "tiled_mlp",
]
