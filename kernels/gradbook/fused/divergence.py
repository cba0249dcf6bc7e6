"""The divergence between a student's softmax q and a teacher's softmax p, in passes over both logits.

Either KL takes one pass for its statistics, and JSD two: its mixture needs both normalisers first.
`rest` is 1 − β, which the host works out before β is rounded to float32.

The compiler may not fuse a multiplication with an addition here. It could do so for one model and not for
the other, and a student that equals its teacher would then not get exactly 0.
"""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.cross_entropy import times
from gradbook.fused.elementary import exp, upcast
from gradbook.fused.logsumexp import INF, finite
from gradbook.fused.matrix import at
from gradbook.fused.softcap import scale_and_cap, slope
from gradbook.fused.tiling import along_few_rows, over_tiles, these_rows, this_tile
from gradbook.runtime.launch import card, launch
from gradbook_reference import divergence as reference
from gradbook_reference.divergence import Logits, Statistics

FARTHEST = tl.constexpr(reference.FARTHEST)


@triton.jit
def expected(probability, log_ratio):
    """A term of a KL: 0 for a class that cannot occur, and ∞ for one that only the other model rules out."""
    return tl.where(log_ratio == INF, INF, times(probability, log_ratio))  # (eq: guard)


@triton.jit
def over_mixture(log_ratio, beta, rest):
    """log(q/m) and log(p/m), from log(q/p). a is the model with the larger share of m, and b the other."""
    a_over_b = tl.where(beta <= rest, log_ratio, -log_ratio)
    clamped = tl.maximum(a_over_b, -FARTHEST)
    b_over_a = exp(-clamped)
    x = tl.where(beta <= rest, beta * (b_over_a - 1), rest * (b_over_a - 1))
    y = 1 + x  # and the next line gives back what this sum rounds away
    m_over_a = tl.log(y) + tl.where(x < 1, x - (y - 1), 0)  # (eq: mixture)
    a_over_m, b_over_m = tl.minimum(a_over_b + FARTHEST, 0) - m_over_a, -clamped - m_over_a  # (eq: mixture)
    return tl.where(beta <= rest, a_over_m, b_over_m), tl.where(beta <= rest, b_over_m, a_over_m)


@triton.jit
def capped(model, row, col, n_rows, width, stride):
    """A tile of the logits that softmax sees, with −∞ beyond the last class."""
    z = tl.load(at(model.z, row, col, (stride, 1)), (row < n_rows) & (col < width), 0)
    if model.bias is not None:
        z += upcast(tl.load(model.bias + col, col < width, 0))
    return tl.where(col < width, scale_and_cap(z, model.scale, model.cap), -INF)


@triton.jit
def advance(top, u):
    """The new maximum, the tile's gaps below it, and the old maximum's gap and its exponential."""
    new_top = tl.maximum(top, tl.max(u, 1))
    shift = finite(new_top)
    return new_top, u - shift[:, None], finite(top) - shift, exp(top - shift)


@triton.jit(do_not_specialize=["n_rows"])
def statistics_kernel(
    student, teacher, out, beta, rest, n_rows, width, stride,
    KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    row, lane = these_rows(ROWS), tl.arange(0, BLOCK)[None, :]
    zero = tl.zeros((ROWS,), student.z.dtype.element_ty)
    top_q, top_p, sum_q, sum_p, moment, ratios = zero - INF, zero - INF, zero, zero, zero, zero
    for start in tl.range(0, width, BLOCK, num_stages=STAGES):
        u = capped(student, row[:, None], start + lane, n_rows, width, stride)
        v = capped(teacher, row[:, None], start + lane, n_rows, width, stride)
        top_q, gap_q, drop_q, keep_q = advance(top_q, u)
        top_p, gap_p, drop_p, keep_p = advance(top_p, v)
        e_q, e_p = exp(gap_q), exp(gap_p)
        if KIND == "forward":  # Σ e_p · (gap_p − gap_q). New maxima move every earlier gap by the same drop
            ratios = expected(keep_p, ratios + sum_p * (drop_p - drop_q))  # (eq: running)
            ratios += tl.sum(expected(e_p, gap_p - gap_q), 1)  # (eq: running)
        if KIND == "reverse":
            ratios = expected(keep_q, ratios + sum_q * (drop_q - drop_p))
            ratios += tl.sum(expected(e_q, gap_q - gap_p), 1)
        moment = keep_q * (moment + sum_q * drop_q) + tl.sum(times(e_q, gap_q), 1)
        sum_q, sum_p = keep_q * sum_q + tl.sum(e_q, 1), keep_p * sum_p + tl.sum(e_p, 1)
    top_q, top_p, log_sum_q, log_sum_p = finite(top_q), finite(top_p), tl.log(sum_q), tl.log(sum_p)
    if KIND == "forward":
        divergence, student_kl = ratios / sum_p - (log_sum_p - log_sum_q), zero  # (eq: forward-kl)
    elif KIND == "reverse":
        student_kl = ratios / sum_q - (log_sum_q - log_sum_p)  # (eq: reverse-kl)
        divergence = student_kl
    else:
        student_kl, teacher_kl = zero, zero
        for start in tl.range(0, width, BLOCK, num_stages=STAGES):
            gap_q = capped(student, row[:, None], start + lane, n_rows, width, stride) - top_q[:, None]
            gap_p = capped(teacher, row[:, None], start + lane, n_rows, width, stride) - top_p[:, None]
            log_ratio = (gap_q - gap_p) - (log_sum_q - log_sum_p)[:, None]
            e_q, e_p = exp(gap_q), exp(gap_p)
            q_over_m, p_over_m = over_mixture(log_ratio, beta, rest)
            student_kl += tl.sum(times(e_q, q_over_m), 1)  # (eq: jsd)
            teacher_kl += tl.sum(times(e_p, p_over_m), 1)  # (eq: jsd)
        student_kl /= sum_q
        divergence = beta * teacher_kl / sum_p + rest * student_kl  # (eq: jsd)
    divergence, entropy = tl.where(divergence < 0, 0, divergence), log_sum_q - moment / sum_q
    results = top_q, log_sum_q, top_p, log_sum_p, divergence, student_kl, entropy
    for i in tl.static_range(len(results)):
        tl.store(out[i] + row, results[i], row < n_rows)


@triton.jit(do_not_specialize=["n_rows"])
def gradient_kernel(
    student, teacher, stats, DZ, beta, rest, n_rows, width, stride, dz_strides,
    KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, col = this_tile(width, ROWS, BLOCK)
    inside = row < n_rows
    u, v = capped(student, row, col, n_rows, width, stride), capped(teacher, row, col, n_rows, width, stride)
    gap_q, gap_p = u - tl.load(stats.top_q + row, inside), v - tl.load(stats.top_p + row, inside)
    log_sum_q, log_sum_p = tl.load(stats.log_sum_q + row, inside), tl.load(stats.log_sum_p + row, inside)
    q, kl = exp(gap_q - log_sum_q), tl.load(stats.student_kl + row, inside)
    log_ratio = (gap_q - gap_p) - (log_sum_q - log_sum_p)
    if KIND == "forward":
        du = q - exp(gap_p - log_sum_p)  # (eq: d-forward-kl)
    elif KIND == "reverse":
        du = tl.where(kl == INF, 0, times(q, log_ratio - kl))  # (eq: d-reverse-kl)
    else:
        du = rest * times(q, over_mixture(log_ratio, beta, rest)[0] - kl)  # (eq: d-jsd)
    dz = times(tl.load(stats.upstream + row, inside), du) * slope(u, student.scale, student.cap)
    tl.store(at(DZ, row, col, dz_strides), dz, inside & (col < width))


def _kind(beta: float) -> str:
    return "forward" if beta == 0 else "reverse" if beta == 1 else "jsd"


def forward(student: Logits, teacher: Logits, beta: float) -> Statistics:
    z = student.z
    stats = Statistics(*[z.new_empty(len(z)) for _ in Statistics._fields[:-1]])
    grid, settings = along_few_rows(z)
    # A program that has its SM to itself must prefetch its tiles. Shared memory has no room for biases too.
    is_alone = card(z).arch == "sm90" and grid[0] <= card(z).processors
    settings["STAGES"] = 3 if is_alone and student.bias is None and teacher.bias is None else 1
    launch(statistics_kernel, grid, z)(
        student, teacher, stats, beta, 1 - beta, *z.shape, z.stride(0),
        KIND=_kind(beta), enable_fp_fusion=False, **settings,
    )  # fmt: skip
    return stats


def backward(student: Logits, teacher: Logits, beta: float, stats: Statistics, out: Tensor) -> None:
    z = student.z
    grid, settings = over_tiles(z)
    launch(gradient_kernel, grid, z)(
        student, teacher, stats, out, beta, 1 - beta, *z.shape, z.stride(0), out.stride(),
        KIND=_kind(beta), enable_fp_fusion=False, **settings,
    )  # fmt: skip
