"""Probes a function that turns q and k, and calls the op in its place."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gradbook as gb
from gradbook.hf.core import code, probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.deferred import real
from gradbook.hf.core.override import Arguments, Keywords
from gradbook.hf.core.subclass import override_of
from gradbook.hf.layers.deferred_norm import DeferredNorm
from gradbook.hf.layers.norm import weight_of
from gradbook.ops.core.autocast import is_autocasting
from gradbook.ops.layers.rms_norm_rope import WIDEST
from gradbook.plain import is_plain


class Convention(NamedTuple):
    """How a function reads its tables, and which features it pairs."""

    columns: str  # "features": one for each; "pairs": one for each pair; "half": pairs, and an unused half
    interleaved: bool

    def apply(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_dim: int) -> tuple[Tensor, Tensor]:
        tables, n = self._tables(cos, sin), self.rotary_dim(cos)
        return gb.rope(q, k, *tables, interleaved=self.interleaved, heads_dim=heads_dim, rotary_dim=n)

    def apply_with_norms(
        self, q: DeferredNorm, k: DeferredNorm, cos: Tensor, sin: Tensor, heads_dim: int
    ) -> tuple[Tensor, Tensor]:
        for norm in q.norm, k.norm:
            override_of(norm).count(norm)
        eps, offset, rounds, _ = override_of(q.norm).variant
        return gb.rms_norm_rope(
            q.x, k.x, weight_of(q.norm), weight_of(k.norm), *self._tables(cos, sin), eps,
            weight_offset=offset, round_before_weight=rounds, interleaved=self.interleaved,
            heads_dim=heads_dim,
        )  # fmt: skip

    def _tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        used = cos.shape[-1] // 2
        return (cos[..., :used], sin[..., :used]) if self.columns == "half" else (cos, sin)

    def rotary_dim(self, cos: Tensor) -> int:
        return cos.shape[-1] * (2 if self.columns == "pairs" else 1)


_CONVENTIONS = [
    Convention(columns, flag) for columns in ("features", "pairs", "half") for flag in (False, True)
]


class Rotation:
    """Takes the place of one rotary function, for the kinds of call on which the two were seen to agree."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock
        used = code.Code()
        used.add_function(stock)
        if used.state is not None:
            raise Decline(f"it also uses {used.state}, which may hold state outside the layer")
        for single, convention in itertools.product((False, True), _CONVENTIONS):
            self.single, self.convention = single, convention  # single: it turns q and k in separate calls
            if self._agrees(heads_dim=1, passed=0):
                break
        else:
            raise Decline("it is not a rotation that gradbook.rope offers")
        self.partial = self._agrees(heads_dim=1, passed=8)
        self.partial_differs = False  # it takes narrow tables, but turns other features than the op does
        with contextlib.suppress(Decline):
            self._theirs(*self._inputs(heads_dim=1, passed=8))
            self.partial_differs = not self.partial
        self.takes_heads_dim = all(self._agrees(dim, 8 * self.partial, unsqueeze_dim=dim) for dim in (1, 2))
        q, k, cos, sin = self._inputs(heads_dim=1, passed=0)
        probe.check_dtype(torch.float16, *self._theirs(q.half(), k.half(), cos.half(), sin.half()))
        self.keeps_dtype = self._theirs(q.bfloat16(), k.bfloat16(), cos, sin)[0].dtype == torch.bfloat16

    def _theirs(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **keywords: int) -> Any:
        if self.single:
            return tuple(probe.run(self.stock, x, cos, sin, **keywords) for x in (q, k))
        return probe.run(self.stock, q, k, cos, sin, **keywords)

    def _inputs(self, heads_dim: int, passed: int) -> tuple[Tensor, ...]:
        q, k = (probe.sample(2, heads, 5, 16 + passed, decades=(-3, 6)) for heads in (4, 2))
        # Unrelated columns, which show which of them are read.
        cos, sin = probe.sample(2, 2, 5, 8 if self.convention.columns == "pairs" else 16).detach()
        return q.transpose(1, heads_dim), k.transpose(1, heads_dim), cos, sin

    def _agrees(self, heads_dim: int, passed: int, **keywords: int) -> bool:
        q, k, cos, sin = self._inputs(heads_dim, passed)
        with contextlib.suppress(Decline):
            theirs = self._theirs(q, k, cos, sin, **keywords)
            ours = self.convention.apply(q, k, cos, sin, heads_dim)
            return isinstance(theirs, tuple) and probe.agree(theirs, ours, [q, k])
        return False

    def fused(self, *args: Any, **kwargs: Any) -> Any:
        """The op's result, or None for a kind of call that was not probed."""
        known = self._takes_keywords(kwargs)
        heads_dim = kwargs.get("unsqueeze_dim", 1)
        if known and not self.single and len(args) == 4 and self._fits_with_norms(args, heads_dim):
            q, k, cos, sin = args
            return self.convention.apply_with_norms(q, k, cos, sin, heads_dim)
        args = tuple(map(real, args))
        if known and self.single and len(args) == 3 and self._fits((args[0], *args), heads_dim):
            x, cos, sin = args
            return self.convention.apply(x, x.detach().narrow(heads_dim, 0, 0), cos, sin, heads_dim)[0]
        if known and not self.single and len(args) == 4 and self._fits(args, heads_dim):
            q, k, cos, sin = args
            return self.convention.apply(q, k, cos, sin, heads_dim)
        return None

    def takes_form(self, args: Arguments, kwargs: Keywords) -> bool:
        """Whether the op takes these keywords, and q, k and the tables match each other."""
        args = (*args[:1], *args) if self.single else args
        if not self._takes_keywords(kwargs) or len(args) != 4:
            return False
        tensors = tuple(map(real, args))
        are_tensors = all(isinstance(x, Tensor) for x in tensors)
        return are_tensors and self._match_each_other(tensors, kwargs.get("unsqueeze_dim", 1))

    def _takes_keywords(self, kwargs: Keywords) -> bool:
        return not kwargs or (
            self.takes_heads_dim and len(kwargs) == 1 and kwargs.get("unsqueeze_dim") in (1, 2)
        )

    def _fits_with_norms(self, args: tuple[Any, ...], heads_dim: int) -> bool:
        q, k, cos, sin = args
        return (
            all(isinstance(x, DeferredNorm) and x.is_pending() for x in (q, k))
            and override_of(q.norm).variant == override_of(k.norm).variant
            and self._fits((q.x, k.x, cos, sin), heads_dim)
            and self.convention.rotary_dim(cos) == q.x.shape[3] <= WIDEST
        )

    def _fits(self, args: tuple[Any, ...], heads_dim: int) -> bool:
        q, k, cos, sin = args
        if not (is_plain(q) and is_plain(k) and is_plain(cos) and is_plain(sin)):
            return False
        return (
            self._match_each_other(args, heads_dim)
            and (self.keeps_dtype or cos.dtype == q.dtype or is_autocasting(q))
            and not (cos.requires_grad or sin.requires_grad)
        )

    def _match_each_other(self, args: tuple[Tensor, ...], heads_dim: int) -> bool:
        q, k, cos, sin = args
        qs, ks, table, seq_dim = q.shape, k.shape, cos.shape, 3 - heads_dim
        if len(qs) != 4 or len(ks) != 4 or len(table) != 3 or sin.shape != table:
            return False
        rotary_dim = self.convention.rotary_dim(cos)
        return (
            (qs[0], qs[seq_dim], qs[3]) == (ks[0], table[1], ks[3])
            and ks[seq_dim] == table[1]
            and (table[0] == 1 or table[0] == qs[0])
            and (rotary_dim == qs[3] or (self.partial and 0 < rotary_dim < qs[3] and rotary_dim % 2 == 0))
            and (q.dtype, cos.dtype) == (k.dtype, sin.dtype)
        )
