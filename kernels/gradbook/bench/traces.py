"""Records the profiler's traces for lesson 08: `python -m gradbook.bench.traces FOLDER COMMIT`."""

import argparse
from functools import partial
from pathlib import Path

import torch

from gradbook.bench.command import short_name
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=record.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("commit")
    record(**vars(parser.parse_args()))
