"""A notebook's code cell, with its stored outputs, as HTML."""

import html
import re
import zlib
from typing import Any

from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.python import PythonLexer

from book import held

_FOLDED = {"folded": "Code", "checker": "The checker", "solution": "Solution"}
_LABELS = {"exercise": "Your turn", "break-it": "Wrong on purpose"}
# A cell needs those before it, so it has no Copy button: the page offers the whole notebook.
_FORMATTER = HtmlFormatter(nowrap=True)
_CODE = '<div class="highlight no-copy"><pre><code>{}</code></pre></div>'
_NUMBERS = re.compile(r"\S  # (\(\d+\)(?:(?:,| and) \(\d+\))*)")  # as in `# (2), (3)`, after a line of code


def render(cell: dict[str, Any]) -> str:
    """A placeholder for the cell. Its tag decides what is folded, as docs/writing-lessons.md says."""
    source = "".join(cell["source"])
    tag = next(iter(cell["metadata"].get("tags", [])), "plain")
    code, outputs = _code(source, equations_by_line(cell)), "".join(map(_output, cell["outputs"]))
    if tag in _FOLDED:
        inside, outside = (outputs, "") if tag == "solution" else ("", outputs)
        body = f"{outside}<details><summary>{_FOLDED[tag]}</summary>{code}{inside}</details>"
    else:
        body = (f'<div class="gb-label">{_LABELS[tag]}</div>' if tag in _LABELS else "") + code + outputs
    return held.hold(f'<div class="gb-cell" data-tag="{tag}">{body}</div>', "" if tag in _FOLDED else source)


def equations_by_line(cell: dict[str, Any]) -> dict[int, list[str]]:
    """The numbers of the equations that each line computes, by its comment. An exercise's cells have none."""
    if cell["cell_type"] != "code" or set(cell["metadata"].get("tags", ())) - {"folded", "break-it"}:
        return {}
    comments = map(_NUMBERS.search, "".join(cell["source"]).split("\n"))
    return {i: re.findall(r"\d+", comment[1]) for i, comment in enumerate(comments) if comment}


def name_of(number: str) -> str:
    """What ties an equation to the lines of cells."""
    return f"cell-{number}"


def _code(source: str, equations: dict[int, list[str]]) -> str:
    lines = highlight(source, PythonLexer(stripnl=False), _FORMATTER).split("\n")
    for i, numbers in equations.items():
        lines[i] = f'<span class="gb-cell-line" data-eq="{" ".join(map(name_of, numbers))}">{lines[i]}</span>'
    return _CODE.format("\n".join(lines))


def picture(svg: str) -> str:
    """One of the lab's pictures, inlined so that it takes the page's colours."""
    # Make the ids unique: a shared clip path stops working if its first definition is in a closed tab.
    own = f"{zlib.crc32(svg.encode()):x}-"
    svg = re.sub(r'( id="|url\(#|href="#)', rf"\g<1>i{own}", re.sub(r"<style>.*?</style>", "", svg, count=1))
    return f'<figure class="gb-picture">{svg}</figure>'


def rich(markup: str) -> str:
    """A table, a verdict or source panes, from the lab. The site has its own style for the panes."""
    if 'class="gb-panes"' in markup:
        return f'<section class="gb-source">{markup.rpartition("</style>")[2]}</section>'
    return markup


def _output(output: dict[str, Any]) -> str:
    data = {mime: "".join(form) for mime, form in output.get("data", {}).items()}
    if "image/svg+xml" in data:
        return picture(data["image/svg+xml"])
    if "text/html" in data:
        return rich(data["text/html"])
    if output["output_type"] == "error" or set(data) - {"text/plain"}:
        raise ValueError(f"an output holds {output.get('ename') or sorted(data)}, which the site cannot show")
    text = data.get("text/plain") or "".join(output.get("text", ""))
    return f'<div class="gb-printed">{html.escape(text.rstrip())}</div>' if text.strip() else ""
