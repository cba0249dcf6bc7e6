"""The picture and the headline figures of the home page and the README. `make readme` runs it."""

import re
from collections.abc import Callable

from book import ROOT, benchmarks, optimizer, recipes, shortfalls
from book.wording import look, memory, size, table, text, time
from gradbook import lab
from gradbook.lab.figures import canvas
from gradbook.lab.plots import label_rows
from gradbook.measure.results import Results, Row, recorded

README, PICTURE = ROOT / "README.md", ROOT / "docs/assets/head.svg"
_SHAPE = "8192x4096x128256"  # Llama 3 8B
_COLUMNS = ("gradbook", "compile", "liger", "eager")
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
    """Two small tables and their notes, in Markdown."""
    rows = results.measured()
    head = rows.select(suite="head", case="default", shape=_SHAPE)
    shares = [row.share_of_floor for row in rows.select(suite="layers", candidate="gradbook") if row.floor_ms]

    def line(title: str, candidates: Results, figure: Callable[[Row], str], timed: bool = False) -> list[str]:
        figures = {row.candidate: figure(row) for row in candidates}
        for ours in candidates.select(candidate="gradbook") if timed else ():
            for row in candidates:
                figures[row.candidate] += " (tie)" * (row is not ours and shortfalls.is_tie(ours, row))
        if "liger" in figures and "liger_tuned" in figures:
            figures["liger"] += f", or {figures['liger_tuned']}"
        return [title, *(figures.get(candidate, "no result") for candidate in _COLUMNS)]

    lines = [
        line("Llama 3 8B's head and loss: time", head, time, timed=True),
        line("its extra memory", head, lambda row: size(memory(row))),
    ]
    cpu = results.select(suite="host").run.method.rpartition("CPU is ")[2]
    absent = ", ".join(re.sub(", (.*)", r" (\1)", peer) for peer in benchmarks.not_run(results, "head"))
    return (
        recipes.steps(results, *recipes.RECIPES, plain=False)
        + "\n\nWhole AdamW steps, with `pack=True, replay=True` in all rows but the last. Padding is not "
        f"counted. The lead on small steps depends on the host, whose CPU here is {text(cpu)}\n\n"
        + f"{recipes.notes(results)}\n\n"
        + _full_fine_tunes(results)
        + table(
            [f"bf16, on an {text(head.run.card)}", *(">" + look(column)[0] for column in _COLUMNS)], lines
        )
        + "\n\nA tie is within the spread of the timings. Liger's head is given at its default chunk size, "
        "then at one that takes about our memory."
        + f" Not run on this head: {absent}." * bool(absent)
        + f"\n\nThe layers run at {min(shares):.0%} to {max(shares):.0%} of the card's copy rate. "
        + shortfalls.score(results)
    )


def readme(results: Results) -> str:
    """The README, with its headline figures taken from the results."""
    page, count = _BLOCK.subn(lambda _: headlines(results), README.read_text(encoding="utf-8"))
    if count != 1:
        raise LookupError(f"README.md has {count} blocks of headlines, but must have one")
    return page


def _full_fine_tunes(results: Results) -> str:
    words = (
        '**The rows "all weights" do not train as float32 does.** Every column runs PyTorch\'s AdamW on bf16 '
        "weights, which rounds small updates away. `gb.optim.AdamW` keeps them, as float32 weights do."
    )
    parts = [words, optimizer.whole_steps(results), optimizer.quality(results)]
    return "".join(f"{part}\n\n" for part in parts if part)


def _head(results: Results) -> list[Row]:
    rows = results.select(suite="head", case="default", shape=_SHAPE).measured()
    return sorted((row for row in rows if row.candidate not in _UNLIKE), key=lambda row: row["ms"])


def _caption(results: Results) -> str:
    card = results.select(suite="head").run.card
    return f"Llama 3 8B's head and loss, forward and backward, for 8,192 tokens on an {card}"


if __name__ == "__main__":
    README.write_text(readme(recorded()), encoding="utf-8")
    PICTURE.write_text(picture(recorded()) + "\n", encoding="utf-8")
