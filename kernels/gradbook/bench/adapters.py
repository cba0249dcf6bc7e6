"""The suite `adapters`: a whole AdamW step of LoRA and of QLoRA, and the accuracy of their gradients."""

from dataclasses import dataclass, replace

import torch

from gradbook.bench import train
from gradbook.bench.job import Settings
from gradbook.bench.recipes import LARGE, SMALL, Recipe, build
from gradbook.bench.tuning import GRAPHS, OURS, Tuning, with_their_stock
from gradbook.measure.results import Row

METHOD = (
    "Forward, backward and fused AdamW on a randomly initialised bf16 model: Llama 3.2 1B, or Llama 3.1 8B "
    "with checkpointing. PEFT's LoRA of rank 16 is on all seven projections, in float32 under bf16 "
    "autocast; qlora has bitsandbytes' NF4 with double quantisation. Each candidate starts from the same "
    "weights, and times consecutive steps after two to warm up. Its first loss and gradient are checked "
    "against stock PEFT's, which is `eager`. `compile` is torch.compile on each layer and on the loss. "
    'compile_graphs has mode="reduce-overhead", and compiles the checkpoint with its layer; `graphs` counts '
    'the CUDA graphs that a step replays. lora-8b-auto has activation_bytes="auto" in place of '
    "checkpointing. gradbook_replay has pack and replay. A peak includes the graphs' pool. "
    "gpu_ms is the sum of a step's kernels. lora-frozen has no adapters, lora-dropout has dropout 0.05, and "
    "lora-gradients is the mean relative error of the adapters' gradients against a float32 model's."
)
COMPARED = {
    "lora": Recipe(SMALL, 4),
    "lora-8b": Recipe(LARGE, 2, checkpointing=True),
    "qlora-8b": Recipe(LARGE, 2, checkpointing=True, four_bit=True),
}
OURS_ALONE = {"lora-frozen": Recipe(SMALL, 4, rank=0), "lora-dropout": Recipe(SMALL, 4, dropout=0.05)}
BUDGETED = "lora-8b-auto"
GRADIENTS = "lora-gradients"
_STOCK = {name: name for name in COMPARED} | {BUDGETED: "lora-8b"}
CANDIDATES: tuple[str, ...] = ("eager", "liger", "compile", GRAPHS, "unsloth", *OURS)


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


def adapters(settings: Settings) -> list[Tuning]:
    """Stock PEFT runs whenever another candidate does, because it is what they are checked against."""
    plan = [
        ("lora", COMPARED["lora"], CANDIDATES),
        *((name, recipe, OURS) for name, recipe in OURS_ALONE.items()),  # beside `lora` in time
        ("lora-8b", COMPARED["lora-8b"], CANDIDATES),
        (BUDGETED, COMPARED["lora-8b"]._replace(activation_bytes="auto"), OURS[1:]),
        ("qlora-8b", COMPARED["qlora-8b"], CANDIDATES),
        (GRADIENTS, Recipe(SMALL, 1, 1024), ("eager", "gradbook")),
    ]
    jobs = [
        (Gradients if name == GRADIENTS else Tuning)("adapters", name, recipe, candidate, settings)
        for name, recipe, candidates in plan
        for candidate in candidates
    ]
    return with_their_stock(jobs, _STOCK | {GRADIENTS: GRADIENTS})


def checked(rows: list[Row]) -> list[Row]:
    """`train.checked`, for the recipes that stock PEFT runs too."""
    return train.checked_against(rows, _STOCK)
