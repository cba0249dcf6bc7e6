"""Candidates that share inputs: each is checked against eager, then their timings are interleaved."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.bench import compiler
from gradbook.bench.job import Failures, Name, Settings, guarded
from gradbook.measure import timing
from gradbook.measure.catalogue import Function
from gradbook.measure.results import Row

Inputs = dict[str, Tensor]

# The largest relative error against eager, where both round to bf16. Some peers also accumulate in bf16 or
# drop small terms by design, so they get a wider tolerance, and their `error` is recorded.
OUR_TOLERANCE = 1.5e-2
PEER_TOLERANCE = 1e-1

SELDOM = 8  # slow candidates are timed once in this many rounds


class Candidate(NamedTuple):
    """A candidate, timed once in `every` rounds."""

    name: str
    function: Function
    every: int = 1


class Floor(NamedTuple):
    """The least time that a case could take: `scale` times that of `run(inputs)`."""

    run: Callable[[Inputs], Any]
    scale: float = 1.0


@dataclass(frozen=True)
class Case:
    """One computation, forward and backward.

    Attributes:
        arguments: The names of the inputs that each candidate is called with.
        upstream: The names of the outputs' gradients. With none, it runs under `no_grad`.
        eager: What every candidate must agree with.
    """

    name: str
    arguments: tuple[str, ...]
    upstream: tuple[str, ...]
    eager: Function
    candidates: tuple[Candidate, ...]
    floor: Floor | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def tensors(self, inputs: Inputs, copy: bool = False) -> list[Tensor]:
        """The arguments, then the upstream gradients."""
        chosen = [inputs[name] for name in self.arguments + self.upstream]
        return [x.detach().clone().requires_grad_(x.requires_grad) for x in chosen] if copy else chosen

    def run(self, function: Function, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, then the gradients."""
        arguments, upstream = tensors[: len(self.arguments)], tensors[len(self.arguments) :]
        with torch.set_grad_enabled(bool(upstream)):
            result = function(*arguments)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if not upstream:
            return outputs
        return [*outputs, *torch.autograd.grad(outputs, [x for x in arguments if x.requires_grad], upstream)]

    def gradient_bytes(self, inputs: Inputs) -> int:
        wanted = [inputs[name] for name in self.arguments if self.upstream and inputs[name].requires_grad]
        return sum(x.nbytes for x in wanted)


@dataclass(frozen=True)
class Comparison:
    """A `Job` that times its cases together, so that ratios between cases are valid too.

    Attributes:
        rounds: A factor on the number of rounds that the settings ask for.
        wall: Measure wall time, launches included, in place of GPU time.
        compile_alone: Inductor benchmarks while it compiles this graph, so that must wait for an idle GPU.
        make_floor_inputs: Further inputs that only the floor uses.
    """

    suite: str
    shape: str
    make_inputs: Callable[[], Inputs]
    cases: tuple[Case, ...]
    settings: Settings
    rounds: float = 1.0
    wall: bool = False
    compile_alone: bool = False
    make_floor_inputs: Callable[[], Inputs] = dict

    turns = 1
    needs_own_process = False

    @property
    def entries(self) -> dict[Name, tuple[Case, Candidate]]:
        """The rows that the filters let through."""
        return {
            (case.name, candidate.name): (case, candidate)
            for case in self.cases
            for candidate in case.candidates
            if self.settings.wants(case.name, self.shape, candidate.name)
        }

    @property
    def names(self) -> list[Name]:
        return list(self.entries)

    @property
    def compile_seconds(self) -> float:
        return sum({"compile": 4, "compile_chunked": 8, "eager": 0}.get(name, 1.5) for _, name in self.names)

    def prepare(self) -> None:
        inputs = self.make_inputs()
        for name, (case, candidate) in self.entries.items():
            with guarded(name, {}, self.settings.device), compiler.strictly():
                if isinstance(candidate.function, compiler.Compiled):
                    if not self.compile_alone:
                        with compiler.build_only():
                            case.run(candidate.function, case.tensors(inputs))
                elif candidate.function is not case.eager:
                    case.run(candidate.function, case.tensors(inputs))
            torch.cuda.empty_cache()

    def measure(self, failures: Failures) -> list[Row]:
        torch.manual_seed(0)
        inputs = self.make_inputs()
        with compiler.strictly():
            checks = self._check(inputs, failures)
            times, memory = self._time(inputs | self.make_floor_inputs(), checks, failures)
        rows = []
        for name, (case, _) in self.entries.items():
            row = Row(self.suite, case.name, self.shape, name[1], failure=failures.get(name))
            if row.failure is None:
                row = replace(row, **timing.summarise(times[name])._asdict(), memory_mib=memory.get(name))
                row = replace(row, metrics=case.metrics | checks[name])
                if case.floor and (floor := times[case.floor.run]):
                    row = replace(row, floor_ms=case.floor.scale * timing.summarise(floor).ms)
            rows.append(row)
        return rows

    def _check(self, inputs: Inputs, failures: Failures) -> dict[Name, dict[str, float]]:
        """Run each candidate once, on copies, to learn its error and whether it writes over its inputs."""
        checks = {}
        expected: dict[str, list[Tensor]] = {}
        for name, (case, candidate) in self.entries.items():
            if name in failures:
                continue
            with guarded(name, failures, self.settings.device):
                if case.name not in expected:
                    expected = {case.name: _expected(case, inputs)}
                copies = case.tensors(inputs, copy=True)
                error = _distance(case.run(candidate.function, copies), expected[case.name])
                checks[name] = {"error": error}
                if not all(map(torch.equal, copies, case.tensors(inputs))):
                    checks[name]["overwrites_inputs"] = 1.0
                if error > (OUR_TOLERANCE if candidate.name.startswith("gradbook") else PEER_TOLERANCE):
                    failures[name] = f"wrong result: it differs from eager's by {error:.3g} of the norm"
                del copies
        return checks

    def _time(
        self, inputs: Inputs, checks: dict[Name, dict[str, float]], failures: Failures
    ) -> tuple[dict[Any, list[float]], dict[Name, float]]:
        device, clock = self.settings.device, timing.wall_ms if self.wall else timing.device_ms
        entries = {name: pair for name, pair in self.entries.items() if name not in failures}
        every: dict[Any, int] = {name: candidate.every for name, (_, candidate) in entries.items()}
        every |= {case.floor.run: 1 for case, _ in entries.values() if case.floor}
        times: dict[Any, list[float]] = defaultdict(list)
        memory = {}

        def time_once(name: Name) -> None:
            case, candidate = entries[name]
            tensors = case.tensors(inputs, copy="overwrites_inputs" in checks[name])
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
            times[name].append(clock(partial(case.run, candidate.function, tensors), device))
            if device == "cuda" and not self.wall:
                peak = torch.cuda.max_memory_allocated() - before
                memory[name] = (peak - case.gradient_bytes(inputs)) / 2**20

        for key in timing.interleave(every, math.ceil(self.settings.rounds * self.rounds)):
            name = key if key in entries else ("floor", key.__name__)
            if name not in failures:
                with guarded(name, failures, device):
                    if key in entries:
                        time_once(key)
                    else:
                        times[key].append(clock(partial(key, inputs), device))
        return times, memory


def _expected(case: Case, inputs: Inputs) -> list[Tensor]:
    try:
        return [x.detach() for x in case.run(case.eager, case.tensors(inputs))]
    except torch.OutOfMemoryError:
        pass  # on a smaller GPU, the same formula may still fit once it is compiled
    return [x.detach() for x in case.run(compiler.Compiled(case.eager), case.tensors(inputs))]


@torch.no_grad()
def _distance(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error among the tensors. It is infinite for NaN or a wrong shape."""
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    errors = [
        float(norm(a - b) / norm(b).clamp(min=1e-30)) if a.shape == b.shape else math.inf
        for a, b in zip(results, expected, strict=True)
    ]
    return max(math.inf if math.isnan(error) else error for error in errors)
