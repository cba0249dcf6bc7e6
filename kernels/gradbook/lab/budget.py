"""The recorded curve of a training step's time against its memory."""

from gradbook.lab.benchmarks import _find, _missing, _stamp, look, spaced
from gradbook.lab.figures import canvas
from gradbook.lab.output import Output
from gradbook.measure.results import Results

_CANDIDATES = ("liger", "compile", "gradbook")


def plot_budget(*, results: Results | None = None) -> Output:
    """Time against peak memory, with a point for each of gradbook's budgets and of the compiler's."""
    found = _find(results, "memory", (), None).measured()
    on_curve = (row for row in found if row.case.startswith("full") and row.case != "full-norms-kept")
    if not (rows := Results(found.runs, tuple(row for row in on_curve if row.candidate in _CANDIDATES))):
        return _missing("memory")
    alt = f"A training step's time against its peak memory on {rows.run.card}, as more is recomputed."
    with canvas(alt, 3.4, stamp=_stamp(rows)) as drawing:
        ax = drawing.axes
        for (candidate, group), marker in zip(rows.by("candidate").items(), "sDo", strict=False):
            name, color = look(candidate)
            points = sorted((row["peak_gib"], row["ms"]) for row in group)
            ax.plot(*zip(*points, strict=True), marker=marker, color=color, label=name)
        ax.set(xlabel="peak memory, GiB", ylabel="a whole step, ms")
        ax.set_title(f"Llama 3.2 1B, batch {spaced(rows.rows[0].shape)}, {rows.run.card}")
        ax.grid()
        ax.legend()
    return drawing.output
