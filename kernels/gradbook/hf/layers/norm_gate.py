"""Norms that take a gate: on their output, as in Qwen3.5 and Kimi, or on their input, as in Mamba-2."""

import inspect
import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.facts import Facts
from gradbook.hf.core.subclass import stock_class

_OTHER = "it takes more than one input, and is not a gated RMSNorm"
_FORMS = (("silu", False), ("sigmoid", False), ("silu", True))  # the activation, and whether it comes first


class Gating(NamedTuple):
    """How a layer uses its gate.

    Attributes:
        names: Those of its two arguments.
        is_first: Whether the gate multiplies the norm's input, and not its output.
        groups: The parts of a row that are normalised each by itself.
        keeps_dtype: Whether the output has the dtype of x, even if the weight is wider.
    """

    names: tuple[str, ...]
    eps: float
    activation: str
    is_first: bool
    groups: int
    keeps_dtype: bool = True

    @property
    def is_one_op(self) -> bool:
        """Whether the layer is `gated_rms_norm` and nothing else."""
        return not self.is_first and self.groups == 1 and self.keeps_dtype

    def run(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        if self.is_one_op:
            return gb.gated_rms_norm(x, gate, weight, self.eps, activation=self.activation)
        dtype = x.dtype if self.keeps_dtype else torch.promote_types(x.dtype, weight.dtype)
        shared = weight if self.groups == 1 else None  # the ops have one weight for all their rows
        x, gate = (each.unflatten(-1, (self.groups, -1)) for each in (x, gate))
        if self.is_first:
            wide = torch.float32 if x.dtype == torch.float16 else x.dtype  # the product could overflow
            y = gb.rms_norm(gb.swiglu(gate.to(wide), x.to(wide)), shared, self.eps)
        else:
            y = gb.gated_rms_norm(x, gate, shared, self.eps, activation=self.activation)
        y = y.flatten(-2)
        return (y * weight if shared is None else y).to(dtype)

    def __str__(self) -> str:
        name = f"gated_rms_norm(eps={self.eps:g}, activation={self.activation!r})"
        if self.is_first:
            name = f"swiglu, then rms_norm(eps={self.eps:g})"
        return name if self.groups == 1 else f"{name} in {self.groups} groups"


def argument_names(module: nn.Module) -> tuple[str, ...]:
    """The arguments of its forward, which may be given by position or by name."""
    parameters = list(inspect.signature(stock_class(module).forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def probe_gate(module: nn.Module, facts: Facts) -> Gating:
    """How `module` uses its second argument, or else `Decline`."""
    stored = module._parameters.get("weight")
    if stored is None or stored.dim() != 1 or len(stored) == 0:
        raise Decline(_OTHER)
    width = len(stored)
    given: dict[str, Tensor] = {}
    spy = facts.spy(module, given)

    def trial(rows: tuple[int, ...], dtype: torch.dtype, weight_dtype: torch.dtype) -> list[Tensor]:
        """The layer's output, then x, the gate and the weight."""
        is_wide = dtype == torch.float32
        x = probe.sample(*rows, width, dtype=dtype, decades=(-6, 6) if is_wide else (-1, 1))
        gate = probe.sample(*rows, width, dtype=dtype, decades=(0, -2))
        given["weight"] = probe.sample(width, dtype=weight_dtype)
        return [probe.run(spy.forward, x, gate), x, gate, given["weight"]]

    def agrees(gating: Gating, y: Tensor, *inputs: Tensor) -> bool:
        return probe.agree([y], [gating.run(*inputs)], inputs)

    first = trial((12,), torch.float32, torch.float32)
    epsilons = {x for _, x in facts.values if type(x) is float and 0 <= x < 1}
    sizes = [x for _, x in facts.values if type(x) is int and x > 0 and width % x == 0]
    counts = sorted({1, *sizes, *(width // size for size in sizes)})
    candidates = [
        Gating(argument_names(module)[:2], eps, activation, is_first, groups)
        for groups, eps, (activation, is_first) in itertools.product(counts, epsilons, _FORMS)
    ]
    gating = next((each for each in candidates if agrees(each, *first)), None)
    spy.training = False
    if gating is None or not agrees(gating, *trial((2, 6), torch.float32, torch.float32)):
        raise Decline(_OTHER)
    spy.training = True
    for dtype in torch.bfloat16, torch.float16:  # code may branch on the dtype
        y, *inputs = trial((2, 3), dtype, dtype)
        if y.dtype != dtype or not torch.allclose(y, gating.run(*inputs), rtol=2**-4, atol=2**-5):
            raise Decline(f"{_OTHER} in {dtype}")
    return gating._replace(keeps_dtype=trial((4,), torch.bfloat16, torch.float32)[0].dtype == torch.bfloat16)
