"""Pictures and tables of the recorded GPU benchmark. Each names the GPU, and says so if nothing is recorded.

Their plain text includes a checksum of the rows, so a lesson's test fails until it shows the latest results.
Where there is a GPU and no `results` are given, it is measured too, and shown beside the recorded one.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from gradbook.lab import own_card
from gradbook.lab.figures import INK, canvas
from gradbook.lab.naming import MiB, format_bytes
from gradbook.lab.output import BLUE, GRAY, GREEN, OLIVE, ORANGE, PINK, PURPLE, RED, TEAL, Output, verdict
from gradbook.lab.plots import label_rows
from gradbook.lab.tables import table
from gradbook.measure.results import Results, ResultsError, Row, recorded

_CANDIDATES = {
    "gradbook": ("gradbook", BLUE),
    "gradbook_replay": ("gradbook, packed and replayed", TEAL),
    "gradbook_compile": ("gradbook + compile", TEAL),
    "eager": ("eager", GRAY),
    "compile": ("torch.compile", ORANGE),
    "compile_graphs": ("torch.compile, CUDA graphs", RED),
    "liger": ("Liger", GREEN),
    "unsloth": ("Unsloth", GRAY),
    "liger_tuned": ("Liger, tuned", OLIVE),
    "torch_chunked": ("PyTorch, chunked", RED),
    "torch_native": ("PyTorch, native", RED),
    "gradbook_inplace": ("gradbook, in place", TEAL),
    "fla": ("fla", PURPLE),
    "fla_bf16": ("fla, bf16 dW", PURPLE),
    "gradbook_fp32": ("gradbook, float32 dW", TEAL),
    "liger_sm90": ("Liger, sm90", GREEN),
    "compile_chunked": ("torch.compile, chunked", ORANGE),
    "trl": ("TRL", GRAY),
    "cce": ("Cut Cross-Entropy", PINK),
}


def look(candidate: str) -> tuple[str, str]:
    if candidate.endswith(own_card.SUFFIX):
        name, color = look(candidate.removesuffix(own_card.SUFFIX))
        return f"{name}, your GPU", color
    return _CANDIDATES.get(
        candidate, (candidate.replace("_", ", "), BLUE if "gradbook" in candidate else OLIVE)
    )


def spaced(shape: str) -> str:
    return " × ".join(f"{int(size):,}" if size.isdigit() else size for size in shape.split("x"))


def _find(results: Results | None, suite: str, cases: Sequence[str] | str, shape: str | None) -> Results:
    """The rows asked for: none if the suite is not recorded, and an error if it is but lacks them."""
    try:
        rows = (recorded() if results is None else results).select(suite=suite)
    except ResultsError:
        return Results()
    if not rows:
        return rows
    cases = [cases] if isinstance(cases, str) else cases or rows.values("case")
    found = Results(rows.runs, tuple(row for row in rows if row.case in cases and shape in (None, row.shape)))
    if set(cases) - set(found.values("case")):
        known = {case: group.values("shape") for case, group in rows.by("case").items()}
        raise LookupError(f"suite {suite!r} lacks {list(cases)} at shape {shape}; it has {known}")
    return own_card.beside(found) if results is None else found


def _missing(suite: str) -> Output:
    return verdict(
        "note", f"No recorded results for the `{suite}` suite. `gradbook bench` makes them on a GPU."
    )


def _stamp(rows: Results) -> str:
    return f"[{zlib.crc32(repr(rows.rows).encode()):08x}]"


def plot_head(
    shape: str = "8192x4096x128256", case: str = "default", *, results: Results | None = None
) -> Output:
    """The head's time against its memory, with a point for each candidate."""
    if not (rows := _find(results, "head", case, shape).measured()):
        return _missing("head")
    alt = f"Time against memory for the head at {spaced(shape)} on {rows.run.card}: " + "; ".join(
        f"{look(row.candidate)[0]} {row['ms']:.1f} ms, {row['memory_mib']:,.0f} MiB" for row in rows
    )
    with canvas(alt + ".", max(3.7, 0.42 * len(rows)), stamp=_stamp(rows)) as drawing:
        ax = drawing.axes
        for row, marker in zip(
            sorted(rows, key=lambda row: -row["ms"]), "osD^vP<X>p" * len(rows), strict=False
        ):
            name, color = look(row.candidate)
            label = f"{name}\n{row['ms']:.1f} ms, {format_bytes(row['memory_mib'] * MiB)}"
            style: dict[str, Any] = {"marker": marker, "ms": 7}
            if row.candidate == "gradbook":  # behind the others, so that it hides no nearby point
                style = {"marker": "*", "ms": 15, "zorder": 1.9}
            if row in own_card.rows_in(rows):
                style["fillstyle"] = "none"
            ax.plot(max(row["memory_mib"], 1), row["ms"], ls="", color=color, label=label, **style)
        if floor := rows.rows[0].floor_ms:
            ax.axhline(floor, color=INK, lw=0.8, ls=(0, (4, 3)))
            under = {"xycoords": ax.get_yaxis_transform(), "textcoords": "offset points", "va": "top"}
            ax.annotate("the three bare matmuls", (0, floor), (4, -4), size=9, **under)
        ax.set(xscale="log", ylim=(0, None), ylabel="forward + backward, ms")
        ax.set_xlabel("peak memory above the gradients, MiB")
        ax.set_title(f"{spaced(shape)}, {own_card.title(rows)}")
        ax.grid()
        drawing.figure.legend(loc="outside right center", fontsize=8.5, labelspacing=0.7)
    return drawing.output


def plot_copy_rate(
    *cases: str, suite: str = "layers", shape: str | None = None, results: Results | None = None
) -> Output:
    """Each candidate's speed on ops bound by memory, as a share of the GPU's copy rate.

    With no `cases` it draws the whole suite. The kernels over rows of logits are in `suite="rows"`.
    """
    found = _find(results, suite, cases, shape).measured()
    if not (rows := Results(found.runs, tuple(row for row in found if row.floor_ms))):
        return _missing(suite)
    groups = [
        (case, size, group) for case, of in rows.by("case").items() for size, group in of.by("shape").items()
    ]
    candidates = rows.values("candidate")
    alt = f"Speed of {', '.join(rows.values('case'))} on {rows.run.card}, as a share of the copy rate."
    with canvas(alt, 1.2 + len(groups) * (0.16 * len(candidates) + 0.16), stamp=_stamp(rows)) as drawing:
        ax, height, keys = drawing.axes, 0.82 / len(candidates), {}
        for y, (_, _, group) in enumerate(groups):
            for i, row in enumerate(sorted(group, key=lambda row: candidates.index(row.candidate))):
                name, color = look(row.candidate)
                at = y + (i - (len(group) - 1) / 2) * height
                keys[name] = ax.barh(at, 100 * row.share_of_floor, 0.88 * height, **own_card.fill(row, color))
                ax.bar_label(keys[name], [f"{row.share_of_floor:.0%}"], padding=3, size=8)
        ax.axvline(100, color=INK, lw=0.8, ls=(0, (4, 3)), alpha=0.5)
        ax.set(xlim=(0, max(110, ax.get_xlim()[1] + 4)), title=own_card.title(rows))
        ax.set_xlabel("forward + backward: share of the copy rate, %")
        label_rows(ax, [f"{case}\n{spaced(size)}" for case, size, _ in groups])
        drawing.figure.legend(
            keys.values(),
            keys,
            loc="outside lower center",
            ncols=min(len(keys), 4 if own_card.rows_in(rows) else 5),
        )
    return drawing.output


def plot_times(labels: Mapping[str, str], *, alt: str) -> Output:
    """Rows of the suite `ladder`, as shares of the copy rate. `labels` maps "case/candidate" to a label."""
    keys = [key.split("/") for key in labels]
    if not (rows := _find(None, "ladder", [case for case, _ in keys], None).measured()):
        return _missing("ladder")
    suffixes = ["", own_card.SUFFIX] if own_card.rows_in(rows) else [""]
    height = 0.72 / len(suffixes)
    with canvas(alt, 1 + 0.17 * len(keys) * (1 + len(suffixes)), stamp=_stamp(rows)) as drawing:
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


def plot_training(
    case: str = "qwen3-0.6b", shape: str = "8x2048", *, results: Results | None = None
) -> Output:
    """A whole training step: tokens a second and peak memory, for each candidate."""
    if not (rows := _find(results, "train", case, shape)):
        return _missing("train")
    names, colors = zip(*[look(row.candidate) for row in rows], strict=True)
    alt = f"Tokens a second and peak memory in training {case} at batch {spaced(shape)} on {rows.run.card}."
    panels = [("tokens_per_s", "tokens a second", "{:,.0f}"), ("peak_gib", "peak memory, GiB", "{:.1f}")]
    with canvas(alt, 0.9 + 0.3 * len(rows), stamp=_stamp(rows), ncols=2, sharey=True) as drawing:
        for ax, (metric, label, form) in zip(drawing.axes, panels, strict=True):
            bars = ax.barh(
                range(len(rows)), [0 if row.failure else row[metric] for row in rows], color=colors
            )
            texts = ["did not run" if row.failure else form.format(row[metric]) for row in rows]
            ax.bar_label(bars, texts, padding=3, size=9)
            ax.set(xlabel=label, xticks=[])
            ax.margins(x=0.28)
            label_rows(ax, names)
        drawing.figure.suptitle(f"{case}, batch {spaced(shape)}, {rows.run.card}", size=10, weight="bold")
    return drawing.output


def benchmark_table(
    suite: str, *cases: str, shape: str | None = None, results: Results | None = None
) -> Output:
    """Any recorded cases, with a row for each candidate and a column for each figure."""
    if not (rows := _find(results, suite, cases, shape)):
        return _missing(suite)
    cells = [_cells(row) for row in rows]
    same = [key for key in ("case", "shape") if len({line[key] for line in cells}) == 1]
    columns = [key for key in dict.fromkeys(key for line in cells for key in line) if key not in same]
    columns.sort(key=lambda key: key == "note")
    caption = ", ".join([*[cells[0][key] for key in same], f"measured on {own_card.title(rows, ' ')}."])
    return table(columns, [[line.get(key) for key in columns] for line in cells], caption=caption)


def _cells(row: Row) -> dict[str, str]:
    def figure(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    cells = {"case": f"`{row.case}`", "shape": spaced(row.shape), "candidate": look(row.candidate)[0]}
    if row.failure:
        return cells | {"note": row.failure}
    figures = {"ms": row.ms, "× floor": row.times_floor if row.ms and row.floor_ms else None}
    figures |= {"MiB": row.memory_mib, **row.metrics}
    if figures.pop("overwrites_inputs", None):
        cells["note"] = "overwrites its inputs"
    return cells | {name: figure(value) for name, value in figures.items() if value is not None}
