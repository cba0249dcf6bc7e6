"""The suite `fp8`: whole steps in FP8 beside bf16 and torchao, and the sizes from which a layer gains."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from gradbook.bench import peers, recipes, train
from gradbook.bench.job import Failures, Job, Name, Settings, guarded
from gradbook.bench.recipes import LARGE, SMALL, Recipe
from gradbook.bench.tuning import GRAPHS, Tuning
from gradbook.measure import timing
from gradbook.measure.accuracy import relative_error
from gradbook.measure.results import Row
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Projection
from gradbook.ops.linear.format import AnyFormat
from gradbook.ops.linear.fp8 import FP8
from gradbook.ops.linear.projection import project, project_mlp
from gradbook_reference.glu import SWIGLU

METHOD = (
    "Forward, backward and fused AdamW on a randomly initialised bf16 model, as in the suites `memory` and "
    "`adapters`. full trains all of Llama 3.2 1B, and full-8b all of 8 layers of Llama 3.1 8B. lora-8b and "
    "qlora-8b have rank 16 and checkpointing. Only the candidates with fp8 in their names multiply in FP8. "
    "All make the logits in bf16; gradbook has a trained head's two gradients in FP8, and torchao has not. "
    "The peer for LoRA is the fastest in `adapters`. "
    "torchao's recipes run under torch.compile, as `compile` does. A bf16 "
    "candidate's first loss and gradient are checked against the stock model's. FP8's rounding grows with "
    "each random layer, so an FP8 candidate has its loss checked, and the gradient of a model of one layer: "
    "that is `one_layer_error`. The case `layer` is the GPU's time for a decoder layer's projections and "
    "gated unit, forward and backward, at tokens x width. Its MLP is four times as wide."
)

# Each FP8 candidate, and the bf16 one that it is otherwise like.
IN_FP8 = {
    "gradbook_fp8": "gradbook",
    "gradbook_fp8_replay": "gradbook_replay",
    "torchao_fp8_tensorwise": "compile",
    "torchao_fp8_rowwise": "compile",
}
_FOR_ALL_WEIGHTS = (
    "eager",
    "compile",
    "gradbook",
    "torchao_fp8_tensorwise",
    "torchao_fp8_rowwise",
    "gradbook_fp8",
)
_FOR_ADAPTERS = ("eager", GRAPHS, "gradbook_replay", "gradbook_fp8_replay")
CASES = {
    "full": (Recipe(SMALL, 8, rank=0, full=True), _FOR_ALL_WEIGHTS),
    "full-8b": (Recipe(LARGE, 4, rank=0, full=True).with_layers(8), _FOR_ALL_WEIGHTS),
    "lora-8b": (Recipe(LARGE, 2, checkpointing=True), _FOR_ADAPTERS),
    "qlora-8b": (Recipe(LARGE, 2, checkpointing=True, four_bit=True), _FOR_ADAPTERS),
}
LAYER = "layer"
WIDTHS = (512, 1024, 2048, 4096)
TOKENS = (512, 1024, 2048, 4096, 16384)
_ONE_LAYER_TOLERANCE = 0.3
_TIMED_STEPS = 5


class Step(Tuning):
    """A `Tuning` whose steps are long and all alike, so a few are enough, and none is profiled."""

    def run(self, row: Row) -> Row:
        (batch,) = self.batches(1)
        loop, metrics = self.start(batch)
        loop.step(batch)  # the allocator grows
        return self.timed(row, loop, [batch] * _TIMED_STEPS, metrics)


@dataclass
class Fp8Step(Step):
    """A `Step` of `candidate`, with its projections in FP8, under the name `label`."""

    label: str = ""

    @property
    def names(self) -> list[Name]:
        return [(self.name, self.label)]

    def patch_options(self) -> dict[str, Any]:
        return super().patch_options() | {"fp8": True}

    def build(self, recipe: Recipe) -> tuple[Any, Any]:
        model, patch = super().build(recipe)
        if patch is None:
            self._convert(model)
        return model, patch

    def _convert(self, model: Any) -> None:
        torchao = peers.load("torchao.float8")
        config = torchao.Float8LinearConfig.from_recipe_name(self.label.rpartition("_")[2])
        config = replace(config, emulate=self.settings.device == "cpu")
        torchao.convert_to_float8_training(
            model, config=config, module_filter_fn=lambda _, name: "_proj" in name
        )

    def measure(self, failures: Failures) -> list[Row]:
        return [replace(row, candidate=self.label) for row in super().measure(failures)]

    def run(self, row: Row) -> Row:
        error = self._one_layer_error()
        if not 0 < error <= _ONE_LAYER_TOLERANCE:
            raise RuntimeError(f"wrong result: one layer's gradient is {error:.3g} from the stock model's")
        row = super().run(row)
        return replace(row, metrics=row.metrics | {"one_layer_error": error})

    def _one_layer_error(self) -> float:
        """Over all the layer's gradients, without the compiler or graphs."""
        model = recipes.build(self.recipe.with_layers(1), "eager", self.settings.device)
        batch = {name: x[:1] for name, x in self.batches(1)[0].items()}

        def gradients() -> torch.Tensor:
            weights = [x for x in model.get_decoder().layers.parameters() if x.requires_grad]
            with self._autocast():
                loss = model(**batch).loss
            return torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights)])

        stock = gradients()
        if self.compiles:
            self._convert(model)
        else:
            peers.load("gradbook.hf").patch(model, fp8=True, strict=True)
        return relative_error(gradients(), stock)


@dataclass(frozen=True)
class LayerSize:
    """A `Job` that times one size of layer, with no rule to keep it from FP8."""

    tokens: int
    width: int
    settings: Settings

    suite = "fp8"
    compile_seconds = 2.0
    turns = 1
    needs_own_process = False

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.width}"

    @property
    def names(self) -> list[Name]:
        wanted = [
            name for name in ("gradbook", "gradbook_fp8") if self.settings.wants(LAYER, self.shape, name)
        ]
        return [(LAYER, name) for name in wanted]

    def _calls(self) -> dict[Name, Any]:
        def draw(rows: int, cols: int, scale: float) -> torch.Tensor:
            x = torch.randn(rows, cols, device=self.settings.device, dtype=torch.bfloat16)
            return x.mul_(scale).requires_grad_()

        n = self.width
        shapes = [(n, n), (n // 4, n), (n // 4, n), (n, n), (4 * n, n), (4 * n, n), (n, 4 * n)]
        weights = [draw(*shape, shape[1] ** -0.5) for shape in shapes]
        x = draw(self.tokens, n, 1.0)
        dy = torch.randn_like(x)

        def call(format: AnyFormat) -> None:
            layers = [Projection(format, weight) for weight in weights]
            q, k, v = project(layers[:3], x.dtype, x)
            (attended,) = project(layers[3:4], x.dtype, q)
            y = project_mlp(layers[4:], x.dtype, attended, SWIGLU)
            torch.autograd.grad([y, k, v], [x, *weights], [dy, k.detach(), v.detach()])

        return {name: partial(call, FP8 if name[1] in IN_FP8 else DENSE) for name in self.names}

    def prepare(self) -> None:
        with guarded(self.names[0], {}, self.settings.device):
            for call in self._calls().values():
                call()

    def measure(self, failures: Failures) -> list[Row]:
        times = {}
        with guarded(self.names[-1], failures, self.settings.device):
            times = timing.interleaved(self._calls(), self.settings.device, 5, _without_the_host)
        rows = []
        for name in self.names:
            row = Row(self.suite, LAYER, self.shape, name[1], failure=failures.get(self.names[-1]))
            rows.append(replace(row, **times[name]._asdict()) if name in times else row)
        return rows


def _without_the_host(call: Any, device: str) -> float:
    """`device_ms`, behind a sleep that outlasts a whole layer's launches."""
    if device == "cuda":
        torch.cuda._sleep(2 * 10**7)
    return timing.device_ms(call, device)


def fp8(settings: Settings) -> Iterator[Job]:
    """The stock model runs whenever another candidate of its case does, since they are checked against it."""
    for name, (recipe, candidates) in CASES.items():
        recipe = recipe.shrunk() if settings.tiny else recipe
        jobs = [
            Fp8Step("fp8", name, recipe, IN_FP8[each], settings, each)
            if each in IN_FP8
            else Step("fp8", name, recipe, each, settings)
            for each in candidates
        ]
        wanted = [job for job in jobs if settings.wants(name, job.shape, job.names[0][1])]
        yield from (job for job in jobs if wanted and (job in wanted or job.candidate == "eager"))
    for width in (64,) if settings.tiny else WIDTHS:
        for tokens in (16,) if settings.tiny else TOKENS:
            yield LayerSize(tokens, width, settings)


def checked(rows: list[Row]) -> list[Row]:
    """`train.checked` for the steps in bf16. Those in FP8 must have the stock model's loss."""
    in_fp8 = [row for row in rows if row.candidate in IN_FP8]
    others = train.checked_against([row for row in rows if row not in in_fp8], {name: name for name in CASES})
    losses = {row.case: row["loss"] for row in others if row.candidate == "eager" and row.failure is None}

    def check(row: Row) -> Row:
        if row.failure is not None or row.case == LAYER:
            return row
        drift = abs(row["loss"] / losses.get(row.case, math.nan) - 1)
        if not drift <= train._LOSS_TOLERANCE:
            reason = f"wrong result, or not checked: the loss is {drift:.3g} from stock's"
            return Row(row.suite, row.case, row.shape, row.candidate, failure=reason)
        return replace(row, metrics={key: x for key, x in row.metrics.items() if key not in train._PROBES})

    done = {(row.case, row.shape, row.candidate): row for row in [*others, *map(check, in_fp8)]}
    return [done[row.case, row.shape, row.candidate] for row in rows]
