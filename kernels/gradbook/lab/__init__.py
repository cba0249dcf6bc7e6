"""What the lessons use: meters, source panes, pictures and checkers.

In a notebook, each call shows its result where it is made. Matplotlib and Triton are imported only by the
calls that use them, and IPython never.
"""

from gradbook.lab.benchmarks import benchmark_table, plot_copy_rate, plot_head, plot_times, plot_training
from gradbook.lab.budget import plot_budget
from gradbook.lab.checks import (
    expect_backward,
    expect_bytes,
    expect_close,
    gradcheck,
    rounding_errors,
)
from gradbook.lab.compiled import compile_kernels
from gradbook.lab.contract import Contract, check_op
from gradbook.lab.counters import counters_table, plot_stalls, recorded_counters
from gradbook.lab.drawing import diagram
from gradbook.lab.exercises import Exercise, breaks, estimate
from gradbook.lab.figures import INK, figure
from gradbook.lab.gpu import run_kernel
from gradbook.lab.naming import GiB, KiB, MiB, format_bytes
from gradbook.lab.output import BLUE, GRAY, GREEN, ORANGE, PALETTE, PURPLE, RED, have_triton
from gradbook.lab.plots import plot_bars, plot_memory, plot_programs, plot_saved, plot_traffic
from gradbook.lab.roofline import H100, plot_roofline
from gradbook.lab.source import panes
from gradbook.lab.tables import Noisy, table
from gradbook.lab.timeline import plot_timeline, recorded_timeline
from gradbook.measure.accuracy import relative_error
from gradbook.measure.memory import MemoryMeter, measure, shapes_only
from gradbook.measure.profiles import profile
from gradbook.measure.traffic import trace

__all__ = [
    "BLUE",
    "GRAY",
    "GREEN",
    "H100",
    "INK",
    "ORANGE",
    "PALETTE",
    "PURPLE",
    "RED",
    "Contract",
    "Exercise",
    "GiB",
    "KiB",
    "MemoryMeter",
    "MiB",
    "Noisy",
    "benchmark_table",
    "breaks",
    "check_op",
    "compile_kernels",
    "counters_table",
    "diagram",
    "estimate",
    "expect_backward",
    "expect_bytes",
    "expect_close",
    "figure",
    "format_bytes",
    "gradcheck",
    "have_triton",
    "measure",
    "panes",
    "plot_bars",
    "plot_budget",
    "plot_copy_rate",
    "plot_head",
    "plot_memory",
    "plot_programs",
    "plot_roofline",
    "plot_saved",
    "plot_stalls",
    "plot_timeline",
    "plot_times",
    "plot_traffic",
    "plot_training",
    "profile",
    "recorded_counters",
    "recorded_timeline",
    "relative_error",
    "rounding_errors",
    "run_kernel",
    "shapes_only",
    "table",
    "trace",
]
