"""The executed notebooks as pages. Nothing is run: the outputs are the stored ones."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

from book import ROOT, cells, repository


class Part(NamedTuple):
    """`numbers` are its lessons, in the order in which to read them."""

    name: str
    numbers: Sequence[int]
    about: str


PARTS = [
    Part(
        "Foundations", range(1, 6), "What a step costs, how a GPU runs it, and your first kernel. Start here."
    ),
    Part(
        "The layers", [6, 7, 8, 9, 21], "Norms and RoPE, how to tune a kernel, and an op from an empty cell."
    ),
    Part("The head", range(10, 16), "The loss, without ever holding the logits."),
    Part("Fine-tuning", range(16, 21), "The ops in a real model: adapters, a teacher, memory and the host."),
    Part("Experts", [22, 23], "An MLP that sends each token to weights of its own."),
    Part("Mixing tokens", [24, 25, 26, 27, 28, 30], "Attention, and the delta rule that stands in for it."),
    Part("Fewer bits", [29, 31], "An optimizer for 16-bit weights, and matmuls in 8 bits."),
    Part("On your own", [32, 33], "A model from these parts, and a layer that gradbook does not have."),
]

# The page of docs/explore/ that is embedded in a lesson, and the heading that it is placed before.
EXPLORABLES = {
    "09_rope": ("rope", "Save or recompute"),
    "10_online_logsumexp": ("logsumexp", "Derive: the backward pass"),
    "12_precomputed_gradients": ("memory", "Exercises"),
    "24_attention_forward": ("attention", "Save or recompute"),
}

_EQUATION = re.compile(
    r"(?:<!-- eq: (?P<names>[^>]*?) -->\n\n)?(?P<display>\$\$\n[^$]*\\tag\{(?P<number>\d+)\}[^$]*\$\$)"
)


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


def parts() -> dict[str, list[Lesson]]:
    """The lessons of each part, under its title."""
    left = {int(lesson.path.name[:2]): lesson for lesson in every()}
    grouped = {
        f"Part {i}: {part.name}": [left.pop(number) for number in part.numbers if number in left]
        for i, part in enumerate(PARTS, 1)
    }
    if left:
        raise PluginError(f"lessons {list(left)} are in no part: add them to PARTS in book/lessons.py")
    return grouped


def files(config: MkDocsConfig) -> Iterator[File]:
    """Each lesson's page, and beside it the notebook itself, to download."""
    url = repository.address(config)
    for lesson in every():
        try:
            yield File.generated(config, lesson.uri, content=_page(lesson, url))
        except ValueError as error:
            raise PluginError(f"{lesson.path.name}: {error}") from error
        notebook = repository.download(lesson.path.read_bytes(), url)
        yield File.generated(config, f"lessons/{lesson.path.name}", content=notebook)


def course() -> str:
    """The parts, each with a list of links, for the home page."""
    titled = zip(PARTS, parts().items(), strict=True)
    return "\n\n".join(f"### {title}\n\n{part.about}\n\n{_links(found)}" for part, (title, found) in titled)


def _links(lessons: list[Lesson]) -> str:
    items = [(*lesson.title.split(" · ", 1), lesson.path.name) for lesson in lessons]
    links = "\n".join(f"[<span>{number}</span> {title}](../lessons/{file})" for number, title, file in items)
    return f"{links}\n{{ .gb-course }}"


def _page(lesson: Lesson, url: str) -> str:
    pieces = [
        "".join(cell["source"]) if cell["cell_type"] == "markdown" else cells.render(cell)
        for cell in lesson.cells
    ]
    title, _, text = _tied_to_cells("\n\n".join(pieces), lesson).partition("\n")
    if lesson.path.stem in EXPLORABLES:
        name, place = EXPLORABLES[lesson.path.stem]
        before, heading, after = text.partition(f"\n## {place}")  # at the end, if there is no such heading
        text = f"{before}\n\n{_as_section(name)}\n{heading}{after}"
    actions = (
        f'<p class="gb-actions"><a href="../{lesson.path.name}" download>Download the notebook</a>'
        '<a href="../../install/#run-the-lessons">How to run it</a></p>'
    )
    colab = repository.colab(url, lesson.path.name)
    return f"{title}\n\n{actions}\n{colab}\n{_live_numbers(text)}\n{text}\n"


def _tied_to_cells(text: str, lesson: Lesson) -> str:
    """Each equation that a cell computes gets that name too."""
    lines = [numbers for cell in lesson.cells for numbers in cells.equations_by_line(cell).values()]
    computed = {number for numbers in lines for number in numbers}
    if missing := computed - {match["number"] for match in _EQUATION.finditer(text)}:
        raise ValueError(f"a cell's comment names ({min(missing)}), which is no equation of this lesson")

    def tied(match: re.Match[str]) -> str:
        if match["number"] not in computed:
            return match[0]
        names = ", ".join(filter(None, [match["names"], cells.name_of(match["number"])]))
        return f"<!-- eq: {names} -->\n\n{match['display']}"

    return _EQUATION.sub(tied, text)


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
