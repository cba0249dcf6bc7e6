"""The derivations in plain PyTorch: each op's `definition`, then its `forward` and `backward` by hand.

This package imports torch and nothing else. It is what runs where Triton does not, and what every kernel in
`gradbook.fused` is tested against.
"""

# isort: off
from gradbook_reference import cross_entropy, glu, labels, linear_cross_entropy, logsumexp, loss
from gradbook_reference import rms_norm, rms_norm_rope, rope, scaling
from gradbook_reference import divergence, four_bit, lora, soft_targets, sparse
from gradbook_reference import attention, sequences
from gradbook_reference import causal_conv1d, gated_rms_norm
from gradbook_reference import grouped, routing, scored_glu
from gradbook_reference import fp8, fp8_glu, fp8_norm
from gradbook_reference import delta_rule
from gradbook_reference import adamw
