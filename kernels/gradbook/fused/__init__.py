"""The Triton twins of `gradbook_reference`, and the device functions and tile shapes that they share.

A twin has the module name, function name and signature of its reference, whose docstring serves both.
On CPU tensors the kernels run in Triton's interpreter. Importing any module here imports Triton.
"""

# isort: off
from gradbook.fused import cross_entropy, glu, labels, linear_cross_entropy, logsumexp, loss
from gradbook.fused import rms_norm, rms_norm_rope, rope, scaling
from gradbook.fused import divergence, four_bit, lora, soft_targets, sparse
from gradbook.fused import attention, sequences
from gradbook.fused import causal_conv1d, gated_rms_norm
from gradbook.fused import grouped, routing, scored_glu
from gradbook.fused import fp8, fp8_glu, fp8_norm
from gradbook.fused import delta_rule
from gradbook.fused import adamw
