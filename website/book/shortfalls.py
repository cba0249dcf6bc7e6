"""Where gradbook loses, found in the results so that no loss can be left out."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from book.benchmarks import target_table
from book.wording import code, is_timing_only, memory, name, shape, size, table, text, time
from gradbook.bench.fp8 import IN_FP8
from gradbook.bench.targets import verdicts
from gradbook.measure.results import Results, Row

MARGIN = 0.01  # a smaller difference is a tie, however steady the timings


class Loss(NamedTuple):
    ours: Row
    ahead: list[Row]  # the peers that do better, best first


def comparisons(results: Results) -> Iterator[tuple[Row, list[Row]]]:
    """Each timed case and shape that has a peer: our row, replayed if that was run, and theirs.

    Steps in FP8 are compared among themselves.
    """
    rows = results.measured()

    def key(row: Row) -> tuple[str, str, str, bool]:
        return row.suite, row.case, row.shape, row.candidate in IN_FP8

    ours_by_case = {
        key(row): row
        for candidate in ("gradbook", "gradbook_replay", "gradbook_fp8", "gradbook_fp8_replay")
        for row in rows.select(candidate=candidate)
    }
    for ours in ours_by_case.values():
        candidates = [row for row in rows if key(row) == key(ours)]
        if ours.ms and (peers := [row for row in candidates if not row.candidate.startswith("gradbook")]):
            yield ours, peers


def is_tie(a: Row, b: Row) -> bool:
    """Whether two times differ by no more than the spread of either."""
    quick, slow = sorted([a["ms"], b["ms"]])
    return slow - quick <= quick * max(MARGIN, a.spread or 0, b.spread or 0)


def slower(results: Results) -> list[Loss]:
    """The comparisons in which a peer takes less time, ties aside."""
    return _losses(results, lambda row: row["ms"], is_tie)


def score(results: Results) -> str:
    """The wins, ties and losses, as a sentence."""
    every = list(comparisons(results))
    won = sum(all(ours["ms"] < x["ms"] and not is_tie(ours, x) for x in peers) for ours, peers in every)
    lost = len(slower(results))
    return (
        f"Of {len(every)} comparisons, we are the fastest in {won}, tie in {len(every) - won - lost} and are "
        f"slower in {lost}. Some peer needs less memory in {len(larger(results))}."
    )


def larger(results: Results) -> list[Loss]:
    """The comparisons in which a peer takes less memory, by a MiB or more."""

    def mib(row: Row) -> float:
        return memory(row) or 0

    return _losses(results, mib, lambda ours, peer: mib(ours) - mib(peer) <= max(MARGIN * mib(peer), 1))


def listed(results: Results) -> str:
    """Every loss in time and in memory, every failure of ours, and every missed target."""
    total = len(list(comparisons(results)))

    def in_time(ours: Row, peer: Row) -> str:
        mark = ", a timing only" if is_timing_only(peer) else ""
        return f"{name(peer)}{mark}, {time(peer)} (we take {ours['ms'] / peer['ms']:.2f}×)"

    def in_memory(ours: Row, peer: Row) -> str:
        mark = " †" * ("overwrites_inputs" in peer.metrics)
        return f"{name(peer)}{mark}, {size(memory(peer))} in {peer['ms'] / ours['ms']:.2f}× our time"

    parts = []
    for word, losses, figure, describe in (
        ("faster", slower(results), time, in_time),
        ("smaller", larger(results), lambda row: size(memory(row)), in_memory),
    ):
        parts.append(f"**A peer is {word}** in {len(losses)} of {total} comparisons.")
        rows = [
            [
                f"{text(ours.suite)}: {code(ours.case)}",
                shape(ours.shape),
                figure(ours),
                "<br>".join(describe(ours, peer) for peer in ahead),
            ]
            for ours, ahead in losses
        ]
        parts += [table(["case", "shape", ">gradbook", word], rows)] * bool(rows)
    for row in results:
        if row.failure and row.candidate.startswith("gradbook"):
            parts.append(
                f"**{name(row)} failed** on {code(row.case)} at {shape(row.shape)}: {text(row.failure)}"
            )
    counted = [verdict for verdict in verdicts(results) if not verdict.stretch]
    unmet = [verdict for verdict in counted if not verdict.met]
    parts.append(f"**Of our own targets**, we meet {len(counted) - len(unmet)} of {len(counted)}.")
    return "\n\n".join(parts + [target_table(unmet)] * bool(unmet))


def _losses(results: Results, cost: Callable[[Row], float], ties: Callable[[Row, Row], bool]) -> list[Loss]:
    def beats(peer: Row, ours: Row) -> bool:
        return cost(peer) < cost(ours) and not ties(ours, peer)

    found = [
        Loss(ours, sorted((peer for peer in peers if beats(peer, ours)), key=cost))
        for ours, peers in comparisons(results)
    ]
    return [loss for loss in found if loss.ahead]
