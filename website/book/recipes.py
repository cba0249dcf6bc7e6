"""Whole training steps: each recipe beside every peer, or beside the fastest."""

from collections.abc import Iterable
from typing import NamedTuple

from book.shortfalls import is_tie
from book.wording import NOT_RECORDED, is_timing_only, look, memory, name, table, text
from gradbook.bench import adapters, fp8, host, models
from gradbook.bench import memory as budgets
from gradbook.bench.recipes import Recipe as Step
from gradbook.bench.tuning import GRAPHS
from gradbook.measure.results import Results, Row

_REPLAY = "gradbook_replay"


class Recipe(NamedTuple):
    """A row of a table.

    Attributes:
        cases: Ours is the first. Each peer is given its fastest one.
        rounds_updates: Whether PyTorch's AdamW steps bf16 weights.
        peers_have: What sets the peers' runs apart from ours.
    """

    title: str
    suite: str
    cases: tuple[str, ...]
    ours: str = _REPLAY
    rounds_updates: bool = False
    peers_have: str = ""


def _recipe(model: str, step: Step, suite: str, *cases: str, ours: str = _REPLAY) -> Recipe:
    """With the title read from the step that the suite times."""
    trains_all = step.rank == 0
    method = "all weights" if trains_all else "QLoRA" if step.four_bit else "LoRA"
    batch = f"{step.batch} × {step.length:,}" if step.lengths == "equal" else f"{step.batch} padded chats"
    words = [model, f"{method} on {batch}"]
    if step.checkpointing:
        words.append("checkpointed")
    return Recipe(", ".join(words), suite, cases, ours, rounds_updates=trains_all)


def _of_models(case: str, model: str) -> Recipe:
    step = models.CASES[case].recipe
    return _recipe(model.format(step.options.get("num_hidden_layers")), step, "models", case)


_MODELS = {
    "moe-chat": "Qwen3-30B-A3B ({} layers)",
    "moe-lora": "Qwen3-30B-A3B ({} layers)",
    "moe-lora-4bit": "Qwen3-30B-A3B ({} layers)",
    "moe": "Qwen3-30B-A3B ({} layers)",
    "oss": "gpt-oss-20b ({} layers)",
    "gemma-chat": "Gemma 4 (default config)",
    "hybrid": "Qwen3.5-4B",
    "hybrid-chat": "Qwen3.5-4B",
    "hybrid-moe-chat": "Qwen3.5-35B-A3B ({} layers)",
}
_1B, _8B = "Llama 3.2 1B", "Llama 3.1 8B"
RECIPES = {
    **{case: _of_models(case, model) for case, model in _MODELS.items()},
    "chat": _recipe(_1B, host.CHAT, "host", "chat", "chat-flat", "chat-flex"),
    "sft": _recipe(f"`SFTTrainer`'s first 300 steps: {_1B}", host.CHAT, "sft", "chat"),
    "small": _recipe("Qwen3 0.6B", host.CASES["small"][0], "host", "small"),
    "short": _recipe(_1B, host.CASES["short"][0], "host", "short"),
    "lora": _recipe(_1B, adapters.COMPARED["lora"], "adapters", "lora"),
    "lora-8b": _recipe(_8B, adapters.COMPARED["lora-8b"], "adapters", "lora-8b"),
    "qlora-8b": _recipe(_8B, adapters.COMPARED["qlora-8b"], "adapters", "qlora-8b"),
    "full": _recipe(_1B, budgets.CASES["full"].recipe, "memory", "full"),
    "full-adamw": Recipe(
        f"{_1B}, all weights on 8 × 2,048, with `gb.optim.AdamW`",
        "optimizer",
        ("full", "mixed"),
        "gradbook",
        peers_have="float32 weights, checkpointed",
    ),
    "full-fp8": _recipe(
        f"{_8B} (8 layers) with `fp8=True`", fp8.CASES["full-8b"][0], "fp8", "full-8b", ours="gradbook_fp8"
    ),
    "pretrain": Recipe("`examples/pretrain.py`, `small`, on 16 × 1,024", "pretrain", ("pretrain",)),
}
_PEERS = ("compile", GRAPHS, "unsloth", "liger", "fla", "eager")
_ROUNDED = (
    "¹ Does not train as float32 does: every candidate runs PyTorch's AdamW on bf16 weights, which rounds "
    "small updates away."
)
_TIMING_ONLY = (
    "² A timing only. It runs fla's kernels, whose backward fla says is wrong on this card with this Triton, "
    "so its gradient is not checked."
)


class _Contest(NamedTuple):
    recipe: Recipe
    ours: Row
    peer: Row  # the fastest

    @property
    def lead(self) -> float:
        return self.ours["tokens_per_s"] / self.peer["tokens_per_s"]


def steps(results: Results, *names: str) -> str:
    """Those recipes, with a column for each candidate that has a row in any of them."""
    found = {RECIPES[each]: _candidates(results, RECIPES[each]) for each in names}
    rows = [row for candidates in found.values() for row in candidates.values()]
    if not rows:
        return NOT_RECORDED
    titles = {_REPLAY: "gradbook", "gradbook": "without pack and replay"}
    titles |= {peer: look(peer)[0] for peer in _PEERS}
    columns = [who for who in titles if any(row.candidate == who for row in rows)]

    def cell(row: Row | None, ours: Row | None) -> str:
        if row is None or (row.failure or "").endswith("is not installed"):
            return "not run"
        if row.failure:
            return "failed"
        is_tied = row.candidate in _PEERS and ours is not None and not ours.failure and is_tie(ours, row)
        return f"{_figures(row)}, a tie" if is_tied else _figures(row)

    lines = [
        [_title(recipe), *(cell(candidates.get(who), candidates.get(recipe.ours)) for who in columns)]
        for recipe, candidates in found.items()
    ]
    drawn = table([_heading(results, rows[0]), *(f">{titles[who]}" for who in columns)], lines)
    return "\n\n".join([drawn, *_footnotes(found, rows)])


def against_the_best(results: Results, names: Iterable[str]) -> str:
    """Those of the recipes that are recorded, each beside its fastest peer; and the worst of all recipes."""
    contests = {each: found for each, recipe in RECIPES.items() if (found := _contest(results, recipe))}
    worst = min(contests, key=lambda each: contests[each].lead)
    shown = [contests[each] for each in names if each in contests and each != worst]
    shown.append(contests[worst])

    def line(contest: _Contest) -> list[str]:
        recipe, ours, peer = contest
        who = f"{name(peer)}: {recipe.peers_have}" if recipe.peers_have else name(peer)
        lead = "a tie" if is_tie(ours, peer) else f"{contest.lead:.2f} ×"
        return [_title(recipe), _figures(ours), _figures(peer), who, lead]

    columns = [_heading(results, shown[0].ours), ">gradbook", ">fastest peer", "which is", ">our speed"]
    notes = _footnotes([contest.recipe for contest in shown], [contest.peer for contest in shown])
    return "\n\n".join([table(columns, map(line, shown)), *notes])


def _candidates(results: Results, recipe: Recipe) -> dict[str, Row]:
    """Our rows of the first case, and each peer's fastest row."""
    rows = [row for case in recipe.cases for row in results.select(suite=recipe.suite, case=case)]
    rows = [row for row in rows if row.case == recipe.cases[0] or not row.candidate.startswith("gradbook")]
    slowest_first = sorted(rows, key=lambda row: row.metrics.get("tokens_per_s", 0))
    return {row.candidate: row for row in slowest_first}


def _contest(results: Results, recipe: Recipe) -> _Contest | None:
    rows = _candidates(results.measured(), recipe)
    peers = [row for who, row in rows.items() if not who.startswith("gradbook")]
    if recipe.ours not in rows or not peers:
        return None
    return _Contest(recipe, rows[recipe.ours], max(peers, key=lambda row: row["tokens_per_s"]))


def _heading(results: Results, row: Row) -> str:
    gib = "reserved" if row.suite == "pretrain" else "peak"
    return f"thousands of tokens/s ({gib} GiB) on an {text(results.select(suite=row.suite).run.card)}"


def _title(recipe: Recipe) -> str:
    return f"{recipe.title} ¹" if recipe.rounds_updates else recipe.title


def _figures(row: Row) -> str:
    words = [f"{row['tokens_per_s'] / 1e3:.1f}"]
    if mib := memory(row):
        words.append(f"({mib / 1024:.1f})")
    if is_timing_only(row):
        words.append("²")
    return " ".join(words)


def _footnotes(recipes: Iterable[Recipe], rows: Iterable[Row]) -> list[str]:
    applies = {
        _ROUNDED: any(recipe.rounds_updates for recipe in recipes),
        _TIMING_ONLY: any(map(is_timing_only, rows)),
    }
    return [note for note, is_needed in applies.items() if is_needed]
