"""The recorded benchmark's cases, timed again on the reader's GPU: gradbook and eager, a few rounds each."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gradbook as gb
from gradbook.lab import gpu
from gradbook.lab.naming import MiB, format_dtype
from gradbook.lab.output import verdict
from gradbook.measure import accuracy, catalogue, eager, ladder, timing, workloads
from gradbook.measure.results import Results, Row
from gradbook.measure.workloads import Workload

SUFFIX = "@here"  # ends the name of each candidate that is measured on the reader's GPU
_ROUNDS = 5


def beside(recorded: Results) -> Results:
    """Each recorded case and shape, followed by the reader's rows for it. A note says what was left out."""
    if not gpu.present():
        return recorded
    suite, rows, left_out = recorded.run.suite, [], []
    for case, shape in dict.fromkeys((row.case, row.shape) for row in recorded):
        own = _measure(suite, case, shape)
        rows += [*recorded.select(case=case, shape=shape), *own]
        left_out += [] if own else [f"`{case}`"]
        for row in own:
            if row.failure:
                verdict("note", f"`{case}` at {shape}, {row.candidate.removesuffix(SUFFIX)}: {row.failure}.")
    if left_out:
        cases = ", ".join(dict.fromkeys(left_out))
        verdict(
            "note", f"Not timed on your GPU: {cases}. `gradbook bench --suite {suite}` does that, in bf16."
        )
    return Results(recorded.runs, tuple(rows))


def rows_in(results: Results) -> list[Row]:
    return [row for row in results if row.candidate.endswith(SUFFIX)]


def title(results: Results, separator: str = "\n") -> str:
    """The recorded card, and the reader's if it has rows."""
    own = f"{separator}and your {gpu.name()}, in {format_dtype(gpu.half())}" if rows_in(results) else ""
    return results.run.card + own


def fill(row: Row, color: str) -> dict[str, Any]:
    """The style of a row's bar: the reader's are pale, with an outline."""
    return {"fc": (color, 0.25), "ec": color, "lw": 1} if row.candidate.endswith(SUFFIX) else {"color": color}


def _workloads(suite: str, shape: str) -> Iterator[Workload]:
    if suite == "ladder":
        yield from ladder.workloads()
    elif suite == "head":
        candidates = {"gradbook": gb.linear_cross_entropy, "eager": eager.linear_cross_entropy}
        for case in ("default", "tiny_head"):
            yield Workload(case, shape, partial(_head_inputs, shape), candidates["eager"], candidates)
    for op in catalogue.ops():
        if op.bench and op.bench.suite == suite:
            yield from (_layer(op, op.bench, "", size) for size in op.bench.shapes)
            yield _layer(op, op.bench, "tiny_", (int(shape.partition("x")[0]), *op.bench.shapes[0][1:]))


def _head_inputs(shape: str, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    tokens, hidden, vocab = map(int, shape.split("x"))
    x, weight, target, _ = accuracy.gaussian(tokens, hidden, vocab, device=gpu.DEVICE)
    return [x.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), target], [torch.ones(())]


def _layer(op: catalogue.Op, bench: catalogue.Benchmark, prefix: str, size: tuple[int, ...]) -> Workload:
    def make(dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
        tensors = workloads.tensors(op, bench, *size, dtype=dtype)
        return tensors[: len(op.inputs)], tensors[len(op.inputs) :]

    moved = 0 if prefix else 2 * (bench.passes or 0) * size[0] * size[1]
    candidates = {"gradbook": op.ours, "eager": op.eager}
    return Workload(
        prefix + op.function_name, workloads.shape_name(op, *size), make, op.eager, candidates, moved
    )


@functools.cache
def _measure(suite: str, case: str, shape: str) -> list[Row]:
    work = next((w for w in _workloads(suite, shape) if (w.case, w.shape) == (case, shape)), None)
    if work is None:
        return []
    rows = []
    for name, function in work.candidates.items():
        row = Row(suite, case, shape, name + SUFFIX)
        try:
            with torch.random.fork_rng(devices=[]):
                rows.append(_time(row, work, function))
        except torch.OutOfMemoryError:
            rows.append(replace(row, failure="it does not fit in your GPU's memory"))
        torch.cuda.empty_cache()
    return rows


def _time(row: Row, work: Workload, function: catalogue.Function) -> Row:
    """One candidate, with inputs of its own, so that one which does not fit leaves room for the next."""
    with torch.device(gpu.DEVICE):
        arguments, upstream = work.make(gpu.half())
    call = partial(workloads.step, function, arguments, upstream)
    if work.case.startswith("tiny_"):
        return replace(row, ms=timing.interleaved({0: call}, gpu.DEVICE, _ROUNDS, timing.wall_ms)[0].ms)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + sum(x.nbytes for x in arguments if x.requires_grad)
    call()
    peak = torch.cuda.max_memory_allocated() - before
    times, byte_ms = timing.beside_a_copy({0: call}, gpu.DEVICE, _ROUNDS)
    return replace(row, ms=times[0].ms, memory_mib=peak / MiB, floor_ms=work.moved * byte_ms or None)
