"""FP8's figures, for its page."""

from book.wording import NOT_RECORDED, table, text
from gradbook.bench import fp8
from gradbook.measure.results import Results, Row

_NAMES = {
    "eager": "stock",
    "compile": "`torch.compile`",
    "compile_graphs": "`torch.compile`, with CUDA graphs",
    "gradbook": "gradbook",
    "gradbook_replay": "gradbook, replayed",
    "gradbook_fp8": "gradbook",
    "gradbook_fp8_replay": "gradbook, replayed",
    "torchao_fp8_tensorwise": "torchao, tensorwise, compiled",
    "torchao_fp8_rowwise": "torchao, rowwise, compiled",
}
_CASES = {
    "full": "all weights on 8 × 2,048, Llama 3.2 1B",
    "full-8b": "all weights on 4 × 2,048, 8 layers of Llama 3.1 8B",
    "lora-8b": "LoRA on 2 × 2,048, Llama 3.1 8B",
    "qlora-8b": "QLoRA on 2 × 2,048, Llama 3.1 8B",
}


def quality(results: Results) -> str:
    """The fall in held-out loss, in bf16 and in FP8."""
    rows = results.select(suite="fp8_quality").measured()
    lines = []
    for case, runs in rows.by("case").items():
        if len(runs.rows) == 2:
            plain, ours = runs.rows
            kind, _, seed = case.partition("-seed")
            name = f"{'LoRA' if kind == 'lora' else 'all weights'}, seed {text(seed)}"
            lines.append([name, f"{plain['gain']:.3f}", f"{ours['gain']:.3f}", f"{ours['share']:.3f}"])
    title = "SmolLM2-135M, 300 steps of real text, emulated on a CPU: the fall in held-out loss"
    return table([title, ">in bf16", ">in FP8", ">FP8 / bf16"], lines) if lines else NOT_RECORDED


def speed(results: Results) -> str:
    """A table for each whole step, and one for the sizes of a layer."""
    rows = results.select(suite="fp8")
    parts = []
    for case, title in _CASES.items():
        lines = [_line(row) for row in rows.select(case=case)]
        if lines:
            columns = [f"{title}, on an {text(rows.run.card)}", "matmuls", ">tokens/s", ">peak GiB"]
            parts.append(table(columns, lines))
    parts.append(_sizes(rows.select(case=fp8.LAYER).measured()))
    return "\n\n".join(filter(None, parts)) or NOT_RECORDED


def _line(row: Row) -> list[str]:
    name = _NAMES.get(row.candidate, text(row.candidate))
    precision = "**FP8**" if row.candidate in fp8.IN_FP8 else "bf16"
    if row.failure is not None:
        return [name, precision, "no result", ""]
    return [name, precision, f"{row['tokens_per_s']:,.0f}", f"{row['peak_gib']:.1f}"]


def _sizes(rows: Results) -> str:
    times = {(row.shape, row.candidate): row["ms"] for row in rows}

    def gain(shape: str) -> str:
        plain, ours = times.get((shape, "gradbook")), times.get((shape, "gradbook_fp8"))
        return f"{plain / ours:.2f}" if plain and ours else ""

    lines = [[f"{width:,} wide", *(gain(f"{n}x{width}") for n in fp8.TOKENS)] for width in fp8.WIDTHS]
    columns = [
        "a layer's projections on the GPU: speed in FP8 / bf16",
        *(f">{n:,} tokens" for n in fp8.TOKENS),
    ]
    return table(columns, lines) if times else ""
