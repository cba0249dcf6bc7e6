"""The suite `models`: a whole step of mixtures of experts, hybrids, and models with unusual attention."""

import os
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

from gradbook.bench import peers, train
from gradbook.bench.allocator import GIB, capped
from gradbook.bench.job import Settings
from gradbook.bench.recipes import ATTENTION, PROJECTIONS, Recipe
from gradbook.bench.tuning import OURS, Loop, Tuning, with_their_stock
from gradbook.measure.results import Row
from gradbook.measure.timing import synchronize

METHOD = (
    "Forward, backward and fused AdamW on a randomly initialised bf16 model, as in the suites `adapters` and "
    "`host`. moe trains all of 6 layers of Qwen3-30B-A3B's widths. All other cases are LoRA of rank 16 with "
    "checkpointing. moe-lora and moe-chat have 12 such layers, with adapters on attention and the experts; "
    "moe-lora-4bit has them as load_in_4bit leaves them. oss is 8 layers of gpt-oss-20b's widths, with the "
    "same adapters. gemma-chat is Gemma4TextConfig's defaults. hybrid is Qwen3.5-4B, and hybrid-moe-chat 8 "
    "layers of Qwen3.5-35B-A3B's widths. fla is the stock model with flash-linear-attention, which liger "
    "uses too; unsloth has its own copy. Where fla refuses this Triton, the refusal is lifted, the gradient "
    "is not checked, and the row has timing_only = 1. hybrid-cold is the time to build and patch the model "
    "and take the first step, in a new process with an empty Triton cache. "
    "moe-fits is all 48 layers in 4 bits, with rank 4 on the experts and the "
    "allocator capped at 22 GiB. oss-fits is all 24 layers in MXFP4, with LoRA on attention, capped at 15 "
    "GiB. The first loss and gradient are checked against the stock model's, except in those two. "
    "torch.compile is left out where experts have adapters, since PEFT makes it compile at every call. "
    "gradbook_replay has pack and replay. `unfused` counts the layers that the patch left to the model's own "
    "code. reserved_gib is the most that the allocator held."
)

QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "global_head_dim": 512,
}
_DELTA_NET = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "full_attention_interval": 4,
}
QWEN3_5 = _DELTA_NET | {
    "model_type": "qwen3_5_text",
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
QWEN3_5_MOE = _DELTA_NET | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 8,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

_MIXERS = ("in_proj_qkv", "in_proj_z", "out_proj")
_CHAT: dict[str, Any] = {"batch": 8, "lengths": "padded"}
_MOE = Recipe(
    QWEN3_MOE, 2, checkpointing=True, targets=ATTENTION, expert_rank=16, published_as="Qwen3-30B-A3B"
)
# With every weight at one scale, these three models amplify rounding until two correct bf16 gradients differ
# by most of their norm, and no check can tell a wrong one. So their embeddings outweigh a layer's output,
# their attention scores have a deviation near 1, and the delta rule's state lasts for many tokens.
_OSS = _MOE._replace(
    options=GPT_OSS,
    batch=1,
    length=4096,
    kinds=2,
    published_as="gpt-oss-20b-BF16",
    scales=(("embed_tokens.weight", 400),),
)
_GEMMA = Recipe(
    GEMMA4,
    checkpointing=True,
    kinds=2,
    published_as="gemma-4-E2B",
    scales=(
        ("q_norm.weight", 1 / 16),
        *((f"post_{norm}.weight", 1 / 4) for norm in ("attention_layernorm", "feedforward_layernorm")),
        ("post_per_layer_input_norm.weight", 1 / 4),
        ("model.norm.weight", 1 / 4),  # its head is the embedding
    ),
    **_CHAT,
)
_HYBRID = Recipe(
    QWEN3_5,
    2,
    checkpointing=True,
    targets=(*PROJECTIONS, *_MIXERS),
    kinds=4,
    published_as="Qwen3.5-4B",
    scales=(
        ("embed_tokens.weight", 50),
        ("linear_attn.norm.weight", 1 / 4),
        ("up_proj.base_layer.weight", 1 / 4),
        ("model.norm.weight", 1 / 256 - 1),  # its norms multiply by 1 + weight, and its head is the embedding
        *((f"{norm}.weight", 0) for norm in ("layernorm", "q_norm", "k_norm")),
        ("A_log", -4),
    ),
)
_HYBRID_MOE = _HYBRID._replace(
    options=QWEN3_5_MOE, targets=(*ATTENTION, *_MIXERS), expert_rank=16, published_as="Qwen3.5-35B-A3B"
)
_UNCOMPILED = ("eager", "liger", "unsloth", *OURS)
_FOR_HYBRIDS = ("eager", "fla", "liger", "unsloth", *OURS)


class Case(NamedTuple):
    """`cap` is the most that the allocator may reserve. The stock model does not run under one."""

    recipe: Recipe
    candidates: tuple[str, ...] = _UNCOMPILED
    cap: int | None = None


CASES = {
    "moe": Case(Recipe(QWEN3_MOE, 4, rank=0, full=True).with_layers(6), ("eager", "liger", "compile", *OURS)),
    "moe-lora": Case(_MOE.with_layers(12)),
    "moe-lora-4bit": Case(_MOE.with_layers(12)._replace(four_bit=True), ("eager", *OURS)),
    "moe-chat": Case(_MOE.with_layers(12)._replace(**_CHAT)),
    "moe-fits": Case(_MOE._replace(batch=1, length=4096, four_bit=True, expert_rank=4), OURS[:1], 22 * GIB),
    "oss": Case(_OSS.with_layers(8)),
    "oss-fits": Case(_OSS._replace(four_bit=True, expert_rank=0), OURS[:1], 15 * GIB),
    "gemma-chat": Case(_GEMMA, ("eager", "liger", "compile", "unsloth", *OURS)),
    "hybrid": Case(_HYBRID, _FOR_HYBRIDS),
    "hybrid-cold": Case(_HYBRID, OURS[1:]),
    "hybrid-chat": Case(_HYBRID._replace(**_CHAT), _FOR_HYBRIDS),
    "hybrid-moe-chat": Case(_HYBRID_MOE._replace(**_CHAT), _FOR_HYBRIDS),
}
_STOCK = {name: name if case.cap is None else None for name, case in CASES.items()} | {
    "hybrid-cold": "hybrid"
}


@dataclass
class ModelStep(Tuning):
    """A `Tuning` of a model that may have layers which the patch leaves alone."""

    @property
    def is_hybrid(self) -> bool:
        return "linear_num_key_heads" in self.recipe.options

    @property
    def uses_fla(self) -> bool:
        return self.is_hybrid and self.candidate in ("fla", "liger")

    @property
    def needs_own_process(self) -> bool:
        return super().needs_own_process or (self.candidate == "fla" and peers.installed("fla"))

    def patch_options(self) -> dict[str, Any]:
        return super().patch_options() | {"strict": False}

    def check_patch(self, patch: Any) -> dict[str, float]:
        kinds = ("head", "experts" if "num_experts_per_tok" in self.recipe.options else "mlp")
        train.require_fused([finding for finding in patch.findings if finding.kind in kinds], kinds=kinds)
        packed = [finding.fused for finding in patch.step_findings if finding.kind == "pack"]
        figures = {"unfused": float(sum(not finding.fused for finding in patch.findings))}
        return figures | ({"packed": float(all(packed))} if packed else {})

    def build(self, recipe: Recipe) -> tuple[Any, Any]:
        if self.uses_fla:
            peers.lift_fla_refusal()
        elif self.is_hybrid and self.candidate != "unsloth":
            _import_without_fla(recipe.options["model_type"].removesuffix("_text"))
        return super().build(recipe)

    def prepare(self) -> None:
        """fla has the stock head, whose logits would fill the card that the other processes share."""
        vocabulary = {"vocab_size": 256} if self.candidate == "fla" else {}
        Tuning.prepare(replace(self, recipe=self.recipe._replace(options=self.recipe.options | vocabulary)))

    def run(self, row: Row) -> Row:
        if (cap := CASES[self.name].cap) is not None:
            return self._run_under(cap, row)
        row = super().run(row)
        if self.uses_fla and peers.lift_fla_refusal():
            return replace(row, metrics=row.metrics | {"timing_only": 1.0})
        return row

    def _run_under(self, cap: int, row: Row) -> Row:
        loop = Loop(self)
        (batch,) = self.batches(1)
        with capped(cap, self.settings.device):
            metrics = loop.probed_step(batch)
            loop.update()
            loop.step(batch)
            row = self.timed(row, loop, [batch] * 2, metrics)
        return replace(row, metrics=row.metrics | {"cap_gib": cap / GIB})


@dataclass
class FirstStep(ModelStep):
    """From a new process, with no kernel compiled, to the end of one step."""

    @property
    def needs_own_process(self) -> bool:
        return self.settings.device == "cuda"

    def prepare(self) -> None:
        """Compiling is what this job times."""

    def run(self, row: Row) -> Row:
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty):
            start, loop = time.perf_counter(), Loop(self)
            metrics = loop.probed_step(*self.batches(1))
            loop.update()
            synchronize(self.settings.device)
            return replace(row, ms=(time.perf_counter() - start) * 1e3, rounds=1, metrics=metrics)


def _import_without_fla(family: str) -> None:
    """transformers takes flash-linear-attention's kernels when it imports a model, if it can import them."""
    earlier = sys.modules.pop("fla", None)
    sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        peers.load(f"transformers.models.{family}.modeling_{family}")
    finally:
        del sys.modules["fla"]
        if earlier is not None:
            sys.modules["fla"] = earlier


def models(settings: Settings) -> list[Tuning]:
    jobs = [
        (FirstStep if name == "hybrid-cold" else ModelStep)("models", name, case.recipe, candidate, settings)
        for name, case in CASES.items()
        for candidate in case.candidates
    ]
    return with_their_stock(jobs, _STOCK)


def checked(rows: list[Row]) -> list[Row]:
    """`train.checked`, with each row beside the stock model of its case."""
    return train.checked_against(rows, _STOCK)
