"""What the commands share: consoles, tables, progress bars and error messages."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

Report = Callable[[str, int, int], None]  # what is happening, the steps done, and all the steps


class CommandError(Exception):
    """Something that the user can put right. It is shown as one message, with no traceback."""


def describe(error: BaseException) -> str:
    """An error in one line."""
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def printable(text: str) -> str:
    """Control characters, which a terminal would obey, as escapes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def new_console(stderr: bool = False) -> Console:
    """A console that obeys no markup and no control characters. A pipe or a file gets 100 columns."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() or "COLUMNS" in os.environ else 100
    return _Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def new_table(labels: Sequence[str], figures: Sequence[str]) -> Table:
    """On a narrow terminal, the padding shrinks and labels wrap. Figures never wrap."""
    columns = [Column(title, overflow="fold") for title in labels]
    columns += [Column(title, justify="right", no_wrap=True) for title in figures]
    wide = new_console().width >= 96
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=wide, pad_edge=False, padding=(0, 0, 0, int(wide)))


def mark(fault: str | None) -> Text:
    """The table cell for a check: ok or FAIL."""
    return Text("ok", "green") if fault is None else Text("FAIL", "bold red")


@contextmanager
def progress(log: bool) -> Iterator[Report]:
    """A progress bar on standard error. Where that is no terminal, a line for each step if `log` is set."""
    console, start = new_console(stderr=True), monotonic()
    description = TextColumn("{task.description}", markup=False)
    columns = TimeElapsedColumn(), BarColumn(20), MofNCompleteColumn(), description
    # Drawn only between steps: a thread that redraws it would disturb the timings.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")

        def report(what: str, done: int, total: int) -> None:
            bar.update(task, description=printable(what), completed=done, total=total, refresh=True)
            if log and not console.is_terminal:
                console.print(f"[{monotonic() - start:4.0f} s] {done}/{total} {what}")

        yield report
