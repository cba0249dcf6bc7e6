"""The gated delta rule in Triton: the order of its kernels, and the buffers between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradbook.fused.chunks import bounds_of, strided
from gradbook.fused.delta_rule_gradients import dk_kernel, dq_kernel, pairs_kernel
from gradbook.fused.delta_rule_plan import Heads, Strip, plan_for
from gradbook.fused.delta_rule_scans import prepare_kernel, reverse_scan_kernel, scan_kernel
from gradbook.runtime.launch import card, launch
from gradbook_reference.delta_rule import Inputs
from gradbook_reference.pieces import ceil_div
from gradbook_reference.precision import compute_dtype

Parts = tuple[Tensor, Tensor]
_WAVES = 8  # scanning programs for each SM, so that sequences of unequal lengths even out


class Prepared(NamedTuple):
    """What `prepare_kernel` writes. Forward needs no low part, and no `updates`."""

    factors: Tensor
    reads: Parts
    writes: Tensor
    updates: Parts


class Call:
    """One call's inputs as the kernels take them, its buffers, and its grids."""

    def __init__(self, x: Inputs, normalize_qk: bool) -> None:
        batch, self.seq, heads, value_width = x.v.shape
        self.x = x
        self.tokens = batch * self.seq
        shape = Heads(heads, x.q.shape[2], x.q.shape[3], value_width)
        is_one_sequence = (batch if x.cu_seqlens is None else len(x.cu_seqlens) - 1) == 1
        self.plan = plan_for(card(x.v), x.v.dtype, shape, normalize_qk, is_one_sequence)
        self.form = self.plan.form
        self.windows = ceil_div(self.tokens, self.form.chunk)
        self.wide = compute_dtype(x.v.dtype)
        self.narrow = x.v.dtype if self.form.splits else self.wide
        self.q, self.k, self.v = strided(x.q), strided(x.k), strided(x.v)
        self.bounds = bounds_of(x.v, x.cu_seqlens)

    def buffer(self, width: int) -> Tensor:
        return self.x.v.new_empty(self.tokens, self.form.heads, width, dtype=self.narrow)

    def parts(self, width: int) -> Parts:
        high = self.buffer(width)
        return high, self.buffer(width) if self.form.splits else high

    def states(self) -> Tensor:
        f = self.form
        return self.x.v.new_empty(self.windows, f.heads, f.key_width, f.value_width, dtype=self.narrow)

    def prepare(self, scale: float, for_backward: bool) -> Prepared:
        x, f = self.x, self.form
        if for_backward:
            reads, updates = self.parts(f.chunk), self.parts(f.chunk)
        else:  # the same binary, which leaves the other three alone
            high = self.buffer(f.chunk)
            reads = updates = high, high
        factors = x.v.new_empty(f.heads, 4, self.tokens, dtype=self.wide)
        p = Prepared(factors, reads, self.buffer(f.key_width), updates)
        launch(prepare_kernel, (self.windows * f.heads,), x.v)(
            self.q, self.k, x.g.contiguous(), x.beta.contiguous(), *p, scale, int(for_backward),
            self.bounds, self.seq, self.tokens, f, **self.plan.options, num_stages=1,
        )  # fmt: skip
        return p

    def over_chunks(self, kernel: Any, strip: Strip, heads: int, *tensors: object) -> None:
        sizes = self.bounds, self.seq, self.tokens, self.form
        launch(kernel, (self.windows * heads,), self.x.v)(*tensors, *sizes, **strip._asdict(), num_stages=1)

    def over_sequences(self, kernel: Any, strip: Strip, *tensors: object) -> None:
        """A window is a row of the batch. A packed row is cut into enough windows to keep the card busy."""
        programs = self.form.heads * ceil_div(self.form.value_width, strip.COLS)
        span = max(self.seq, 1)
        if self.x.cu_seqlens is not None:
            span = ceil_div(span, ceil_div(_WAVES * card(self.x.v).processors, max(programs, 1)))
        sizes = span, self.bounds, self.seq, self.tokens, self.form
        launch(kernel, (ceil_div(self.tokens, span) * programs,), self.x.v)(
            *tensors, *sizes, **strip._asdict()
        )


def forward(x: Inputs, scale: float, normalize_qk: bool, kept: list[Any] | None = None) -> Tensor:
    c = Call(x, normalize_qk)
    factors, reads, writes, _ = prepared = c.prepare(scale, for_backward=kept is not None)
    if kept is not None:
        kept.append(prepared)
    o = x.v.new_empty(x.v.shape)
    c.over_sequences(scan_kernel, c.plan.scan, c.q, c.k, c.v, factors, reads[0], writes, o, None, None)
    return o


def backward(
    do: Tensor, x: Inputs, scale: float, normalize_qk: bool, needs: Sequence[bool] = (True,) * 5,
    kept: list[Any] | None = None,
) -> list[Tensor | None]:  # fmt: skip
    c = Call(x, normalize_qk)
    plan, f, upstream = c.plan, c.form, strided(do)
    factors, reads, writes, updates = kept.pop() if kept else c.prepare(scale, for_backward=True)
    states, errors = c.states(), c.buffer(f.value_width)
    c.over_sequences(scan_kernel, plan.scan, None, c.k, c.v, factors, None, writes, None, states, errors)
    dstates, dsteps = c.states(), c.parts(f.value_width)
    c.over_sequences(
        reverse_scan_kernel, plan.reverse_scan, upstream, c.q, c.k, factors, reads, writes, dstates, dsteps
    )
    del reads, writes

    dq, dk, dv, dg, dbeta = (tensor.new_empty(tensor.shape) for tensor in x[:5])
    dqk, dkk = c.parts(f.chunk), c.buffer(f.chunk)
    dg_pairs, dg_queries = (x.g.new_empty(x.g.shape, dtype=c.wide) for _ in range(2))
    c.over_chunks(
        pairs_kernel, plan.pairs, f.heads, upstream, c.q, c.k, factors, updates, errors, dsteps,
        dqk, dkk, dv, dg_pairs, dbeta,
    )  # fmt: skip
    need_q, need_k, _, need_g, _ = needs
    key_heads = f.heads // f.group
    if need_q or need_g:
        c.over_chunks(
            dq_kernel, plan.dq, key_heads, upstream, c.q, c.k, factors, states, dsteps, dqk, dg_pairs,
            dq, dg_queries,
        )  # fmt: skip
    if need_k or need_g:
        c.over_chunks(
            dk_kernel, plan.dk, key_heads, c.q, c.k, factors, updates, states, errors, dstates, dv,
            dqk[0], dkk, dg_queries, dk, dg,
        )  # fmt: skip
    return [d if need else None for d, need in zip((dq, dk, dv, dg, dbeta), needs, strict=True)]
