"""A run's settings, the jobs that it is split into, and what happens when a candidate fails."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from gradbook.bench.peers import Unavailable
from gradbook.measure.results import Row
from gradbook.measure.timing import synchronize
from gradbook.terminal import describe

_log = logging.getLogger(__name__)

Name = tuple[str, str]  # a case and a candidate
Failures = dict[Name, str]


@dataclass(frozen=True)
class Settings:
    """What a run was asked to do. An empty filter lets everything through.

    Attributes:
        tiny: Shrink every shape, to try the harness. The figures then mean nothing.
        rounds: How often the fast candidates are timed. Slow peers get an eighth of it.
        jobs: How many processes compile at once.
        rows: A file of a real model's head and hidden states, for the accuracy suite.
        verbose: Print the traceback of each failure.
    """

    suites: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()
    device: str = "cuda"
    tiny: bool = False
    rounds: int = 24
    jobs: int = 1
    rows: Path | None = None
    verbose: bool = False

    def wants(self, case: str, shape: str, candidate: str) -> bool:
        """Whether the filters let that row through."""
        filters = ((case, self.cases), (shape, self.shapes), (candidate, self.candidates))
        return all(not allowed or value in allowed for value, allowed in filters)


class Job(Protocol):
    """Some rows of one suite at one shape, measured together in one process."""

    @property
    def suite(self) -> str: ...

    @property
    def shape(self) -> str: ...

    @property
    def names(self) -> list[Name]:
        """The rows that it will give."""

    @property
    def compile_seconds(self) -> float:
        """An estimate of how long `prepare` takes, to balance the processes."""

    @property
    def turns(self) -> int:
        """How often `measure` is called, interleaved with other jobs at this shape. The last call counts."""

    @property
    def needs_own_process(self) -> bool:
        """Whether it changes global state, as Liger's model patches do."""

    def prepare(self) -> None:
        """Compile. Other processes are using the GPU, so nothing that is timed or tuned here is kept."""

    def measure(self, failures: Failures) -> list[Row]:
        """Measure, alone on the GPU. Candidates that are in `failures` already are not run."""


class DeviceLost(Exception):
    """A candidate broke this process's CUDA context. Its argument is the failures so far."""


@contextmanager
def guarded(name: Name, failures: Failures, device: str) -> Iterator[None]:
    """Record an error in the block as that candidate's failure, and go on if the device still works."""
    try:
        yield
        synchronize(device)
    except Exception as error:
        failures[name] = str(error) if isinstance(error, Unavailable) else describe(error)
        if not isinstance(error, Unavailable | torch.OutOfMemoryError):
            _log.info("%s, %s failed", *name, exc_info=True)
        try:
            synchronize(device)
        except RuntimeError:
            raise DeviceLost(failures) from None


def untimed_rows(
    job: Job, failures: Failures, device: str, figures: Callable[[str, str], dict[str, float]]
) -> list[Row]:
    """The job's rows, each with the `figures` of its case and candidate, or with its failure."""
    rows = []
    for name in job.names:
        metrics = {}
        if name not in failures:
            with guarded(name, failures, device):
                metrics = figures(*name)
        rows.append(Row(job.suite, name[0], job.shape, name[1], metrics=metrics, failure=failures.get(name)))
    return rows


def release_memory(device: str) -> None:
    """Free cached GPU memory for the next process."""
    if device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
