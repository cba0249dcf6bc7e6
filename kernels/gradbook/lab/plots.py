"""Pictures of what the meters measured. Each takes `alt`, a sentence that says what it shows."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradbook.lab.figures import INK, canvas
from gradbook.lab.naming import byte_unit, format_bytes, format_dtype
from gradbook.lab.output import BLUE, GRAY, GREEN, ORANGE, PALETTE, PURPLE, Output
from gradbook.measure.memory import Memory, Sample, Saved
from gradbook.measure.traffic import Step, Traffic

Segment = tuple[str, str, float, str]  # its label, a shorter one, its size, and its entry in the legend


def label_rows(ax: Any, labels: Sequence[str]) -> None:
    """Set up the axes of horizontal bars, with the first on top."""
    ax.set_yticks(range(len(labels)), labels, size=10)
    ax.set_ylim(len(labels) - 0.45, -0.55)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def plot_bars(
    values: Mapping[str, float],
    *,
    alt: str,
    unit: str = "bytes",
    highlight: Sequence[str] = (),
    title: str = "",
) -> Output:
    """Horizontal bars, each with its value. Those named in `highlight` are blue and the rest grey.

    `unit` labels the axis. For "bytes" a suitable binary unit is chosen.
    """
    highlight = [highlight] if isinstance(highlight, str) else highlight
    if unknown := set(highlight) - set(values):
        raise ValueError(f"plot_bars: highlight has {sorted(unknown)}, but the bars are {list(values)}")
    name, size = byte_unit(max(values.values())) if unit == "bytes" else (unit, 1)
    labels = [format_bytes(value) if unit == "bytes" else f"{value:,.3g}" for value in values.values()]
    colors = [BLUE if key in highlight or not highlight else GRAY for key in values]
    with canvas(alt, 0.7 + 0.3 * len(values) + 0.25 * bool(title)) as drawing:
        ax = drawing.axes
        bars = ax.barh(range(len(values)), [value / size for value in values.values()], 0.68, color=colors)
        ax.bar_label(bars, labels, padding=4, size=9)
        ax.set(xlabel=name, title=title)
        ax.margins(x=0.14)
        label_rows(ax, list(values))
    return drawing.output


def _stacked(alt: str, rows: Mapping[str, list[Segment]], colors: Mapping[str, str], axis: str) -> Output:
    from matplotlib.patches import Patch

    totals = [sum(nbytes for *_, nbytes, _ in segments) for segments in rows.values()]
    unit, size = byte_unit(longest := max(*totals, 1))
    room = (70 - 1.1 * max(map(len, rows))) / longest  # characters for each byte
    with canvas(alt, 0.95 + 0.62 * len(rows)) as drawing:
        ax = drawing.axes
        for y, segments in enumerate(rows.values()):
            left = 0.0
            for label, short, nbytes, kind in segments:
                if nbytes > longest / 1000:
                    color = colors[kind]
                    ax.barh(y, nbytes / size, 0.74, left / size, fc=(color, 0.3), ec=color, lw=1)
                text = label if max(map(len, label.split("\n"))) <= room * nbytes else short
                if text and len(text.split("\n")[0]) <= room * nbytes:
                    ax.text((left + nbytes / 2) / size, y, text, ha="center", va="center", size=8.5)
                left += nbytes
            ax.text((left + longest / 80) / size, y, format_bytes(left), va="center", weight="bold")
        ax.set(xlim=(-0.003 * longest / size, 1.17 * longest / size), xlabel=f"{axis}, {unit}")
        label_rows(ax, list(rows))
        used = {
            kind for segments in rows.values() for *_, nbytes, kind in segments if nbytes > longest / 1000
        }
        keys = [
            Patch(fc=(color, 0.3), ec=color, label=kind) for kind, color in colors.items() if kind in used
        ]
        drawing.figure.legend(handles=keys, loc="outside upper right", ncols=len(keys) or 1)
    return drawing.output


def plot_saved(
    memories: Mapping[str, Memory],
    *,
    alt: str,
    parameters: bool = False,
    names: Mapping[str, str] | None = None,
) -> Output:
    """What autograd keeps: a bar for each version, and a block for each tensor.

    A module's parameters are there whether it saves them or not, and are left out unless `parameters` is set.
    A tensor is called after its argument or the op that made it, unless `names` gives that another label.
    """
    colors = {"input": BLUE, "intermediate": ORANGE, "output": GREEN, "parameter": GRAY}

    def order(saved: Saved) -> tuple[int, str]:
        return list(colors).index(saved.kind), saved.name if saved.kind == "input" else ""

    rows = {
        label: [
            _block(saved, names or {})
            for saved in sorted(memory.saved, key=order)
            if parameters or saved.kind != "parameter"
        ]
        for label, memory in memories.items()
    }
    return _stacked(alt, rows, colors, "saved for backward")


def _block(saved: Saved, names: Mapping[str, str]) -> Segment:
    dtype = format_dtype(saved.dtype)
    return f"{names.get(saved.name, saved.name.strip('_'))}\n{dtype}", dtype, saved.nbytes, saved.kind


def plot_traffic(traffics: Mapping[str, Traffic], *, alt: str) -> Output:
    """The bytes moved: a bar for each version, and a block for each op or kernel."""
    colors = {"PyTorch op": ORANGE, "Triton kernel": BLUE}
    rows = {
        label: [
            (_wrap(step.name), "", float(step.total), "PyTorch op" if step.grid is None else "Triton kernel")
            for step in traffic.steps
        ]
        for label, traffic in traffics.items()
    }
    return _stacked(alt, rows, colors, "loaded and stored")


def _wrap(op: str) -> str:
    return "\n".join(op.strip("_").removesuffix("_data").removesuffix("_kernel").rsplit("_", 1))


def plot_memory(memories: Mapping[str, Memory], *, alt: str) -> Output:
    """Memory over time: a panel for each version, and a bar for each op that allocates.

    Allocations below a hundredth of a version's largest are left out. Ops are named if there is room.
    """
    from matplotlib.patches import Patch

    unit, size = byte_unit(highest := max(1, *[memory.peak for memory in memories.values()]))
    timelines = [_notable(memory) for memory in memories.values()]
    longest = max(1, *map(len, timelines))
    widths = [max(len(timeline), 0.4 * longest) for timeline in timelines]
    named = sum(widths) <= 36
    grid: dict[str, Any] = {
        "ncols": len(memories),
        "sharey": True,
        "squeeze": False,
        "width_ratios": widths if named else None,
    }
    with canvas(alt, 3.5 if named else 2.8, **grid) as drawing:
        panels = zip(drawing.axes[0], memories.items(), timelines, widths, strict=True)
        for ax, (label, memory), timeline, width in panels:
            if named:
                _draw_ops(ax, timeline, size, width)
            else:
                _draw_outline(ax, timeline, size)
            ax.axhline(memory.peak / size, color=INK, lw=0.8, ls=(0, (4, 3)))
            above = (memory.peak + highest / 35) / size
            ax.text(
                0.03, above, f"peak {format_bytes(memory.peak)}", size=9, transform=ax.get_yaxis_transform()
            )
            ax.set(title=label, ylim=(0, 1.14 * highest / size))
        drawing.axes[0, 0].set_ylabel(f"alive, {unit}")
        keys = [Patch(color=color, label=phase) for phase, color in _PHASES.items()]
        drawing.figure.legend(handles=keys, loc="outside upper right", ncols=2)
    return drawing.output


_PHASES = {"forward": BLUE, "backward": PURPLE}


def _notable(memory: Memory) -> list[Sample]:
    least = max((sample.grown for sample in memory.timeline), default=0) / 100
    peak = max(memory.timeline, key=lambda sample: sample.live, default=None)
    return [sample for sample in memory.timeline if sample.grown >= least or sample is peak]


def _draw_ops(ax: Any, timeline: list[Sample], size: int, width: float) -> None:
    at = range(len(timeline))
    ax.bar(at, [s.live / size for s in timeline], 0.82, color=[_PHASES[s.phase] for s in timeline])
    ops = [sample.op.strip("_").removesuffix("_data") for sample in timeline]
    ax.set_xticks(at, ops, rotation=45, ha="right", rotation_mode="anchor", size=8)
    ax.set_xlim(-0.6, width - 0.4)


def _draw_outline(ax: Any, timeline: list[Sample], size: int) -> None:
    """At most 120 steps for each phase, each as high as the highest of its samples."""
    for phase, color in _PHASES.items():
        if at := [i for i, sample in enumerate(timeline) if sample.phase == phase]:
            groups = np.array_split(at, min(len(at), 120))
            heights = [max(timeline[i].live for i in group) / size for group in groups]
            ax.stairs(heights, [*(group[0] for group in groups), at[-1] + 1], fill=True, color=color, lw=0)
    ax.set(xticks=[], xlim=(0, max(len(timeline), 1)), xlabel="allocations, in order")


def plot_programs(kernel: Step, *, alt: str, tensors: Sequence[str] | None = None) -> Output:
    """Which program touches which elements: a map of each tensor, coloured and numbered by program.

    Args:
        kernel: One of `traffic.kernels`. Keep its tensors to some 16 rows of 64 elements.
        alt: What the picture shows.
        tensors: The names to draw, if not all. Leading dimensions are drawn as rows.
    """
    if not isinstance(kernel, Step) or not kernel.touches:
        raise ValueError("plot_programs needs one of `traffic.kernels`, traced under gb.backend('interpret')")
    maps: dict[tuple[str, str], np.ndarray] = {}
    for touch in sorted(kernel.touches, key=lambda touch: touch.kind):
        shape = math.prod(touch.shape[:-1]), math.prod(touch.shape[-1:])
        owners = maps.setdefault((touch.tensor, touch.kind), np.full(shape, _NOBODY)).reshape(-1)
        alone = np.isin(owners[touch.elements], (_NOBODY, touch.program))
        owners[touch.elements] = np.where(alone, touch.program, _SEVERAL)
    known = list(dict.fromkeys(name for name, _ in maps))
    tensors = list(tensors or ())
    if unknown := set(tensors) - set(known):
        raise ValueError(f"plot_programs: tensors has {sorted(unknown)}, but the kernel touches {known}")
    maps = {key: owners for key, owners in maps.items() if key[0] in (tensors or known)}

    columns = 1 if len(maps) == 1 else 3 if len(maps) in (3, 5, 6, 9) else 2
    widest = max(owners.shape[1] for owners in maps.values())
    counts = [len(owners) for owners in maps.values()]
    rows = [max(counts[i : i + columns]) for i in range(0, len(maps), columns)]
    row_height = min(0.2, 1.8 / max(rows))
    grid: dict[str, Any] = {"nrows": len(rows), "ncols": columns, "squeeze": False, "height_ratios": rows}
    with canvas(alt, row_height * sum(rows) + 0.34 * len(rows) + 0.3, **grid) as drawing:
        for ax in drawing.axes.flat:
            ax.set_axis_off()
        for i, ((name, kind), owners) in enumerate(maps.items()):
            ax = drawing.axes.flat[i]
            ax.set_title(f"{kind} {name}  [{' × '.join(map(str, owners.shape))}]", size=9)
            ax.set(xlim=(0, widest), ylim=(rows[i // columns], 0))
            _draw_owners(ax, owners, 6.2 / columns / widest, row_height)
        note = f"{math.prod(kernel.grid or ())} programs. A number is the program that touches those elements"
        shared = any((owners == _SEVERAL).any() for owners in maps.values())
        drawing.figure.supxlabel(note + ("; grey is touched by several." if shared else "."), size=8.5)
    return drawing.output


_NOBODY, _SEVERAL = -1, -2


def _draw_owners(ax: Any, owners: np.ndarray, cell_width: float, cell_height: float) -> None:
    from matplotlib.patches import Rectangle

    top = 0
    for row, repeats in itertools.groupby(owners.tolist()):
        left, height = 0, len(list(repeats))
        for program, run in itertools.groupby(row):
            width = len(list(run))
            color = GRAY if program < 0 else PALETTE[program % len(PALETTE)]
            fill = (color, 0.0 if program == _NOBODY else 0.38)
            ax.add_patch(Rectangle((left, top), width, height, fc=fill, ec=color, lw=0.7, clip_on=False))
            if (
                program >= 0
                and width * cell_width >= 0.09 * len(str(program))
                and height * cell_height > 0.11
            ):
                ax.text(
                    left + width / 2, top + height / 2, program, ha="center", va="center_baseline", size=8
                )
            left += width
        top += height
