"""The picture and the headline figures of the home page and the README. `make readme` runs it."""

import re

from book import ROOT, recipes, shortfalls
from book.wording import look, memory, size, time
from gradbook import lab
from gradbook.lab.figures import canvas
from gradbook.lab.plots import label_rows
from gradbook.measure.results import Results, Row, recorded

README, PICTURE = ROOT / "README.md", ROOT / "docs/assets/head.svg"
_SHAPE = "8192x4096x128256"  # Llama 3 8B
# The table has those of these that are recorded.
_RECIPES = ("hybrid", "gemma-chat", "oss", "moe-chat", "lora-8b")
# These do other work than ours, so they are on the benchmarks page alone: Cut Cross-Entropy skips tiles on a
# trained model, but none on random data, and the other two sum dW in float32.
_UNLIKE = ("cce", "fla", "gradbook_fp32")
_BLOCK = re.compile(
    r"(?<=<!-- headlines: written by `make readme` -->\n\n).*?(?=\n\n<!-- end -->)", re.DOTALL
)


def description(results: Results) -> str:
    """The picture in words, with every figure that it shows."""
    rows = _head(results)
    figures = "; ".join(f"{look(row.candidate)[0]} {time(row)}, {size(memory(row))}" for row in rows)
    return f"{_caption(results)}: {figures}."


def picture(results: Results) -> str:
    """The head's time and memory beside those of the peers that do the same work, as SVG."""
    rows = _head(results)
    colors = [lab.BLUE if row.candidate == "gradbook" else f"{lab.GRAY}88" for row in rows]
    panels = {
        "time": ([row["ms"] for row in rows], [time(row) for row in rows]),
        "extra memory": ([row["memory_mib"] for row in rows], [size(memory(row)) for row in rows]),
    }
    with canvas(description(results), 0.85 + 0.28 * len(rows), width=5.6, ncols=2, sharey=True) as drawing:
        for ax, (title, (lengths, labels)) in zip(drawing.axes, panels.items(), strict=True):
            ax.bar_label(ax.barh(range(len(rows)), lengths, 0.62, color=colors), labels, padding=4, size=9)
            ax.set(title=title, xticks=[], xlim=(0, 1.38 * max(lengths)))
            ax.spines["bottom"].set_visible(False)
            label_rows(ax, [look(row.candidate)[0] for row in rows])
        drawing.figure.supxlabel(_caption(results).replace(" on ", "\non "), size=8.5, alpha=0.75)
    return drawing.output.svg or ""


def headlines(results: Results) -> str:
    """One table and its notes, in Markdown."""
    return (
        f"{recipes.against_the_best(results, _RECIPES)}\n\n"
        "Whole steps on random weights. Padding and compiling are not counted. Ours have "
        "`pack=True, replay=True`, and the last row is our worst recipe. Unsloth lacked its packed path, "
        "which needs FlashAttention or xformers. On Qwen3.5 it waits for the host, so a faster CPU narrows "
        "our lead.\n\nThe whole benchmark has single ops too. " + shortfalls.score(results)
    )


def readme(results: Results) -> str:
    """The README, with its headline figures taken from the results."""
    page, count = _BLOCK.subn(lambda _: headlines(results), README.read_text(encoding="utf-8"))
    if count != 1:
        raise LookupError(f"README.md has {count} blocks of headlines, but must have one")
    return page


def _head(results: Results) -> list[Row]:
    rows = results.select(suite="head", case="default", shape=_SHAPE).measured()
    return sorted((row for row in rows if row.candidate not in _UNLIKE), key=lambda row: row["ms"])


def _caption(results: Results) -> str:
    card = results.select(suite="head").run.card
    return f"Llama 3 8B's head and loss, forward and backward, for 8,192 tokens on an {card}"


if __name__ == "__main__":
    README.write_text(readme(recorded()), encoding="utf-8")
    PICTURE.write_text(picture(recorded()) + "\n", encoding="utf-8")
