"""The contract's checks at a training size: memory, compiling, the grids, and on a GPU the time."""

import math
from functools import partial
from typing import Any

import torch

from gradbook.lab import gpu
from gradbook.lab.clauses import Trial
from gradbook.lab.compiled import compile_kernels
from gradbook.lab.naming import format_bytes, format_dtype
from gradbook.measure import timing
from gradbook.measure.memory import measure, shapes_only
from gradbook.measure.tensors import cast, tensors_in
from gradbook.measure.workloads import step


def memory(trial: Trial, scratch: float) -> str:
    """What the op allocates beyond its outputs and gradients may be `scratch` times its largest input."""
    with shapes_only():
        inputs = trial.inputs(trial.training_shape, torch.bfloat16)
        used = measure(trial.op, *inputs)
    limit = scratch * max(x.nbytes for x in tensors_in(inputs))
    extra, at = used.peak - used.outputs - used.gradients, f"At shape {list(trial.training_shape)} in bf16"
    assert used.held <= limit, (
        f"{at}, it keeps {format_bytes(used.held)} for backward beside its inputs and outputs, and the limit "
        f"is {format_bytes(limit)}. Recompute what is large."
    )
    assert extra <= limit, (
        f"{at}, its peak is {format_bytes(extra)} above its outputs and gradients, and the limit is "
        f"{format_bytes(limit)}. Is there a full-sized temporary, or a copy?"
    )
    return f"Extra memory: {format_bytes(used.held)} saved, {format_bytes(max(extra, 0))} at the peak."


def compiles(trial: Trial) -> str:
    """Each kernel of forward and backward builds for an H100."""
    with shapes_only():
        inputs = trial.inputs(trial.training_shape, torch.bfloat16)
        binaries = compile_kernels(lambda: measure(trial.op, *inputs))
    assert binaries, "No Triton kernel was launched. Launch yours with `gb.launch`."
    used = [
        f"`{b.name}`: {b.registers} registers" + f", spills {b.spilled} B" * (b.spilled > 0) for b in binaries
    ]
    return "; ".join(dict.fromkeys(used)) + "."


def grids(trial: Trial) -> str:
    """A kernel that is given a large tensor has programs for at least half of an H100's SMs."""
    from gradbook.runtime.launch import redirect
    from gradbook.runtime.offline import TARGETS

    card, launches = TARGETS["sm90"].card, list[tuple[str, tuple[int, ...], int]]()

    def note(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        sizes = [x.numel() for x in gpu.tensor_arguments((args, kwargs))]
        launches.append((kernel.fn.__name__, grid, max(sizes, default=0)))

    with shapes_only(), redirect(card, note):
        inputs = trial.inputs(trial.training_shape, torch.bfloat16)
        measure(trial.op, *inputs)
    large = max(x.numel() for x in tensors_in(inputs)) / 2
    for name, grid, elements in launches:
        assert elements < large or 2 * math.prod(grid) >= card.processors, (
            f"At shape {list(trial.training_shape)}, `{name}` starts {math.prod(grid)} programs, and an H100 "
            f"has {card.processors} SMs. Most would stand idle. Cut the work finer. If you size the grid by "
            f"the SMs, take {card.processors} where there is no GPU to ask."
        )
    shown = [f"`{name}`: {' × '.join(f'{n:,}' for n in grid)}" for name, grid, _ in launches]
    return "; ".join(dict.fromkeys(shown)) + f" programs, for {card.processors} SMs."


def speed(trial: Trial) -> str:
    """The GPU time of forward and backward, beside the definition's and that of copying the same bytes."""
    with shapes_only():
        used = measure(trial.op, *cast(trial.make_inputs(trial.training_shape), gpu.half()))
    inputs = trial.inputs(trial.training_shape, gpu.half())
    upstream = [torch.randn_like(y) for y in tensors_in(trial.op(*inputs)) if y.requires_grad]
    forward = sum(x.nbytes for x in tensors_in(inputs)) + used.outputs
    backward = used.saved_bytes + sum(dy.nbytes for dy in upstream) + used.gradients
    functions = {"op": trial.op, "eager": trial.definition}
    calls = {name: partial(step, function, inputs, upstream) for name, function in functions.items()}
    times, byte_ms = timing.beside_a_copy(calls, trial.device)
    ours, eager = times["op"].ms, times["eager"].ms
    return (
        f"{ours:.3g} ms at {list(trial.training_shape)} in {format_dtype(gpu.half())}: "
        f"{(forward + backward) * byte_ms / ours:.0%} of the copy rate. The definition takes {eager:.3g} ms."
    )
