"""The suite `pretrain`: a step of `examples/pretrain.py`, beside the same model in plain PyTorch."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradbook.bench import compiler, plain_model, train
from gradbook.bench.allocator import GIB
from gradbook.bench.job import Failures, Name, Settings, guarded, release_memory
from gradbook.bench.peers import Unavailable
from gradbook.bench.tuning import GRAPHS
from gradbook.measure import timing
from gradbook.measure.results import CHECKOUT, Row

METHOD = (
    "A whole step of the size `small` of examples/pretrain.py in bf16, with clipping: 8 layers of width 512, "
    "six with the delta rule and two with attention, each with 16 experts. The tokens are random bytes, in "
    "documents of 200 to 1,200. gradbook_replay is the example's own trainer, which replays one CUDA graph. "
    "eager is the same model in plain PyTorch, with a chunked delta rule, grouped_mm, and fused AdamW on the "
    'bf16 weights, with no master copy. compile_graphs is that under torch.compile(mode="reduce-overhead"), '
    "a layer at a time, with FlexAttention. Their masks are made off the clock. The third step's loss and "
    "gradient are checked against eager's. reserved_gib is the allocator's peak, with the graphs' pools."
)
CASE, SHAPE = "pretrain", "16x1024"
OURS = "gradbook_replay"
Step = Callable[[float], Tensor]  # from a learning rate to the loss


@cache
def example() -> Any:
    """The example's classes and constants."""
    if CHECKOUT is None:
        raise Unavailable("the example is only in a clone of the repository")
    return SimpleNamespace(**runpy.run_path(str(CHECKOUT / "examples/pretrain.py")))


@dataclass
class Pretraining:
    """A `Job` for one candidate."""

    candidate: str
    settings: Settings

    suite = CASE
    shape = SHAPE
    turns = 1

    @property
    def names(self) -> list[Name]:
        return [(CASE, self.candidate)]

    @property
    def compile_seconds(self) -> float:
        return {"eager": 2, OURS: 60, GRAPHS: 120}[self.candidate]

    @property
    def needs_own_process(self) -> bool:
        """Inductor keeps its graphs' pool, which would count against the next job."""
        return self.candidate == GRAPHS and not self.settings.tiny

    @cached_property
    def _compiled(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        if self.candidate != GRAPHS:
            return plain_model.block, plain_model.loss
        mode = "reduce-overhead"
        return compiler.Compiled(plain_model.block, mode=mode), compiler.Compiled(plain_model.loss, mode=mode)

    def build(self) -> tuple[Any, Any, Any]:
        """The size, the model and a batch: the same for every candidate."""
        size = example().SIZES["tiny" if self.settings.tiny else "small"]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            lengths = torch.randint(200, 1200, (256,)).tolist()
            text = b"\n\n".join(bytes(torch.randint(32, 127, (n,)).tolist()) for n in lengths)
            batch, model = example().Corpus(text).batch(size), example().Model(size)
        return size, model.to(self.settings.device, torch.bfloat16), batch

    def _ours(self, size: Any, model: Any, batch: Any) -> Step:
        trainer = example().Trainer(model, batch)

        def step(lr: float) -> Tensor:
            trainer.step(batch, lr)
            return trainer.loss

        return step

    def _plain_inputs(self, size: Any, batch: Any) -> tuple[Tensor, Tensor, plain_model.Documents]:
        ids, targets, cu_seqlens = (x.to(self.settings.device) for x in batch)
        flex = self.candidate == GRAPHS and ids.is_cuda
        docs = plain_model.documents(cu_seqlens, size.rows, size.length, flex)
        return ids.view(size.rows, -1), targets.view(size.rows, -1), docs

    def _plain(self, size: Any, model: Any, batch: Any) -> Step:
        (ids, targets, docs), (block, head) = self._plain_inputs(size, batch), self._compiled
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

        def step(lr: float) -> Tensor:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            x, imbalances = model.embedding(ids), []
            for layer in model.blocks:
                x, imbalance = block(layer, x, docs)
                imbalances.append(imbalance)
            loss = head(model, x, targets)
            (loss + example().BALANCE * torch.stack(imbalances).mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss.detach()

        return step

    def prepare(self) -> None:
        with guarded(self.names[0], {}, self.settings.device), compiler.strictly():
            size, model, batch = self.build()
            if self.candidate == OURS:
                example().Trainer(model, batch).work()
            if self.candidate == GRAPHS:
                (ids, targets, docs), (block, head) = self._plain_inputs(size, batch), self._compiled
                x = model.embedding(ids)
                for layer in model.blocks[0], model.blocks[-1]:
                    with compiler.build_only():
                        block(layer, x, docs)
                with compiler.build_only():
                    head(model, x, targets)

    def measure(self, failures: Failures) -> list[Row]:
        name, row = self.names[0], Row(self.suite, CASE, SHAPE, self.candidate)
        if name not in failures:
            with guarded(name, failures, self.settings.device), compiler.strictly():
                row = self._run(row)
        return [replace(row, failure=failures.get(name))]

    def _run(self, row: Row) -> Row:
        device, count = self.settings.device, 2 if self.settings.tiny else 20
        size, model, batch = self.build()
        step = (self._ours if self.candidate == OURS else self._plain)(size, model, batch)
        for _ in range(3):  # the third is a replay, and the weights are still the first ones
            loss = step(0.0).item()
        gradient = model.blocks[0].mixer_norm.weight.grad.float()
        probe = (gradient / gradient.norm())[: len(train._PROBES)].tolist()  # PyTorch's has been clipped
        metrics = {"loss": loss, **dict(zip(train._PROBES, probe, strict=True))}
        release_memory(device)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        step(1e-5)
        with compiler.counting_graphs() as calls:
            summary = timing.summarise(timing.back_to_back_ms(lambda: step(1e-5), device, count))
        if device == "cuda":
            metrics["reserved_gib"] = torch.cuda.max_memory_reserved() / GIB
        if device == "cuda" and self.candidate == GRAPHS:
            compiler.require_replayed(calls, 2 * size.layers * count)
        metrics |= {"tokens_per_s": batch.ids.numel() / summary.ms * 1e3, "graphs": calls["replay"] / count}
        return replace(row, **summary._asdict(), metrics=metrics)


def pretrain(settings: Settings) -> list[Pretraining]:
    """The plain model runs whenever another candidate does, because it is what they are checked against."""
    wanted = [name for name in (GRAPHS, OURS) if settings.wants(CASE, SHAPE, name)]
    if wanted or settings.wants(CASE, SHAPE, "eager"):
        wanted.insert(0, "eager")
    return [Pretraining(name, settings) for name in wanted]
