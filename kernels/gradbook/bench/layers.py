"""The suites `layers` and `rows`: each op of the catalogue that has a `Benchmark`, against the copy rate."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradbook.bench import peers
from gradbook.bench.comparison import SELDOM, Candidate, Case, Comparison, Floor, Inputs
from gradbook.bench.compiler import Compiled
from gradbook.bench.job import Settings
from gradbook.measure.catalogue import Benchmark, Op, ops
from gradbook.measure.inputs import Size, draw

_HEADS, _KEY_HEADS, _SEQUENCE = 32, 8, 2048
_TINY_TOKENS, _TINY_WIDTH = 8, 640  # heads of 16 features: a norm over fewer cancels too much to compare
TINY_CALL_TOKENS = 16


def shape_name(op: Op, tokens: int, *widths: int) -> str:
    if "q" in op.inputs:
        return f"{tokens}x{_HEADS}+{_KEY_HEADS}x{widths[0] // (_HEADS + _KEY_HEADS)}"
    return "x".join(map(str, (tokens, *widths)))


def _tensors(op: Op, bench: Benchmark, tokens: int, *widths: int) -> list[Tensor]:
    """The arguments in bf16, then the upstream gradients."""
    size = Size(tokens, widths[0], widths[-1], widths[-1], _HEADS, widths[0] // (_HEADS + _KEY_HEADS))
    tables = []
    if "table" in op.inputs:  # a real cos and sin, whose halves repeat: Liger reads only the first half
        size = size._replace(tokens=min(tokens, _SEQUENCE), batch=max(tokens // _SEQUENCE, 1))
        angles = (torch.rand(1, size.tokens, size.head_dim // 2) * 2 * torch.pi).repeat(1, 1, 2)
        tables = [angles.cos().bfloat16(), angles.sin().bfloat16()]

    def make(kind: str, scale: float = 1.0) -> Tensor:
        if kind in ("table", "loss"):
            return tables.pop(0) if kind == "table" else torch.ones(())
        x = draw(kind, size, torch.float32 if kind == "per_token" else torch.bfloat16, scale)
        if kind in ("q", "k"):  # transposed views of the projections, as in attention
            return x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
        return x

    arguments = [make(op.inputs[0], bench.scale), *map(make, op.inputs[1:])]
    return arguments + [make(kind).detach() for kind in bench.upstream]


def copy(inputs: Inputs) -> Tensor:
    return inputs["copy_to"].copy_(inputs["copy_from"])


def _comparison(
    op: Op, bench: Benchmark, shape: tuple[int, ...], settings: Settings, wall: bool = False
) -> Comparison:
    arguments = tuple(f"input {i}" for i in range(len(op.inputs)))
    upstream = tuple(f"upstream {i}" for i in range(len(bench.upstream)))
    moved = 0 if wall else (bench.passes or 0) * shape[0] * shape[1]
    copied = 2**12 if settings.tiny else 2**29  # elements: a gibibyte, far more than any cache

    def make_inputs() -> Inputs:
        with torch.device(settings.device):
            return dict(zip(arguments + upstream, _tensors(op, bench, *shape), strict=True))

    def make_buffers() -> Inputs:
        with torch.device(settings.device):
            names = ("copy_from", "copy_to") if moved else ()
            return {name: torch.randn(copied, dtype=torch.bfloat16) for name in names}

    candidates = (
        Candidate("gradbook", op.ours),
        Candidate("compile", Compiled(op.eager)),
        Candidate("eager", op.eager, 1 if wall else SELDOM),
        *(Candidate(*peer) for peer in peers.BY_OP.get(op.function_name, {}).items()),
    )
    floor = Floor(copy, moved / (2 * copied)) if moved else None
    metrics = {"moved_mib": moved * torch.bfloat16.itemsize / 2**20} if moved else {}
    case = Case("tiny_" * wall + op.function_name, arguments, upstream, op.eager, candidates, floor, metrics)
    name, rounds = shape_name(op, *shape), 2 if wall else 4 / 3  # wall times vary the most
    return Comparison(
        bench.suite, name, make_inputs, (case,), settings, rounds, wall, make_floor_inputs=make_buffers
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
