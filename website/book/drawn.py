"""The parts of a page that are made from the package and the results: `<!-- draw: NAME ARGUMENT... -->`."""

import contextlib
import io
import os
import re
from collections.abc import Callable
from unittest import mock

from mkdocs.exceptions import PluginError

from book import benchmarks, cells, fp8, front, held, lessons, optimizer, recipes, shortfalls
from gradbook import cli, lab
from gradbook.measure.results import ResultsError, recorded

_DIRECTIVE = re.compile(r"^<!-- draw: (.+?) -->$", re.MULTILINE)


def _panes(*names: str) -> str:
    return held.hold(cells.rich(lab.panes(*names).html or ""))


def _help(command: str) -> str:
    text = io.StringIO()
    terminal = mock.patch.dict(os.environ, COLUMNS="100", NO_COLOR="1")
    with terminal, contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return f"```text\n{text.getvalue()}```"


_FROM_THE_PACKAGE: dict[str, Callable[..., str]] = {"panes": _panes, "help": _help, "course": lessons.course}
_FROM_THE_RESULTS: dict[str, Callable[..., str]] = {
    "picture": lambda results: held.hold(cells.picture(front.picture(results))),
    "headlines": front.headlines,
    "head": benchmarks.head,
    "copy-rate": benchmarks.copy_rate,
    "training": benchmarks.training,
    "budget": benchmarks.budget,
    "steps": recipes.steps,
    "optimizer": optimizer.page,
    "fp8-quality": fp8.quality,
    "fp8-speed": fp8.speed,
    "comparison": benchmarks.comparison,
    "accuracy": benchmarks.accuracy,
    "targets": benchmarks.targets,
    "method": benchmarks.method,
    "not-run": benchmarks.absent,
    "shortfalls": shortfalls.listed,
}


def fill(markdown: str) -> str:
    """The page with each directive replaced by what it draws."""

    def draw(match: re.Match[str]) -> str:
        name, *arguments = match[1].split()
        if name not in (known := _FROM_THE_PACKAGE | _FROM_THE_RESULTS):
            raise PluginError(f"{match[0]}: the site can draw {', '.join(known)}")
        try:
            return known[name](*[recorded()] * (name in _FROM_THE_RESULTS), *arguments)
        except (ResultsError, LookupError) as error:
            raise PluginError(f"{match[0]}: {error}") from error

    return _DIRECTIVE.sub(draw, markdown)
