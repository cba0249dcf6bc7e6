"""Finds the function with which an attention layer turns q and k.

That function is a global of the model's source file, shared by every instance. So the patched layer runs its
own unchanged code with a private copy of the globals, in which that one name means the op.
"""

import contextlib
import inspect
import itertools
import re
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.hf import probe
from gradbook.hf.attention import Approach, DeferredNorm, call_with_stand_ins, fused_norm
from gradbook.hf.attention_probe import probe_approach
from gradbook.hf.deferred import real
from gradbook.hf.override import Override, Unfusable
from gradbook.ops.autocast import is_autocasting
from gradbook.ops.rms_norm_rope import WIDEST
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
        eps, offset, rounds, _ = q.norm.variant
        return gb.rms_norm_rope(
            q.x, k.x, q.norm.weight, k.norm.weight, *self._tables(cos, sin), eps, weight_offset=offset,
            round_before_weight=rounds, interleaved=self.interleaved, heads_dim=heads_dim,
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
        for single, convention in itertools.product((False, True), _CONVENTIONS):
            self.single, self.convention = single, convention  # single: it turns q and k in separate calls
            if self._agrees(heads_dim=1, passed=0):
                break
        else:
            raise Unfusable("it is not a rotation that gradbook.rope offers")
        self.partial = self._agrees(heads_dim=1, passed=8)
        self.partial_differs = False  # it takes narrow tables, but turns other features than the op does
        with contextlib.suppress(Unfusable):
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
        with contextlib.suppress(Unfusable):
            theirs = self._theirs(q, k, cos, sin, **keywords)
            ours = self.convention.apply(q, k, cos, sin, heads_dim)
            return isinstance(theirs, tuple) and probe.agree(theirs, ours, [q, k])
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        known = not kwargs or (
            self.takes_heads_dim and len(kwargs) == 1 and kwargs.get("unsqueeze_dim") in (1, 2)
        )
        heads_dim = kwargs.get("unsqueeze_dim", 1)
        if known and not self.single and len(args) == 4 and self._fits_with_norms(args, heads_dim):
            q, k, cos, sin = args
            return self.convention.apply_with_norms(q, k, cos, sin, heads_dim)
        args, kwargs = tuple(map(real, args)), {name: real(x) for name, x in kwargs.items()}
        if known and self.single and len(args) == 3 and self._fits((args[0], *args), heads_dim):
            x, cos, sin = args
            return self.convention.apply(x, x.detach().narrow(heads_dim, 0, 0), cos, sin, heads_dim)[0]
        if known and not self.single and len(args) == 4 and self._fits(args, heads_dim):
            q, k, cos, sin = args
            return self.convention.apply(q, k, cos, sin, heads_dim)
        return self.stock(*args, **kwargs)

    def _fits_with_norms(self, args: tuple[Any, ...], heads_dim: int) -> bool:
        q, k, cos, sin = args
        return (
            all(isinstance(x, DeferredNorm) and x.is_pending() for x in (q, k))
            and q.norm.variant == k.norm.variant
            and self._fits((q.x, k.x, cos, sin), heads_dim)
            and self.convention.rotary_dim(cos) == q.x.shape[3] <= WIDEST
        )

    def _fits(self, args: tuple[Any, ...], heads_dim: int) -> bool:
        q, k, cos, sin = args
        if not (is_plain(q) and is_plain(k) and is_plain(cos) and is_plain(sin)):
            return False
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
            and (self.keeps_dtype or cos.dtype == q.dtype or is_autocasting(q))
            and not (cos.requires_grad or sin.requires_grad)
        )


class _Rebound:
    """A class's forward with its rotary functions swapped. Layers share it, so that it compiles once."""

    def __init__(self, stock: Any) -> None:
        inner = inspect.unwrap(stock)
        self.live = inner.__globals__
        self.used = [(name, self.live[name]) for name in inner.__code__.co_names if name in self.live]
        self.rotations: dict[str, Rotation] = {}
        self.refused: dict[str, str] = {}
        for name in _rotary_names(stock):
            try:
                self.rotations[name] = Rotation(self.live[name])
            except Unfusable as reason:
                self.refused[name] = f"{name}: {reason}"
        if not self.rotations:
            raise Unfusable("; ".join(self.refused.values()))
        self.stock = stock
        self.forward = self.forward_with(self.rotations)

    def forward_with(self, rotations: Mapping[str, Any]) -> FunctionType:
        # With `__name__`, torch.compile would look the globals up in the original module.
        scope = {name: value for name, value in self.live.items() if name != "__name__"}
        return _with_globals(self.stock, {**scope, **rotations})

    def is_current(self) -> bool:
        """Whether nobody has since replaced a global that the code reads."""
        return all(self.live[name] is value for name, value in self.used)


_rebound: dict[Any, _Rebound] = {}


def _rebind(stock: Any) -> _Rebound:
    if stock not in _rebound or not _rebound[stock].is_current():
        with probe.isolated():
            _rebound[stock] = _Rebound(stock)
    return _rebound[stock]


def _with_globals(function: Any, scope: dict[str, Any]) -> FunctionType:
    """`function` with other globals. A decorator is kept, and made to call the copy of what it wraps."""
    closure, inner = function.__closure__, getattr(function, "__wrapped__", None)
    if inner is not None:
        if not any(cell.cell_contents is inner for cell in closure or ()):
            raise Unfusable("its forward has a decorator that cannot be looked through")
        copied = _with_globals(inner, scope)
        closure = tuple(CellType(copied) if cell.cell_contents is inner else cell for cell in closure)
        scope = function.__globals__
    # A code object of its own, because torch.compile keeps its cache there.
    result = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, closure)
    result.__kwdefaults__, result.__module__ = function.__kwdefaults__, function.__module__
    return result


class FusedRope(Override):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.rebound: _Rebound | None = _rebind(self.probed)
        self.approach = self._probe_approach()

    def _probe_approach(self) -> Approach:
        rebound: Any = self.rebound
        attention = {name: None for name, _ in rebound.used if "attention" in name.lower()}  # never to run

        def forward_with(rotation: Any) -> FunctionType:
            return rebound.forward_with(attention | dict.fromkeys(rebound.rotations, rotation))

        return probe_approach(self.module, forward_with)

    def for_sibling(self, module: nn.Module) -> Self | None:
        if (sibling := super().for_sibling(module)) is not None:
            sibling.approach = sibling._probe_approach()  # some layers of a model may not rotate at all
        return sibling

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if self.obstacle() is not None or self.rebound is None:
            return self.stock(*args, **kwargs)
        return call_with_stand_ins(self.rebound.forward, self.module, self.approach, args, kwargs)

    def obstacle(self) -> str | None:
        if self.rebound is None or not self.rebound.is_current():
            return "a function that it calls has been replaced"
        return super().obstacle()

    def describe(self) -> str:
        assert self.rebound is not None
        interleaved = any(rotation.convention.interleaved for rotation in self.rebound.rotations.values())
        name = "rope(interleaved=True)" if interleaved else "rope"
        if any(rotation.partial_differs for rotation in self.rebound.rotations.values()):
            name += " for whole heads, not parts of them"
        norms = self.approach.norms
        if norms and all(fused_norm(self.module._modules.get(norm)) for norm in norms):
            name += f", which takes in {' and '.join(norms)} if whole heads turn"
        if not self.rebound.refused:
            return name
        fused, refused = ", ".join(self.rebound.rotations), ", ".join(self.rebound.refused)
        return f"{name} where it calls {fused}, not {refused}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "rebound": None}  # a function made at run time does not pickle

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.probed is not None:
            with contextlib.suppress(Unfusable):
                self.rebound = _rebind(self.probed)


def is_candidate(module: nn.Module) -> bool:
    """Whether the forward of `module` calls a global function that is named like a rotation."""
    return bool(_rotary_names(type(module).forward))


def _rotary_names(forward: Any) -> list[str]:
    inner = inspect.unwrap(forward)
    if not isinstance(inner, FunctionType):
        return []
    found = {name: inner.__globals__.get(name) for name in inner.__code__.co_names if _ROTARY.search(name)}
    return [name for name, value in found.items() if callable(value) and not isinstance(value, type)]


_ROTARY = re.compile(r"rotary|(^|_)rope|rotate_?q", re.IGNORECASE)
