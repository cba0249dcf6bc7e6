"""Results as tables on a terminal: what was measured, what was not and why, and the targets."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, repeat

from rich.console import Console
from rich.table import Table

from gradbook.bench import targets
from gradbook.measure.results import Results, Row
from gradbook.terminal import new_table

Column = tuple[str, Callable[[Row], str]]


def _column(title: str, name: str, form: str) -> Column:
    def cell(row: Row) -> str:
        try:
            return format(row[name], form)
        except LookupError:
            return ""

    return title, cell


_TIME = [_column("ms", "ms", "#.4g"), _column("spread", "spread", ".1%")]
_MEMORY, _ERROR = _column("MiB", "memory_mib", ",.0f"), _column("vs eager", "error", ".0e")
_TIMING_ONLY = _column("timing only", "timing_only", ".0f")
_MATMULS = [*_TIME, _column("× floor", "times_floor", ".3f"), _MEMORY, _ERROR]
_COPIES = [*_TIME, _column("of copy", "share_of_floor", ".1%"), _MEMORY, _ERROR]
_STEPS = [
    *_TIME,
    _column("GPU ms", "gpu_ms", ".1f"),
    _column("tokens/s", "tokens_per_s", ",.0f"),
    _column("GiB", "peak_gib", ".1f"),
    _ERROR,
]
_COLUMNS = {
    "rows": _COPIES,
    "layers": _COPIES,
    "awkward": _COPIES,
    "ladder": _COPIES,
    "attention": [*_TIME, _MEMORY, _column("error", "error", ".2e")],
    "delta": [*_TIME, _MEMORY, _column("error", "error", ".2e"), _TIMING_ONLY],
    "experts": [*_MATMULS, _column("kept", "kept_mib", ",.0f")],
    "adapters": _STEPS,
    "host": _STEPS,
    "models": [*_STEPS, _column("reserved", "reserved_gib", ".1f"), _TIMING_ONLY],
    "pretrain": [*_TIME, _STEPS[3], _column("reserved", "reserved_gib", ".2f"), _ERROR],
    "sft": [_column("ms", "ms", "#.4g"), _column("tokens/s", "tokens_per_s", ",.0f"), _ERROR],
    "memory": [
        *_TIME,
        _column("tokens/s", "tokens_per_s", ",.0f"),
        _column("GiB", "peak_gib", ".1f"),
        _column("kept", "kept_gib", ".2f"),
        _ERROR,
    ],
    "train": [*_TIME, _column("tokens/s", "tokens_per_s", ",.0f"), _column("GiB", "peak_gib", ".1f"), _ERROR],
    "optimizer": [
        *_TIME,
        _column("of copy", "share_of_floor", ".0%"),
        _column("host", "host_ms", ".2f"),
        _column("bytes", "bytes", ".1f"),
        _column("progress", "progress", ".2f"),
        _column("GiB", "peak_gib", ".1f"),
    ],
    "quality": [_column(name, name, ".4f") for name in ("loss", "gain", "share", "moved")],
    "distil": [*_MATMULS, *(_column(f"{name} error", f"{name}.norm", ".1e") for name in ("dX", "dW"))],
    "accuracy": [
        _column(f"{gradient}\n{name[:4]}", f"{gradient}.{name}", ".1e")
        for gradient in ("dX", "dW")
        for name in ("norm", "projection", "row")
    ],
}


def show(results: Results, console: Console) -> None:
    """Print each suite of one run."""
    for suite, rows in results.by("suite").items():
        run = rows.run
        console.print(f"\n{suite}: {run.card}, {run.date}, commit {run.commit}", style="bold")
        console.print(", ".join(f"{name} {version}" for name, version in run.versions.items()), style="dim")
        console.print(run.method, style="dim")
        if rows.measured():
            console.print(_measurements(rows.measured(), _COLUMNS.get(suite, _MATMULS)))
        if any("overwrites_inputs" in row.metrics for row in rows):
            console.print("* writes over an input or an incoming gradient", style="dim")
        _show_failures(rows, console)
        _show_targets(targets.verdicts(rows), console)


def _measurements(results: Results, columns: list[Column]) -> Table:
    table = new_table(["case", "candidate"], [title for title, _ in columns])
    for case, shape in dict.fromkeys((row.case, row.shape) for row in results):
        rows = results.select(case=case, shape=shape)
        labels = [case, shape] if len(rows) > 1 else [f"{case}\n{shape}"]
        for label, row in zip(chain(labels, repeat("")), rows, strict=False):
            table.add_row(
                label,
                row.candidate + "*" * ("overwrites_inputs" in row.metrics),
                *(cell(row) for _, cell in columns),
                style="bold" if row.candidate.startswith("gradbook") else None,
            )
        table.add_section()
    return table


def _show_failures(results: Results, console: Console) -> None:
    places = defaultdict(list)
    for row in results:
        if row.failure is not None:
            places[row.candidate, row.failure].append(f"{row.case} at {row.shape}")
    for (candidate, reason), where in places.items():
        everywhere = len(where) == len(results.select(candidate=candidate))
        note = "" if everywhere else f" ({', '.join(where)})"
        console.print(f"no result for {candidate}{note}: {reason}", style="yellow")


def _show_targets(verdicts: list[targets.Verdict], console: Console) -> None:
    table = new_table(["target", "shape"], ["measured", "goal", ""])
    for verdict in verdicts:
        if verdict.value is not None:
            cells = verdict.cells("MISSED")
            table.add_row(*cells, style={"met": "green", "MISSED": "red"}.get(cells[-1]))
    if table.row_count:
        console.print(table)
    if outcomes := [verdict.met for verdict in verdicts if not verdict.stretch]:
        met, missed, unknown = (outcomes.count(outcome) for outcome in (True, False, None))
        console.print(f"Targets, set for an H100: {met} met, {missed} missed, {unknown} not in these rows.")
