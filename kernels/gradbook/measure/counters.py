"""The hardware's counters for some kernels, as NVIDIA's Nsight Compute reports them."""

import csv
import json
from pathlib import Path
from typing import NamedTuple


class Metric(NamedTuple):
    """One line of a report, under Nsight Compute's own names."""

    section: str
    name: str
    unit: str
    value: float


class Report(NamedTuple):
    """What was counted in one launch of one kernel."""

    kernel: str
    metrics: list[Metric]

    def metric(self, name: str) -> Metric:
        """The first line of that name.

        Raises:
            KeyError: if there is none.
        """
        for metric in self.metrics:
            if metric.name == name:
                return metric
        raise KeyError(f"the report of {self.kernel} has no metric {name!r}")


def parse(output: str) -> list[Report]:
    """A report for each launch in the output of `ncu --csv --print-units base`. Only numbers are kept."""
    reports: dict[str, Report] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        report = reports.setdefault(row["ID"], Report(row["Kernel Name"], []))
        try:
            value = float(row["Metric Value"].replace(",", ""))
        except ValueError:  # a word, or a line of advice
            continue
        report.metrics.append(Metric(row["Section Name"], row["Metric Name"], row["Metric Unit"], value))
    return list(reports.values())


def save(path: Path, reports: dict[str, Report], **notes: str) -> None:
    """Write the reports as JSON, with a line for each metric."""

    def text(report: Report) -> str:
        lines = ",\n".join(map(json.dumps, report.metrics))
        return f'{{"kernel": {json.dumps(report.kernel)}, "metrics": [\n{lines}]}}'

    cases = ",\n".join(f"{json.dumps(case)}: {text(report)}" for case, report in reports.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"about": {json.dumps(notes)},\n"reports": {{\n{cases}\n}}}}\n', encoding="utf-8")


def load(path: Path) -> dict[str, Report]:
    """Read what `save` wrote."""
    reports = json.loads(path.read_bytes())["reports"]
    return {case: Report(r["kernel"], [Metric(*m) for m in r["metrics"]]) for case, r in reports.items()}
