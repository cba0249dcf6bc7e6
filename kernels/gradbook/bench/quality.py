"""The suite `quality`: how much a real model learns under each optimizer. It needs no GPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import gradbook as gb
from gradbook.bench import peers, recipes
from gradbook.bench.job import Failures, Name, Settings, untimed_rows
from gradbook.measure.results import Row
from gradbook_reference import adamw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Scoring in bf16 shifts a loss by a few 1e-4 at random. At the lower rate, that is over 1% of the gain.
SEEDS = {"1e-5": (0,), "1e-6": (0, 1)}
CASES = {f"{rate}-seed{seed}": (float(rate), seed) for rate, seeds in SEEDS.items() for seed in seeds}
STEPS, LENGTH, HELD_OUT = 300, 128, 96
METHOD = (
    f"All the weights of {MODEL} in bf16, for {STEPS} steps of one row of {LENGTH} tokens, at a constant "
    "rate and AdamW's defaults. The text is Python's language reference (pydoc_data), without repeated "
    "paragraphs, cut into rows and shuffled. Every run sees the same rows, each once, in an order that the "
    f"seed sets. `gain` is the fall in the loss on {HELD_OUT} other rows, with bf16 weights, and `share` is "
    "that over torch_float32's with the same seed. The figure for a rate is the mean of its seeds' shares. "
    "`moved` is the share of bf16 weights that changed. torch_float32 is torch.optim.AdamW on float32 master "
    "weights, which are rounded to bf16 for each forward; torch_bf16 is the same optimizer on the bf16 "
    "weights, and takes only seed 0. On a CPU, gradbook's reference runs, with its arithmetic under "
    "torch.compile."
)

Weights = list[torch.nn.Parameter]


class MasterCopy:
    """`torch.optim.AdamW` on float32 copies of the weights."""

    def __init__(self, weights: Weights, lr: float) -> None:
        self.weights, self.masters = weights, [weight.detach().float() for weight in weights]
        self.optimizers = [torch.optim.AdamW([master], lr, fused=True) for master in self.masters]

    @torch.no_grad()
    def step(self) -> None:
        for weight, master, optimizer in zip(self.weights, self.masters, self.optimizers, strict=True):
            assert weight.grad is not None
            master.grad = weight.grad.float()
            optimizer.step()
            master.grad = None
            weight.copy_(master)


OPTIMIZERS: dict[str, Callable[[Weights, float], Any]] = {
    "torch_float32": MasterCopy,
    "gradbook": gb.optim.AdamW,
    "gradbook_8bit": partial(gb.optim.AdamW, moment_bits=8),
    "torch_bf16": partial(torch.optim.AdamW, fused=True),
}


def _model(settings: Settings) -> Any:
    if settings.tiny:
        return recipes.build(recipes.Recipe(recipes.SMALL, 1, rank=0, full=True).shrunk(), "eager", "cpu")
    loader = peers.load("transformers").AutoModelForCausalLM
    return loader.from_pretrained(MODEL, dtype=torch.bfloat16).to(settings.device)


@cache
def _rows(settings: Settings) -> tuple[Tensor, Tensor]:
    """The rows to train on, and those that are held out."""
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = "\n\n".join(paragraphs)
    if settings.tiny:
        ids, steps, length, held_out = list(text.encode()), 3, 16, 2
    else:
        tokenizer = peers.load("transformers").AutoTokenizer.from_pretrained(MODEL)
        ids, steps, length, held_out = tokenizer(text, verbose=False).input_ids, STEPS, LENGTH, HELD_OUT
    rows = torch.tensor(ids).unfold(0, length, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(settings.device)
    training, rest = rows[:steps], rows[steps:]
    return training, rest[torch.arange(held_out)]


@torch.no_grad()
def _score(model: Any, settings: Settings) -> float:
    losses = [model(ids, labels=ids, use_cache=False).loss for ids in _rows(settings)[1].split(2)]
    return torch.stack(losses).mean().item()


@cache
def _first_score(settings: Settings) -> float:
    return _score(_model(settings), settings)


def _quick_reference(settings: Settings) -> AbstractContextManager[Any]:
    """Op by op, the reference would take several times as long as the model."""
    if settings.device != "cpu" or settings.tiny:
        return nullcontext()
    return mock.patch.object(adamw, "update", torch.compile(adamw.update, fullgraph=True))


@dataclass(frozen=True)
class Quality:
    """A `Job` for one run."""

    case: str
    candidate: str
    settings: Settings

    suite = "quality"
    shape = f"{STEPS}x{LENGTH}"
    compile_seconds = 0.0
    turns = 1
    needs_own_process = False

    @property
    def names(self) -> list[Name]:
        return [(self.case, self.candidate)]

    def prepare(self) -> None:
        """Nothing is timed, so nothing need be compiled beforehand."""

    def measure(self, failures: Failures) -> list[Row]:
        def figures(case: str, candidate: str) -> dict[str, float]:
            with self._quickly():
                return self._run()

        return untimed_rows(self, failures, self.settings.device, figures)

    def _quickly(self) -> AbstractContextManager[object]:
        """What makes the reference quick enough for this suite's runs on a CPU."""
        return _quick_reference(self.settings)

    def _run(self) -> dict[str, float]:
        before, model = _first_score(self.settings), _model(self.settings).train()
        weights = list(model.parameters())
        first = [weight.detach().clone() for weight in weights]
        (rate, seed), rows = CASES[self.case], _rows(self.settings)[0]
        if seed:  # they come shuffled by seed 0
            rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
        optimizer = OPTIMIZERS[self.candidate](weights, rate)
        for ids in rows.split(1):
            model(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            model.zero_grad()
        loss = _score(model.eval(), self.settings)
        moved = sum(int((weight != old).sum()) for weight, old in zip(weights, first, strict=True))
        return {"loss": loss, "gain": before - loss, "moved": moved / sum(map(torch.numel, weights))}


def quality(settings: Settings) -> Iterator[Quality]:
    """Float32 runs whenever another candidate does, since the shares are of its gain."""
    for case, (_, seed) in CASES.items():
        names = [name for name in OPTIMIZERS if seed == 0 or name != "torch_bf16"]
        if wanted := [name for name in names if settings.wants(case, Quality.shape, name)]:
            yield from (Quality(case, name, settings) for name in dict.fromkeys(["torch_float32", *wanted]))


def with_shares(rows: list[Row]) -> list[Row]:
    """Each row with its gain as a share of float32's."""
    full = {row.case: row.metrics.get("gain") for row in rows if row.candidate == "torch_float32"}

    def shared(row: Row) -> Row:
        gain = full.get(row.case)
        return (
            replace(row, metrics=row.metrics | {"share": row["gain"] / gain}) if gain and row.metrics else row
        )

    return [shared(row) for row in rows]
