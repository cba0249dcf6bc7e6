"""The suite `experts`: one layer's experts, against the bare grouped matmuls."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import gradbook as gb
from gradbook.bench import peers
from gradbook.bench.comparison import SELDOM, Candidate, Case, Comparison, Floor, Inputs
from gradbook.bench.compiler import Compiled
from gradbook.bench.job import Failures, Settings
from gradbook.measure.catalogue import Function
from gradbook.measure.memory import measure
from gradbook.measure.results import Row
from gradbook_reference.four_bit import FourBitStack, dequantise_stack, quantise_stack

METHOD = (
    " A shape is tokens x hidden x width x experts x top. The busiest expert has a few times its share. "
    "`eager` is transformers' grouped_mm experts, and `compile` is torch.compile of them. The floor is "
    "PyTorch's grouped matmul alone, on rows that are sorted already: six products if the experts are "
    "trained, and four if not. lora has float32 adapters of rank 16 on both stacks, packed as PEFT packs "
    "them; eager adds them to the weights first, as PEFT does. In nf4, eager is given the weights "
    "dequantised. kept_mib is what forward keeps for backward, beside its inputs."
)
RANK = 16


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    top: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


SHAPES = [  # Qwen3-30B-A3B with a large batch and a small one, Qwen3.5-35B-A3B, and gpt-oss-20b
    Shape(8192, 2048, 768, 128, 8),
    Shape(2048, 2048, 768, 128, 8),
    Shape(4096, 2048, 512, 256, 8),
    Shape(4096, 2880, 2880, 32, 4),
]
TINY = Shape(32, 64, 64, 4, 2)
_ROUTED = ("x", "ids", "scores")
_FROZEN = (*_ROUTED, "frozen gate_up", "frozen down")


def make_inputs(s: Shape, device: str) -> Inputs:
    """The frozen weights are the trained ones, and both hold the values of the 4-bit ones."""
    with torch.device(device):
        logits = torch.randn(s.tokens, s.experts) + 0.3 * torch.randn(s.experts)
        scores, ids = logits.topk(s.top)
        x, dy = torch.randn(2, s.tokens, s.hidden, dtype=torch.bfloat16)
        inputs = {"x": x, "scores": scores.softmax(1).bfloat16()}
        constants = {"ids": ids, "dy": dy}
        for name, out, features in ("gate_up", 2 * s.width, s.hidden), ("down", s.hidden, s.width):
            stack = quantise_stack(torch.randn(s.experts, out, features, dtype=x.dtype).mul_(features**-0.5))
            each = [dequantise_stack(stack.select(slice(e, e + 1)), x.dtype) for e in range(s.experts)]
            inputs[name] = constants[f"frozen {name}"] = torch.cat(each)
            constants[f"{name} packed"], constants[f"{name} scales"] = stack.packed, stack.scales
            inputs[f"{name} A"] = torch.randn(s.experts * RANK, features) * features**-0.5
            inputs[f"{name} B"] = torch.randn(out, RANK * s.experts) * 0.1
    return {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()} | constants


def make_rows(s: Shape, device: str) -> Inputs:
    """The floor's operands, beside the weights."""
    widths = {"wide": s.hidden, "z": 2 * s.width, "m": s.width}
    rows = partial(torch.randn, s.tokens * s.top, dtype=torch.bfloat16, device=device)
    return {name: rows(width) for name, width in widths.items()}


def four_matmuls(t: Inputs) -> Tensor:
    """Forward's two, and the two for the inputs' gradients. Returns where each expert's rows end."""
    gate_up, down = t["frozen gate_up"], t["frozen down"]
    if "ends" not in t:  # once, before the first timing, which the median leaves out
        t["ends"] = t["ids"].flatten().bincount(minlength=len(down)).cumsum(0).int()
    for rows, weight in (t["wide"], gate_up.mT), (t["m"], down.mT), (t["wide"], down), (t["z"], gate_up):
        torch._grouped_mm(rows, weight, t["ends"])
    return t["ends"]


def six_matmuls(t: Inputs) -> None:
    ends = four_matmuls(t)
    torch._grouped_mm(t["z"].T, t["wide"], ends)
    torch._grouped_mm(t["wide"].T, t["m"], ends)


def transformers_experts(x: Tensor, ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    from transformers.integrations.moe import grouped_mm_experts_forward

    layer: Any = _Layer(gate_up, down)
    return grouped_mm_experts_forward(layer, x, ids, scores)


class _Layer:
    """What transformers reads of a layer of experts."""

    has_gate = is_concatenated = True
    has_bias = is_transposed = has_post_expert_norm = _is_expert_parallel = False

    def __init__(self, gate_up: Tensor, down: Tensor) -> None:
        self.gate_up_proj, self.down_proj, self.num_experts = gate_up, down, len(down)

    def _apply_gate(self, z: Tensor) -> Tensor:
        gate, up = z.chunk(2, -1)
        return F.silu(gate) * up


def liger_experts(x: Tensor, ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    function = peers.load("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    return function.apply(x, gate_up, down, ids.int(), scores)


def _unpacked(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """PEFT's two matrices as stacks."""
    return a.unflatten(0, (-1, RANK)), b.unflatten(1, (RANK, -1)).permute(2, 0, 1)


def our_lora(x: Tensor, ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, *ab: Tensor) -> Tensor:
    first, second = _unpacked(*ab[:2]), _unpacked(*ab[2:])
    return gb.experts(x, ids, scores, gate_up, down, gate_up_lora=first, down_lora=second)


def merged_lora(x: Tensor, ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, *ab: Tensor) -> Tensor:
    def merged(weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return weight.baddbmm(b.to(weight.dtype), a.to(weight.dtype))

    first, second = merged(gate_up, *_unpacked(*ab[:2])), merged(down, *_unpacked(*ab[2:]))
    return transformers_experts(x, ids, scores, first, second)


def our_nf4(x: Tensor, ids: Tensor, scores: Tensor, _: Tensor, __: Tensor, *codes: Tensor) -> Tensor:
    gate_up, down = FourBitStack(codes[0], codes[1], "nf4"), FourBitStack(codes[2], codes[3], "nf4")
    return gb.experts(x, ids, scores, gate_up, down)


def dequantised_nf4(*tensors: Tensor) -> Tensor:
    return transformers_experts(*tensors[:5])


def _case(name: str, arguments: tuple[str, ...], ours: Function, eager: Function, *more: Candidate) -> Case:
    candidates = Candidate("gradbook", ours), Candidate("eager", eager, SELDOM // 2), *more
    floor = Floor(six_matmuls if name == "trained" else four_matmuls)
    return Case(name, arguments, ("dy",), eager, candidates, floor)


class KeptToo(Comparison):
    """Adds `kept_mib` to the rows of gradbook and eager."""

    def measure(self, failures: Failures) -> list[Row]:
        rows, inputs = super().measure(failures), self.make_inputs()
        for i, row in enumerate(rows):
            case, candidate = self.entries[row.case, row.candidate]
            if row.failure is None and row.candidate in ("gradbook", "eager"):
                kept = measure(candidate.function, *[inputs[name] for name in case.arguments]).held
                rows[i] = replace(row, metrics=row.metrics | {"kept_mib": kept / 2**20})
        return rows


def experts(settings: Settings) -> Iterator[Comparison]:
    """Every case at every shape. Liger tunes its kernels for each shape, so it runs at the first two."""
    adapters = ("gate_up A", "gate_up B", "down A", "down B")
    codes = ("gate_up packed", "gate_up scales", "down packed", "down scales")
    for shape in [TINY] if settings.tiny else SHAPES:
        liger = [Candidate("liger", liger_experts, SELDOM // 2)] if shape not in SHAPES[2:] else []
        others = Candidate("compile", Compiled(transformers_experts)), *liger
        cases = (
            _case("trained", (*_ROUTED, "gate_up", "down"), gb.experts, transformers_experts, *others),
            _case("frozen", _FROZEN, gb.experts, transformers_experts, *others),
            _case("lora", (*_FROZEN, *adapters), our_lora, merged_lora),
            _case("nf4", (*_FROZEN, *codes), our_nf4, dequantised_nf4),
        )
        inputs, rows = (partial(make, shape, settings.device) for make in (make_inputs, make_rows))
        yield KeptToo("experts", str(shape), inputs, cases, settings, rounds=0.5, make_floor_inputs=rows)
