"""A profiler's trace as a picture and a table."""

import re

from gradbook.lab.figures import canvas
from gradbook.lab.output import GRAY, PALETTE, Output
from gradbook.lab.plots import label_rows
from gradbook.lab.tables import table
from gradbook.measure import profiles
from gradbook.measure.profiles import Event, Timeline
from gradbook.measure.results import RECORDED


def recorded_timeline(rung: str) -> Timeline:
    """The H100's trace of one forward and backward pass of RMSNorm: "1_first" or "8_shipped"."""
    return profiles.load(RECORDED / f"traces/h100-{rung}.json")


def plot_timeline(timeline: Timeline, *, alt: str) -> Output:
    """The host's ops above the GPU's kernels, with a line from each launch; then a table of the kernels."""
    kernels, host = timeline.kernels, timeline.host
    end = max(event.end for event in kernels + host)
    with canvas(alt, 2.3) as drawing:
        ax = drawing.axes
        for op in host:
            ax.barh(0, op.duration, 0.5, op.start, fc=(GRAY, 0.25), ec=GRAY, lw=0.8)
            if len(name := _short(op)) <= 85 * op.duration / end:
                ax.text(op.start + op.duration / 2, 0, name, ha="center", va="center", size=8.5)
        for i, kernel in enumerate(kernels):
            color = PALETTE[i % len(PALETTE)]
            ax.barh(1, kernel.duration, 0.5, kernel.start, fc=(color, 0.45), ec=color, lw=0.8)
            if len(kernels) <= 8:
                below = 1.4 + 0.2 * (i % 2) * (kernel.duration < end / 30)
                ax.text(kernel.start + kernel.duration / 2, below, i + 1, ha="center", va="center", size=9)
            if launch := timeline.launch_of(kernel):
                ax.plot([launch.start, kernel.start], [0.25, 0.75], color=color, lw=0.9)
        label_rows(ax, ["host", "GPU"])
        ax.set(xlim=(0, 1.02 * end), ylim=(1.75, -0.4), xlabel="µs from the start of the call")
        ax.set_title(timeline.card)
    rows = [
        [i, f"`{_short(kernel)}`", f"{kernel.duration:,.1f}", *_shape(kernel)]
        for i, kernel in enumerate(kernels, 1)
    ]
    busy = sum(kernel.duration for kernel in kernels)
    table(
        ["", "kernel", "µs", "programs", "threads", "registers"],
        rows,
        caption=f"The kernels take {busy:,.0f} µs of the call's {end:,.0f}.",
    )
    return drawing.output


def _short(event: Event) -> str:
    """A name without its C++ namespaces and template arguments."""
    name = event.name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name)[0].split(": ")[-1].split("::")[-1].strip()


def _shape(kernel: Event) -> list[int | None]:
    if "grid" not in kernel.details:  # a copy or a fill
        return [None] * 3
    (x, y, z), (a, b, c) = kernel.details["grid"], kernel.details["block"]
    return [x * y * z, a * b * c, kernel.details["registers per thread"]]
