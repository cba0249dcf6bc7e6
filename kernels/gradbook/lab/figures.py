"""The style of every picture, and its conversion to a small, reproducible SVG.

Text and axes are drawn in `currentColor`. Inlined in a page, a picture takes the page's text colour, light or
dark. Shown as an image on its own, it brings a white background. Matplotlib is imported by the first picture.
"""

import html
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradbook.lab.output import GRAY, PALETTE, Output, show

INK = "#010203"
"""The colour of text. It stands for `currentColor`, so use it wherever you would use black."""

WIDTH = 6.6  # inches: the text is still legible when a phone halves it

_FONTS = "system-ui,'Segoe UI',Helvetica,Arial,sans-serif"
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gradbook",
    "font.size": 10,
    "text.parse_math": False,  # its glyphs are placed for one font, which the reader may not have
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
    **dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color", "grid.color", "hatch.color"], GRAY),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 9),
    **dict.fromkeys(["xtick.minor.size", "ytick.minor.size"], 0),
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "lines.linewidth": 2,
    "figure.constrained_layout.use": True,
}


class Canvas:
    """A figure that is being drawn. Once its `with` block has ended, `output` holds the picture."""

    output: Output

    def __init__(self, figure: Any, axes: Any) -> None:
        self.figure, self.axes = figure, axes


@contextmanager
def canvas(
    alt: str, height: float, *, stamp: str = "", width: float = WIDTH, **grid: Any
) -> Iterator[Canvas]:
    """As `figure`, for the lab's own plots. `stamp` is added to the plain text that the tests compare."""
    if not alt.strip():
        raise ValueError("alt is empty, but must say in a sentence what the picture shows")
    try:
        import matplotlib.style
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("pictures need matplotlib: install gradbook with its `lessons` extra") from error

    colors = {"axes.prop_cycle": f"cycler('color', {list(PALETTE)})"}
    with matplotlib.style.context(["default", _STYLE, colors]):
        picture = Figure(figsize=(width, height))
        drawing = Canvas(picture, picture.subplots(**grid))
        yield drawing
        drawing.output = show(Output(f"Figure: {alt} {stamp}".strip(), svg=_svg(picture, alt)))


@contextmanager
def figure(alt: str, *, height: float = 2.8, **grid: Any) -> Iterator[Any]:
    """Draw with matplotlib in the book's style: `with lab.figure("...") as ax:`. Shown when the block ends.

    Args:
        alt: What the picture shows, in a sentence, for a reader who cannot see it.
        height: In inches. The width is the same for all pictures.
        grid: Passed to `Figure.subplots`. With `ncols=2` the block gets two axes.
    """
    with canvas(alt, height, **grid) as drawing:
        yield drawing.axes


def _plain_log_ticks(picture: Any) -> None:
    from matplotlib.ticker import LogFormatter, NullFormatter

    def label(value: float, _: Any) -> str:
        return (
            f"{value:,g}" if 1e-3 <= abs(value) < 1e6 or value == 0 else f"{value:.0e}".replace("e-0", "e-")
        )

    for axis in [axis for ax in picture.axes for axis in (ax.xaxis, ax.yaxis)]:
        if isinstance(axis.get_major_formatter(), LogFormatter):
            axis.set_major_formatter(label)
        if isinstance(axis.get_minor_formatter(), LogFormatter):
            axis.set_minor_formatter(NullFormatter())


def _svg(picture: Any, alt: str) -> str:
    _plain_log_ticks(picture)
    buffer = io.StringIO()
    picture.savefig(buffer, format="svg", transparent=True)
    body = buffer.getvalue().partition("</metadata>")[2]
    # Inlined in a page, matplotlib's <style> would apply to the whole page.
    body = re.sub(r"<defs>\s*<style.*?</defs>", "", body, count=1, flags=re.DOTALL)
    body = re.sub(r'<g id="[^"]*"', "<g", body)
    body = re.sub(r"font-family: 'DejaVu Sans',[^;\"]*;? ?", "", body)
    body = re.sub(r"<[^>]+>", lambda tag: _shorten(tag[0]), body)
    body = re.sub(r">\s+<", "><", body).replace("<g/>", "").strip()
    width, height = (round(72 * inches, 2) for inches in picture.get_size_inches())
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
        f'class="gb-figure" role="img" aria-label="{html.escape(alt)}" '
        f'viewBox="0 0 {width} {height}" width="{width * 1.45:.0f}" '
        f'font-family="{_FONTS}" stroke-linejoin="round" style="max-width:100%;height:auto">'
        f"<style>svg:root{{color:#1f2328;background:#fff}}</style>{body}"
    )


def _shorten(tag: str) -> str:
    tag = re.sub(r"\d+\.\d{3,}", lambda number: f"{float(number[0]):.5g}", re.sub(r"\s+", " ", tag))
    return re.sub(r' transform="rotate\(-?0 [^)]*\)"', "", tag).replace(INK, "currentColor")
