"""What the delta rule's kernels share: their products, and the layout of what they hand each other.

Like keys make a chunk's updates large and their sum small, so a rounding of an update to bfloat16 is
magnified. Such a matrix goes into a matmul in two parts: its value in bfloat16, and what that has dropped.
A pair of parts is `(high, low)`. In the other dtypes, `low` is not used: what kernels hand each other is
float32 or float64. For float16, `dot` itself cuts both of its operands in two.

`F`, in every kernel, is the `Form` of `delta_rule_plan.py`.
"""

import triton
import triton.language as tl

from gradbook.fused.chunks import own, read, write
from gradbook.fused.elementary import exp


@triton.jit
def zeros(ROWS: tl.constexpr, COLS: tl.constexpr, F: tl.constexpr):
    return tl.zeros((ROWS, COLS), F.wide)


@triton.jit
def halves(x):
    """float32 as two parts in bfloat16. It is rounded on its bits, which is quicker than converting twice."""
    high = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)  # (eq: split)


@triton.jit
def dot(a, b, total, F: tl.constexpr):
    """total + a b, with a and b rounded for the tensor cores. `total` may be None."""
    if F.precision == "halves" and a.dtype == tl.float16 and b.dtype == tl.float16:
        return tl.dot(a, b, total)
    elif F.precision == "halves":
        a_high, a_low = halves(a.to(tl.float32))
        b_high, b_low = halves(b.to(tl.float32))
        return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high, total)))
    else:
        return tl.dot(a.to(F.narrow), b.to(F.narrow), total, input_precision=F.precision, out_dtype=F.wide)


@triton.jit
def split(x, F: tl.constexpr):
    if F.splits:
        return halves(x)
    else:
        return x, x


@triton.jit
def joined(parts, F: tl.constexpr):
    x = parts[0].to(F.wide)
    if F.splits:
        x += parts[1].to(F.wide)
    return x


@triton.jit
def transposed(parts):
    return tl.trans(parts[0]), tl.trans(parts[1])


@triton.jit
def parts_dot(parts, b, total, F: tl.constexpr):
    """total + (high + low) b."""
    if F.splits:
        total = dot(parts[1], b, total, F)  # (eq: split)
    return dot(parts[0], b, total, F)  # (eq: split)


@triton.jit
def fine_dot(a_parts, b_parts, F: tl.constexpr):
    """The product of two pairs of parts. low · low is too small to count."""
    total = parts_dot(a_parts, b_parts[0], None, F)
    if F.splits:
        total = dot(a_parts[0], b_parts[1], total, F)
    return total


@triton.jit
def read_own(X, start, length, head, cols, WIDTH: tl.constexpr, F: tl.constexpr):
    return read(own(X, start, head, F.heads, WIDTH), length, cols, F.chunk, WIDTH)


@triton.jit
def write_own(X, start, length, head, cols, value, WIDTH: tl.constexpr, F: tl.constexpr):
    write(own(X, start, head, F.heads, WIDTH), length, cols, value, WIDTH)


@triton.jit
def read_parts(PARTS, start, length, head, cols, WIDTH: tl.constexpr, F: tl.constexpr):
    high = read_own(PARTS[0], start, length, head, cols, WIDTH, F)
    low = high
    if F.splits:
        low = read_own(PARTS[1], start, length, head, cols, WIDTH, F)
    return high, low


@triton.jit
def write_parts(PARTS, start, length, head, cols, value, WIDTH: tl.constexpr, F: tl.constexpr):
    high, low = split(value, F)
    write_own(PARTS[0], start, length, head, cols, high, WIDTH, F)
    if F.splits:
        write_own(PARTS[1], start, length, head, cols, low, WIDTH, F)


@triton.jit
def state_view(STATES, start, head, F: tl.constexpr):
    """The view of the state that enters the chunk at `start`, or of the gradient of the one that leaves it.

    A sequence's first state is 0, and so is its last gradient: neither is stored. Each of the others borders
    on a full chunk of its own, so no two share `start // chunk`.
    """
    place = tl.cast(start // F.chunk, tl.int64) * F.heads + head
    return STATES + place * (F.key_width * F.value_width), F.value_width


@triton.jit
def read_state(STATES, start, head, cols, is_stored, F: tl.constexpr):
    return read(
        state_view(STATES, start, head, F), tl.where(is_stored, F.key_width, 0), cols, F.keys, F.value_width
    )


# FACTORS is [heads, 4, tokens]. These are its four numbers for each token.
SUMMED_G, BETA, Q_FACTOR, K_FACTOR = map(tl.constexpr, range(4))


@triton.jit
def factor_at(FACTORS, WHICH: tl.constexpr, head, token, tokens):
    return FACTORS + tl.cast(4 * head + WHICH, tl.int64) * tokens + token


@triton.jit
def read_factors(FACTORS, start, length, head, tokens, F: tl.constexpr):
    """g summed from the chunk's start, beta, and what q and k are to be multiplied by."""
    i = tl.arange(0, F.chunk)
    return (
        tl.load(factor_at(FACTORS, SUMMED_G, head, start, tokens) + i, i < length, other=0.0),
        tl.load(factor_at(FACTORS, BETA, head, start, tokens) + i, i < length, other=0.0),
        tl.load(factor_at(FACTORS, Q_FACTOR, head, start, tokens) + i, i < length, other=0.0),
        tl.load(factor_at(FACTORS, K_FACTOR, head, start, tokens) + i, i < length, other=0.0),
    )


@triton.jit
def read_total_g(FACTORS, start, length, head, tokens, COPIES: tl.constexpr):
    """g summed over the chunk. As a vector it is fetched ahead of its turn in a loop, as a scalar is not."""
    last = start + tl.minimum(tl.arange(0, COPIES) + length, length) - 1
    return tl.load(factor_at(FACTORS, SUMMED_G, head, last, tokens))


@triton.jit
def decay_of(summed_g, length):
    """Subtracting before exp keeps every value at most 1."""
    i = tl.arange(0, summed_g.shape[0])
    reaches = tl.where(i < length, i, -1)[:, None] >= i[None, :]
    return tl.where(reaches, exp(summed_g[:, None] - summed_g[None, :]), 0.0)  # (eq: decay)


@triton.jit
def below_diagonal(x):
    i = tl.arange(0, x.shape[0])
    return tl.where(i[:, None] > i[None, :], x, 0.0)


@triton.jit
def diagonal(x):
    i = tl.arange(0, x.shape[0])
    return tl.sum(tl.where(i[:, None] == i[None, :], x, 0.0), 1)


@triton.jit
def inverse_norm(squares):
    return 1 / tl.sqrt(squares + 1e-6)
