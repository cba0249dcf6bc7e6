"""The suite `optimizer`: AdamW's step alone beside its peers, and whole steps that use it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.bench import memory, peers, train
from gradbook.bench.job import Failures, Job, Name, Settings, guarded
from gradbook.bench.memory import Budgeted, Case
from gradbook.bench.recipes import LARGE, SMALL, Recipe
from gradbook.bench.tuning import Loop, with_their_stock
from gradbook.measure import timing
from gradbook.measure.results import Row

METHOD = (
    "step is the optimizer alone, on the bf16 weights of Llama 3.2 1B with random gradients; step-lora has "
    "the float32 adapters of Llama 3.1 8B at rank 16. ms is the device time behind a queued sleep, host_ms "
    "the time until step() returns, and the floor that candidate's own bytes at the rate of a 1 GiB copy. "
    "`bytes` counts a weight, its gradient and its state. `progress` is how far the weights of one matrix "
    "come in 200 steps at a rate of 1e-5, along and as a share of float32 AdamW's way. gradbook_clipped has "
    "max_grad_norm=1; torch_clipped calls clip_grad_norm_ first. torch is its fused AdamW, and torch_float32 "
    "has float32 weights. flashoptim is FlashAdamW, bitsandbytes AdamW8bit, and torchao AdamW8bit with "
    "bf16_stochastic_round, each otherwise at its defaults. full and mixed are the whole steps of the suite "
    "`memory`: full has bf16 weights and gradbook's AdamW, and mixed float32 weights under autocast, with "
    'checkpointing and fused AdamW. fits is all of Llama 3.1 8B with activation_bytes="auto". The first loss '
    "and gradient are checked against the stock model's, except in fits, where the stock model does not fit."
)

Weights = list[nn.Parameter]
Shapes = list[tuple[int, ...]]


def _clipping_first(weights: Weights, lr: float) -> torch.optim.Optimizer:
    def clip(*_: Any) -> None:
        nn.utils.clip_grad_norm_(weights, 1.0)

    optimizer = torch.optim.AdamW(weights, lr, fused=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def _peer(module: str, name: str, **options: Any) -> Callable[[Weights, float], Any]:
    def make(weights: Weights, lr: float) -> Any:
        if not weights[0].is_cuda:
            raise peers.Unavailable("it is timed on a GPU only")
        return getattr(peers.load(module), name)(weights, lr=lr, **options)

    return make


def _flashoptim(weights: Weights, lr: float) -> Any:
    """It refuses to keep further bits of float32 weights."""
    options = {"master_weight_bits": None} if weights[0].dtype == torch.float32 else {}
    return _peer("flashoptim", "FlashAdamW", **options)(weights, lr)


OPTIMIZERS: dict[str, Callable[[Weights, float], Any]] = {
    "gradbook": gb.optim.AdamW,
    "gradbook_8bit": partial(gb.optim.AdamW, moment_bits=8),
    "gradbook_clipped": partial(gb.optim.AdamW, max_grad_norm=1.0),
    "torch": partial(torch.optim.AdamW, fused=True),
    "torch_clipped": _clipping_first,
    "torch_float32": partial(torch.optim.AdamW, fused=True),
    "flashoptim": _flashoptim,
    "bitsandbytes": _peer("bitsandbytes.optim", "AdamW8bit"),
    "torchao": _peer("torchao.optim", "AdamW8bit", bf16_stochastic_round=True),
}
_GRADIENT_PASSES = {"gradbook_clipped": 2, "torch_clipped": 4}  # others read it once
_ALONE = {
    "step": (Recipe(SMALL, 1, rank=0, full=True), tuple(OPTIMIZERS)),
    "step-lora": (Recipe(LARGE, 1), ("gradbook", "gradbook_8bit", "torch", "flashoptim", "bitsandbytes")),
}
_FULL = Case(memory.CASES["full"].recipe, stock="mixed", steps=10)
_FITS = Case(Recipe(LARGE, 1, 4096, rank=0), stock=None, activation_bytes="auto", steps=3)
_WHOLE = {"mixed": memory.CASES["mixed"]._replace(candidates=("eager", "liger", "compile"))}
_WHOLE |= {"full": _FULL, "full-8bit": _FULL, "fits-8bit": _FITS, "fits": _FITS}
_STOCK = {name: case.stock for name, case in _WHOLE.items()}


def shapes_of(recipe: Recipe) -> Shapes:
    """The shapes of the tensors that a Llama recipe trains."""
    options = recipe.options
    hidden, wide = options["hidden_size"], options["intermediate_size"]
    q, kv = (options["head_dim"] * options[f"num_{heads}_heads"] for heads in ("attention", "key_value"))
    matrices = [(q, hidden), (kv, hidden), (kv, hidden), (hidden, q), (wide, hidden), (wide, hidden)]
    matrices.append((hidden, wide))
    layers = options["num_hidden_layers"]
    if recipe.rank:
        return [x for n, k in matrices for x in ((recipe.rank, k), (n, recipe.rank))] * layers
    embeddings = [(options["vocab_size"], hidden)] * (2 - options["tie_word_embeddings"])
    return [*[*matrices, (hidden,), (hidden,)] * layers, (hidden,), *embeddings]


@dataclass(frozen=True)
class Alone:
    """A `Job` that times one optimizer, with no model."""

    case: str
    recipe: Recipe
    candidate: str
    settings: Settings

    suite = "optimizer"
    turns = 1
    needs_own_process = False

    @property
    def shape(self) -> str:
        return f"{len(shapes_of(self.recipe))}-tensors"

    @property
    def names(self) -> list[Name]:
        return [(self.case, self.candidate)]

    @property
    def compile_seconds(self) -> float:
        return 40 if self.candidate == "torchao" else 3

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.recipe.rank or self.candidate == "torch_float32" else torch.bfloat16

    def _weights(self, shapes: Shapes, dtype: torch.dtype) -> Weights:
        generator = torch.Generator(self.settings.device).manual_seed(0)

        def draw(shape: tuple[int, ...]) -> Tensor:
            values = torch.empty(shape, dtype=torch.bfloat16, device=self.settings.device)
            return values.normal_(std=0.02, generator=generator).to(dtype)

        weights = [nn.Parameter(draw(shape)) for shape in shapes]
        for weight in weights:
            weight.grad = draw(weight.shape)
        return weights

    def prepare(self) -> None:
        """One tensor of each shape compiles all that the peers need."""
        shapes = list(dict.fromkeys(shapes_of(self.recipe)))
        for shape in shapes if self.candidate == "torchao" else shapes[:1]:
            OPTIMIZERS[self.candidate](self._weights([shape], self.dtype), 1e-5).step()

    def measure(self, failures: Failures) -> list[Row]:
        name, row = self.names[0], Row(self.suite, self.case, self.shape, self.candidate)
        if name not in failures:
            with guarded(name, failures, self.settings.device):
                row = self._timed(row)
        return [replace(row, failure=failures.get(name))]

    def _progress(self, lr: float, steps: int) -> float:
        """How far the weights that the model sees have come, as a share of float32 AdamW's way."""
        ways = []
        for candidate, dtype in (self.candidate, self.dtype), ("torch", torch.float32):
            (weight,) = self._weights(shapes_of(self.recipe)[:1], dtype)
            assert weight.grad is not None
            start, grad = weight.detach().clone(), weight.grad.clone()
            optimizer = OPTIMIZERS[candidate]([weight], lr)
            for _ in range(steps):
                weight.grad.copy_(grad)
                optimizer.step()
            ways.append((weight.detach().float() - start).flatten())
        return float(ways[0] @ ways[1] / (ways[1] @ ways[1]))

    def _timed(self, row: Row) -> Row:
        device, rounds = self.settings.device, self.settings.rounds
        if not 0.95 < (progress := self._progress(1e-2, 3)) < 1.05:
            raise ArithmeticError(f"wrong result: large steps go {progress:.3g} of float32 AdamW's way")
        metrics = (
            {} if self.recipe.rank else {"progress": self._progress(1e-5, 3 if self.settings.tiny else 200)}
        )
        weights = self._weights(shapes_of(self.recipe), self.dtype)
        optimizer = OPTIMIZERS[self.candidate](weights, 1e-5)
        times, ms_a_byte = timing.beside_a_copy({"step": optimizer.step}, device, rounds)
        metrics["host_ms"] = statistics.median(_host_ms(optimizer.step, device) for _ in range(rounds))

        size = sum(weight.nbytes for weight in weights)
        state = sum(_bytes(x) for state in optimizer.state.values() for x in state.values())
        metrics["bytes"] = (2 * size + state) / sum(weight.numel() for weight in weights)
        traffic = 2 * (size + state) + _GRADIENT_PASSES.get(self.candidate, 1) * size
        return replace(row, **times["step"]._asdict(), floor_ms=traffic * ms_a_byte, metrics=metrics)


def _host_ms(call: Callable[[], Any], device: str) -> float:
    timing.synchronize(device)
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def _bytes(value: Any) -> int:
    """The size of a tensor, or of those that a peer's quantised state wraps."""
    if type(value) is Tensor:
        return value.nbytes
    return sum(map(_bytes, vars(value).values())) if hasattr(value, "__dict__") else 0


@dataclass
class Whole(Budgeted):
    """A whole step. gradbook's patch comes with gradbook's optimizer."""

    @property
    def case(self) -> Case:
        return _WHOLE[self.name]

    def run(self, row: Row) -> Row:
        loop, (batch,) = Loop(self), self.batches(1)
        if self.candidate == "gradbook":
            make = OPTIMIZERS["gradbook_8bit" if self.name.endswith("8bit") else "gradbook"]
            loop.optimizers = [make(list(loop.model.parameters()), 1e-5)]
        metrics = loop.probed_step(batch)
        loop.update()
        loop.step(batch)
        return self.timed(row, loop, [batch] * self.case.steps, metrics)


def optimizer(settings: Settings) -> list[Job]:
    """The largest model comes last, when the other processes have left the GPU."""
    alone = [
        Alone(case, recipe.shrunk() if settings.tiny else recipe, candidate, settings)
        for case, (recipe, candidates) in _ALONE.items()
        for candidate in candidates
    ]
    whole = [
        Whole("optimizer", name, case.recipe, candidate, settings)
        for name, case in _WHOLE.items()
        for candidate in case.candidates
    ]
    wanted = [job for job in alone if settings.wants(job.case, job.shape, job.candidate)]
    return [*wanted, *with_their_stock(whole, _STOCK)]


def checked(rows: list[Row]) -> list[Row]:
    """`train.checked`, for the whole steps."""
    return train.checked_against(rows, _STOCK)
