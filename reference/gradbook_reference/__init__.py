"""The derivations in plain PyTorch: each op's `definition`, then its `forward` and `backward` by hand.

This package imports torch and nothing else. It is what runs where Triton does not, and what every kernel in
`gradbook.fused` is tested against.
"""

# isort: off
from gradbook_reference import cross_entropy, glu, labels, linear_cross_entropy, logsumexp, loss
from gradbook_reference import rms_norm, rms_norm_rope, rope, scaling
from gradbook_reference import divergence, four_bit, lora, soft_targets, sparse
from gradbook_reference import adamw
