"""All that a loss needs to know of its labels, in one launch. The twin of `gradbook_reference.labels`.

The labels are few, so what counts is the host's time: the reference takes a dozen launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.cross_entropy import IGNORED
from gradbook.fused.tiling import LONE_TOKENS, alone
from gradbook.runtime.launch import launch
from gradbook_reference import labels as reference
from gradbook_reference.labels import Labels


@triton.jit
def classify(TARGET, token, n_tokens, stride, vocab, ignore_index, excluded):
    """The labels of those tokens, which of them are classes, and which are neither that nor ignored."""
    y = tl.load(TARGET + token * stride, token < n_tokens)
    wanted = (token < n_tokens) & (y != ignore_index)
    is_class = wanted & (y >= 0) & (y < vocab)
    if excluded is not None:
        is_class &= y != excluded
    return tl.where(is_class, y, IGNORED), is_class, wanted & ~is_class


@triton.jit(do_not_specialize=["n_tokens", "vocab", "ignore_index"])
def read_kernel(TARGET, out, n_tokens, stride, vocab, ignore_index, excluded, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK).to(tl.int64)
    counted, bad = 0, 0
    for start in range(0, n_tokens, BLOCK):
        token = start + lane
        y, is_class, is_bad = classify(TARGET, token, n_tokens, stride, vocab, ignore_index, excluded)
        tl.store(out.target + token, y, token < n_tokens)
        counted += tl.sum(is_class.to(tl.int32))
        bad += tl.sum(is_bad.to(tl.int32))
    tl.store(out.counted, counted)
    tl.store(out.valid, bad == 0)
    if out.order is not None:
        earlier = 0  # the counted tokens in earlier blocks
        for start in range(0, n_tokens, BLOCK):
            token = start + lane
            y, is_class, _ = classify(TARGET, token, n_tokens, stride, vocab, ignore_index, excluded)
            ones = is_class.to(tl.int32)
            before = earlier + tl.cumsum(ones) - ones
            slot = tl.where(is_class, before, counted + token - before)
            tl.store(out.order + slot, token, token < n_tokens)
            tl.store(out.ordered + slot, y, token < n_tokens)
            earlier += tl.sum(ones)


def read(target: Tensor, vocab: int, ignore_index: int, excluded: int | None, sort: bool) -> Labels:
    (n_tokens,), new = target.shape, target.new_empty
    if n_tokens > LONE_TOKENS:
        return reference.read(target, vocab, ignore_index, excluded, sort)
    out = Labels(new(n_tokens), new(()), new((), dtype=torch.bool), *[new(n_tokens) for _ in range(2 * sort)])
    grid, settings = alone(target)
    launch(read_kernel, grid, target)(
        target, out, n_tokens, target.stride(0), vocab, ignore_index, excluded, **settings
    )
    return out
