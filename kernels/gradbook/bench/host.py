"""The suite `host`: small and padded steps, with and without `pack` and `replay`."""

import time
from dataclasses import dataclass, replace

import torch

from gradbook.bench import train
from gradbook.bench.allocator import GIB
from gradbook.bench.job import Settings
from gradbook.bench.recipes import SMALL, Recipe
from gradbook.bench.tuning import GRAPHS, OURS, Loop, Tuning, with_their_stock
from gradbook.hf.core.subclass import override_of
from gradbook.measure.results import Row
from gradbook.measure.timing import synchronize

METHOD = (
    "Forward, backward and fused AdamW on a randomly initialised bf16 model. chat is LoRA on Llama 3.2 1B "
    "with checkpointing, on 8 padded rows of lengths exp(N(5.7, 0.7²)), the first half of each without "
    "labels; chat-flat has those rows joined by a collator, and chat-flex gives that row to flex_attention. "
    "The 12 batches run once before they are timed, ms is their mean, and tokens/s counts real tokens. small "
    "trains all of Qwen3 0.6B, and short all of Llama 3.2 1B. The first loss and gradient are checked "
    "against the stock model's. `compile` is torch.compile on each layer and on the loss, with dynamic "
    "shapes for chat. compile_graphs has the model and "
    'its loss as one graph, with mode="reduce-overhead"; `graphs` counts the CUDA graphs that a step '
    "replays. gradbook_replay has pack and replay. A peak includes the graphs' pool, and no time includes "
    "compiling. gpu_ms is the sum of a step's kernels. chat-300 runs "
    "300 new batches from a cold start: capture_s is the time in captures, and reserved_gib the most that "
    "the allocator held in each third of the run."
)
CHAT = Recipe(SMALL, 8, checkpointing=True, lengths="padded")
_PEERS = ("eager", "liger", "compile")
CASES = {
    "chat": (CHAT, (*_PEERS, "unsloth", *OURS)),
    "chat-flat": (CHAT._replace(lengths="flat"), (*_PEERS[1:], "unsloth", "gradbook_replay")),
    "chat-flex": (CHAT._replace(lengths="flat", flex=True), _PEERS),
    "chat-300": (CHAT, ("gradbook_replay",)),
    "small": (
        Recipe(train.MODELS["qwen3-0.6b"] | {"tie_word_embeddings": True}, 1, 1024, rank=0, full=True),
        (*_PEERS, GRAPHS, *OURS),
    ),
    "short": (Recipe(SMALL, 1, rank=0, full=True), (*_PEERS, GRAPHS, *OURS)),
}
_STOCK = {name: name for name in CASES} | dict.fromkeys(("chat-flat", "chat-flex", "chat-300"), "chat")


@dataclass
class ColdStart(Tuning):
    """Many new batches, from the first step on."""

    def run(self, row: Row) -> Row:
        loop, device = Loop(self), self.settings.device
        batches = self.batches(6 if self.settings.tiny else 300)
        start, metrics = time.perf_counter(), loop.probed_step(batches[0])
        for third in range(3):
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            for batch in batches[third * len(batches) // 3 : (third + 1) * len(batches) // 3]:
                loop.step(batch)
            if device == "cuda":
                metrics[f"reserved_gib.{third + 1}"] = torch.cuda.max_memory_reserved() / GIB
        synchronize(device)
        seconds, replay = time.perf_counter() - start, override_of(loop.model.get_decoder()).replay
        metrics["tokens_per_s"] = sum(int(batch["attention_mask"].sum()) for batch in batches) / seconds
        metrics |= {"captures": replay.captures, "capture_s": replay.seconds}
        return replace(row, ms=seconds / len(batches) * 1e3, rounds=len(batches), metrics=metrics)


def host(settings: Settings) -> list[Tuning]:
    jobs = [
        (ColdStart if name == "chat-300" else Tuning)("host", name, recipe, candidate, settings)
        for name, (recipe, candidates) in CASES.items()
        for candidate in candidates
    ]
    return with_their_stock(jobs, _STOCK)


def checked(rows: list[Row]) -> list[Row]:
    """`train.checked`, with each row beside the stock model of its case."""
    return train.checked_against(rows, _STOCK)
