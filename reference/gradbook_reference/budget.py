"""Which layers recompute what, to stay within a budget of bytes. Integer arithmetic only.

A layer keeps everything, recomputes its MLP's gate and up, or recomputes all but its last matmul. Early
layers recompute first: by the time that backward reaches them, the later layers have freed their memory.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

KEEP, MLP, LAYER = LEVELS = range(3)


class Cost(NamedTuple):
    """For each level, the bytes that one layer keeps and the multiply-adds that it repeats."""

    kept: tuple[int, ...]
    work: tuple[int, ...]

    def from_level(self, level: int) -> "Cost":
        """The choices that are left once the layer has gone down to `level`."""
        return Cost(*(tuple(figures[max(i, level)] for i in LEVELS) for figures in self))


def plan(costs: Sequence[Cost], budget: float) -> list[int]:
    """Each layer's level, for the least repeated work within the budget. If nothing fits, all are LAYER."""
    n = len(costs)
    kept = [[0, *itertools.accumulate(cost.kept[level] for cost in costs)] for level in LEVELS]
    work = [[0, *itertools.accumulate(cost.work[level] for cost in costs)] for level in LEVELS]

    def total(sums: list[list[int]], a: int, b: int) -> int:
        """With the layers before a recomputed whole, and the MLPs of those from a to b."""
        return sums[LAYER][a] + sums[MLP][b] - sums[MLP][a] + sums[KEEP][n] - sums[KEEP][b]  # (eq: total)

    def fewest_mlps(a: int) -> int:
        return bisect.bisect_left(range(n + 1), True, lo=a, key=lambda b: total(kept, a, b) <= budget)

    fitting = [(a, b) for a in range(n + 1) if (b := fewest_mlps(a)) <= n]
    a, b = min(fitting, key=lambda ends: total(work, *ends), default=(n, n))  # (eq: best)
    return [LAYER] * a + [MLP] * (b - a) + [KEEP] * (n - b)


class Decoder(NamedTuple):
    """A patched model of Llama's form, with fused attention and no mask. The defaults are Llama 3.1 8B's."""

    layers: int = 32
    hidden: int = 4096
    intermediate: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocab: int = 128256
    tied: bool = False

    @property
    def attention_weights(self) -> int:
        return 2 * self.hidden * (self.heads + self.kv_heads) * self.head_dim


def layer_cost(model: Decoder, tokens: int, length: int, itemsize: int = 2) -> Cost:
    """One layer's cost, predicted from the shapes, for `tokens` in rows of `length`."""
    q, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
    x = model.hidden * itemsize  # (eq: input)
    statistics = 4 * (model.heads + 2)  # a log-sum-exp for each head, and each norm's rstd
    attention = (2 * q + 2 * kv + model.hidden) * itemsize + statistics  # (eq: attention)
    mlp = 2 * model.intermediate * itemsize  # (eq: mlp)
    mlp_work = 2 * model.intermediate * model.hidden  # (eq: work)
    attention_work = model.attention_weights + length * q  # (eq: work)
    kept, work = (x + attention + mlp, x + attention, x), (0, mlp_work, mlp_work + attention_work)
    return Cost(tuple(tokens * n for n in kept), tuple(tokens * n for n in work))


def ends_bytes(tokens: int, input_bytes: int) -> int:
    """What the decoder keeps outside its layers: the ids, and the final norm's input and statistics."""
    return input_bytes + 16 * tokens
