"""Nsight Compute's recorded reports, as tables and pictures."""

from collections.abc import Mapping, Sequence

from gradbook.lab.figures import canvas
from gradbook.lab.output import GRAY, PALETTE, Output
from gradbook.lab.plots import label_rows
from gradbook.lab.tables import table
from gradbook.measure import counters
from gradbook.measure.counters import Report
from gradbook.measure.results import recorded_folder

_UNITS = {"ns": ("µs", 1e3), "byte": ("MiB", 2**20)}
_STATES = ("Stall Long Scoreboard", "Stall Short Scoreboard", "Stall Barrier", "Selected")
_CYCLES = "Warp Cycles Per Issued Instruction"


def recorded_counters() -> dict[str, Report]:
    """The H100's reports on backward kernels of the ladder, such as "3_loop", and on two copies."""
    return counters.load(recorded_folder() / "traces/h100-counters.json")


def counters_table(reports: Mapping[str, Report], names: Sequence[str]) -> Output:
    """Those metrics, under Nsight Compute's names, with a column for each report."""
    rows = []
    for name in names:
        metrics = [report.metric(name) for report in reports.values()]
        unit, size = _UNITS.get(metrics[0].unit, (metrics[0].unit, 1))
        values = [metric.value / size for metric in metrics]
        rows.append([f"`{name}`", unit, *(f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in values)])
    return table(["metric", "unit", *reports], rows)


def plot_stalls(reports: Mapping[str, Report], *, alt: str) -> Output:
    """How a warp spends its time: a bar for each report, and a block for each of the main states."""
    with canvas(alt, 1.3 + 0.4 * len(reports)) as drawing:
        ax = drawing.axes
        for row, report in enumerate(reports.values()):
            shares = [100 * report.metric(state).value / report.metric(_CYCLES).value for state in _STATES]
            shares.append(100 - sum(shares))
            for i, (state, color) in enumerate(zip([*_STATES, "other"], [*PALETTE[:4], GRAY], strict=True)):
                ax.barh(row, shares[i], 0.6, sum(shares[:i]), color=color, label=None if row else state)
        label_rows(ax, list(reports))
        ax.set(xlim=(0, 100), xlabel="share of a warp's cycles, %")
        drawing.figure.legend(loc="outside lower center", ncols=3)
    return drawing.output
