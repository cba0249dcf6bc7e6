"""The gated delta rule in Triton: the order of its kernels, their buffers, and their launch settings."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from gradbook.fused.chunks import bounds_of, strided
from gradbook.fused.delta_rule_gradients import dk_kernel, dq_kernel, pairs_kernel
from gradbook.fused.delta_rule_scans import prepare_kernel, reverse_scan_kernel, scan_kernel
from gradbook.runtime.launch import INTERPRETER, Card, card, launch, next_power_of_2
from gradbook_reference.delta_rule import CHUNK, Inputs
from gradbook_reference.pieces import ceil_div
from gradbook_reference.precision import compute_dtype

WIDEST_KEY = 512  # a program holds whole keys
Parts = tuple[Tensor, Tensor]


class Form(NamedTuple):
    """The constants of every kernel."""

    heads: int  # of v
    group: int  # heads of v for each head of q and k
    key_width: int
    value_width: int
    keys: int  # the key's width, padded to a power of two
    chunk: int
    levels: int  # log₂ chunk
    normalize: bool
    narrow: Any  # the dtype of a matmul's operands
    wide: Any  # the dtype of its sum
    splits: bool  # whether `narrow` is so short that some operands go in two parts
    precision: str  # how float32 is multiplied
    least_g: float  # below this, exp(g) is 0


class Strip(NamedTuple):
    """How a kernel walks: the value columns that it holds at a time, and the turns that it fetches ahead."""

    COLS: int
    STAGES: int
    num_warps: int = 4


class Plan(NamedTuple):
    form: Form
    warps: int  # of `prepare_kernel`
    scan: Strip
    rescan: Strip
    reverse_scan: Strip
    pairs: Strip
    dq: Strip
    dk: Strip


@functools.cache
def plan_for(
    gpu: Card,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    key_width: int,
    value_width: int,
    normalize: bool,
) -> Plan:
    if key_width > WIDEST_KEY:
        raise ValueError(
            f"gated_delta_rule: q and k have heads of size {key_width}, but the Triton kernels take at most "
            f"{WIDEST_KEY}; use backend 'reference'"
        )
    keys, values = (max(next_power_of_2(width), 16) for width in (key_width, value_width))
    splits = dtype == torch.bfloat16
    is_roomy = gpu.arch in ("sm80", "sm90", "sm100") or gpu is INTERPRETER
    elements = (8192 if splits else 2048) // (1 if is_roomy else 2)  # of a chunk of keys
    chunk = max(min(elements // keys, CHUNK if splits else 32), 16)
    wide = tl.float64 if dtype == torch.float64 else tl.float32
    has_tf32 = gpu.arch.startswith("sm") and gpu.arch != "sm75"
    form = Form(
        heads, heads // key_heads, key_width, value_width, keys, chunk, chunk.bit_length() - 1, normalize,
        narrow=tl.bfloat16 if splits else wide,
        wide=wide,
        splits=splits,
        precision="tf32x3" if has_tf32 and not splits and wide == tl.float32 else "ieee",
        least_g=-750.0 if dtype == torch.float64 else -100.0,
    )  # fmt: skip
    cols = min(values, max(min(elements // keys, 64), 16))
    if gpu.arch == "sm90" and splits and keys <= 128:
        scan = Strip(min(cols, 32), 3)
        return Plan(
            form,
            4,
            scan,
            scan,
            scan,
            Strip(min(cols, 32), 3),
            Strip(min(cols, 32), 3),
            Strip(min(cols, 32), 2),
        )
    strip = Strip(cols, 1)
    return Plan(form, 4, strip, strip, strip, strip, strip, strip)


class Call:
    """One call's inputs as the kernels take them, and its launches."""

    def __init__(self, x: Inputs, normalize_qk: bool) -> None:
        batch, self.seq, heads, value_width = x.v.shape
        self.x = x
        self.q, self.k, self.v = strided(x.q), strided(x.k), strided(x.v)
        self.tokens = batch * self.seq
        self.plan = plan_for(card(x.v), x.v.dtype, heads, *x.q.shape[2:], value_width, normalize_qk)
        self.form = self.plan.form
        self.wide = compute_dtype(x.v.dtype)
        self.narrow = x.v.dtype if self.form.splits else self.wide
        self.bounds = bounds_of(x.v, x.cu_seqlens)

    def buffer(self, width: int) -> Tensor:
        return self.x.v.new_empty(self.tokens, self.form.heads, width, dtype=self.narrow)

    def parts(self, width: int) -> Parts:
        high = self.buffer(width)
        return high, self.buffer(width) if self.form.splits else high

    def states(self) -> Tensor:
        f = self.form
        return self.x.v.new_empty(
            ceil_div(self.tokens, f.chunk), f.heads, f.key_width, f.value_width, dtype=self.narrow
        )

    def over_chunks(self, kernel: Any, heads: int, strip: Strip, *tensors: object) -> None:
        grid = (ceil_div(self.tokens, self.form.chunk) * heads,)
        launch(kernel, grid, self.x.v)(
            *tensors, self.seq, self.tokens, self.form, strip.COLS, strip.STAGES, num_warps=strip.num_warps
        )

    def over_sequences(self, kernel: Any, strip: Strip, *tensors: object) -> None:
        """A window is a row of the batch. A packed row is cut into enough windows to keep the card busy."""
        programs = self.form.heads * ceil_div(self.form.value_width, strip.COLS)
        span = max(self.seq, 1)
        if self.x.cu_seqlens is not None:
            span = ceil_div(span, ceil_div(8 * card(self.x.v).processors, max(programs, 1)))
        grid = (ceil_div(self.tokens, span) * programs,)
        launch(kernel, grid, self.x.v)(
            *tensors,
            self.seq,
            self.tokens,
            span,
            self.form,
            strip.COLS,
            strip.STAGES,
            num_warps=strip.num_warps,
        )

    def prepare(self, scale: float, for_backward: bool) -> tuple[Tensor, Parts, Tensor, Parts]:
        """The factors, `reads`, `writes`, and `inverse · beta`. Forward needs no low part, and not the last."""
        x, f = self.x, self.form
        factors = x.v.new_empty(f.heads, 4, self.tokens, dtype=self.wide)
        writes = self.buffer(f.key_width)
        if for_backward:
            reads, updates = self.parts(f.chunk), self.parts(f.chunk)
        else:
            high = self.buffer(f.chunk)
            reads = updates = high, high
        launch(prepare_kernel, (ceil_div(self.tokens, f.chunk) * f.heads,), x.v)(
            self.q, self.k, x.g.contiguous(), x.beta.contiguous(), self.bounds, factors, reads, writes, updates,
            scale, self.seq, self.tokens, int(for_backward), f, num_warps=self.plan.warps,
        )  # fmt: skip
        return factors, reads, writes, updates


def forward(x: Inputs, scale: float, normalize_qk: bool) -> Tensor:
    c = Call(x, normalize_qk)
    factors, reads, writes, _ = c.prepare(scale, for_backward=False)
    o = x.v.new_empty(x.v.shape)
    c.over_sequences(
        scan_kernel, c.plan.scan, c.q, c.k, c.v, c.bounds, factors, reads[0], writes, o, None, None
    )
    return o


def backward(
    do: Tensor, x: Inputs, scale: float, normalize_qk: bool, needs: Sequence[bool] = (True,) * 5
) -> list[Tensor | None]:
    c = Call(x, normalize_qk)
    plan, f = c.plan, c.form
    need_q, need_k, _, need_g, _ = needs
    factors, reads, writes, updates = c.prepare(scale, for_backward=True)
    states, errors = c.states(), c.buffer(f.value_width)
    c.over_sequences(
        scan_kernel, plan.rescan, None, c.k, c.v, c.bounds, factors, None, writes, None, states, errors
    )
    dstates, dsteps = c.states(), c.parts(f.value_width)
    c.over_sequences(
        reverse_scan_kernel,
        plan.reverse_scan,
        strided(do),
        c.q,
        c.k,
        c.bounds,
        factors,
        reads,
        writes,
        dstates,
        dsteps,
    )
    del reads, writes

    dq, dk, dv, dg, dbeta = (tensor.new_empty(tensor.shape) for tensor in x[:5])
    dqk, dkk = c.parts(f.chunk), c.buffer(f.chunk)
    dg_pairs, dg_queries = (x.g.new_empty(x.g.shape, dtype=c.wide) for _ in range(2))
    c.over_chunks(
        pairs_kernel,
        f.heads,
        plan.pairs,
        strided(do),
        c.q,
        c.k,
        c.bounds,
        factors,
        updates,
        errors,
        dsteps,
        dqk,
        dkk,
        dv,
        dg_pairs,
        dbeta,
    )
    if need_q or need_g:
        c.over_chunks(
            dq_kernel,
            f.heads // f.group,
            plan.dq,
            strided(do),
            c.q,
            c.k,
            c.bounds,
            factors,
            states,
            dqk,
            dg_pairs,
            dq,
            dg_queries,
        )
    if need_k or need_g:
        c.over_chunks(
            dk_kernel,
            f.heads // f.group,
            plan.dk,
            c.q,
            c.k,
            c.bounds,
            factors,
            updates,
            states,
            errors,
            dstates,
            dsteps,
            dqk[0],
            dkk,
            dg_queries,
            dk,
            dg,
        )
    return [d if need else None for d, need in zip((dq, dk, dv, dg, dbeta), needs, strict=True)]
