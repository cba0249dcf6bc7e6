"""Does a training step fit a card? Its bytes from the shapes, with AdamW and `activation_bytes="auto"`."""

from typing import NamedTuple

from gradbook_reference import budget, planner
from gradbook_reference.budget import KEEP, MLP, Cost, Decoder
from gradbook_reference.narrow import BLOCK
from gradbook_reference.pieces import ceil_div
from gradbook_reference.tiled_mlp import TILE

USABLE = 0.9  # of the free memory; the rest is for the allocator's fragments and libraries' workspaces
RANK = 16  # of the adapters, which are float32 and on all seven projections
TRAININGS = ("bf16", "mixed", "lora", "qlora")


class Step(NamedTuple):
    """The bytes of each part, and each layer's level. The head and a layer's backward take turns."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    head: int
    backward: int
    levels: list[int]

    @property
    def total(self) -> int:
        """An upper bound: all gradients exist beside the activations only when they are accumulated."""
        return (
            self.weights + self.gradients + self.optimizer + self.activations + max(self.head, self.backward)
        )


def weight_bytes(model: Decoder, training: str) -> tuple[int, int]:
    """The bytes of all the weights, and of those that are trained."""
    projections = model.layers * (model.attention_weights + model.mlp_weights)
    others = (2 - model.tied) * model.vocab * model.hidden + (2 * model.layers + 1) * model.hidden
    if training in ("bf16", "mixed"):
        whole = (projections + others) * (4 if training == "mixed" else 2)
        return whole, whole
    widths = 7 * model.hidden + 2 * (model.heads + model.kv_heads) * model.head_dim + 3 * model.intermediate
    adapters = 4 * model.layers * RANK * widths
    frozen = projections * 33 // 64 if training == "qlora" else 2 * projections  # NF4, and a byte a block
    return frozen + 2 * others + adapters, adapters


def state_bytes(trained: int, itemsize: int, moment_bits: int | None) -> int:
    """AdamW's state for that many bytes of weights: PyTorch's, or gradbook's with those `moment_bits`."""
    if moment_bits is None:
        return 2 * trained
    count = trained // itemsize
    moments = 2 * count + 12 * ceil_div(count, BLOCK) if moment_bits == 8 else 2 * trained
    return moments + (count if itemsize == 2 else 0)  # the remainder


def step(
    model: Decoder, training: str, tokens: int, length: int, card_bytes: int, offload: bool = False,
    scratch_bytes: int | None = None, moment_bits: int | None = None,
) -> Step:  # fmt: skip
    """The plan that repeats least on that card, or else the smallest.

    `scratch_bytes` is the head's. `moment_bits` is that of gradbook's AdamW, or None for PyTorch's.
    """
    if training not in TRAININGS:
        raise ValueError(f"step: training is {training!r}, but must be one of {TRAININGS}")
    (weights, trained), mixed, full = (
        weight_bytes(model, training),
        training == "mixed",
        "lora" not in training,
    )
    cost, size = budget.layer_cost(model, tokens, length, autocast=mixed), 4 if mixed else 2
    x = tokens * model.hidden * size
    if scratch_bytes is None:
        problem = planner.Problem(
            tokens, model.hidden, model.vocab, 2, planner.PARTIAL_SUMS if full else None
        )
        scratch_bytes = planner.plan(problem).scratch_bytes
    head = scratch_bytes + (full + mixed) * model.vocab * model.hidden * size + 2 * x
    # With offload, the first layer's input stays on the card, and so does the last's.
    moved = Cost(tuple(kept - x for kept in cost.kept), cost.work)
    costs = [moved if offload and 0 < i < model.layers - 1 else cost for i in range(model.layers)]
    state = state_bytes(trained, 2 if training == "bf16" else 4, moment_bits)
    ends, room = budget.ends_bytes(tokens, x), int(USABLE * (card_bytes - weights)) - trained - state

    backward = budget.backward_bytes(cost.kept[KEEP], 0)
    levels = budget.plan(costs, room - max(head, backward) - ends)
    if budget.is_long(tokens, TILE) and KEEP not in levels:
        backward = budget.backward_bytes(cost.kept[MLP], TILE * 4 * model.intermediate)
        levels = budget.plan([cost.from_level(MLP) for cost in costs], room - max(head, backward) - ends)
        levels = [max(level, MLP) for level in levels]
    activations = ends + sum(cost.kept[level] for cost, level in zip(costs, levels, strict=True))
    return Step(weights, trained, state, activations, head, backward, levels)
