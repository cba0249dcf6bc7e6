"""From a raw logit z to the logit u that softmax sees: a scale, then an optional soft cap."""

import triton
import triton.language as tl

from gradbook.fused.elementary import tanh


@triton.jit
def scale_and_cap(z, scale, cap):
    """u = cap · tanh(scale · z / cap), or scale · z without a cap."""
    if cap is None:
        return z * scale
    else:
        return cap * tanh(z * (scale / cap))


@triton.jit
def slope(u, scale, cap):
    """du/dz = scale · (1 − (u / cap)²), factored so that it is exactly 0 where the cap saturates."""
    if cap is None:
        return tl.full(u.shape, scale, u.dtype)  # a bare constant would come back as a float32
    else:
        return (cap - u) * (cap + u) * (scale / cap / cap)
