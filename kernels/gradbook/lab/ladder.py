"""The experiments of lessons 03 and 08, as bars."""

from collections.abc import Mapping

from gradbook.lab import own_card
from gradbook.lab.benchmarks import find, missing, stamp
from gradbook.lab.figures import canvas
from gradbook.lab.output import BLUE, Output
from gradbook.lab.plots import label_rows


def plot_times(labels: Mapping[str, str], *, alt: str) -> Output:
    """Rows of the suite `ladder`, as shares of the copy rate. `labels` maps "case/candidate" to a label."""
    keys = [key.split("/") for key in labels]
    if not (rows := find(None, "ladder", [case for case, _ in keys], None).measured()):
        return missing("ladder")
    suffixes = ["", own_card.SUFFIX] if own_card.rows_in(rows) else [""]
    height = 0.72 / len(suffixes)
    with canvas(alt, 1 + 0.17 * len(keys) * (1 + len(suffixes)), stamp=stamp(rows)) as drawing:
        ax, legend = drawing.axes, {}
        for y, (case, candidate) in enumerate(keys):
            for i, suffix in enumerate(suffixes):
                for row in rows.select(case=case, candidate=candidate + suffix):
                    at = y + (i - (len(suffixes) - 1) / 2) * height
                    bar = ax.barh(at, 100 * row.share_of_floor, 0.92 * height, **own_card.fill(row, BLUE))
                    ax.bar_label(
                        bar, [f"{row.share_of_floor:.0%}, {1000 * row['ms']:,.0f} µs"], padding=3, size=8.5
                    )
                    legend["your GPU" if suffix else "recorded"] = bar
        ax.set(xlim=(0, 128), xticks=range(0, 101, 20), xlabel="share of the copy rate, %")
        ax.set_title(own_card.title(rows))
        label_rows(ax, list(labels.values()))
        if len(legend) > 1:
            drawing.figure.legend(legend.values(), legend, loc="outside lower center", ncols=2)
    return drawing.output
