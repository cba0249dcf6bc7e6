"""What is measured for each row: two gradchecks, the error in 16 bits, memory and speed."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from gradbook.backends import HAS_TRITON, Backend, backend
from gradbook.measure import timing
from gradbook.measure.accuracy import (
    BESIDE_EAGER,
    LIMITS,
    Rows,
    Truth,
    loss_scale,
    relative_error,
    share_of_limit,
)
from gradbook.measure.catalogue import Function, Op
from gradbook.measure.inputs import Size, draw
from gradbook.measure.memory import measure, shapes_only
from gradbook.measure.tensors import cast, random_upstream, tensors_in

# The interpreter spends milliseconds on each program, so these are small. Every width leaves a partial tile.
EXACT = Size(tokens=4, hidden=24, intermediate=20, vocab=300, heads=3, head_dim=12)
ROUNDED = Size(tokens=12, hidden=72, intermediate=100, vocab=300, heads=4, head_dim=24)
LLAMA_3_8B = Size(tokens=8192, hidden=4096, intermediate=14336, vocab=128256, heads=32, head_dim=128)
# The reference visits each tile in Python, which would take minutes at Llama's size.
MODEST = Size(tokens=1024, hidden=256, intermediate=1024, vocab=2048, heads=4, head_dim=64)

_SCALES = {"gate": 2, "packed": 4, "logits": 3, "weight": 2}  # large enough to reach the nonlinear ranges
_FLOAT64_TOLERANCE = 1e-9
_ROUNDED_ONCE = 2.5e-3  # rounding to bf16 leaves an error of 1.7e-3 of the norm, on average
_FP8_TOLERANCE = 0.06  # each rounding to E4M3 leaves 0.026 of the norm, and dW has three


class Machine(NamedTuple):
    """Where the kernels run: compiled, interpreted, or not at all, which leaves the reference."""

    device: str
    backend: Backend
    dtype: torch.dtype = torch.bfloat16  # the 16 bits that it trains in

    @classmethod
    def here(cls) -> "Machine":
        if not HAS_TRITON:
            return cls("cpu", "reference")
        if not torch.cuda.is_available():
            return cls("cpu", "interpret")
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return cls("cuda", "triton", torch.bfloat16 if has_bf16 else torch.float16)

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "float16"


class Pair(NamedTuple):
    """A figure for gradbook and for eager, and what is wrong with ours, if anything."""

    ours: float
    eager: float
    fault: str | None = None


def _draw(kind: str, size: Size) -> Tensor:
    x = draw(kind, size, scale=_SCALES.get(kind, 1))
    if kind == "target":  # one token is ignored, and one has the last class
        position = torch.arange(size.tokens)
        return x.masked_fill(position == 1, -100).masked_fill(position == 2, size.vocab - 1)
    return 3 * x - 1 if kind in ("table", "token_weights") else x  # either sign


def _inputs(op: Op, size: Size, dtype: torch.dtype, device: str) -> list[Tensor]:
    """Small inputs are drawn on the CPU, so that every machine checks the same numbers."""
    torch.manual_seed(0)
    with torch.device(device if size.vocab == LLAMA_3_8B.vocab else "cpu"):
        return cast(op.make(size) if op.make else [_draw(kind, size) for kind in op.inputs], dtype, device)


def _results(function: Function, inputs: Sequence[Tensor], scalar: float = 1.0) -> dict[str, Tensor]:
    """Each output and each gradient, by name."""
    outputs = tensors_in(function(*inputs))
    leaves = {f"the gradient of input {i}": x for i, x in enumerate(inputs, 1) if x.requires_grad}
    gradients = torch.autograd.grad(outputs, list(leaves.values()), random_upstream(outputs, scalar))
    named = {f"output {i}": y.detach() for i, y in enumerate(outputs, 1)}
    return named | dict(zip(leaves, gradients, strict=True))


def _errors(results: dict[str, Tensor], truth: dict[str, Tensor]) -> dict[str, float]:
    return {name: relative_error(results[name], truth[name]) for name in truth}


def gradcheck(op: Op, machine: Machine) -> str | None:
    """What is wrong in float64, if anything.

    Every element is compared with autograd on the definition. Then `torch.autograd.gradcheck` takes finite
    differences of the op's own forward pass, along a random direction in each input.
    """
    inputs = _inputs(op, EXACT, torch.float64, machine.device)
    truth = _results(op.definition, inputs, 0.75)
    with backend(machine.backend):
        for name, error in _errors(_results(op.ours, inputs, 0.75), truth).items():
            if not error <= (_FP8_TOLERANCE if op.is_fp8 and "gradient" in name else _FLOAT64_TOLERANCE):
                return f"{name} differs from autograd on the definition, by {error:.1e} of its norm"
        if op.is_fp8:  # a function of steps has no finite differences
            return None

        directions = {i: torch.randn_like(x) for i, x in enumerate(inputs) if x.requires_grad}

        def along(steps: Tensor) -> Tensor:
            moved = list(inputs)
            for step, (i, direction) in zip(steps, directions.items(), strict=True):
                moved[i] = inputs[i].detach() + step * direction
            outputs = tensors_in(op.ours(*moved))
            if op.potential is not None:
                outputs = [outputs[0] + op.potential(*moved).detach()]
            return sum(
                ((y * dy).sum() for y, dy in zip(outputs, random_upstream(outputs, 0.75), strict=True)),
                steps[0] * 0,
            )

        start = inputs[0].new_zeros(len(directions), requires_grad=True)
        try:
            torch.autograd.gradcheck(along, (start,), atol=1e-7, rtol=1e-6, check_undefined_grad=False)
        except GradcheckError as error:
            if "mismatch" in str(error):
                return "the backward pass disagrees with finite differences of the forward pass"
            return str(error).splitlines()[0]
    return None


def _in_16_bits(op: Op, machine: Machine) -> Op:
    """In float16, the head always takes the general path and recomputes."""
    if machine.dtype == torch.bfloat16 or op.unforced is None:
        return op
    return op._replace(ours=op.unforced, path=op.path and "general")


def rounding(op: Op, machine: Machine) -> Pair:
    """The worst relative error of an output or gradient in 16 bits, against float64 on the same inputs."""
    op, scale = _in_16_bits(op, machine), loss_scale(machine.dtype)
    inputs = _inputs(op, ROUNDED, machine.dtype, machine.device)
    truth = _results(op.definition, cast(inputs, torch.float64, machine.device), scale)
    theirs = _results(op.eager, inputs, scale)
    with backend(machine.backend):
        ours = _results(op.ours, inputs, scale)
    errors, baseline = _errors(ours, truth), _errors(theirs, truth)
    pair = partial(Pair, max(errors.values()), max(baseline.values()))
    finer = torch.finfo(machine.dtype).eps / torch.finfo(torch.bfloat16).eps
    fixed = finer * (LIMITS.norm if op.has_matmuls else _ROUNDED_ONCE)
    fixed = _FP8_TOLERANCE if op.is_fp8 else fixed
    for name, error in errors.items():
        limit = max(fixed, BESIDE_EAGER.norm * baseline[name])
        if not error <= limit:
            return pair(f"in {machine.precision}, {name} has an error of {error:.1e}, above {limit:.1e}")
    if op.path is not None:
        head = Truth(Rows(*inputs))
        found = [
            dict(zip(("dX", "dW"), list(results.values())[1:], strict=True)) for results in (ours, theirs)
        ]
        measures = [{name: head.compare(name, x.double() / scale) for name, x in d.items()} for d in found]
        if (share := share_of_limit(measures[0], measures[1], op.path)) > 1:
            return pair(f"in {machine.precision}, an error is {share:.2f} times its limit: {measures[0]}")
    return pair()


def memory_size(machine: Machine, is_long: bool = False) -> Size:
    size = MODEST if machine.backend == "reference" else LLAMA_3_8B
    return size._replace(tokens=4 * size.tokens) if is_long else size


def memory(op: Op, machine: Machine) -> Pair:
    """The peak bytes above the inputs and gradients, counted on tensors that have shapes but no memory.

    A kernel must not need more than eager. The reference may: it holds its intermediates in float32.
    So may an op in FP8: it keeps less for backward, but each of its matmuls needs casts of both operands.
    """
    op = _in_16_bits(op, machine)
    with shapes_only(), backend(machine.backend):
        inputs = _inputs(op, memory_size(machine, op.is_for_long), machine.dtype, machine.device)
        gradients = sum(x.numel() * x.element_size() for x in inputs if x.requires_grad)
        ours, eager = (measure(f, *inputs).peak - gradients for f in (op.ours, op.eager))
    fails = ours > eager and machine.backend != "reference" and not op.is_fp8
    return Pair(ours, eager, "it needs more memory than eager" if fails else None)


def timed_size() -> Size:
    """Llama 3 8B, on fewer tokens where the card has less memory: such a card is slower too."""
    fit = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory // 2**23
    return LLAMA_3_8B._replace(tokens=min(1 << fit.bit_length() - 1, LLAMA_3_8B.tokens))


def speed(op: Op, machine: Machine, size: Size | None = None) -> Pair | None:
    """The GPU time in ms for forward and backward. None if the GPU has too little memory.

    The fast path is never forced: on a card that it is not tuned for, no user would run it.
    """

    def call(function: Function) -> None:
        torch.autograd.grad(tensors_in(function(*inputs)), [x for x in inputs if x.requires_grad], upstream)

    times = defaultdict(list)
    functions = {"ours": op.unforced or op.ours, "eager": op.eager}
    try:
        inputs = _inputs(op, size or timed_size(), machine.dtype, machine.device)
        upstream = [torch.randn_like(y) for y in tensors_in(functions["ours"](*inputs))]
        for name in timing.interleave(dict.fromkeys(functions, 1), rounds=4):
            times[name].append(timing.device_ms(partial(call, functions[name]), machine.device))
    except torch.OutOfMemoryError:
        return None
    ours, eager = (timing.summarise(times[name][1:]).ms for name in functions)  # the first round compiles
    return Pair(ours, eager)
