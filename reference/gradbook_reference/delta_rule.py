"""The gated delta rule. Each head keeps a state S, [key width, value width], that maps keys to values.

    S ← exp(g) · S                      forget a little
    S ← S + k (beta · (v − Sᵀk))ᵀ       move the value that S has for k toward v
    o = Sᵀ (scale · q)                  read

`definition` does this a token at a time. `forward` and `backward` do it a chunk at a time, with matmuls:
`prepare` needs no state, so it takes all chunks at once, and only `scan` and `reverse_scan` go in order.
Backward needs the inputs alone. It scans again, which costs less than keeping a state for every chunk.
If backward follows at once, as after a checkpoint's recomputation, forward can hand it `Prepared` in `kept`.

q and k are [batch, seq, key heads, key width], v is [batch, seq, heads, value width], and g and beta are
[batch, seq, heads]. Cut into chunks, each is [chunks, batch, heads, size, width], with a row for each token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook_reference.chunks import Chunks, chunks_of
from gradbook_reference.precision import compute_dtype, upcast

CHUNK = 64
EPS = 1e-6


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    cu_seqlens: Tensor | None = None


class Prepared(NamedTuple):
    """What is known of a chunk before its state is. Matrices of [size, size] are 0 above the diagonal."""

    decay: Tensor  # [size, size]: what is left at token i of what token j wrote
    from_start: Tensor  # [size, 1]: what is left at token i of the state that entered the chunk
    to_end: Tensor  # [size, 1]: what is left at the chunk's end of what token j wrote
    overlap: Tensor  # [size, size]: how much key i finds of an earlier update j
    scores: Tensor  # [size, size]: how much query i finds of update j
    inverse: Tensor  # [size, size]: (I + beta · overlap)⁻¹, which turns errors into updates
    reads: Tensor  # [size, size]: how much output i gets of error j
    writes: Tensor  # [size, key width]: the key under which error j reaches the next state


def inverse_norm(x: Tensor) -> Tensor:
    return torch.rsqrt((x * x).sum(-1, keepdim=True) + EPS)


def operands(x: Inputs, scale: float, normalize_qk: bool) -> list[Tensor]:
    """q, k, v, g and beta as the rule takes them: in the compute dtype, and [batch, seq, heads, width]."""
    q, k, v, g, beta = (tensor.to(compute_dtype(x.v.dtype)) for tensor in x[:5])
    if normalize_qk:
        q, k = q * inverse_norm(q), k * inverse_norm(k)
    group = v.shape[2] // q.shape[2]
    q, k = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2)
    return [scale * q, k, v, g[..., None], beta[..., None]]


def definition(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, cu_seqlens: Tensor | None = None,
    scale: float | None = None, normalize_qk: bool = False,
) -> Tensor:  # fmt: skip
    """The recurrence, for autograd to differentiate."""
    dtype = v.dtype
    scale = q.shape[3] ** -0.5 if scale is None else scale
    q, k, v, g, beta = operands(Inputs(q, k, v, g, beta), scale, normalize_qk)
    starts = set() if cu_seqlens is None else set(cu_seqlens.tolist())
    state = empty = v.new_zeros(v.shape[0], v.shape[2], k.shape[3], v.shape[3])
    outputs = [v[:, :0]]
    tokens = zip(*(x[:, :, :, None].unbind(1) for x in (q, k, v, g, beta)), strict=True)
    for t, (q_t, k_t, v_t, g_t, beta_t) in enumerate(tokens):  # each is a row, [batch, heads, 1, width]
        state = g_t.exp() * (empty if t in starts else state)  # (eq: forget)
        update = beta_t * (v_t - k_t @ state)  # (eq: delta)
        state = state + k_t.mT @ update  # (eq: delta)
        outputs.append((q_t @ state).transpose(1, 2))  # (eq: read)
    return torch.cat(outputs, 1).to(dtype)


def prepare(q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> Prepared:
    size = k.shape[-2]
    # Entry (i, j) sums g over the tokens after j, up to i. No sum is positive, so no exp overflows.
    decay = g.expand(*g.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()  # (eq: decay)
    from_start = g.cumsum(-2).exp()  # (eq: decay)
    to_end = decay[..., -1:, :].mT  # (eq: decay)
    overlap = (decay * (k @ k.mT)).tril(-1)  # (eq: overlap)
    scores = decay * (q @ k.mT)  # (eq: scores)
    eye = torch.eye(size, dtype=k.dtype, device=k.device)
    inverse = torch.linalg.solve_triangular(eye + beta * overlap, eye, upper=False)  # (eq: inverse)
    reads = scores @ inverse  # (eq: reads)
    writes = inverse.mT @ (to_end * k)  # (eq: writes)
    return Prepared(decay, from_start, to_end, overlap, scores, inverse, reads, writes)


def scan(k: Tensor, v: Tensor, beta: Tensor, p: Prepared, chunks: Chunks) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, and each token's error against that state."""
    state = v.new_zeros(*v.shape[1:3], k.shape[-1], v.shape[-1])
    states, errors = [], []
    for c in range(len(v)):
        state = torch.where(chunks.continues[c], state, 0)  # not a product: 0 · NaN is NaN
        error = v[c] - p.from_start[c] * (k[c] @ state)  # (eq: error)
        states.append(state)
        errors.append(error)
        state = p.from_start[c, :, :, -1:] * state + p.writes[c].mT @ (beta[c] * error)  # (eq: next-state)
    return torch.stack(states), torch.stack(errors)


def forward(x: Inputs, scale: float, normalize_qk: bool, kept: list[Any] | None = None) -> Tensor:
    """The output, contiguous, with the shape and dtype of v. An empty `kept` is filled for `backward`."""
    chunks = chunks_of(x.v, x.cu_seqlens, CHUNK)
    q, k, v, g, beta = map(chunks.cut, operands(x, scale, normalize_qk))
    p = prepare(q, k, g, beta)
    if kept is not None:
        kept.append(p)
    state, error = scan(k, v, beta, p, chunks)
    o = p.from_start * (q @ state) + p.reads @ (beta * error)  # (eq: output)
    return chunks.join(o).to(x.v.dtype)


def reverse_scan(
    do: Tensor, q: Tensor, k: Tensor, beta: Tensor, p: Prepared, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    """The gradients of the state that leaves each chunk, and of each token's step, beta · error."""
    dstate = do.new_zeros(*do.shape[1:3], k.shape[-1], do.shape[-1])
    dstates, dsteps = [], []
    for c in reversed(range(len(do))):
        dstep = p.reads[c].mT @ do[c] + p.writes[c] @ dstate  # (eq: dstep)
        dstates.append(dstate)
        dsteps.append(dstep)
        through_queries = q[c].mT @ (p.from_start[c] * do[c])  # (eq: dstate)
        through_keys = k[c].mT @ (p.from_start[c] * beta[c] * dstep)  # (eq: dstate)
        dstate = p.from_start[c, :, :, -1:] * dstate + through_queries - through_keys  # (eq: dstate)
        dstate = torch.where(chunks.continues[c], dstate, 0)
    return torch.stack(dstates[::-1]), torch.stack(dsteps[::-1])


def decay_gradient(pairs: Tensor, entering: Tensor, leaving: Tensor, through: Tensor) -> Tensor:
    """dg. Token t's decay scales all that passes it, from a source before t to a reader at t or after.

    Each argument is a decay times its gradient: from token j to token i, from the entering state to token i,
    from token j to the leaving state, and from state to state.
    """
    # Entry (t, j) sums over the readers at t or after.
    readers = pairs.flip(-2).cumsum(-2).flip(-2)  # (eq: dg)
    between_tokens = (readers + leaving.mT).tril(-1).sum(-1, keepdim=True)  # (eq: dg)
    return between_tokens + entering.flip(-2).cumsum(-2).flip(-2) + through  # (eq: dg)


def head_gradient(dy: Tensor, x: Tensor, normalize_qk: bool) -> Tensor:
    """The gradient of q or k, from that of its copy in each head."""
    dy = dy.unflatten(2, (x.shape[2], dy.shape[2] // x.shape[2])).sum(3)
    if not normalize_qk:
        return dy
    factor = inverse_norm(upcast(x))
    unit = factor * x
    return factor * (dy - unit * (dy * unit).sum(-1, keepdim=True))  # (eq: dnorm)


def backward(
    do: Tensor, x: Inputs, scale: float, normalize_qk: bool, needs: Sequence[bool] = (True,) * 5,
    kept: list[Any] | None = None,
) -> list[Tensor | None]:  # fmt: skip
    """The gradients of q, k, v, g and beta, contiguous. Each is None unless `needs` asks for it."""
    chunks = chunks_of(x.v, x.cu_seqlens, CHUNK)
    q, k, v, g, beta, do = map(chunks.cut, [*operands(x, scale, normalize_qk), upcast(do)])
    p = kept.pop() if kept else prepare(q, k, g, beta)
    state, error = scan(k, v, beta, p, chunks)
    dstate, dstep = reverse_scan(do, q, k, beta, p, chunks)

    update = p.inverse @ (beta * error)  # (eq: update)
    dv = beta * dstep  # (eq: dv)
    dbeta = (dstep * (error - p.overlap @ update)).sum(-1, keepdim=True)  # (eq: dbeta)
    dscores = (do @ update.mT).tril()  # (eq: dscores)
    doverlap = -(dv @ update.mT).tril(-1)  # (eq: doverlap)

    dqk, dkk = p.decay * dscores, p.decay * doverlap
    dq_entering = p.from_start * (do @ state.mT)  # (eq: dq)
    dk_entering = -p.from_start * (dv @ state.mT)  # (eq: dk)
    dk_leaving = p.to_end * (update @ dstate.mT)  # (eq: dk)
    dq = dq_entering + dqk @ k  # (eq: dq)
    dk = dk_entering + dk_leaving + dqk.mT @ q + (dkk + dkk.mT) @ k  # (eq: dk)
    dg = decay_gradient(  # (eq: paths)
        pairs=p.scores * dscores + p.overlap * doverlap,
        entering=(q * dq_entering + k * dk_entering).sum(-1, keepdim=True),
        leaving=(k * dk_leaving).sum(-1, keepdim=True),
        through=p.from_start[..., -1:, :] * (state * dstate).sum((-2, -1), keepdim=True),
    )

    gradients = (
        head_gradient(scale * chunks.join(dq), x.q, normalize_qk),
        head_gradient(chunks.join(dk), x.k, normalize_qk),
        chunks.join(dv),
        chunks.join(dg).squeeze(3),
        chunks.join(dbeta).squeeze(3),
    )
    return [d.to(of.dtype) if need else None for d, of, need in zip(gradients, x[:5], needs, strict=True)]
