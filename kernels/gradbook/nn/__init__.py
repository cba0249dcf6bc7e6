"""The ops as `torch.nn` modules."""

from gradbook.nn.attention import Attention
from gradbook.nn.experts import Experts
from gradbook.nn.gated_delta_net import GatedDeltaNet, GatedRMSNorm
from gradbook.nn.layers import GatedMLP, RMSNorm, RotaryEmbedding
from gradbook.nn.lora import LoRALinear
from gradbook.nn.losses import (
    CrossEntropyLoss,
    LinearCrossEntropyLoss,
    LinearDivergenceLoss,
    LinearSoftCrossEntropyLoss,
)
from gradbook.nn.losses import Reduction as Reduction

__all__ = [
    "Attention",
    "CrossEntropyLoss",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "GatedRMSNorm",
    "LinearCrossEntropyLoss",
    "LinearDivergenceLoss",
    "LinearSoftCrossEntropyLoss",
    "LoRALinear",
    "RMSNorm",
    "RotaryEmbedding",
]
