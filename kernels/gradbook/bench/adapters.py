"""The suite `adapters`: a whole AdamW step of LoRA and of QLoRA, and the accuracy of their gradients."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from gradbook.bench import train
from gradbook.bench.job import Settings
from gradbook.bench.recipes import LARGE, SMALL, Recipe, build
from gradbook.bench.tuning import OURS, Tuning
from gradbook.measure.results import Row

METHOD = (
    "Forward, backward and fused AdamW on a randomly initialised bf16 model: Llama 3.2 1B, or Llama 3.1 8B "
    "with checkpointing. PEFT's LoRA of rank 16 is on all seven projections, in float32 under bf16 "
    "autocast; qlora has bitsandbytes' NF4 with double quantisation. Each candidate starts from the same "
    "weights, and times consecutive steps after two to warm up. Its first loss and gradient are checked "
    "against stock PEFT's, which is `eager`. `compile` is torch.compile on each layer and on the loss. "
    "gradbook_replay has pack and replay, and its peak includes its graphs' pool. "
    "gpu_ms is the sum of a step's kernels. lora-frozen has no adapters, lora-dropout has dropout 0.05, and "
    "lora-gradients is the mean relative error of the adapters' gradients against a float32 model's."
)
COMPARED = {
    "lora": Recipe(SMALL, 4),
    "lora-8b": Recipe(LARGE, 2, checkpointing=True),
    "qlora-8b": Recipe(LARGE, 2, checkpointing=True, four_bit=True),
}
OURS_ALONE = {"lora-frozen": Recipe(SMALL, 4, rank=0), "lora-dropout": Recipe(SMALL, 4, dropout=0.05)}
GRADIENTS = "lora-gradients"
CANDIDATES: tuple[str, ...] = ("eager", "liger", "compile", "unsloth", "gradbook", "gradbook_replay")


@dataclass
class Gradients(Tuning):
    """The adapters' gradients, against a float32 model's."""

    def run(self, row: Row) -> Row:
        (model, _), (batch,) = self.build(self.recipe), self.batches(1)
        exact = build(self.recipe, "eager", self.settings.device).float()
        self.loss(model, batch).backward()
        exact(**batch).loss.backward()
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        errors = [(p.grad - q.grad).norm() / q.grad.norm() for p, q in pairs if q.requires_grad]
        return replace(row, metrics={"error": torch.stack(errors).mean().item()})


def adapters(settings: Settings) -> Iterator[Tuning]:
    """Stock PEFT runs whenever another candidate does, because it is what they are checked against."""
    plan = [(name, recipe, CANDIDATES) for name, recipe in COMPARED.items()]
    plan[1:1] = [(name, recipe, OURS) for name, recipe in OURS_ALONE.items()]  # beside `lora` in time
    for name, recipe, candidates in [*plan, (GRADIENTS, Recipe(SMALL, 1, 1024), ("eager", "gradbook"))]:
        kind, recipe = (
            Gradients if name == GRADIENTS else Tuning,
            recipe.shrunk() if settings.tiny else recipe,
        )
        jobs = [kind("adapters", name, recipe, candidate, settings) for candidate in candidates]
        if wanted := [job for job in jobs if settings.wants(name, job.shape, job.candidate)]:
            yield from (job for job in jobs if job.candidate == "eager" or job in wanted)


def checked(rows: list[Row]) -> list[Row]:
    """`train.checked`, for the recipes that stock PEFT runs too."""
    return train.checked_against(rows, {name: name for name in COMPARED})
