"""The suite `fp8_quality`: how much a real model learns in FP8, beside bf16. It needs no GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any
from unittest import mock

import torch

import gradbook as gb
from gradbook.bench import peers, quality, recipes
from gradbook.bench.job import Settings
from gradbook.measure.results import Row
from gradbook_reference import fp8
from gradbook_reference.fp8 import Scaled

MODEL = "HuggingFaceTB/SmolLM2-135M"
RATES = {"lora": 2e-4, "full": 2e-5}
SEEDS = (0, 1, 2)
CASES = {f"{kind}-seed{seed}": (kind, seed) for seed in SEEDS for kind in RATES}
CANDIDATES = ("gradbook", "gradbook_fp8")
METHOD = (
    f"{MODEL} in bf16, on the text and the {quality.STEPS} steps of the suite `quality`, at a constant rate. "
    f"full trains every weight with gradbook's AdamW at {RATES['full']:g}. lora trains float32 adapters of "
    f"rank 16 on all seven projections with torch's at {RATES['lora']:g}. The seed sets the order of the "
    "rows, and the adapters' first values. `gain` is the fall in the held-out loss, which is always scored "
    "in bf16, and `share` is gradbook_fp8's gain over gradbook's. On a CPU, FP8 is emulated in all seven "
    "projections, and for full in the head's gradients too: the casts have the kernels' bits, and each sum "
    "is rounded to bf16 before it is scaled."
)


def _model(settings: Settings) -> Any:
    if settings.tiny:
        return quality._model(settings)
    loader = peers.load("transformers").AutoModelForCausalLM
    return loader.from_pretrained(MODEL, dtype=torch.bfloat16).to(settings.device)


@cache
def _first_score(settings: Settings) -> float:
    return quality._score(_model(settings), settings)


def _quick_reference(settings: Settings) -> ExitStack:
    """Op by op and in float32, the reference would take several times as long as the model."""
    stack = ExitStack()
    stack.enter_context(quality._quick_reference(settings))
    if settings.device != "cpu" or settings.tiny:
        return stack
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    # bfloat16 rounds the factor away again. Without it, Inductor converts one value at a time.
    widen = compiled(lambda values: (values.float() * (1 + 2**-23)).bfloat16())
    finish = compiled(fp8.finish)

    def product(
        a: Scaled, b: Scaled, out: Any, bias: Any = None, thin: Any = None, add: bool = False,
        may_be_fast: bool = False,
    ) -> None:  # fmt: skip
        finish(widen(a.values) @ widen(b.values).T, a, b, out, bias, thin, add)

    stack.enter_context(torch._dynamo.config.patch(recompile_limit=64))
    stack.enter_context(mock.patch.object(fp8, "product", product))
    for name in "cast", "transpose", "cast_both_ways":
        stack.enter_context(mock.patch.object(fp8, name, compiled(getattr(fp8, name))))
    return stack


@dataclass(frozen=True)
class Fp8Quality(quality.Quality):
    """A `Job` for one run."""

    suite = "fp8_quality"

    def _quickly(self) -> AbstractContextManager[object]:
        return _quick_reference(self.settings)

    def _run(self) -> dict[str, float]:
        kind, seed = CASES[self.case]
        before = _first_score(self.settings)
        model = _model(self.settings)
        torch.manual_seed(seed)
        if kind == "lora":
            peft = peers.load("peft")
            options = recipes.Recipe(recipes.SMALL, 1).lora()
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
        weights = [weight for weight in model.train().parameters() if weight.requires_grad]
        optimizer = (torch.optim.AdamW if kind == "lora" else gb.optim.AdamW)(weights, RATES[kind])
        in_fp8 = self.candidate == "gradbook_fp8"
        has_fp8_head = in_fp8 and kind == "full"  # on a CPU, the fused head is the slower
        patch = peers.load("gradbook.hf").patch(model, head=has_fp8_head, fp8=in_fp8, strict=True)
        rows = quality._rows(self.settings)[0]
        for ids in rows[torch.randperm(len(rows))].split(1):
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            model.zero_grad()
        if in_fp8 and patch.calls["fp8"] != len(rows) * 7 * model.config.num_hidden_layers:
            raise RuntimeError("some layers stayed in 16 bits, as small ones do on a GPU; run it on a CPU")
        patch.undo()
        del optimizer  # scoring needs the memory
        loss = quality._score(model.eval(), self.settings)
        return {"loss": loss, "gain": before - loss}


def fp8_quality(settings: Settings) -> Iterator[Fp8Quality]:
    """bf16 runs whenever FP8 does, since the share is of its gain."""
    for case in CASES:
        wanted = [name for name in CANDIDATES if settings.wants(case, Fp8Quality.shape, name)]
        if wanted:
            yield from (Fp8Quality(case, name, settings) for name in dict.fromkeys([CANDIDATES[0], *wanted]))


def with_shares(rows: list[Row]) -> list[Row]:
    """Each row with its gain as a share of bf16's."""
    gains = {row.case: row.metrics.get("gain") for row in rows if row.candidate == CANDIDATES[0]}
    shared = []
    for row in rows:
        gain = gains.get(row.case)
        share = {"share": row["gain"] / gain} if gain and row.metrics else {}
        shared.append(replace(row, metrics=row.metrics | share))
    return shared
