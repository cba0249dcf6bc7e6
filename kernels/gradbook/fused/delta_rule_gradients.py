"""The delta rule's gradients, once both scans are done. Chunks no longer depend on each other.

`pairs_kernel` does what lies between two tokens of a chunk. `dq_kernel` and `dk_kernel` add what goes through
the states, and sum over the heads that share a key, in a fixed order. Each of the three adds its terms to dg.
"""

import triton
import triton.language as tl

from gradbook.fused import delta_rule_parts as p
from gradbook.fused.chunks import chunks_in, given, own, read, sequence_of, write
from gradbook.fused.delta_rule_parts import dot, fine_dot, parts_dot, split, transposed
from gradbook.fused.elementary import exp


@triton.jit
def of_tokens(X, start, head, F: tl.constexpr):
    """The addresses of a chunk in a contiguous [tokens, heads]."""
    return X + tl.cast(start + tl.arange(0, F.chunk), tl.int64) * F.heads + head


@triton.jit
def sum_from(x):
    """For each t, the sum of x at t and after."""
    return tl.cumsum(x, 0, reverse=True)


@triton.jit(do_not_specialize=["seq", "tokens"])
def pairs_kernel(
    DO, Q, K, FACTORS, UPDATES, ERRORS, DSTEPS, DQK, DKK, DV, DG, DBETA, BOUNDS, seq, tokens,
    F: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """DQK and DKK are the gradients of q kᵀ and k kᵀ, for q and k as they are stored."""
    head = tl.program_id(0) % F.heads
    i, keys = tl.arange(0, F.chunk), tl.arange(0, F.keys)
    start, chunks = chunks_in(BOUNDS, tl.program_id(0) // F.heads, tokens, F.chunk)
    for _ in tl.range(chunks, disable_licm=True):
        length = tl.minimum(sequence_of(BOUNDS, start)[1] - start, F.chunk)
        row, position = start // seq, start % seq
        beta = p.read_factors(FACTORS, start, length, head, tokens, F)[1]
        updates = transposed(p.read_parts(UPDATES, start, length, head, i, F.chunk, F))
        q = read(given(Q, row, position, head // F.group), length, keys, F.chunk, F.key_width)
        k = read(given(K, row, position, head // F.group), length, keys, F.chunk, F.key_width)

        # The updates are never formed, or rounded: x · updatesᵀ is (x · errorᵀ) · UPDATESᵀ.
        do_error, dstep_error = p.zeros(F.chunk, F.chunk, F), p.zeros(F.chunk, F.chunk, F)
        for col in tl.range(0, F.value_width, COLS, num_stages=STAGES, disable_licm=True):
            cols = col + tl.arange(0, COLS)
            do = read(given(DO, row, position, head), length, cols, F.chunk, F.value_width)
            error = p.read_own(ERRORS, start, length, head, cols, F.value_width, F)
            dstep = p.joined(p.read_parts(DSTEPS, start, length, head, cols, F.value_width, F), F)
            do_error = dot(do, tl.trans(error), do_error, F)
            dstep_error = parts_dot(split(dstep, F), tl.trans(error), dstep_error, F)
            dv = beta[:, None] * dstep  # (eq: dv)
            p.write_own(DV, start, length, head, cols, dv, F.value_width, F)

        dbeta = p.diagonal(dstep_error)  # (eq: dbeta)
        dstep_update = fine_dot(split(dstep_error, F), updates, F)
        dscores = fine_dot(split(do_error, F), updates, F)  # (eq: dscores)
        summed_g, _beta, q_factor, k_factor = p.read_factors(FACTORS, start, length, head, tokens, F)
        decay = p.decay_of(summed_g, length) * k_factor[None, :]
        dqk = dscores * decay * q_factor[:, None]
        dkk = -p.below_diagonal(dstep_update * decay * k_factor[:, None])  # but for beta  (eq: doverlap)
        p.write_parts(DQK, start, length, head, i, dqk, F.chunk, F)
        p.write_own(DKK, start, length, head, i, beta[:, None] * dkk, F.chunk, F)  # (eq: doverlap)

        pairs = dkk * dot(k, tl.trans(k), None, F)
        tl.store(of_tokens(DBETA, start, head, F), dbeta + tl.sum(pairs, 1), i < length)  # (eq: dbeta)
        pairs = beta[:, None] * pairs + p.below_diagonal(dqk * dot(q, tl.trans(k), None, F))  # (eq: paths)
        dg = sum_from(tl.sum(pairs, 1) - tl.sum(pairs, 0))  # (eq: dg)
        tl.store(of_tokens(DG, start, head, F), dg, i < length)
        start += length


@triton.jit
def write_head_gradient(DX, dx, view, start, length, key_head, F: tl.constexpr):
    """`dx` has the norm's factor already. What remains is to take out its part along x."""
    if F.normalize:
        x = read(view, length, tl.arange(0, F.keys), F.chunk, F.key_width).to(F.wide)
        factor = p.inverse_norm(tl.sum(x * x, 1))
        dx -= (tl.sum(dx * x, 1) * factor * factor)[:, None] * x  # (eq: dnorm)
    target = own(DX, start, key_head, F.heads // F.group, F.key_width)
    write(target, length, tl.arange(0, F.keys), dx, F.key_width)


@triton.jit(do_not_specialize=["seq", "tokens"])
def dq_kernel(
    DO, Q, K, FACTORS, STATES, DSTEPS, DQK, DG_SO_FAR, DQ, DG, BOUNDS, seq, tokens,
    F: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program takes one key head of a chunk, and in turn each head that it serves."""
    key_heads: tl.constexpr = F.heads // F.group
    key_head = tl.program_id(0) % key_heads
    i, keys = tl.arange(0, F.chunk), tl.arange(0, F.keys)
    start, chunks = chunks_in(BOUNDS, tl.program_id(0) // key_heads, tokens, F.chunk)
    for _ in tl.range(chunks, disable_licm=True):
        first, end = sequence_of(BOUNDS, start)
        length, row, position = tl.minimum(end - start, F.chunk), start // seq, start % seq
        q = read(given(Q, row, position, key_head), length, keys, F.chunk, F.key_width)
        k = read(given(K, row, position, key_head), length, keys, F.chunk, F.key_width)
        dq = p.zeros(F.chunk, F.keys, F)
        for head in tl.range(key_head * F.group, (key_head + 1) * F.group, disable_licm=True):
            summed_g, beta, q_factor, k_factor = p.read_factors(FACTORS, start, length, head, tokens, F)
            dqk = p.read_parts(DQK, start, length, head, i, F.chunk, F)
            dq = parts_dot(dqk, k, dq, F)  # (eq: dq)
            from_start = exp(summed_g) * q_factor
            by_queries, by_keys = tl.zeros_like(beta), tl.zeros_like(beta)
            for col in tl.range(0, F.value_width, COLS, num_stages=STAGES, disable_licm=True):
                cols = col + tl.arange(0, COLS)
                state = p.read_state(STATES, start, head, cols, start > first, F)
                do = read(given(DO, row, position, head), length, cols, F.chunk, F.value_width)
                dread = from_start[:, None] * do.to(F.wide)
                dstep = p.joined(p.read_parts(DSTEPS, start, length, head, cols, F.value_width, F), F)
                by_queries += tl.sum(dread * dot(q, state, None, F), 1)
                by_keys += tl.sum(dstep * dot(k, state, None, F), 1)
                dq = dot(dread, tl.trans(state), dq, F)  # (eq: dq)
            dg = tl.load(of_tokens(DG_SO_FAR, start, head, F), i < length, other=0.0)
            entering = by_queries - exp(summed_g) * k_factor * beta * by_keys  # (eq: paths)
            tl.store(of_tokens(DG, start, head, F), dg + sum_from(entering), i < length)  # (eq: dg)
        write_head_gradient(DQ, dq, given(Q, row, position, key_head), start, length, key_head, F)
        start += length


@triton.jit
def state_times_gradient(STATES, DSTATES, start, head, F: tl.constexpr, STAGES: tl.constexpr):
    """The sum of their products. Each lies in one piece, which is read as a vector."""
    size: tl.constexpr = F.key_width * F.value_width
    at = tl.arange(0, 4096)
    total = tl.zeros_like(at).to(F.wide)
    for first in tl.range(0, size, 4096, num_stages=2 * STAGES - 1, disable_licm=True):
        state = tl.load(p.state_view(STATES, start, head, F)[0] + first + at, first + at < size, other=0.0)
        dstate = tl.load(p.state_view(DSTATES, start, head, F)[0] + first + at, first + at < size, other=0.0)
        total += state.to(F.wide) * dstate.to(F.wide)
    return tl.sum(total)


@triton.jit(do_not_specialize=["seq", "tokens"])
def dk_kernel(
    Q, K, FACTORS, UPDATES, STATES, ERRORS, DSTATES, DV, DQK, DKK, DG_SO_FAR, DK, DG, BOUNDS, seq, tokens,
    F: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """As `dq_kernel`. A key reads the state that enters its chunk, and writes to the one that leaves."""
    key_heads: tl.constexpr = F.heads // F.group
    key_head = tl.program_id(0) % key_heads
    i, keys = tl.arange(0, F.chunk), tl.arange(0, F.keys)
    start, chunks = chunks_in(BOUNDS, tl.program_id(0) // key_heads, tokens, F.chunk)
    for _ in tl.range(chunks, disable_licm=True):
        first, end = sequence_of(BOUNDS, start)
        length, row, position = tl.minimum(end - start, F.chunk), start // seq, start % seq
        k = read(given(K, row, position, key_head), length, keys, F.chunk, F.key_width)
        dk = p.zeros(F.chunk, F.keys, F)
        for head in tl.range(key_head * F.group, (key_head + 1) * F.group, disable_licm=True):
            summed_g, _beta, _q_factor, k_factor = p.read_factors(FACTORS, start, length, head, tokens, F)
            total_g = tl.load(p.factor_at(FACTORS, p.SUMMED_G, head, start + length - 1, tokens))
            updates = p.read_parts(UPDATES, start, length, head, i, F.chunk, F)
            from_start, to_end = exp(summed_g) * k_factor, exp(total_g - summed_g) * k_factor
            leaving = tl.zeros_like(summed_g)
            for col in tl.range(0, F.value_width, COLS, num_stages=STAGES, disable_licm=True):
                cols = col + tl.arange(0, COLS)
                state = p.read_state(STATES, start, head, cols, start > first, F)
                dv = p.read_own(DV, start, length, head, cols, F.value_width, F)
                dk = dot(-from_start[:, None] * dv.to(F.wide), tl.trans(state), dk, F)  # (eq: dk)

                dstate = p.read_state(DSTATES, start, head, cols, start + length < end, F)
                error = p.read_own(ERRORS, start, length, head, cols, F.value_width, F)
                update = to_end[:, None] * parts_dot(updates, error, None, F)  # (eq: update)
                leaving += tl.sum(update * dot(k, dstate, None, F), 1)  # (eq: paths)
                dk = dot(update, tl.trans(dstate), dk, F)  # (eq: dk)

            q = read(given(Q, row, position, key_head), length, keys, F.chunk, F.key_width)
            dqk = p.read_own(DQK, start, length, head, i, F.chunk, F)
            dkk = p.read_own(DKK, start, length, head, i, F.chunk, F)
            dk = dot(tl.trans(dqk), q, dk, F)  # (eq: dk)
            dk = dot(tl.trans(dkk), k, dot(dkk, k, dk, F), F)  # (eq: dk)

            dg = tl.load(of_tokens(DG_SO_FAR, start, head, F), i < length, other=0.0)
            leaving = tl.where(i < length - 1, leaving, 0.0)  # no decay follows the last token
            dg += tl.cumsum(leaving, 0) - leaving  # (eq: dg)
            if (start > first) & (start + length < end):
                through = state_times_gradient(STATES, DSTATES, start, head, F, STAGES)
                dg += exp(total_g) * through  # (eq: paths, dg)
            tl.store(of_tokens(DG, start, head, F), dg, i < length)
        write_head_gradient(DK, dk, given(K, row, position, key_head), start, length, key_head, F)
        start += length
