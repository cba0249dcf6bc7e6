"""The suites: their jobs, and the method that is recorded with their results."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from gradbook.bench import (
    accuracy,
    adapters,
    attention,
    delta,
    distil,
    experts,
    fp8,
    fp8_quality,
    head,
    host,
    ladder,
    layers,
    memory,
    models,
    optimizer,
    pretrain,
    quality,
    sft,
    train,
    trl,
)
from gradbook.bench.job import Job, Settings
from gradbook.measure.results import Row


class Suite(NamedTuple):
    """`method` is recorded with the results. `finish` post-processes the rows of all the suite's jobs."""

    jobs: Callable[[Settings], Iterable[Job]]
    method: str
    finish: Callable[[list[Row]], list[Row]] = list


_TIMED = (
    "bf16, forward and backward, on random data. Each result is first checked against eager's. Device time "
    "between CUDA events behind a queued sleep; the median of rounds in which the candidates and the floor "
    "take turns in shuffled order. A candidate that writes over its inputs gets fresh copies, off the clock. "
    "Memory is the allocator's peak above the inputs, less the size of the gradients."
)
_MATMULS = (
    " The floor is the three bare matrix products (one under no_grad), with the vocabulary padded to 64s."
)
_COPY = " The floor is the op's least traffic at the rate of a 1 GiB copy."
_TINY = " Tiny calls are timed on the host, in bursts of 25."
_DISTIL = (
    " The floor is the four bare matrix products, or three where no teacher's head runs. The teacher of the "
    "student of width 2,048 has width 4,096. `sparse` has 64 ids a token. The far and near cases are errors "
    "against float64, for a student whose hidden states are a real model's times 1 + noise, of deviation 1 "
    "and 1/512. `float32_logits` is eager with logits that are never rounded and a bf16 dL/dz; `float32` "
    "rounds only the results. `gradbook_4_chunks` sums dW in four chunks, as the timed calls do."
)

BY_NAME = {
    "head": Suite(head.head, _TIMED + _MATMULS + _TINY),
    "losses": Suite(head.losses, _TIMED + _MATMULS),
    "trl": Suite(trl.trl, _TIMED + _MATMULS),
    "rows": Suite(partial(layers.comparisons, "rows"), _TIMED + _COPY),
    "layers": Suite(partial(layers.comparisons, "layers", tiny_calls=True), _TIMED + _COPY + _TINY),
    "awkward": Suite(layers.awkward, _TIMED + _COPY + _TINY),
    "ladder": Suite(ladder.comparisons, _TIMED + _COPY + " The copies are of float32, and have no backward."),
    "accuracy": Suite(
        accuracy.accuracy,
        "The gradients of the head's mean loss in bf16, against float64 autograd on the same inputs: the "
        "relative error of the norm, the error's projection on the true gradient, and the worst row's error.",
    ),
    "distil": Suite(distil.distil, _TIMED + _DISTIL),
    "attention": Suite(attention.attention, _TIMED + attention.METHOD),
    "delta": Suite(delta.delta, _TIMED + delta.METHOD),
    "experts": Suite(experts.experts, _TIMED + experts.METHOD),
    "train": Suite(
        train.train,
        "Forward, backward and fused AdamW on a randomly initialised bf16 model. The candidates take turns, "
        "forwards then backwards; a turn starts from the same weights, and times consecutive steps after two "
        "to warm up. The first step's loss and gradient are checked against the stock model's. `compile` is "
        "torch.compile on each layer and on the loss. The peak is all the memory allocated.",
        train.checked,
    ),
    "adapters": Suite(adapters.adapters, adapters.METHOD, adapters.checked),
    "memory": Suite(memory.memory, memory.METHOD, memory.checked),
    "host": Suite(host.host, host.METHOD, host.checked),
    "models": Suite(models.models, models.METHOD, models.checked),
    "pretrain": Suite(pretrain.pretrain, pretrain.METHOD, train.checked),
    "fp8": Suite(fp8.fp8, fp8.METHOD, fp8.checked),
    "fp8_quality": Suite(fp8_quality.fp8_quality, fp8_quality.METHOD, fp8_quality.with_shares),
    "sft": Suite(sft.sft, sft.METHOD, sft.checked),
    "optimizer": Suite(optimizer.optimizer, optimizer.METHOD, optimizer.checked),
    "quality": Suite(quality.quality, quality.METHOD, quality.with_shares),
}


def plan(settings: Settings) -> list[Job]:
    """Every job that the settings ask for. Each process makes the same list, so an index names a job."""
    chosen = [suite for name, suite in BY_NAME.items() if name in (settings.suites or BY_NAME)]
    return [job for suite in chosen for job in suite.jobs(settings) if job.names]
