"""The optimizer's figures, for its page."""

import statistics

from book.wording import look, table, text, time
from gradbook.measure.results import Results, Row

_NAMES = {
    "gradbook": "gradbook",
    "gradbook_8bit": "gradbook, `moment_bits=8`",
    "gradbook_clipped": "gradbook, clipping",
    "torch": "PyTorch",
    "torch_bf16": "PyTorch, bf16 weights",
    "torch_clipped": "PyTorch, clipping",
    "torch_float32": "PyTorch, float32 weights",
    "flashoptim": "FlashOptim",
    "bitsandbytes": "bitsandbytes, 8 bits",
    "torchao": "torchao, 8 bits",
}
_STEPS = {
    "full": "gradbook, with its AdamW",
    "full-8bit": "the same, `moment_bits=8`",
    "mixed": "{}, float32 weights, checkpointed",
}
_FITS = {"fits": _STEPS["full"], "fits-8bit": _STEPS["full-8bit"]}


def page(results: Results) -> str:
    """Every table that the results have rows for."""
    parts = [
        _alone(results, "step", "one step on Llama 3.2 1B's bf16 weights"),
        _alone(results, "step-lora", "one step on LoRA's 448 float32 tensors"),
        _whole(results, _STEPS, "all weights on 8 × 2,048, Llama 3.2 1B"),
        _whole(results, _FITS, "all weights on 1 × 4,096, Llama 3.1 8B"),
        _quality(results),
    ]
    return "\n\n".join(filter(None, parts))


def _quality(results: Results) -> str:
    """What each optimizer gains on held-out text, as a share of float32's gain: the mean over the seeds."""
    if not (rows := results.select(suite="quality")):
        return ""
    rates = list(dict.fromkeys(map(_rate, rows)))
    lines = [
        [_name(runs.rows[0]), *(_mean_share([row for row in runs if _rate(row) == rate]) for rate in rates)]
        for runs in rows.by("candidate").values()
    ]
    title = f"SmolLM2-135M, 300 steps of real text ({text(rows.run.card)}): held-out gain / float32's"
    return table([title, *(f">at a rate of {text(rate)}" for rate in rates)], lines)


def _rate(row: Row) -> str:
    return row.case.partition("-seed")[0]


def _mean_share(rows: list[Row]) -> str:
    if not rows:
        return "not run"
    if not all("share" in row.metrics for row in rows):
        return "no result"
    shares = [row["share"] for row in rows]
    spread = f" ({len(shares)} seeds, {min(shares):.3f} to {max(shares):.3f})" if len(set(shares)) > 1 else ""
    return f"{statistics.mean(shares):.3f}{spread}"


def _alone(results: Results, case: str, title: str) -> str:
    if not (rows := results.select(suite="optimizer", case=case)):
        return ""
    figures = {
        "share_of_floor": ("of the copy rate", "{:.0%}"),
        "host_ms": ("host's time", "{:.2f} ms"),
        "bytes": ("bytes a parameter", "{:.1f}"),
    }
    if any("progress" in row.metrics for row in rows):
        figures["progress"] = ("of float32's way at 1e-5", "{:.0%}")
    lines = [
        [
            _name(row),
            "no result" if row.failure else time(row),
            *(_figure(row, name, form) for name, (_, form) in figures.items()),
        ]
        for row in rows
    ]
    titles = [f">{heading}" for heading, _ in figures.values()]
    return table([f"{title}, on an {text(rows.run.card)}", ">time", *titles], lines)


def _whole(results: Results, cases: dict[str, str], title: str) -> str:
    rows = results.select(suite="optimizer")
    lines = [
        [
            label.format(text(look(row.candidate)[0])),
            _figure(row, "tokens_per_s", "{:,.0f}"),
            _figure(row, "peak_gib", "{:.1f}"),
        ]
        for case, label in cases.items()
        for row in rows.select(case=case)
    ]
    return table([f"{title}, on an {text(rows.run.card)}", ">tokens/s", ">peak GiB"], lines) if lines else ""


def _name(row: Row) -> str:
    return _NAMES.get(row.candidate, text(row.candidate))


def _figure(row: Row, name: str, form: str) -> str:
    try:
        return form.format(row[name])
    except LookupError:
        return "no result"
