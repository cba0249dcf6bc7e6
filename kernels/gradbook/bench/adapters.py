"""The suite `adapters`: a whole AdamW step of LoRA and of QLoRA, and the accuracy of their gradients."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradbook.bench import compiler, peers, train
from gradbook.bench.job import Failures, Name, Settings, guarded, release_memory
from gradbook.bench.recipes import LARGE, SMALL, Recipe, build
from gradbook.measure import timing
from gradbook.measure.results import Row

METHOD = (
    "Forward, backward and fused AdamW on a randomly initialised bf16 model: Llama 3.2 1B, or Llama 3.1 8B "
    "with checkpointing. PEFT's LoRA of rank 16 is on all seven projections, in float32 under bf16 "
    "autocast; qlora has bitsandbytes' NF4 with double quantisation. Each candidate starts from the same "
    "weights, and times consecutive steps after two to warm up. Its first loss and gradient are checked "
    "against stock PEFT's, which is `eager`. `compile` is torch.compile on each layer and on the loss. "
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
CANDIDATES: tuple[str, ...] = ("eager", "liger", "compile", "unsloth", "gradbook")
_PACKAGES = {"liger": "liger_kernel", "unsloth": "unsloth"}  # they change transformers for the whole process


@dataclass
class Tuning:
    """A `Job` for one candidate. It builds its model when it is measured, and keeps none."""

    name: str
    recipe: Recipe
    candidate: str
    settings: Settings

    suite, turns = "adapters", 1

    @property
    def shape(self) -> str:
        return f"{self.recipe.batch}x{self.recipe.length}"

    @property
    def names(self) -> list[Name]:
        return [(self.name, self.candidate)]

    @property
    def compile_seconds(self) -> float:
        return {"eager": 2, "compile": 40}.get(self.candidate, 10)

    @property
    def needs_own_process(self) -> bool:
        return self.candidate in _PACKAGES and peers.installed(_PACKAGES[self.candidate])

    @cached_property
    def _compiled_loss(self) -> compiler.Compiled:
        return compiler.Compiled(train._final_norm_and_loss)

    @cached_property
    def _ids(self) -> Tensor:
        shape, generator = (self.recipe.batch, self.recipe.length), torch.Generator().manual_seed(0)
        return torch.randint(self.recipe.options["vocab_size"], shape, generator=generator)

    def _autocast(self) -> Any:
        return torch.autocast(self.settings.device, torch.bfloat16)

    def _strictly(self) -> Any:
        """Unsloth has settings of its own for the compiler."""
        return compiler.strictly() if self.candidate == "compile" else nullcontext()

    def _build(self, recipe: Recipe) -> tuple[Any, Any]:
        """The model, and gradbook's patch of it if there is one."""
        model = build(recipe, self.candidate, self.settings.device)
        if self.candidate == "compile":  # the final norm is compiled with the loss
            body = model.get_decoder()
            model.final_norm, body.norm = body.norm, torch.nn.Identity()
            for layer in body.layers:
                layer.compile(**compiler.OPTIONS)
        return model, peers.load("gradbook.hf").patch(
            model, strict=True
        ) if self.candidate == "gradbook" else None

    def _loss(self, model: Any, ids: Tensor) -> Tensor:
        with self._autocast():
            if self.candidate != "compile":
                return model(input_ids=ids, labels=ids).loss
            hidden = model.get_decoder()(input_ids=ids).last_hidden_state
            return self._compiled_loss(model.final_norm, hidden, model.lm_head.weight, ids)

    def prepare(self) -> None:
        """Runs one layer only: that compiles every kernel, in a fraction of the memory."""
        with guarded(self.names[0], {}, self.settings.device), self._strictly():
            (model, _), ids = self._build(self.recipe.with_one_layer()), self._ids.to(self.settings.device)
            if self.candidate != "compile":
                self._loss(model, ids[:1, :16] if self.candidate == "eager" else ids).backward()
                return
            with self._autocast(), compiler.build_only():
                model.get_decoder()(input_ids=ids)
            with self._autocast(), compiler.build_only():
                hidden = model.get_input_embeddings()(ids).detach().requires_grad_()
                self._compiled_loss(model.final_norm, hidden, model.lm_head.weight, ids)

    def measure(self, failures: Failures) -> list[Row]:
        name, row = self.names[0], Row(self.suite, self.name, self.shape, self.candidate)
        if name not in failures:
            with guarded(name, failures, self.settings.device), self._strictly():
                row = self._gradients(row) if self.name == GRADIENTS else self._steps(row)
        return [replace(row, failure=failures.get(name))]

    def _steps(self, row: Row) -> Row:
        device, (model, patch) = self.settings.device, self._build(self.recipe)
        ids, trained = self._ids.to(device), [p for p in model.parameters() if p.requires_grad]
        optimizers = [torch.optim.AdamW(trained, lr=1e-5, fused=True)] if trained else []

        def update() -> None:
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        def step() -> None:
            self._loss(model, ids).backward()
            update()

        (loss := self._loss(model, ids)).backward()
        metrics = {"loss": loss.item()}
        if self.name in COMPARED:  # the first layer's dA has come back through every layer
            metrics |= zip(
                train._PROBES, trained[0].grad.flatten()[: len(train._PROBES)].tolist(), strict=True
            )
        del loss
        if patch is not None:
            train._require_fused(patch.findings)
        update()
        release_memory(device)
        step()
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        summary = timing.summarise(
            timing.back_to_back_ms(step, device, 5 if self.recipe.checkpointing else 12)
        )
        metrics["tokens_per_s"] = ids.numel() / summary.ms * 1e3
        if device == "cuda":
            metrics["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
            metrics["gpu_ms"] = _kernels_ms(step, 1 if self.recipe.checkpointing else 3)
        return replace(row, **summary._asdict(), metrics=metrics)

    def _gradients(self, row: Row) -> Row:
        ids = self._ids.to(self.settings.device)
        (model, _), exact = (
            self._build(self.recipe),
            build(self.recipe, "eager", self.settings.device).float(),
        )
        self._loss(model, ids).backward()
        exact(input_ids=ids, labels=ids).loss.backward()
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        errors = [(p.grad - q.grad).norm() / q.grad.norm() for p, q in pairs if q.requires_grad]
        return replace(row, metrics={"error": torch.stack(errors).mean().item()})


def _kernels_ms(step: Callable[[], None], steps: int) -> float:
    """The time for which the GPU is busy in one step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in profile.key_averages()) / steps / 1e3


def adapters(settings: Settings) -> Iterator[Tuning]:
    """Stock PEFT runs whenever another candidate does, because it is what they are checked against."""
    plan = [(name, recipe, CANDIDATES) for name, recipe in COMPARED.items()]
    plan[1:1] = [
        (name, recipe, ("gradbook",)) for name, recipe in OURS_ALONE.items()
    ]  # beside `lora` in time
    for name, recipe, candidates in [*plan, (GRADIENTS, Recipe(SMALL, 1, 1024), ("eager", "gradbook"))]:
        jobs = [Tuning(name, recipe.shrunk() if settings.tiny else recipe, c, settings) for c in candidates]
        if wanted := [job for job in jobs if settings.wants(name, job.shape, job.candidate)]:
            yield from (job for job in jobs if job.candidate == "eager" or job in wanted)


def checked(rows: list[Row]) -> list[Row]:
    """`train.checked`, for the recipes that stock PEFT runs too."""
    compared = iter(train.checked([row for row in rows if row.case in COMPARED]))
    return [next(compared) if row.case in COMPARED else row for row in rows]
