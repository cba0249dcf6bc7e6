"""How the lab's results reach the page.

Each has two forms. The rich one, HTML or SVG, is for the reader and may hold figures that vary with the
machine. The plain one holds only what is the same everywhere, and is what the tests compare.
"""

import html
import re
import sys
from dataclasses import dataclass
from typing import Literal

from gradbook.backends import HAS_TRITON

# Mid-tones: each has a contrast of at least 3 to 1 on white and on a dark page.
BLUE, ORANGE, GREEN, PURPLE, RED = "#3584e4", "#dd6f14", "#1f9d74", "#9d6be0", "#e5484d"
TEAL, PINK, OLIVE, GRAY = "#1499b5", "#d65ba3", "#9a8f1a", "#848b96"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, TEAL, PINK, OLIVE, RED)

Kind = Literal["passed", "correct", "not-yet", "rejected", "broken", "note"]
_VERDICTS: dict[Kind, tuple[str, str]] = {
    "passed": ("✓ Passed", GREEN),
    "correct": ("✓ Correct", GREEN),
    "not-yet": ("✗ Not yet", ORANGE),
    "rejected": ("✗ Rejected", ORANGE),
    "broken": ("✗ Broken", RED),
    "note": ("Note", GRAY),
}


@dataclass(frozen=True, repr=False)
class Output:
    """Something that the lab has shown. Outside a notebook, take its `html` or its `svg`."""

    text: str
    html: str | None = None
    svg: str | None = None

    def __repr__(self) -> str:
        return self.text

    def _ipython_display_(self) -> None:
        """Display nothing as a cell's value: `show` has displayed it already."""


def show(output: Output) -> Output:
    """In a notebook, display `output` at once, so that it also appears from inside an `if` or a `with`."""
    ipython = sys.modules.get("IPython")
    if ipython and (shell := ipython.get_ipython()):
        forms = {"text/plain": output.text, "text/html": output.html, "image/svg+xml": output.svg}
        shell.display_pub.publish({mime: form for mime, form in forms.items() if form is not None})
    return output


def markup(text: str) -> str:
    """Plain text as HTML, with `backticks` as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text, quote=False))


def verdict(kind: Kind, subject: str, detail: str = "", *, folded_under: str = "") -> Output:
    """Show one line of judgement. `detail` may vary with the machine, and is left out of the plain form.

    A verdict on code that is not the reader's is gray, and is `folded_under` a title that says whose it is.
    """
    word, color = _VERDICTS[kind]
    color = GRAY if folded_under else color
    style = f"border-left:3px solid {color};background:{color}1a;padding:.4em .8em;margin:.3em 0"
    body = markup(" ".join(filter(None, [subject, detail])))
    rich = f'<div class="gb-verdict gb-{kind}" style="{style}"><b>{word}.</b> {body}</div>'
    if folded_under:
        rich = f'<details><summary style="color:{GRAY}">{markup(folded_under)}</summary>{rich}</details>'
    return show(Output(f"{word}. {subject}".strip(), rich))


def have_triton() -> bool:
    """Whether Triton is installed. If not, it tells the reader why the cell is skipped.

    Write `if lab.have_triton():` round everything that defines or runs a kernel.
    """
    if not HAS_TRITON:
        verdict("note", "Skipped: this part needs Triton, which is not installed. The lesson goes on.")
    return HAS_TRITON
