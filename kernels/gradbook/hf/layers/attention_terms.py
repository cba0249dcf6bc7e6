"""Probes an attention function: is it the op, and which of a cap and sinks does it apply?

A layer hands both to whichever function its config names, and some of those ignore them.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.core import code, hollow, probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Keywords
from gradbook.hf.core.subclass import stock_class
from gradbook_reference.attention import definition

Function = Callable[..., Any]
TERMS = {"softcap": "softcap", "s_aux": "sinks"}  # transformers' keywords, and the op's
_SCALARS = (bool, int, float, str)
_TOKENS = 6
_WINDOW = 4


class _Case(NamedTuple):
    """All that the verdict depends on. The probe builds its own layer from it."""

    function: Function
    uses: code.Code
    kind: type
    attributes: tuple[tuple[str, object], ...]
    weights: tuple[tuple[str, torch.Size], ...]
    sinks: str | None  # the weight that is passed as `s_aux`
    keywords: tuple[tuple[str, object], ...]
    sizes: tuple[tuple[int, int], ...]  # the heads and the width of q, k and v
    mask: torch.dtype | None


def terms_of(
    function: Any, module: nn.Module, qkv: tuple[Tensor, ...], mask: torch.dtype | None, kwargs: Keywords
) -> Keywords:
    """The op's `softcap` and `sinks`, with which it equals `function` in this call. Or else `Decline`.

    Args:
        qkv: Each is [rows, heads, length, width].
        mask: The dtype of the mask that `function` is given.
    """
    weights = {name: x for name, x in module._parameters.items() if x is not None}
    sinks = next((name for name, x in weights.items() if x is kwargs.get("s_aux")), None)
    keywords = []
    for name, value in kwargs.items():
        if value is None or name not in _keywords_read(function) or (name == "s_aux" and sinks):
            continue
        if not isinstance(value, _SCALARS):
            raise Decline(f"its attention takes {name}, which the op does not")
        keywords.append((name, value))
    case = _Case(
        function,
        code.of(function),
        stock_class(module),
        tuple((name, x) for name, x in vars(module).items() if isinstance(x, _SCALARS)),
        tuple((name, x.shape) for name, x in weights.items() if x.dim() == 1),
        sinks,
        tuple(keywords),
        tuple((x.shape[1], x.shape[3]) for x in qkv),
        mask,
    )
    verdict = _verdict(case, kwargs.get("scaling"), kwargs.get("softcap"))
    if isinstance(verdict, Decline):
        raise verdict.copy()
    return {TERMS[name]: kwargs[name] for name in verdict}


@functools.cache
def _keywords_read(function: Function) -> frozenset[object]:
    """Its parameters, and the strings that it may look up in `kwargs`."""
    return frozenset([*inspect.signature(function).parameters, *inspect.unwrap(function).__code__.co_consts])


@functools.lru_cache(maxsize=1024)
def _verdict(case: _Case, scale: float | None, cap: float | None) -> tuple[str, ...] | Decline:
    custom = code.custom_in_function(case.function)
    if custom is not None:
        return Decline(f"its attention function runs {custom}, which is not library code")
    try:
        with probe.declining(), probe.isolated(), torch.no_grad():
            return _probe(case, scale, cap)
    except Decline as reason:
        return reason.copy()


def _probe(case: _Case, scale: float | None, cap: float | None) -> tuple[str, ...]:
    module = hollow.blank(case.kind)
    vars(module).update(case.attributes)
    for name, shape in case.weights:
        module._parameters[name] = nn.Parameter(torch.randn(shape, dtype=torch.float32))
    offered = {"softcap": cap, "s_aux": module._parameters.get(case.sinks)}
    offered = {name: x for name, x in offered.items() if x is not None}
    # The first row's scores are small, so a sink counts. The second's are large, so a cap does.
    q, k, v = (torch.randn(2, heads, _TOKENS, width, dtype=torch.float32) for heads, width in case.sizes)
    q /= (scale or q.shape[3] ** -0.5) * q.shape[3] ** 0.5
    q[1] *= cap or 30
    window = None if case.mask is None else _WINDOW
    theirs = case.function(module, q, k, v, _mask(case.mask), **dict(case.keywords) | offered)[0]
    tokens_first = [x.transpose(1, 2) for x in (q, k, v)]
    for count in range(len(offered), -1, -1):
        for names in itertools.combinations(offered, count):
            terms = {TERMS[name]: offered[name] for name in names}
            ours = definition(*tokens_first, window=window, scale=scale, **terms)
            if theirs.shape == ours.shape and (theirs - ours).norm() <= 1e-4 * ours.norm():
                return names
    raise Decline("its attention function computes something else than the op")


def _mask(dtype: torch.dtype | None) -> Tensor | None:
    if dtype is None:
        return None
    sees = torch.ones(2, 1, _TOKENS, _TOKENS, dtype=torch.bool).tril().triu(1 - _WINDOW)
    if dtype == torch.bool:
        return sees
    return torch.zeros(sees.shape, dtype=torch.float32).masked_fill(~sees, torch.finfo(torch.float32).min)
