"""The suite `memory`: a whole step's time against its peak memory, with budgets and with offloading."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from gradbook.bench import peers, train
from gradbook.bench.allocator import GIB, capped
from gradbook.bench.job import Settings
from gradbook.bench.recipes import LARGE, SMALL, Recipe
from gradbook.bench.tuning import GRAPHS, Loop, Tuning, with_their_stock
from gradbook.measure.results import Row

METHOD = (
    "Forward, backward and fused AdamW on a randomly initialised model, as in the suite `adapters`. full is "
    "Llama 3.2 1B in bf16; mixed has float32 weights under autocast, with checkpointing. full-Ngib has that "
    "activation_bytes, and `kept` is the growth of the allocated memory over the decoder's forward, less its "
    "output. full-0.N has that activation_memory_budget of torch.compile's. lora-8b has "
    'activation_bytes="auto", and its peers are in `adapters`. long-8b is LoRA with checkpointing. '
    "longest-8b is QLoRA with checkpointing and offload, and the allocator capped at 15 GiB. The first loss "
    "and gradient are checked against the stock model's, except in longest-8b, where the stock model does "
    "not fit."
)


class Case(NamedTuple):
    """`weights` is their dtype if all are trained. `stock` is the case whose `eager` checks this one."""

    recipe: Recipe
    candidates: tuple[str, ...] = ("gradbook",)
    stock: str | None = "full"
    weights: torch.dtype | None = torch.bfloat16
    activation_bytes: Any = None
    offload: bool = False
    compiler_budget: float = 1.0
    keeps_norms: bool = False
    cap: int | None = None
    steps: int = 6


_ALL = ("eager", "liger", "compile", "gradbook")
_FULL, _LONG = Recipe(SMALL, 8, rank=0), Recipe(LARGE, 1, 16384, checkpointing=True)
_CHECKPOINTED = _FULL._replace(checkpointing=True)
BUDGETS = {f"full-{gib:g}gib": Case(_FULL, activation_bytes=int(gib * GIB)) for gib in (10, 7, 4, 1.5)}
COMPILED = {
    "full": Case(_FULL, ("eager", "liger", "compile", GRAPHS, "gradbook", "gradbook_replay"), steps=10),
    **{f"full-{share}": Case(_FULL, ("compile",), compiler_budget=share) for share in (0.7, 0.3)},
    "full-checkpointed": Case(_CHECKPOINTED, ("compile", "gradbook")),
}
CASES = {
    "full": COMPILED["full"],
    "full-norms-kept": Case(_FULL, keeps_norms=True, steps=10),
    **BUDGETS,
    **COMPILED,
    "mixed": Case(_CHECKPOINTED, _ALL, "mixed", torch.float32),
    "lora-8b": Case(
        Recipe(LARGE, 2, checkpointing=True), ("eager", "gradbook"), "lora-8b", None, "auto", steps=5
    ),
    "long-8b": Case(_LONG, ("eager", "gradbook"), "long-8b", None, steps=2),
    "long-8b-offloaded": Case(_LONG, stock="long-8b", weights=None, offload=True, steps=2),
    "longest-8b": Case(
        _LONG._replace(length=65536, four_bit=True),
        stock=None,
        weights=None,
        offload=True,
        cap=15 * GIB,
        steps=1,
    ),
}
_STOCK = {name: case.stock for name, case in CASES.items()}
CHECK_ONLY = ("lora-8b", "eager")  # the suite `adapters` has this step's figures


@dataclass
class Budgeted(Tuning):
    """A `Tuning` with the settings of its case."""

    @property
    def case(self) -> Case:
        return CASES[self.name]

    @property
    def needs_own_process(self) -> bool:
        """torch.compile would reuse a graph that it built under another budget."""
        return super().needs_own_process or (self.candidate == "compile" and not self.settings.tiny)

    def _autocast(self) -> Any:
        return nullcontext() if self.case.weights == torch.bfloat16 else super()._autocast()

    def _strictly(self) -> Any:
        (stack := ExitStack()).enter_context(super()._strictly())
        if self.candidate == "compile":
            config = peers.load("torch._functorch.config")
            stack.enter_context(config.patch(activation_memory_budget=self.case.compiler_budget))
        return stack

    def patch_options(self) -> dict[str, Any]:
        budget = {"activation_bytes": self.case.activation_bytes, "offload": self.case.offload}
        return super().patch_options() | budget

    def build(self, recipe: Recipe) -> tuple[Any, Any]:
        (model, patch), case = super().build(recipe), self.case
        if case.weights is not None:
            for parameter in model.parameters():
                parameter.requires_grad_().data = parameter.data.to(case.weights)
        for name, module in model.named_modules() if case.keeps_norms else ():
            if name.endswith("layernorm"):
                module.register_forward_pre_hook(lambda *_: None)  # a hooked norm's output is not rebuilt
        return model, patch

    def run(self, row: Row) -> Row:
        loop, (batch,), device = Loop(self), self.batches(1), self.settings.device
        with capped(self.case.cap, device):
            for _ in range(self.steps_to_check):
                metrics = loop.probed_step(batch)
            loop.update()
            if self.case.steps > 2:  # beside a step of seconds, the allocator's growth takes no time
                loop.step(batch)
            row = self.timed(row, loop, [batch] * self.case.steps, metrics)
        if device != "cuda" or self.name not in BUDGETS:
            return row
        before = torch.cuda.memory_allocated()
        hidden = loop.model.get_decoder()(input_ids=batch["input_ids"]).last_hidden_state
        kept = torch.cuda.memory_allocated() - before - hidden.nbytes
        shares = {"kept_gib": kept / GIB, "share_of_budget": kept / self.case.activation_bytes}
        return replace(row, metrics=row.metrics | shares)


def memory(settings: Settings) -> list[Tuning]:
    jobs = [
        Budgeted("memory", name, case.recipe, candidate, settings)
        for name, case in CASES.items()
        for candidate in case.candidates
    ]
    return with_their_stock(jobs, _STOCK)


def checked(rows: list[Row]) -> list[Row]:
    """`train.checked`, with each row beside the stock model of its case."""
    return [row for row in train.checked_against(rows, _STOCK) if (row.case, row.candidate) != CHECK_ONLY]
