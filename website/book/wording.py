"""How the benchmark's names and figures are written on a page."""

import re
from collections.abc import Iterable, Sequence

from gradbook.lab.benchmarks import look, spaced
from gradbook.measure.results import Row

__all__ = [
    "NOT_RECORDED",
    "code",
    "is_timing_only",
    "look",
    "memory",
    "name",
    "shape",
    "size",
    "spaced",
    "table",
    "text",
    "time",
]

NOT_RECORDED = "This release has no recorded figures for it."
_MARKUP = re.compile(r"[^\w ,.×-]|_|(?<!\w)-")


def text(words: str) -> str:
    """Words from a result file, on one line, in which neither Markdown nor HTML finds any markup."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(words.split()))


def code(words: str) -> str:
    """`text`, set as code."""
    return f"<code>{text(words)}</code>"


def name(row: Row) -> str:
    """The candidate, as the lab's pictures label it."""
    return text(look(row.candidate)[0])


def is_timing_only(row: Row) -> bool:
    """Whether the candidate was timed without a check of its result."""
    return bool(row.metrics.get("timing_only"))


def shape(sizes: str) -> str:
    """A row's shape."""
    return text(spaced(sizes))


def time(row: Row) -> str:
    """Three digits, in a unit that suits them."""
    ms = row["ms"]
    return f"{ms * 1000:.0f} µs" if ms < 1 else f"{ms:,.0f} ms" if ms >= 99.95 else f"{ms:#.3g} ms"


def memory(row: Row) -> float | None:
    """In MiB: a training step's whole peak, or an op's peak above its inputs and gradients."""
    gib = row.metrics.get("peak_gib", row.metrics.get("reserved_gib"))
    return row.memory_mib if gib is None else gib * 1024


def size(mib: float | None) -> str:
    """A result of `memory`, in MiB or GiB."""
    if mib is None:
        return ""
    return (f"{mib / 1024:.1f} GiB" if abs(mib) >= 1024 else f"{round(mib):,} MiB").replace("-", "−")


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table. A column whose title starts with ">" is aligned right."""
    rule = ["--:" if title.startswith(">") else "---" for title in columns]
    lines = [[title.removeprefix(">") for title in columns], rule, *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
