"""The suite `ladder`: the experiments of lessons 03 and 08."""

from collections.abc import Iterator
from functools import partial

import torch

from gradbook.bench import layers
from gradbook.bench.comparison import Candidate, Case, Comparison, Inputs
from gradbook.bench.job import Settings
from gradbook.measure import ladder
from gradbook.measure.workloads import Workload


def comparisons(settings: Settings) -> Iterator[Comparison]:
    """A job for each workload of the ladder."""
    return (_comparison(work, settings) for work in ladder.workloads(settings.tiny))


def _comparison(work: Workload, settings: Settings) -> Comparison:
    is_norm = work.case in ("rungs", "warps")
    arguments, upstream = (("x", "weight"), ("dy",)) if is_norm else (("x",), ())

    def make_inputs() -> Inputs:
        with torch.device(settings.device):
            inputs, gradients = work.make(torch.bfloat16)
        return dict(zip(arguments + upstream, inputs + gradients, strict=True))

    candidates = tuple(Candidate(*pair) for pair in work.candidates.items())
    floor = layers.copy_floor(work.moved, settings)
    case = Case(
        work.case, arguments, upstream, work.eager, candidates, floor, {"moved_mib": work.moved / 2**20}
    )
    buffers = partial(layers.make_buffers, settings)
    return Comparison("ladder", work.shape, make_inputs, (case,), settings, make_floor_inputs=buffers)
