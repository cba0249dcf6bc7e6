"""Records when the host launches and when the GPU works, in one step of `small`, for the lesson on replay.

python -m gradbook.bench.timeline results/timelines/h100-small.json
"""

import json
import sys
from pathlib import Path

import torch

from gradbook.bench.host import CASES
from gradbook.bench.job import Settings
from gradbook.bench.tuning import OURS, Loop, Tuning


def record(candidate: str) -> dict[str, list[tuple[int, int]]]:
    """The start and the length, in microseconds, of each launch and of each kernel."""
    job = Tuning("host", "small", CASES["small"][0], candidate, Settings())
    loop, (batch,) = Loop(job), job.batches(1)
    for _ in range(5):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            loop.step(batch)
            torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    found = {
        "launches": [e for e in events if e.name().startswith("cu") and "Launch" in e.name()],
        "kernels": [e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA],
    }
    start = min(event.start_ns() for event in found["launches"])
    return {
        name: sorted((round((e.start_ns() - start) / 1e3), round(e.duration_ns() / 1e3)) for e in part)
        for name, part in found.items()
    }


if __name__ == "__main__":
    run = {"card": torch.cuda.get_device_name(), "host": torch.cpu.get_capabilities()["cpu_name"]}
    steps = {candidate: record(candidate) for candidate in OURS}
    Path(sys.argv[1]).write_text(json.dumps(run | steps, separators=(",", ":")) + "\n", encoding="utf-8")
