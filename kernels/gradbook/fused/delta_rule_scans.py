"""The delta rule's solve and its two scans. `fused/delta_rule.py` launches them.

q and k go into matmuls as they are stored. Their norms and the scale multiply the rows of the results.
"""

import triton
import triton.language as tl

from gradbook.fused import delta_rule_parts as p
from gradbook.fused.chunks import chunks_in, given, read, sequence_of, sequences_in, write
from gradbook.fused.delta_rule_parts import dot, fine_dot, parts_dot, split, transposed
from gradbook.fused.elementary import exp


@triton.jit
def invert(a, i, F: tl.constexpr):
    """(I + a)⁻¹ for a triangular `a`, whose diagonal is left out. Each round doubles the inverted blocks.

    `i` is a column of the rows' numbers. A row that is numbered past the chunk's end comes out as 0.
    """
    j = tl.arange(0, F.chunk)[None, :]
    high, low = split(tl.where(i == j, -1.0, -a), F)  # −(I + a): every product below has that minus
    inverse = tl.where(i == j, 1.0, tl.where((i ^ 1) == j, -a, 0.0))
    levels: tl.constexpr = F.levels
    for level in tl.static_range(1, levels):
        corners = dot(dot(inverse, high, None, F), inverse, None, F)  # (eq: doubling)
        inverse = tl.where(((i >> level) ^ 1) == (j >> level), corners, inverse)  # (eq: doubling)
    if F.splits:  # a step of Newton's method squares the error that bfloat16 has left
        two = tl.where(i == j, 2.0, 0.0).to(F.wide)
        correction = dot(inverse, low, dot(inverse, high, two, F), F)  # (eq: newton)
        inverse = dot(correction, inverse, None, F)  # (eq: newton)
    return inverse


@triton.jit
def factor_of(x, F: tl.constexpr):
    """What `normalize_qk` multiplies each row by."""
    if F.normalize:
        return p.inverse_norm(p.diagonal(dot(x, tl.trans(x), None, F)))
    else:
        return tl.full((F.chunk,), 1.0, F.wide)


@triton.jit(do_not_specialize=["seq", "tokens", "for_backward"])
def prepare_kernel(
    Q, K, G, BETA, FACTORS, READS, WRITES, UPDATES, scale, for_backward, BOUNDS, seq, tokens, F: tl.constexpr
):
    """A program takes one head of a chunk. UPDATES is `inverse · beta`, which only backward reads."""
    head = tl.program_id(0) % F.heads
    i, keys = tl.arange(0, F.chunk), tl.arange(0, F.keys)
    start, chunks = chunks_in(BOUNDS, tl.program_id(0) // F.heads, tokens, F.chunk)
    for _ in tl.range(chunks, disable_licm=True):
        length = tl.minimum(sequence_of(BOUNDS, start)[1] - start, F.chunk)
        q = read(given(Q, start // seq, start % seq, head // F.group), length, keys, F.chunk, F.key_width)
        k = read(given(K, start // seq, start % seq, head // F.group), length, keys, F.chunk, F.key_width)
        at = tl.cast(start + i, tl.int64) * F.heads + head
        g = tl.load(G + at, i < length, other=0.0).to(F.wide)
        beta = tl.load(BETA + at, i < length, other=0.0).to(F.wide)
        g = tl.where(g < F.least_g, F.least_g, g)  # it forgets as much, and the sums keep their digits
        summed_g = tl.cumsum(g, 0)  # (eq: decay)
        q_factor, k_factor = scale * factor_of(q, F), factor_of(k, F)
        tl.store(p.factor_at(FACTORS, p.SUMMED_G, head, start + i, tokens), summed_g, i < length)
        tl.store(p.factor_at(FACTORS, p.BETA, head, start + i, tokens), beta, i < length)
        tl.store(p.factor_at(FACTORS, p.Q_FACTOR, head, start + i, tokens), q_factor, i < length)
        tl.store(p.factor_at(FACTORS, p.K_FACTOR, head, start + i, tokens), k_factor, i < length)

        # Masks made from `i` itself would be hoisted out of the loop, and hold registers throughout.
        rows = tl.where(i < length, i, F.chunk)[:, None]
        # Each matrix is held transposed, with a row for each source: `inverse` is then always a left factor.
        decay = k_factor[:, None] * exp(summed_g[None, :] - summed_g[:, None])  # (eq: decay)
        decay = tl.where(rows <= i[None, :], decay, 0.0)
        scores = split(dot(k, tl.trans(q), None, F) * decay, F)  # (eq: scores)
        overlap = dot(k, tl.trans(k), None, F) * decay * (beta * k_factor)[None, :]  # (eq: overlap)
        inverse = invert(overlap, rows, F)  # (eq: inverse)
        if for_backward:
            p.write_parts(UPDATES, start, length, head, i, tl.trans(beta[:, None] * inverse), F.chunk, F)
        reads = tl.trans(fine_dot(split(inverse, F), scores, F) * q_factor[None, :])  # (eq: reads)
        if for_backward:
            p.write_parts(READS, start, length, head, i, reads, F.chunk, F)
        else:  # rounded in the same way, so that both passes of a checkpoint give the same bits
            p.write_own(READS[0], start, length, head, i, split(reads, F)[0], F.chunk, F)
        to_end = exp(tl.sum(tl.where(i == length - 1, summed_g, 0.0)) - summed_g) * k_factor  # (eq: decay)
        writes = parts_dot(split(inverse * to_end[None, :], F), k, None, F)  # (eq: writes)
        p.write_own(WRITES, start, length, head, keys, writes, F.key_width, F)
        start += length


@triton.jit
def my_columns(F: tl.constexpr, COLS: tl.constexpr):
    """A scanning program's window, head, and columns of the state. No column depends on another."""
    blocks: tl.constexpr = (F.value_width + COLS - 1) // COLS
    head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    return head // F.heads, head % F.heads, block * COLS + tl.arange(0, COLS)


@triton.jit(do_not_specialize=["seq", "tokens", "span"])
def scan_kernel(
    Q, K, V, FACTORS, READS, WRITES, OUT, STATES, ERRORS, span, BOUNDS, seq, tokens,
    F: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Forward writes OUT. Backward scans again, and writes STATES and ERRORS instead."""
    window, head, cols = my_columns(F, COLS)
    i, keys = tl.arange(0, F.chunk), tl.arange(0, F.keys)
    first, stop = sequences_in(BOUNDS, window, span, tokens)
    while first < stop:
        end, row = sequence_of(BOUNDS, first)[1], first // seq
        state = p.zeros(F.keys, COLS, F)
        for start in tl.range(first, end, F.chunk, num_stages=STAGES):
            length, position = tl.minimum(end - start, F.chunk), start - row * seq
            summed_g, beta, q_factor, k_factor = p.read_factors(FACTORS, start, length, head, tokens, F)
            total_g = p.read_total_g(FACTORS, start, length, head, tokens, F.keys)
            k = read(given(K, row, position, head // F.group), length, keys, F.chunk, F.key_width)
            v = read(given(V, row, position, head), length, cols, F.chunk, F.value_width)
            writes = p.read_own(WRITES, start, length, head, keys, F.key_width, F)

            from_start = exp(summed_g)  # (eq: decay)
            error = v.to(F.wide) - (from_start * k_factor)[:, None] * dot(k, state, None, F)  # (eq: error)
            step = beta[:, None] * error
            if OUT is None:
                rows = tl.where(start > first, F.key_width, 0)
                write(p.state_view(STATES, start, head, F), rows, cols, state, F.value_width)
                p.write_own(ERRORS, start, length, head, cols, error, F.value_width, F)
            else:
                q = read(given(Q, row, position, head // F.group), length, keys, F.chunk, F.key_width)
                reads = p.read_own(READS, start, length, head, i, F.chunk, F)
                o = (from_start * q_factor)[:, None] * dot(q, state, None, F)  # (eq: output)
                o = dot(reads, step, o, F)  # (eq: output)
                p.write_own(OUT, start, length, head, cols, o, F.value_width, F)
            state = dot(tl.trans(writes), step, exp(total_g)[:, None] * state, F)  # (eq: next-state)
        first = end


@triton.jit(do_not_specialize=["seq", "tokens", "span"])
def reverse_scan_kernel(
    DO, Q, K, FACTORS, READS, WRITES, DSTATES, DSTEPS, span, BOUNDS, seq, tokens,
    F: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    window, head, cols = my_columns(F, COLS)
    i, keys = tl.arange(0, F.chunk), tl.arange(0, F.keys)
    first, stop = sequences_in(BOUNDS, window, span, tokens)
    while first < stop:
        end, row = sequence_of(BOUNDS, first)[1], first // seq
        chunks = tl.cdiv(end - first, F.chunk)
        dstate = p.zeros(F.keys, COLS, F)
        for done in tl.range(0, chunks, num_stages=STAGES):
            start = first + (chunks - 1 - done) * F.chunk
            length, position = tl.minimum(end - start, F.chunk), start - row * seq
            summed_g, beta, q_factor, k_factor = p.read_factors(FACTORS, start, length, head, tokens, F)
            total_g = p.read_total_g(FACTORS, start, length, head, tokens, F.keys)
            q = read(given(Q, row, position, head // F.group), length, keys, F.chunk, F.key_width)
            k = read(given(K, row, position, head // F.group), length, keys, F.chunk, F.key_width)
            do = read(given(DO, row, position, head), length, cols, F.chunk, F.value_width)
            reads = p.read_parts(READS, start, length, head, i, F.chunk, F)
            writes = p.read_own(WRITES, start, length, head, keys, F.key_width, F)

            rows = tl.where(done > 0, F.key_width, 0)
            write(p.state_view(DSTATES, start, head, F), rows, cols, dstate, F.value_width)
            dstep = dot(writes, dstate, parts_dot(transposed(reads), do, None, F), F)  # (eq: dstep)
            p.write_parts(DSTEPS, start, length, head, cols, dstep, F.value_width, F)
            from_start = exp(summed_g)
            dquery_read = (from_start * q_factor)[:, None] * do.to(F.wide)
            dkey_read = -(from_start * k_factor * beta)[:, None] * dstep
            dstate = dot(tl.trans(q), dquery_read, exp(total_g)[:, None] * dstate, F)  # (eq: dstate)
            dstate = dot(tl.trans(k), dkey_read, dstate, F)  # (eq: dstate)
        first = end
