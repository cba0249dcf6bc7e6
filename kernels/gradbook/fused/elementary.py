"""Small pieces of arithmetic that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def upcast(x):
    """x in its compute dtype: float32, or float64 for float64."""
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def exp(x):
    """eˣ in two instructions. `tl.exp` spends three more on results below 1e-38, which here become 0."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def log1p(x):
    """log(1 + x). For a small x, the quotient gives back what the sum has rounded away."""
    y = 1 + x
    return tl.where(y == 1, x, tl.log(y) * tl.where(x < 1, x / (y - 1), 1))


@triton.jit
def tanh(x):
    """tanh, to a relative error near 1e-6 (1e-13 in float64), and ±1 where e²ˣ overflows."""
    far = 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1)  # cancels near 0, so see `near`  (eq: tanh-far)
    near = x + x * (x * x) * ((x * x) * (2 / 15) - 1 / 3)  # (eq: tanh-near)
    return tl.where(tl.abs(x) < (2**-8 if x.dtype == tl.float64 else 0.125), near, far)


@triton.jit
def sigmoid(x):
    """1 / (1 + e⁻ˣ), and 0 where e⁻ˣ overflows."""
    return 1 / (1 + tl.exp2(x * -1.4426950408889634))
