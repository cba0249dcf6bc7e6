"""A job that times whole AdamW steps of one recipe, for one candidate."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradbook.bench import compiler, peers, recipes, train
from gradbook.bench.allocator import GIB, peak_bytes
from gradbook.bench.job import Failures, Name, Settings, guarded, release_memory
from gradbook.bench.recipes import Recipe
from gradbook.measure import timing
from gradbook.measure.results import Row

OURS = ("gradbook", "gradbook_replay")
GRAPHS = "compile_graphs"
Batch = dict[str, Tensor]
_STEPS = 12
_PACKAGES = {"liger": "liger_kernel", "unsloth": "unsloth"}  # they change transformers for the whole process


class Loop:
    """A model with its optimizer."""

    def __init__(self, job: "Tuning") -> None:
        self.job, (self.model, self.patch) = job, job.build(job.recipe)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizers = [torch.optim.AdamW(trained, lr=1e-5, fused=True)] if trained else []

    def step(self, batch: Batch) -> None:
        self.job.loss(self.model, batch).backward()
        self.update()

    def update(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def probed_step(self, batch: Batch) -> dict[str, float]:
        """The loss, and a slice of a gradient that has come back through every layer, with no update."""
        self.model.zero_grad()
        (loss := self.job.loss(self.model, batch)).backward()
        layer = self.model.get_decoder().layers[0]
        probed = [p.grad for p in (layer.input_layernorm.weight, *layer.parameters()) if p.requires_grad]
        values = probed[0].flatten()[: len(train._PROBES)].tolist() if probed else []
        metrics = {"loss": loss.item(), **dict(zip(train._PROBES, values, strict=False))}
        if self.patch is not None:
            metrics |= self.job.check_patch(self.patch)
        return metrics

    def is_replaying(self) -> bool:
        """Whether the latest step ran from graphs."""
        return self.patch is not None and any(f.fused for f in self.patch.step_findings if f.kind == "replay")


@dataclass
class Tuning:
    """A `Job`. It builds its model when it is measured, and keeps none."""

    suite: str
    name: str
    recipe: Recipe
    candidate: str
    settings: Settings

    turns = 1

    @property
    def shape(self) -> str:
        return f"{self.recipe.batch}x{self.recipe.length if self.recipe.lengths == 'equal' else 'any'}"

    @property
    def names(self) -> list[Name]:
        return [(self.name, self.candidate)]

    @property
    def compile_seconds(self) -> float:
        if self.compiles:
            return 40 if self.recipe.lengths == "equal" and not self.compiles_whole else 100
        return 40 if self.recipe.flex else 2 if self.candidate == "eager" else 10

    @property
    def needs_own_process(self) -> bool:
        if self.candidate == GRAPHS and self.settings.device == "cuda":
            return True  # Inductor's pool outlives the model, and would count in the next job's peak
        return self.candidate in _PACKAGES and peers.installed(_PACKAGES[self.candidate])

    @property
    def compiles(self) -> bool:
        return self.candidate in ("compile", GRAPHS)

    @property
    def compiles_whole(self) -> bool:
        """Whether the model and its loss are one graph, which takes much longer to compile than one layer.

        On a small step, even launching a CUDA graph for each layer would keep the GPU waiting.
        """
        return (
            self.candidate == GRAPHS and self.recipe.full and self.recipe.batch * self.recipe.length <= 2048
        )

    @property
    def compiles_checkpoint(self) -> bool:
        """Whether the compiler sees a layer's checkpoint, and so recomputes inside its backward graph."""
        return self.candidate == GRAPHS

    @property
    def layers_are_dynamic(self) -> bool | None:
        """None makes dynamic only the sizes that change, so flex_attention's blocks stay constants."""
        return None if self.recipe.flex else self.recipe.lengths != "equal"

    @property
    def steps_to_check(self) -> int:
        """The last of them is checked against the stock model's. With graphs, the third is a replay."""
        return 3 if self.candidate in ("gradbook_replay", GRAPHS) else 1

    @property
    def _mode(self) -> str | None:
        return "reduce-overhead" if self.candidate == GRAPHS else None

    @cached_property
    def _compiled_loss(self) -> compiler.Compiled:
        function = _model_and_loss if self.compiles_whole else train._final_norm_and_loss
        return compiler.Compiled(function, self.recipe.lengths != "equal", mode=self._mode)

    def _autocast(self) -> Any:
        return nullcontext() if self.recipe.full else torch.autocast(self.settings.device, torch.bfloat16)

    def _strictly(self) -> Any:
        """Unsloth has settings of its own for the compiler."""
        return compiler.strictly() if self.compiles else nullcontext()

    def patch_options(self) -> dict[str, Any]:
        replays = self.candidate == "gradbook_replay"
        budget = self.recipe.activation_bytes
        return {"strict": True, "pack": replays, "replay": replays, "activation_bytes": budget}

    def check_patch(self, patch: Any) -> dict[str, float]:
        """Raise unless gradbook's ops have run. Returns any figures of the patch that the row should have."""
        train.require_fused([*patch.findings, *(f for f in patch.step_findings if f.kind == "pack")])
        return {}

    def batches(self, count: int) -> list[Batch]:
        made = recipes.batches(self.recipe, count)
        if self.candidate == "unsloth" and self.recipe.lengths == "flat":  # as its own collator gives them
            for batch in made:
                batch["packed_seq_lengths"] = (batch["position_ids"][0] == 0).cumsum(0).bincount()[1:].int()
        return [{name: x.to(self.settings.device) for name, x in batch.items()} for batch in made]

    def build(self, recipe: Recipe) -> tuple[Any, Any]:
        """The model, and gradbook's patch of it if there is one."""
        model = recipes.build(recipe, self.candidate, self.settings.device)
        if self.compiles_whole:
            model.disable_input_require_grads()  # a hook, which only frozen embeddings need
        elif self.compiles:
            self._compile_layers(model)
        if self.candidate not in OURS:
            return model, None
        return model, peers.load("gradbook.hf").patch(model, **self.patch_options())

    def _compile_layers(self, model: Any) -> None:
        """The final norm is set aside, to be compiled with the loss."""
        body = model.get_decoder()
        model.final_norm, body.norm = body.norm, torch.nn.Identity()
        options: dict[str, Any] = compiler.OPTIONS | {"dynamic": self.layers_are_dynamic, "mode": self._mode}
        for index, layer in enumerate(body.layers):
            if self.compiles_checkpoint:
                body.layers[index] = torch.compile(layer, fullgraph=True, **options)
            else:
                layer.compile(**options)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        if self.candidate == GRAPHS:  # the last step's outputs, its gradients among them, may be written over
            torch.compiler.cudagraph_mark_step_begin()
        with self._autocast():
            if not self.compiles:
                return model(**batch).loss
            if self.compiles_whole:
                body, weight = model.get_decoder(), model.lm_head.weight
                return self._compiled_loss(body, weight, batch["input_ids"], batch["labels"])
            return self._compiled_loss(
                model.final_norm, _hidden(model, batch), model.lm_head.weight, batch["labels"]
            )

    def prepare(self) -> None:
        """Runs one layer of each kind, if that compiles every kernel: it takes far less memory."""
        with guarded(self.names[0], {}, self.settings.device), self._strictly():
            few_layers = self.recipe.with_layers(self.recipe.kinds)
            model, _ = self.build(self.recipe if self.compiles_whole else few_layers)
            try:
                self._compile(model)
            finally:
                if self.compiles or self.candidate == "unsloth":
                    train._free(model)  # the compiler's caches may keep it, and it would count in the peak

    def _compile(self, model: Any) -> None:
        (batch,) = self.batches(1)
        if self.compiles_whole:
            with compiler.build_only():
                self.loss(model, batch)
            return
        for other in self.batches(_STEPS) if self.recipe.flex else ():  # a new length can compile again
            with self._autocast(), compiler.build_only() if self.compiles else nullcontext():
                _hidden(model, other).sum().backward()
        if self.recipe.flex and self.candidate == "eager":
            return
        if not self.compiles:
            for each in self._batches_to_compile():
                self.loss(model, each).backward()
            return
        with self._autocast(), compiler.build_only():
            _hidden(model, batch)
        with self._autocast(), compiler.build_only():
            hidden = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
            self._compiled_loss(model.final_norm, hidden, model.lm_head.weight, batch["labels"])

    def _batches_to_compile(self) -> list[Batch]:
        """A peer may compile for each length. The stock model has only its libraries to load."""
        if self.candidate == "eager":
            return [{name: x[:1, :16] for name, x in self.batches(1)[0].items()}]
        return self.batches(1 if self.recipe.lengths == "equal" or self.candidate in OURS else _STEPS)

    def measure(self, failures: Failures) -> list[Row]:
        name, row = self.names[0], Row(self.suite, self.name, self.shape, self.candidate)
        if name not in failures:
            with guarded(name, failures, self.settings.device), self._strictly():
                row = self.run(row)
        return [replace(row, failure=failures.get(name))]

    def start(self, batch: Batch) -> tuple[Loop, dict[str, float]]:
        """A loop after its first update, and the figures that are checked against the stock model's."""
        release_memory(self.settings.device)  # or the weights would pin the blocks of an earlier model
        loop = Loop(self)
        for _ in range(self.steps_to_check):
            metrics = loop.probed_step(batch)
        loop.update()
        release_memory(self.settings.device)
        return loop, metrics

    def run(self, row: Row) -> Row:
        is_equal = self.recipe.lengths == "equal"
        batches = self.batches(5 if self.recipe.checkpointing and is_equal else _STEPS)
        loop, metrics = self.start(batches[0])
        for batch in batches[:1] if is_equal else batches * (1 + loop.is_replaying()):
            loop.step(batch)  # libraries plan each new shape, and the allocator grows
        row = self.timed(row, loop, batches, metrics)
        if self.settings.device != "cuda" or not (is_equal or self.candidate in OURS):
            return row
        profiled = batches[: 1 if self.recipe.checkpointing else 3] if is_equal else batches
        return replace(row, metrics=row.metrics | {"gpu_ms": _kernels_ms(loop, profiled)})

    def timed(self, row: Row, loop: Loop, batches: list[Batch], metrics: dict[str, float]) -> Row:
        """`row`, with a step's time on those batches and its peak memory."""
        if self.candidate != GRAPHS or self.settings.device != "cuda":
            return self._timed(row, loop, batches, metrics)
        for _ in range(5):  # Inductor captures again if other outputs are alive than at the last capture
            with compiler.counting_graphs() as calls:
                loop.step(batches[0])
            if not calls["capture_begin"]:
                break
        with compiler.counting_graphs() as calls:
            row = self._timed(row, loop, batches, metrics)
        regions = 1 if self.compiles_whole else len(loop.model.get_decoder().layers) + 1
        compiler.require_replayed(calls, 2 * regions * len(batches))  # each has a forward and a backward
        return replace(row, metrics=row.metrics | {"graphs": calls["replay"] / len(batches)})

    def _timed(self, row: Row, loop: Loop, batches: list[Batch], metrics: dict[str, float]) -> Row:
        device, each = self.settings.device, itertools.cycle(batches)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        times = timing.back_to_back_ms(lambda: loop.step(next(each)), device, len(batches))
        summary, tokens = timing.summarise(times), [real_tokens(batch) for batch in batches]
        if self.recipe.lengths != "equal":  # steps differ, so their median would stand for no batch
            summary = summary._replace(ms=sum(times) / len(times))
        metrics["tokens_per_s"] = sum(tokens) / len(tokens) / summary.ms * 1e3
        if device == "cuda":
            metrics["peak_gib"] = peak_bytes() / GIB
            metrics["reserved_gib"] = torch.cuda.max_memory_reserved() / GIB
        if self.candidate == "gradbook_replay":
            metrics["replayed"] = float(loop.is_replaying())
        return replace(row, **summary._asdict(), metrics=metrics)


def with_their_stock(jobs: Sequence[Tuning], stock: Mapping[str, str | None]) -> list[Tuning]:
    """The jobs that the settings ask for, and the `eager` of each case that `stock` checks them against."""
    jobs = [replace(job, recipe=job.recipe.shrunk()) if job.settings.tiny else job for job in jobs]
    wanted = [job for job in jobs if job.settings.wants(job.name, job.shape, job.candidate)]
    needed = {(stock.get(job.name), "eager") for job in wanted}
    return [job for job in jobs if job in wanted or job.names[0] in needed]


def real_tokens(batch: Batch) -> int:
    """Those that are not padding."""
    return batch["input_ids"].numel() if len(batch) == 2 else int(batch["input_ids"].count_nonzero())


def _hidden(model: Any, batch: Batch) -> Tensor:
    return model.get_decoder()(**{name: x for name, x in batch.items() if name != "labels"}).last_hidden_state


def _model_and_loss(body: Any, weight: Tensor, ids: Tensor, labels: Tensor) -> Tensor:
    """Traced, the model's own forward would build a mask, and so lose attention's causal kernel."""
    hidden = body.embed_tokens(ids)
    angles = body.rotary_emb(hidden, torch.arange(ids.shape[1], device=ids.device)[None])
    for layer in body.layers:
        hidden = layer(hidden, position_embeddings=angles)
    return train._final_norm_and_loss(body.norm, hidden, weight, labels)


def _kernels_ms(loop: Loop, batches: list[Batch]) -> float:
    """The time for which the GPU is busy in one step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for batch in batches:
            loop.step(batch)
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()  # building the profiler's own tree takes seconds
    on_gpu = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    return sum(event.duration_ns() for event in on_gpu) / len(batches) / 1e6
