"""Records Nsight Compute's reports for lesson 08: `python -m gradbook.bench.counters FOLDER COMMIT`."""

import argparse
import datetime
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from gradbook.bench.command import short_name
from gradbook.measure import counters, ladder
from gradbook.measure.workloads import step

NORMS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: ladder.RUNGS[name] for name in ("3_loop", "4_two_per_sm", "5_pipelined", "8_shipped")},
    "one_warp": ladder.Rung("loop", per_sm=2, stages=3, warps=1),
}
STRIDES = {"stride_1": 1, "stride_8": 8}
SECTIONS = ("SpeedOfLight", "LaunchStats", "Occupancy", "SchedulerStats", "WarpStateStats")
METRICS = (
    "dram__bytes_read.sum",
    "dram__bytes_write.sum",
    "l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
)
OPTIONS = [
    *("--clock-control", "none", "--csv", "--print-units", "base", "--print-details", "all"),
    *("--kernel-name", "regex:backward_kernel|copy_kernel", "--metrics", ",".join(METRICS)),
    *(word for section in SECTIONS for word in ("--section", section)),
]


def launch() -> None:
    """Run each case once. This is the program that Nsight Compute watches."""
    with torch.device("cuda"):
        inputs = ladder.norm_inputs(ladder.SHAPE, torch.bfloat16)
        calls = [partial(step, norm, *inputs) for norm in NORMS.values()]
        calls += [partial(ladder.copy, torch.randn(s * 2**24), s) for s in STRIDES.values()]
    for call in calls:
        call()
    torch.cuda.synchronize()


def profile() -> str:
    """Nsight Compute's output for `launch`."""
    program = [sys.executable, "-c", "from gradbook.bench.counters import launch; launch()"]
    return subprocess.run(["ncu", *OPTIONS, *program], check=True, stdout=subprocess.PIPE, text=True).stdout


def record(folder: Path, commit: str) -> None:
    """The backward kernels of some rungs of the ladder, and two copies of 2²⁴ float32 numbers."""
    reports = dict(zip(NORMS | STRIDES, counters.parse(profile()), strict=True))
    card = torch.cuda.get_device_name()
    version = subprocess.run(["ncu", "--version"], check=True, stdout=subprocess.PIPE, text=True).stdout
    counters.save(
        folder / f"{short_name(card)}-counters.json",
        reports,
        card=card,
        commit=commit,
        date=datetime.date.today().isoformat(),
        torch=str(torch.__version__),
        ncu=version.strip().splitlines()[-1],
        method=f"ncu {' '.join(OPTIONS)}",
        shape="x".join(map(str, ladder.SHAPE)),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=record.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("commit")
    record(**vars(parser.parse_args()))
