"""Probes a model's rotary function, and calls `rope` or `rms_norm_rope` in its place."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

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

_UNROTATED = 8  # the features past the tables' end, in a probe of partial rotation


class Convention(NamedTuple):
    """How a rotary function reads its tables, and which features it pairs.

    Attributes:
        columns: The tables have one column for each of the "features", or for each of the "pairs". With
            "half", they have one for each pair, and as many again that are unused.
        interleaved: Whether a pair is two neighbouring features, or one from each half.
        regroups: Whether interleaved pairs come out in two halves, as in DeepSeek's and GLM's models.
    """

    columns: Literal["features", "pairs", "half"]
    interleaved: bool
    regroups: bool = False

    def apply(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_dim: int) -> tuple[Tensor, Tensor]:
        rotary_dim = self.rotary_dim(cos)
        cos, sin = self._tables(cos, sin)
        q, k = gb.rope(
            q, k, cos, sin, interleaved=self.interleaved, heads_dim=heads_dim, rotary_dim=rotary_dim
        )
        return (_in_halves(q), _in_halves(k)) if self.regroups else (q, k)

    def apply_with_norms(
        self, q: DeferredNorm, k: DeferredNorm, cos: Tensor, sin: Tensor, heads_dim: int
    ) -> tuple[Tensor, Tensor]:
        for norm in q.norm, k.norm:
            override_of(norm).count(norm)
        variant = override_of(q.norm).variant
        cos, sin = self._tables(cos, sin)
        return gb.rms_norm_rope(
            q.x,
            k.x,
            weight_of(q.norm),
            weight_of(k.norm),
            cos,
            sin,
            variant.eps,
            weight_offset=variant.weight_offset,
            round_before_weight=variant.round_before_weight,
            interleaved=self.interleaved,
            heads_dim=heads_dim,
        )

    def _tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if self.columns != "half":
            return cos, sin
        used = cos.shape[-1] // 2
        return cos[..., :used], sin[..., :used]

    def rotary_dim(self, cos: Tensor) -> int:
        return cos.shape[-1] * (2 if self.columns == "pairs" else 1)


_CONVENTIONS = [
    Convention(columns, interleaved)
    for columns in ("features", "pairs", "half")
    for interleaved in (False, True)
] + [Convention("half", interleaved=True, regroups=True)]


def _in_halves(x: Tensor) -> Tensor:
    """The even features, and then the odd ones."""
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


class Rotation:
    """Replaces one rotary function, for the kinds of call on which the probe saw the op agree with it.

    Attributes:
        is_complex: The function takes one table, cos + i sin, as DeepSeek-V2's does.
        single: The function rotates one tensor, so q and k take a call each.
        partial: It takes tables narrower than a head, and the op agrees with it then.
        partial_differs: It takes such tables, but rotates other features than the op does.
        takes_heads_dim: It takes `unsqueeze_dim`, with the meaning of the op's `heads_dim`.
        keeps_dtype: Its results have the dtype of q and k, even if the tables are wider.
    """

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock
        used = code.Code()
        used.add_function(stock)
        if used.state is not None:
            raise Decline(f"it also uses {used.state}, which may hold state outside the layer")
        for form, convention in itertools.product(("q and k", "single", "complex"), _CONVENTIONS):
            self.single = form == "single"
            self.is_complex = form == "complex"
            self.convention = convention
            if self._agrees(heads_dim=1, unrotated=0):
                break
        else:
            raise Decline("it is not a rotation that gradbook.rope offers")
        self.partial = self._agrees(heads_dim=1, unrotated=_UNROTATED)
        self.partial_differs = False
        with contextlib.suppress(Decline):
            self._run_stock(*self._inputs(heads_dim=1, unrotated=_UNROTATED))
            self.partial_differs = not self.partial
        unrotated = _UNROTATED if self.partial else 0
        self.takes_heads_dim = all(self._agrees(dim, unrotated, unsqueeze_dim=dim) for dim in (1, 2))
        q, k, cos, sin = self._inputs(heads_dim=1, unrotated=0)
        probe.check_dtype(torch.float16, *self._run_stock(q.half(), k.half(), cos.half(), sin.half()))
        self.keeps_dtype = self._run_stock(q.bfloat16(), k.bfloat16(), cos, sin)[0].dtype == torch.bfloat16

    def _run_stock(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **keywords: int) -> Any:
        if self.single:
            return tuple(probe.run(self.stock, x, cos, sin, **keywords) for x in (q, k))
        tables = [torch.complex(cos.float(), sin.float())] if self.is_complex else [cos, sin]
        return probe.run(self.stock, q, k, *tables, **keywords)

    def _with_real_tables(self, args: Arguments) -> Arguments:
        if self.is_complex and len(args) == 3 and isinstance(args[2], Tensor) and args[2].is_complex():
            return *args[:2], args[2].real, args[2].imag
        return args

    def _inputs(self, heads_dim: int, unrotated: int) -> tuple[Tensor, ...]:
        q, k = (probe.sample(2, heads, 5, 16 + unrotated, decades=(-3, 6)) for heads in (4, 2))
        columns = 8 if self.convention.columns == "pairs" else 16
        # No column repeats another, so the result shows which are read.
        cos, sin = probe.sample(2, 2, 5, columns).detach()
        return q.transpose(1, heads_dim), k.transpose(1, heads_dim), cos, sin

    def _agrees(self, heads_dim: int, unrotated: int, **keywords: int) -> bool:
        q, k, cos, sin = self._inputs(heads_dim, unrotated)
        with contextlib.suppress(Decline):
            theirs = self._run_stock(q, k, cos, sin, **keywords)
            ours = self.convention.apply(q, k, cos, sin, heads_dim)
            return isinstance(theirs, tuple) and probe.agree(theirs, ours, [q, k])
        return False

    def fused(self, *args: Any, **kwargs: Any) -> Any:
        """The op's result, or None for a kind of call that was not probed."""
        args = self._with_real_tables(args)
        takes_keywords = self._takes_keywords(kwargs)
        takes_both = takes_keywords and not self.single and len(args) == 4
        heads_dim = kwargs.get("unsqueeze_dim", 1)
        if takes_both and self._fits_with_norms(args, heads_dim):
            q, k, cos, sin = args
            return self.convention.apply_with_norms(q, k, cos, sin, heads_dim)
        args = tuple(map(real, args))
        if takes_both and self._fits(args, heads_dim):
            q, k, cos, sin = args
            return self.convention.apply(q, k, cos, sin, heads_dim)
        if takes_keywords and self.single and len(args) == 3 and self._fits((args[0], *args), heads_dim):
            x, cos, sin = args
            empty_k = x.detach().narrow(heads_dim, 0, 0)
            return self.convention.apply(x, empty_k, cos, sin, heads_dim)[0]
        return None

    def takes_form(self, args: Arguments, kwargs: Keywords) -> bool:
        """Whether the op takes these keywords, and q, k and the tables match each other."""
        args = self._with_real_tables(args)
        if self.single:
            args = (*args[:1], *args)  # the one tensor as both q and k
        if not self._takes_keywords(kwargs) or len(args) != 4:
            return False
        tensors = tuple(map(real, args))
        are_tensors = all(isinstance(x, Tensor) for x in tensors)
        return are_tensors and self._match_each_other(tensors, kwargs.get("unsqueeze_dim", 1))

    def _takes_keywords(self, kwargs: Keywords) -> bool:
        if not kwargs:
            return True
        return self.takes_heads_dim and len(kwargs) == 1 and kwargs.get("unsqueeze_dim") in (1, 2)

    def _fits_with_norms(self, args: Arguments, heads_dim: int) -> bool:
        q, k, cos, sin = args
        return (
            all(isinstance(x, DeferredNorm) and x.is_pending() for x in (q, k))
            and not self.convention.regroups
            and override_of(q.norm).variant == override_of(k.norm).variant
            and self._fits((q.x, k.x, cos, sin), heads_dim)
            and self.convention.rotary_dim(cos) == q.x.shape[3] <= WIDEST
        )

    def _fits(self, args: Arguments, heads_dim: int) -> bool:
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
        q_shape = q.shape
        k_shape = k.shape
        table_shape = cos.shape
        if len(q_shape) != 4 or len(k_shape) != 4 or len(table_shape) != 3 or sin.shape != table_shape:
            return False
        seq_dim = 3 - heads_dim
        batch = q_shape[0]
        head_dim = q_shape[3]
        rotary_dim = self.convention.rotary_dim(cos)
        return (
            k_shape[0] == batch
            and q_shape[seq_dim] == table_shape[1]
            and k_shape[3] == head_dim
            and k_shape[seq_dim] == table_shape[1]
            and (table_shape[0] == 1 or table_shape[0] == batch)
            and (
                rotary_dim == head_dim or (self.partial and 0 < rotary_dim < head_dim and rotary_dim % 2 == 0)
            )
            and q.dtype == k.dtype
            and cos.dtype == sin.dtype
        )
