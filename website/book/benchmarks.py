"""The benchmarks page: each function turns the recorded results into one part of it, as Markdown."""

import textwrap
from collections import defaultdict

from book import cells, held
from book.wording import code, is_timing_only, look, memory, name, shape, size, table, text, time
from gradbook import lab
from gradbook.bench import suites
from gradbook.bench.job import Settings
from gradbook.bench.targets import Verdict, verdicts
from gradbook.lab.output import Output
from gradbook.measure.results import Results, Row


def head(results: Results) -> str:
    """Time against memory, with a tab for each shape."""
    shapes = _suite(results, "head").select(case="default").values("shape")
    return _tabs({shape(sizes): _picture(lab.plot_head(sizes, results=results)) for sizes in shapes})


def copy_rate(results: Results, suite: str) -> str:
    """Each candidate's share of the roofline."""
    return _picture(lab.plot_copy_rate(suite=suite, results=_suite(results, suite)))


def training(results: Results) -> str:
    """The training step, with a tab for each model and batch."""
    steps = dict.fromkeys((row.case, row.shape) for row in _suite(results, "train"))
    return _tabs(
        {
            f"{text(case)}, {shape(batch)}": _picture(lab.plot_training(case, batch, results=results))
            for case, batch in steps
        }
    )


def budget(results: Results) -> str:
    """A step's time against its memory, as more is recomputed."""
    return _picture(lab.plot_budget(results=_suite(results, "memory")))


def comparison(results: Results, suite: str) -> str:
    """Every timed row of a suite, folded."""
    if suite in suites.BY_NAME and not results.select(suite=suite):
        return ""  # `absent` names it
    rows = [
        [code(row.case) * first, shape(row.shape) * first, *_figures(row)]
        for of_case in _suite(results, suite).by("case").values()
        if any(row.ms or row.failure for row in of_case)
        for candidates in of_case.by("shape").values()
        for first, row in ((i == 0, row) for i, row in enumerate(candidates))
    ]
    columns = ["case", "shape", "candidate", ">time", ">spread", ">× floor", ">memory"]
    return _folded(f"Every measurement of <code>{suite}</code>", table(columns, rows))


def accuracy(results: Results) -> str:
    """The errors of the head's gradients."""
    metrics = [f"{gradient}.{kind}" for gradient in ("dX", "dW") for kind in ("norm", "projection", "row")]
    rows = [
        [
            text(row.case),
            name(row),
            *("failed" if row.failure else f"{row[metric]:.1e}" for metric in metrics),
        ]
        for row in _suite(results, "accuracy")
    ]
    return table(["data", "candidate", *(">" + metric.replace(".", " ") for metric in metrics)], rows)


def targets(results: Results) -> str:
    """Every target beside what was measured, folded by suite."""
    parts = []
    for suite, rows in _in_order(results):
        found = verdicts(rows)
        counted = [verdict.met for verdict in found if not verdict.stretch]
        parts.append(
            _folded(f"{code(suite)}: {counted.count(True)} of {len(counted)} met", target_table(found))
        )
    return "\n\n".join(parts)


def target_table(found: list[Verdict]) -> str:
    """Some targets, each with its outcome."""

    def line(verdict: Verdict) -> list[str]:
        what, where, *figures = verdict.cells("**missed**")
        return [verdict.suite, what, shape(where), *figures]

    return table(["suite", "target", "shape", ">measured", ">goal", "outcome"], map(line, found))


def method(results: Results) -> str:
    """Where, when and how each suite was measured, as its file records it, and which candidates failed."""
    parts = []
    for suite, rows in _in_order(results):
        run = rows.run
        versions = ", ".join(f"{library} {version}" for library, version in run.versions.items())
        body = f"On {text(run.card)}, {text(run.date)}, commit {code(run.commit)}, with {text(versions)}."
        body += f"\n\n**Method.** {text(run.method)}"
        failures = defaultdict(list)
        for row in rows:
            if row.failure:
                failures[row.candidate, row.failure].append(f"{code(row.case)} at {shape(row.shape)}")
        for (candidate, reason), places in failures.items():
            everywhere = len(places) == len(rows.select(candidate=candidate))
            where = "" if everywhere else f" for {', '.join(places)}"
            body += f"\n\n**No result from {text(look(candidate)[0])}**{where}: {text(reason)}"
        parts.append((text(suite), body))
    return _tabs(dict(parts))


def not_run(results: Results, suite: str) -> dict[str, str]:
    """The peers that the suite knows but that have no measurement at all, each with the reason."""
    rows = _suite(results, suite)
    planned = [name for job in suites.plan(Settings(suites=(suite,))) for _, name in job.names]
    reasons = {row.candidate: row.failure for row in rows}
    return {
        text(look(peer)[0]): text(reasons.get(peer) or "not in the recorded run")
        for peer in planned
        if not peer.startswith("gradbook") and not rows.select(candidate=peer).measured()
    }


def absent(results: Results) -> str:
    """`not_run` for each suite, as a table, and the suites that are not recorded at all."""
    rows = [
        [code(suite), *peer] for suite, _ in _in_order(results) for peer in not_run(results, suite).items()
    ]
    missing = [suite for suite in suites.BY_NAME if not results.select(suite=suite)]
    rows += [[code(suite), "all", "the suite is not recorded"] for suite in missing]
    return table(["suite", "peer", "why"], rows) if rows else "Every peer that the benchmark knows has run."


def _suite(results: Results, suite: str) -> Results:
    if not (rows := results.select(suite=suite)):
        raise LookupError(f"results/ has nothing of the suite {suite!r}")
    return rows


def _in_order(results: Results) -> list[tuple[str, Results]]:
    return sorted(results.by("suite").items(), key=lambda item: list(suites.BY_NAME).index(item[0]))


def _figures(row: Row) -> list[str]:
    who = f"**{name(row)}**" if row.candidate.startswith("gradbook") else name(row)
    if row.failure:
        return [who, "no result", "", "", ""]
    if is_timing_only(row):
        who += ", a timing only"
    spread, floor = (
        f"{row.spread:.1%}" if row.spread else "",
        f"{row.times_floor:.2f}" if row.floor_ms else "",
    )
    return [who + " †" * ("overwrites_inputs" in row.metrics), time(row), spread, floor, size(memory(row))]


def _picture(output: Output) -> str:
    return held.hold(cells.picture(output.svg) if output.svg else output.html or "")


def _tabs(bodies: dict[str, str]) -> str:
    return "\n\n".join(f'=== "{title}"\n\n{textwrap.indent(body, "    ")}' for title, body in bodies.items())


def _folded(summary: str, body: str) -> str:
    return f'<details markdown="1" data-search-exclude>\n<summary>{summary}</summary>\n\n{body}\n\n</details>'
