"""The suites `layers`, `rows` and `awkward`: ops of the catalogue, against the copy rate."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from gradbook.bench import peers
from gradbook.bench.comparison import SELDOM, Candidate, Case, Comparison, Floor, Inputs
from gradbook.bench.compiler import Compiled
from gradbook.bench.job import Settings
from gradbook.measure.catalogue import Benchmark, Op, ops
from gradbook.measure.workloads import shape_name, tensors

_TINY_TOKENS, _TINY_WIDTH = 8, 640  # heads of 16 features: a norm over fewer cancels too much to compare
TINY_CALL_TOKENS = 16
TINY_LOSSES = [(TINY_CALL_TOKENS, 1024), (TINY_CALL_TOKENS, 128256)]
# Rows that are not aligned, rows too wide for one program's registers, and too few rows to fill the card.
AWKWARD = {
    "rms_norm": [(65536, 769), (4096, 32768)],
    "cross_entropy": [(256, 128256), (16, 2**22)],
    "logsumexp": [(256, 128256), (16, 2**22)],
}


def copy(inputs: Inputs) -> Tensor:
    return inputs["copy_to"].copy_(inputs["copy_from"])


def _copied(settings: Settings) -> int:
    return 2**13 if settings.tiny else 2**30  # bytes: a gibibyte is far more than any cache


def make_buffers(settings: Settings) -> Inputs:
    """What `copy` needs."""
    with torch.device(settings.device):
        return {
            name: torch.randn(_copied(settings) // 2, dtype=torch.bfloat16)
            for name in ("copy_from", "copy_to")
        }


def copy_floor(moved: int, settings: Settings) -> Floor:
    """The time to move that many bytes at the copy rate."""
    return Floor(copy, moved / (2 * _copied(settings)))


def _comparison(
    op: Op, bench: Benchmark, shape: tuple[int, ...], settings: Settings, wall: bool = False
) -> Comparison:
    arguments = tuple(f"input {i}" for i in range(len(op.inputs)))
    upstream = tuple(f"upstream {i}" for i in range(len(bench.upstream)))
    moved = 0 if wall else (bench.passes or 0) * shape[0] * shape[1]

    def make_inputs() -> Inputs:
        with torch.device(settings.device):
            return dict(zip(arguments + upstream, tensors(op, bench, *shape), strict=True))

    candidates = (
        Candidate("gradbook", op.ours),
        Candidate("compile", Compiled(op.eager)),
        Candidate("eager", op.eager, 1 if wall else SELDOM),
        *(Candidate(*peer) for peer in peers.BY_OP.get(op.function_name, {}).items()),
    )
    floor = copy_floor(moved * torch.bfloat16.itemsize, settings) if moved else None
    metrics = {"moved_mib": moved * torch.bfloat16.itemsize / 2**20} if moved else {}
    case = Case("tiny_" * wall + op.function_name, arguments, upstream, op.eager, candidates, floor, metrics)
    name, rounds = shape_name(op, *shape), 2 if wall else 4 / 3  # wall times vary the most
    buffers = partial(make_buffers, settings) if moved else dict
    return Comparison(
        bench.suite, name, make_inputs, (case,), settings, rounds, wall, make_floor_inputs=buffers
    )


def comparisons(suite: str, settings: Settings, tiny_calls: bool = False) -> Iterator[Comparison]:
    """Each op's GPU time at its training sizes. With `tiny_calls`, then its wall time on a few tokens."""
    later = []
    for op in ops():
        if (bench := op.bench) and bench.suite == suite:
            tiny = _TINY_TOKENS, *(_TINY_WIDTH for _ in bench.shapes[0][1:])
            shapes = [tiny] if settings.tiny else bench.shapes
            yield from (_comparison(op, bench, shape, settings) for shape in shapes)
            later.append(_comparison(op, bench, (TINY_CALL_TOKENS, *shapes[0][1:]), settings, wall=True))
    yield from later if tiny_calls else ()


def awkward(settings: Settings) -> Iterator[Comparison]:
    """The GPU time at shapes that suit no launch setting, then a tiny `cross_entropy`'s wall time."""
    benches = {
        op.name: (op, op.bench._replace(suite="awkward")) for op in ops() if op.bench and op.name in AWKWARD
    }
    for name, shapes in AWKWARD.items():
        for shape in [(_TINY_TOKENS, _TINY_WIDTH + 1)] if settings.tiny else shapes:
            yield _comparison(*benches[name], shape, settings)
    for shape in TINY_LOSSES[:1] if settings.tiny else TINY_LOSSES:
        yield _comparison(*benches["cross_entropy"], shape, settings, wall=True)
