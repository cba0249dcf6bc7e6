"""The suite `train`: a whole AdamW step of Qwen3 0.6B. Llama's steps are in `host` and `memory`."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.bench import compiler, peers
from gradbook.bench.job import Failures, Name, Settings, guarded
from gradbook.measure import eager, timing
from gradbook.measure.results import Row

MODELS: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
    },
}
_TINY_MODEL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
CANDIDATES = ("eager", "liger", "compile", "gradbook", "gradbook_compile")

# The first step's loss, and a slice of the gradient that has come back through every layer, must agree with
# the stock model's. Rounding to bf16 in each of those layers moves the gradient by some percent.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 5e-3, 0.2
_PROBES = [f"probe.{i}" for i in range(64)]


def _final_norm_and_loss(norm: torch.nn.Module, hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    target = F.pad(ids[:, 1:], (0, 1), value=-100)
    return eager.linear_cross_entropy(norm(hidden).flatten(0, 1), weight, target.flatten())


@dataclass
class Training:
    """A `Job` for one candidate. Only one model fits the GPU, so it frees its weights between turns."""

    name: str
    batch: int
    length: int
    candidate: str
    settings: Settings
    _patch: Any = None
    _times: list[float] = field(default_factory=list)
    _metrics: dict[str, float] = field(default_factory=dict)

    suite = "train"

    @property
    def shape(self) -> str:
        return f"{self.batch}x{self.length}"

    @property
    def names(self) -> list[Name]:
        return [(self.name, self.candidate)]

    @property
    def compile_seconds(self) -> float:
        return {"eager": 2, "gradbook": 10, "liger": 10}.get(self.candidate, 30)

    @property
    def turns(self) -> int:
        return math.ceil(self.settings.rounds / 12)

    @property
    def needs_own_process(self) -> bool:
        return self.candidate == "liger" and peers.installed("liger_kernel")

    @cached_property
    def model(self) -> Any:
        transformers = peers.load("transformers")
        options = MODELS[self.name] | (_TINY_MODEL if self.settings.tiny else {})
        config = transformers.AutoConfig.for_model(**options, tie_word_embeddings=True, use_cache=False)
        if self.candidate == "liger":
            getattr(peers.load("liger_kernel.transformers"), f"apply_liger_kernel_to_{config.model_type}")()
        with torch.device(self.settings.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        if self.candidate.startswith("gradbook"):
            self._patch = peers.load("gradbook.hf").patch(model)
        if self.candidate == "compile":  # the final norm is compiled with the loss
            model.final_norm, model.model.norm = model.model.norm, torch.nn.Identity()
        return model

    @cached_property
    def _compiled_loss(self) -> compiler.Compiled:
        return compiler.Compiled(_final_norm_and_loss)

    def _compile_layers(self) -> None:
        for layer in self.model.model.layers if self.candidate.endswith("compile") else ():
            if layer._compiled_call_impl is None:
                layer.compile(**compiler.OPTIONS)

    def _ids(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(self.model.config.vocab_size, (self.batch, self.length), generator=generator)
        return ids.to(self.settings.device)

    def _loss(self, ids: Tensor) -> Tensor:
        model = self.model
        if self.candidate != "compile":
            return model(input_ids=ids, labels=ids).loss
        hidden = model.model(input_ids=ids).last_hidden_state
        return self._compiled_loss(model.final_norm, hidden, model.lm_head.weight, ids)

    def prepare(self) -> None:
        """Runs one layer only: that compiles every kernel, in a fraction of the memory."""
        with guarded(self.names[0], {}, self.settings.device), compiler.strictly():
            model, ids = self.model, self._ids()
            layers = model.model.layers
            _free(layers[1:])
            torch.cuda.empty_cache()
            model.model.layers = layers[:1]
            try:
                if self.candidate in ("eager", "compile"):  # loads the libraries; the logits would be too big
                    model.model(input_ids=ids).last_hidden_state.sum().backward()
                else:
                    self._loss(ids).backward()
                model.zero_grad()
                torch.cuda.empty_cache()
                self._compile_layers()
                with compiler.build_only():
                    model.model(input_ids=ids)
                if self.candidate == "compile":
                    hidden = model.model.embed_tokens(ids)
                    with compiler.build_only():
                        self._compiled_loss(model.final_norm, hidden, model.lm_head.weight, ids)
            finally:
                model.model.layers = layers
                _free(model)

    def measure(self, failures: Failures) -> list[Row]:
        name = self.names[0]
        if name not in failures:
            with guarded(name, failures, self.settings.device), compiler.strictly():
                model = self.model
                try:
                    self._take_turn()
                finally:
                    _free(model)
        row = Row(self.suite, self.name, self.shape, self.candidate, failure=failures.get(name))
        if row.failure is not None:
            return [row]
        summary = timing.summarise(self._times)
        speed = {"tokens_per_s": self.batch * self.length / summary.ms * 1e3}
        return [replace(row, **summary._asdict(), metrics=speed | self._metrics)]

    def _take_turn(self) -> None:
        device, model, ids = self.settings.device, self.model, self._ids()
        self._compile_layers()
        _initialise(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def update() -> None:
            optimizer.step()
            optimizer.zero_grad()

        def step() -> None:
            self._loss(ids).backward()
            update()

        loss = self._loss(ids)
        loss.backward()
        probe = model.model.layers[0].input_layernorm.weight.grad[: len(_PROBES)].tolist()
        self._metrics |= {"loss": loss.item(), **dict(zip(_PROBES, probe, strict=True))}
        del loss
        if self._patch is not None:
            require_fused(self._patch.findings, compiled=self.candidate.endswith("compile"))
        update()
        step()  # the first with the optimizer's state in memory: the allocator is still growing
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self._times += timing.back_to_back_ms(step, device, 12 if self.batch == 1 else 6)
        if device == "cuda":
            self._metrics["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30


def require_fused(
    findings: list[Any], compiled: bool = False, kinds: Collection[str] = ("norm", "rope", "mlp", "head")
) -> None:
    """A partly patched model gives correct results, but its time is not gradbook's.

    The patch leaves compiled layers to the compiler, so with `compiled` only the rest must be fused.
    """
    for finding in findings:
        if not finding.fused and not (compiled and ".layers." in finding.name):
            raise RuntimeError(f"the patch did not fuse {finding.name}: {finding.detail}")
    if missing := set(kinds) - {finding.kind for finding in findings}:
        raise RuntimeError(f"the patch found no {' or '.join(sorted(missing))}")


def _free(module: torch.nn.Module) -> None:
    """Empty the weights but keep the tensors, so that compiled code and patches still recognise them."""
    for parameter in module.parameters():
        parameter.grad = None
        parameter.untyped_storage().resize_(0)


@torch.no_grad()
def _initialise(model: torch.nn.Module) -> None:
    """The same weights for every candidate and every turn."""
    torch.manual_seed(0)
    for _, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        parameter.untyped_storage().resize_(parameter.nbytes)
        if parameter.dim() == 1:
            parameter.fill_(1)
        else:
            parameter.normal_(std=0.02)


def train(settings: Settings) -> Iterator[Training]:
    """The stock model runs whenever another candidate does, because it is what they are checked against."""
    for batch, length in [(2, 16)] if settings.tiny else [(1, 2048), (8, 2048)]:
        jobs = [Training("qwen3-0.6b", batch, length, candidate, settings) for candidate in CANDIDATES]
        if wanted := [job for job in jobs if settings.wants(job.name, job.shape, job.candidate)]:
            yield from (job for job in jobs if job.candidate == "eager" or job in wanted)


def checked_against(rows: list[Row], stock: Mapping[str, str | None]) -> list[Row]:
    """`checked`, with each case beside the `eager` of the case that `stock` names. Others go unchecked."""

    def check(row: Row) -> Row:
        if (name := stock.get(row.case)) is None:
            return replace(row, metrics={key: x for key, x in row.metrics.items() if key not in _PROBES})
        eager = [r for r in rows if (r.case, r.candidate) == (name, "eager")]
        return checked([row, *(replace(r, case=row.case, shape=row.shape) for r in eager)])[0]

    return [check(row) for row in rows]


def checked(rows: list[Row]) -> list[Row]:
    """The rows, with the probes turned into an `error`, and with no time for a wrong result."""

    def check(row: Row) -> Row:
        if row.failure is not None:
            return row
        ran = {r.candidate: r for r in rows if (r.case, r.shape, r.failure) == (row.case, row.shape, None)}
        stock = ran.get("eager") or ran.get("compile")  # eager runs out of memory first
        blank = Row(row.suite, row.case, row.shape, row.candidate)
        if stock is None:
            return replace(blank, failure="not checked: the stock model did not run")
        ours, theirs = ([r[probe] for probe in _PROBES] for r in (row, stock))
        error, drift = math.dist(ours, theirs) / math.hypot(*theirs), abs(row["loss"] / stock["loss"] - 1)
        is_close = error <= _GRADIENT_TOLERANCE or "timing_only" in row.metrics
        if not (is_close and drift <= _LOSS_TOLERANCE):
            reason = f"wrong result: the loss is {drift:.3g} from stock's, and the gradient {error:.3g}"
            return replace(blank, failure=reason)
        metrics = {key: value for key, value in row.metrics.items() if key not in _PROBES}
        return replace(row, metrics=metrics | {"error": error})

    return [check(row) for row in rows]
