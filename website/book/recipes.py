"""Whole training steps, with a row for each recipe and a column for each candidate."""

from typing import NamedTuple

from book.shortfalls import is_tie
from book.wording import look, table, text
from gradbook.measure.results import Results, Row


class Recipe(NamedTuple):
    title: str
    suite: str
    cases: tuple[str, ...]  # each peer is given its faster one


RECIPES = {
    "chat": Recipe("LoRA on 8 padded conversations, Llama 3.2 1B", "host", ("chat", "chat-flat")),
    "sft": Recipe("the same under `SFTTrainer`, for its first 300 steps", "sft", ("chat",)),
    "lora": Recipe("LoRA on 4 × 2,048, Llama 3.2 1B", "adapters", ("lora",)),
    "lora-8b": Recipe("LoRA on 2 × 2,048, Llama 3.1 8B", "adapters", ("lora-8b",)),
    "qlora-8b": Recipe("QLoRA on 2 × 2,048, Llama 3.1 8B", "adapters", ("qlora-8b",)),
    "small": Recipe("all weights on 1 × 1,024, Qwen3 0.6B", "host", ("small",)),
    "short": Recipe("all weights on 1 × 2,048, Llama 3.2 1B", "host", ("short",)),
    "full": Recipe("all weights on 8 × 2,048, Llama 3.2 1B", "memory", ("full",)),
}
_PEERS = ("compile", "unsloth", "liger", "eager")


def steps(results: Results, *names: str, plain: bool = True) -> str:
    """Those recipes, in thousands of tokens/s and peak GiB. With `plain`, a column is without replay."""

    def line(recipe: Recipe) -> list[str]:
        rows = [
            row for case in recipe.cases for row in results.select(suite=recipe.suite, case=case).measured()
        ]
        ours = {row.candidate: row for row in rows if row.case == recipe.cases[0]}
        chosen = [ours.get("gradbook_replay") or ours.get("gradbook"), *[ours.get("gradbook")] * plain]
        for peer in _PEERS:
            chosen.append(
                min((row for row in rows if row.candidate == peer), key=lambda r: r["ms"], default=None)
            )
        ties = [False] * (1 + plain) + [
            is_tie(chosen[0], row) if chosen[0] and row else False for row in chosen[1 + plain :]
        ]
        return [recipe.title, *(_cell(row) + ", a tie" * tie for row, tie in zip(chosen, ties, strict=True))]

    titles = ["gradbook", *["without pack and replay"] * plain, *(look(peer)[0] for peer in _PEERS)]
    card = text(results.select(suite=RECIPES[names[0]].suite).run.card)
    columns = [f"thousands of tokens/s (peak GiB) on an {card}", *(f">{title}" for title in titles)]
    return table(columns, [line(RECIPES[name]) for name in names])


def _cell(row: Row | None) -> str:
    if row is None:
        return "not run"
    peak = f" ({row['peak_gib']:.1f})" if "peak_gib" in row.metrics else ""
    return f"{row['tokens_per_s'] / 1e3:.1f}{peak}"
