"""Finds what a stack of experts computes: its unit and any clamp, its biases, and its weights' layout.

The unit is found from the module's gate alone. Then each of transformers' own functions for experts runs on a
hollow module, whose sizes all differ, and must give what the op gives.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradbook.hf.core import code, library, probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.facts import Facts
from gradbook.hf.core.override import Stock
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers import units
from gradbook.hf.linear.stack_adapter import STACKS, exact_matmuls
from gradbook.ops.experts.experts import mixture
from gradbook.ops.experts.stack import Stack
from gradbook.ops.layers.glu import glu
from gradbook_reference.glu import Unit, clamped

_EXPERTS, _TOP, _TOKENS, _HIDDEN, _WIDTH = 5, 3, 14, 24, 16
_PRODUCTS = "mm bmm addmm _grouped_mm grouped_mm_fallback t"
_ROUTING = (
    "index index_select index_add index_copy index_put gather masked_fill repeat_interleave histc cumsum "
    "new_zeros new_empty"
)
_OF_EXPERTS = probe.SMOOTH | frozenset(f"{_PRODUCTS} {_ROUTING}".split())
_UNKNOWN = "its activation is none of SwiGLU, clamped SwiGLU, GeGLU and SiTU-GLU"


class Wiring(NamedTuple):
    """`functions` has those of transformers' that compute the same, by the name of their implementation."""

    unit: Unit
    interleaved: bool
    transposed: bool
    has_bias: bool
    functions: dict[str | None, Stock]


class Dispatch(NamedTuple):
    """What the forward of transformers' experts chooses from."""

    interface: Any
    eager: Stock


def dispatch_of(module: nn.Module) -> Dispatch:
    """Raises `Decline` if the forward of its class is not that of `use_experts_implementation`."""
    forward = stock_class(module).forward
    closure = library.closure_of(forward) if library.is_library(forward) else {}
    if "experts_interface" not in closure:
        raise Decline("its forward does not go through transformers' ExpertsInterface")
    return Dispatch(closure["experts_interface"], forward.__wrapped__)


class NamedConfig:
    """A layer's config, but for the name of its function for experts."""

    def __init__(self, config: Any, name: str | None) -> None:
        self._config = config
        self._experts_implementation = name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


class _Clamps(TorchDispatchMode):
    """Notes the bounds of each clamp. Any other operator on floats must be one of `allowed`."""

    def __init__(self, allowed: frozenset[str]) -> None:
        super().__init__()
        self.allowed = allowed
        self.bounds: set[float] = set()

    def __torch_dispatch__(self, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__.rstrip("_")
        leaves = tree_leaves((args, kwargs))
        reads_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in leaves)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Decline("it draws random numbers (dropout)")
        if reads_floats and name == "clamp" and not any(isinstance(x, Tensor) for x in leaves[1:]):
            self.bounds |= {abs(float(x)) for x in leaves[1:] if x is not None}
        elif reads_floats and name not in self.allowed:
            raise Decline(f"it also computes {name}")
        return op(*args, **(kwargs or {}))


def _run(allowed: frozenset[str], function: Stock, *args: Any) -> tuple[Tensor, set[float]]:
    """The result, and the bounds at which it was clamped."""
    with probe.declining(), _Clamps(allowed) as clamps:
        return function(*args), clamps.bounds - {math.inf}


def probe_experts(module: Any, facts: Facts) -> Wiring:
    """The wiring of `module`, or else `Decline`."""
    dispatch = dispatch_of(module)
    if not module.has_gate:
        raise Decline("it has no gate")
    if getattr(module, "has_post_expert_norm", False):
        raise Decline("it normalises the output of each expert")
    kind = stock_class(module)
    facts.code.add_method(kind, "forward")
    gate = facts.spy(module, {})
    unit, interleaved = units.in_every_mode(gate, lambda dtype: _unit(gate, facts, dtype))
    wiring = Wiring(unit, interleaved, bool(gate.is_transposed), bool(gate.has_bias), {})

    functions = {name: dispatch.interface.get(name) for name in ("grouped_mm", "batched_mm")}
    functions["eager"] = dispatch.eager
    reasons = []
    for name, function in functions.items():
        try:
            if code.custom_in_function(function) is not None:  # it may drop tokens, which no sample need show
                raise Decline(f"its {name} function is not one of transformers' own")
            with probe.declining(), exact_matmuls():
                _check(module, facts, wiring, NamedConfig(gate.config, name))
        except Decline as reason:
            reasons.append(reason.copy())
        else:
            facts.code.add_function(function)
            wiring.functions[name] = function
    facts.code.globals = [entry for entry in facts.code.globals if _is_worth_watching(entry[2])]
    if not wiring.functions:
        raise reasons[0]
    if "eager" in wiring.functions:
        wiring.functions[None] = dispatch.eager
    automatic = dispatch.interface.get("auto")  # it chooses one of the other two
    has_both = {"grouped_mm", "batched_mm"} <= wiring.functions.keys()
    if has_both and automatic is not None and library.custom_callable(automatic) is None:
        wiring.functions["auto"] = automatic
    return wiring


def _is_worth_watching(value: object) -> bool:
    """Loggers and cached checks of versions change no result, and PyTorch 2.11 cannot trace their check."""
    return not isinstance(value, logging.Logger) and not hasattr(value, "cache_info")


def _unit(spy: Any, facts: Facts, dtype: torch.dtype) -> tuple[Unit, bool] | None:
    """The unit, and whether gate and up are interleaved. None if `dtype` only checks."""
    packed = units.sample(64, dtype)
    gated, bounds = _run(probe.SMOOTH, spy._apply_gate, packed.clone())
    probe.check_dtype(dtype, gated)
    if dtype is not torch.float32:
        return None
    candidates = units.smooth(facts)
    if bounds:
        if len(bounds) > 1 or min(bounds) == 0:
            raise Decline(_UNKNOWN)
        (limit,) = bounds
        sizes = torch.logspace(-2, math.log10(limit) + 2, 8 * 512)  # each row has values on both sides of it
        packed = (torch.randn(8, 512) * sizes[torch.randperm(len(sizes))].view(8, 512)).requires_grad_()
        gated, _ = _run(probe.SMOOTH, spy._apply_gate, packed.clone())
        alphas = dict.fromkeys([1.0, 1.702, *units.constants(facts)])
        offsets = dict.fromkeys([0.0, *alphas])
        candidates = [clamped(limit, alpha, offset) for alpha in alphas for offset in offsets]
    for interleaved in False, True:
        gate, up = (packed[..., ::2], packed[..., 1::2]) if interleaved else (packed, None)
        for unit in candidates:
            if probe.agree([gated], [glu(gate, up, unit)], [packed]):
                return unit, interleaved
    raise Decline(_UNKNOWN)


def _check(module: nn.Module, facts: Facts, wiring: Wiring, config: NamedConfig) -> None:
    """Raise `Decline` unless the forward of `module`, with that config, computes what the op does."""
    stacks = []
    answers = {"config": config, "num_experts": _EXPERTS, "_is_expert_parallel": False}
    tensors = {}
    for name, (n_out, n_in) in zip(STACKS, [(2 * _WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)], strict=True):
        shape = (n_in, n_out) if wiring.transposed else (n_out, n_in)
        weight = tensors[name] = (torch.randn(_EXPERTS, *shape) / n_in**0.5).requires_grad_()
        bias = None
        if wiring.has_bias:
            bias = tensors[f"{name}_bias"] = probe.sample(_EXPERTS, n_out)
        stacks.append(Stack(weight.mT if wiring.transposed else weight, bias))
    spy = facts.spy(module, answers | tensors)
    x = probe.sample(_TOKENS, _HIDDEN)
    ids = torch.rand(_TOKENS, _EXPERTS).argsort(1)[:, :_TOP]
    scores = probe.sample(_TOKENS, _TOP)
    ours = mixture(x, ids, scores, stacks[0], stacks[1], wiring.unit, wiring.interleaved)
    limits = {wiring.unit.gate_cap} if wiring.unit.activation == "clamped_swiglu" else set()
    for training in True, False:
        spy.training = training
        theirs, bounds = _run(_OF_EXPERTS, spy.forward, x.clone(), ids.clone(), scores.clone())
        if bounds != limits or not _agree(theirs, ours, [x, scores, *tensors.values()]):
            raise Decline("it does not compute a sum of gated MLPs, weighted by their scores")


def _agree(theirs: Tensor, ours: Tensor, inputs: list[Tensor]) -> bool:
    """`probe.agree`, by whole tensors: a short row of sums may hold nothing but rounding."""
    if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return False
    upstream = torch.randn_like(ours)
    results = [(y, *torch.autograd.grad(y, inputs, upstream, retain_graph=True)) for y in (theirs, ours)]
    return all((a - b).norm() <= 1e-5 * b.norm() for a, b in zip(*results, strict=True))
