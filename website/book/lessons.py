"""The executed notebooks as pages. Nothing is run: the outputs are the stored ones."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

from book import ROOT, cells

# The page of docs/explore/ that is embedded in a lesson, and the heading that it is placed before.
EXPLORABLES = {
    "09_rope": ("rope", "Save or recompute"),
    "10_online_logsumexp": ("logsumexp", "Derive: the backward pass"),
    "12_precomputed_gradients": ("memory", "Exercises"),
}


class Lesson(NamedTuple):
    path: Path
    cells: list[dict[str, Any]]

    @property
    def title(self) -> str:
        return "".join(self.cells[0]["source"]).partition("\n")[0].removeprefix("# ")

    @property
    def uri(self) -> str:
        return f"lessons/{self.path.stem}.md"


def every() -> list[Lesson]:
    """The lessons, in order."""
    return [
        Lesson(path, json.loads(path.read_bytes())["cells"]) for path in sorted(ROOT.glob("lessons/*.ipynb"))
    ]


def files(config: MkDocsConfig) -> Iterator[File]:
    """Each lesson's page, and beside it the notebook itself, to download."""
    for lesson in every():
        try:
            yield File.generated(config, lesson.uri, content=_page(lesson))
        except ValueError as error:
            raise PluginError(f"{lesson.path.name}: {error}") from error
        yield File.generated(config, f"lessons/{lesson.path.name}", abs_src_path=str(lesson.path))


def course() -> str:
    """The lessons as a list of links, for the home page."""
    items = [(*lesson.title.split(" · ", 1), lesson.path.name) for lesson in every()]
    links = "\n".join(f"[<span>{number}</span> {title}](../lessons/{file})" for number, title, file in items)
    return f"{links}\n{{ .gb-course }}"


def _page(lesson: Lesson) -> str:
    parts = [
        "".join(cell["source"]) if cell["cell_type"] == "markdown" else cells.render(cell)
        for cell in lesson.cells
    ]
    title, _, text = "\n\n".join(parts).partition("\n")
    if lesson.path.stem in EXPLORABLES:
        name, place = EXPLORABLES[lesson.path.stem]
        before, heading, after = text.partition(f"\n## {place}")  # at the end, if there is no such heading
        text = f"{before}\n\n{_as_section(name)}\n{heading}{after}"
    actions = (
        f'<p class="gb-actions"><a href="../{lesson.path.name}" download>Download the notebook</a>'
        '<a href="../../install/#run-the-lessons">How to run it</a></p>'
    )
    return f"{title}\n\n{actions}\n{_live_numbers(text)}\n{text}\n"


def _live_numbers(text: str) -> str:
    """A line that says which equations light source lines."""
    numbers = re.findall(r"<!-- eq: .*?\\tag\{(\d+)\}", text, re.DOTALL)
    listed = " ".join(f"({number})" for number in numbers)
    line = (
        f"Point at an equation with a coloured number, or tap it, to see the code that computes it: {listed}"
    )
    return f'<p class="gb-live">{line}</p>' if numbers else ""


def _as_section(explorable: str) -> str:
    """An interactive page, with its headings one level lower and without its link to the lesson."""
    text = (ROOT / "docs/explore" / f"{explorable}.md").read_text(encoding="utf-8")
    return re.sub(r"^#", "##", text.partition("\n---\n")[0], flags=re.MULTILINE)
