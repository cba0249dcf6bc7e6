"""Records the profiler's traces for the lessons: `python -m gradbook.bench.traces FOLDER COMMIT`."""

import argparse
from functools import partial
from pathlib import Path

import torch

from gradbook.bench.command import short_name
from gradbook.bench.host import CASES
from gradbook.bench.job import Settings
from gradbook.bench.tuning import OURS, Loop, Tuning
from gradbook.measure import ladder, profiles
from gradbook.measure.workloads import step


def record(folder: Path, commit: str) -> None:
    """One forward and backward pass of the first rung and of the shipped op, each begun on an idle GPU."""
    with torch.device("cuda"):
        inputs = ladder.norm_inputs(ladder.SHAPE, torch.bfloat16)
    for name in ("1_first", "8_shipped"):
        timeline = profiles.profile(partial(step, ladder.RUNGS[name], *inputs))
        notes = {"commit": commit, "torch": str(torch.__version__), "shape": "x".join(map(str, ladder.SHAPE))}
        timeline.save(folder / f"{short_name(timeline.card)}-{name}.json", **notes)


def record_steps(folder: Path, commit: str) -> None:
    """One training step of the recipe `small`, eager and replayed. Only the times are kept."""
    for candidate in OURS:
        job = Tuning("host", "small", CASES["small"][0], candidate, Settings())
        loop, (batch,) = Loop(job), job.batches(1)
        for _ in range(3):
            loop.step(batch)
        card, events = profiles.profile(partial(loop.step, batch), calls=2)
        events = [e._replace(name="", details={}) for e in events if e.kind != "cpu_op"]
        notes = {
            "commit": commit,
            "torch": str(torch.__version__),
            "host": torch.cpu.get_capabilities()["cpu_name"],
        }
        profiles.Timeline(card, events).save(folder / f"{short_name(card)}-step_{candidate}.json", **notes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=record.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("commit")
    arguments = vars(parser.parse_args())
    record(**arguments)
    record_steps(**arguments)
