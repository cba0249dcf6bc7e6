"""Whole training steps, with a row for each recipe and a column for each candidate."""

from typing import NamedTuple

from book.shortfalls import is_tie
from book.wording import look, table, text
from gradbook.bench import adapters, host, memory, models
from gradbook.bench.tuning import GRAPHS
from gradbook.measure.results import Results, Row


class Recipe(NamedTuple):
    title: str
    suite: str
    cases: tuple[str, ...]  # each peer is given its fastest one
    replayed: bool = True


RECIPES = {
    "chat": Recipe(
        "LoRA on 8 padded conversations, Llama 3.2 1B", "host", ("chat", "chat-flat", "chat-flex")
    ),
    "sft": Recipe("the same for `SFTTrainer`'s first 300 steps", "sft", ("chat",)),
    "lora": Recipe("LoRA on 4 × 2,048, Llama 3.2 1B", "adapters", ("lora",)),
    "lora-8b": Recipe("LoRA on 2 × 2,048, Llama 3.1 8B", "adapters", ("lora-8b",)),
    "qlora-8b": Recipe("QLoRA on 2 × 2,048, Llama 3.1 8B", "adapters", ("qlora-8b",)),
    "moe-chat": Recipe("LoRA on 8 padded conversations, 12 layers of Qwen3-30B-A3B", "models", ("moe-chat",)),
    "moe-lora": Recipe("LoRA on 2 × 2,048, 12 layers of Qwen3-30B-A3B", "models", ("moe-lora",)),
    "moe": Recipe("all weights on 4 × 2,048, 6 layers of Qwen3-30B-A3B", "models", ("moe",)),
    "small": Recipe("all weights on 1 × 1,024, Qwen3 0.6B", "host", ("small",)),
    "short": Recipe("all weights on 1 × 2,048, Llama 3.2 1B", "host", ("short",)),
    "full": Recipe("all weights on 8 × 2,048, Llama 3.2 1B", "memory", ("full",), replayed=False),
}
_STEPS = {name: step for name, (step, _) in host.CASES.items()}
_STEPS |= {"sft": host.CHAT, **adapters.COMPARED, "full": memory.CASES["full"].recipe}
_STEPS |= {name: case.recipe for name, case in models.CASES.items()}
_TITLES = {peer: look(peer)[0] for peer in ("compile", GRAPHS, "unsloth", "liger", "eager")}
_TITLES[GRAPHS] = "with CUDA graphs"


def steps(results: Results, *names: str, plain: bool = True) -> str:
    """Those recipes, in thousands of tokens/s and peak GiB. With `plain`, a column is without replay."""

    def line(name: str) -> list[str]:
        recipe = RECIPES[name]
        rows = [row for case in recipe.cases for row in results.select(suite=recipe.suite, case=case)]
        own = {row.candidate: row for row in rows if row.case == recipe.cases[0]}
        ours = own.get("gradbook_replay" if recipe.replayed else "gradbook")
        cells = [recipe.title + ", checkpointed" * _STEPS[name].checkpointing, _cell(ours)]
        cells += [_cell(own.get("gradbook"))] * plain
        for peer in _TITLES:
            tried = [row for row in rows if row.candidate == peer]
            best = min(tried, key=lambda row: row.ms or float("inf"), default=None)
            ties = ours and best and ours.ms and best.ms and is_tie(ours, best)
            cells.append(_cell(best) + ", a tie" * bool(ties))
        return cells

    titles = ["gradbook", *["without pack and replay"] * plain, *_TITLES.values()]
    card = text(results.select(suite=RECIPES[names[0]].suite).run.card)
    columns = [f"thousands of tokens/s (peak GiB) on an {card}", *(f">{title}" for title in titles)]
    return table(columns, [line(name) for name in names])


def notes(results: Results) -> str:
    """How the peers ran, for beside a table of every recipe."""
    flexed = results.select(suite="host", case="chat-flex").measured()
    return (
        'The column "with CUDA graphs" is torch.compile with `mode="reduce-overhead"`, for fixed shapes. '
        "Compiling is not timed. On the conversations, each peer has the fastest of its runs: padded, or "
        "joined into one row"
        + (
            " under a mask or `flex_attention`. "
            if flexed
            else " under a mask (`flex_attention` was not run). "
        )
        + "Unsloth lacked its packed path: the machine had neither FlashAttention nor xformers."
    )


def _cell(row: Row | None) -> str:
    if row is None or (row.failure or "").endswith("is not installed"):
        return "not run"
    if row.failure:
        return "failed"
    peak = f" ({row['peak_gib']:.1f})" if "peak_gib" in row.metrics else ""
    return f"{row['tokens_per_s'] / 1e3:.1f}{peak}"
