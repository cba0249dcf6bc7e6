"""Does a training step fit a card? Its bytes from the shapes, for a patched model and AdamW."""

from typing import NamedTuple

from gradbook_reference import budget, layer_bytes, planner
from gradbook_reference.budget import KEEP, LAYER, MLP, Cost, Decoder
from gradbook_reference.layer_bytes import Block, Family, Linears, weights_of
from gradbook_reference.narrow import BLOCK
from gradbook_reference.pieces import ceil_div
from gradbook_reference.tiled_mlp import TILE

USABLE = 0.9  # of the free memory; the rest is for the allocator's fragments and libraries' workspaces
CUDA_BYTES = 2**30  # of the card, outside the allocator
FRAGMENT_BYTES = 2**30  # more for fragments, since a tenth is too little on a small card
DEQUANTISED_BYTES = 2**28  # the most of a stack of 4-bit experts that exists as floats
REPLAYED_TOKENS = 8192  # a larger step is not replayed
TRAININGS = ("bf16", "mixed", "lora", "qlora")
LLAMA = Family()


class Run(NamedTuple):
    """A step of `tokens` in rows of `length`.

    Attributes:
        checkpointing: Whether the model's own checkpointing takes the place of `activation_bytes="auto"`.
        moment_bits: That of gradbook's AdamW, or None for PyTorch's.
        rank: That of the adapters, which are float32. Experts have `expert_rank`.
    """

    training: str
    tokens: int
    length: int
    checkpointing: bool = False
    offload: bool = False
    replay: bool = False
    moment_bits: int | None = None
    rank: int = 16
    expert_rank: int = 0

    @property
    def trains_all(self) -> bool:
        return self.training in ("bf16", "mixed")

    @property
    def itemsize(self) -> int:
        """That of the residual stream, and of the weights that are not quantised."""
        return 4 if self.training == "mixed" else 2


class Step(NamedTuple):
    """The bytes of each part, and each layer's level. The head and a layer's backward take turns.

    `replay` is what the graphs' pool adds to the rest, or 0 if the step runs eagerly.
    """

    weights: int
    gradients: int
    optimizer: int
    activations: int
    head: int
    backward: int
    replay: int
    levels: list[int]

    @property
    def total(self) -> int:
        """An upper bound: all gradients exist beside the activations only when they are accumulated."""
        lasting = self.weights + self.gradients + self.optimizer
        return lasting + self.activations + max(self.head, self.backward) + self.replay

    @property
    def card(self) -> int:
        """The card that holds it, with room for CUDA and for the allocator's fragments."""
        return CUDA_BYTES + self.weights + int((self.total - self.weights + FRAGMENT_BYTES) / USABLE)


def usable(free_bytes: int) -> int:
    """How much of that free memory a step can count on."""
    return int(USABLE * free_bytes) - FRAGMENT_BYTES


def weight_bytes(linears: Linears, run: Run, experts: int = 0) -> tuple[int, int]:
    """The bytes of those layers, or of stacks of that many, with their adapters; and of what is trained."""
    count = max(experts, 1) * weights_of(linears)
    if run.trains_all:
        return count * run.itemsize, count * run.itemsize
    adapters = 4 * (experts * run.expert_rank if experts else run.rank) * sum(map(sum, linears))
    if run.training == "lora":
        return 2 * count + adapters, adapters
    return count * (34 if experts else 33) // 64 + adapters, adapters  # 4 bits, and each block's scale


def state_bytes(trained: int, itemsize: int, moment_bits: int | None) -> int:
    """AdamW's state for that many bytes of weights: PyTorch's, or gradbook's with those `moment_bits`."""
    if moment_bits is None:
        return 2 * trained
    count = trained // itemsize
    moments = 2 * count + 12 * ceil_div(count, BLOCK) if moment_bits == 8 else 2 * trained
    return moments + (count if itemsize == 2 else 0)  # the remainder


def layer_cost(mixer: Block, mlp: Block, hidden: int, run: Run) -> Cost:
    """Under mixed precision, a linear layer also keeps a 16-bit copy of its weight."""
    x = run.tokens * hidden * run.itemsize
    copies = 2 * (run.training == "mixed")
    without_mlp = 2 * x + run.tokens * mixer.kept + copies * weights_of(mixer.linears)
    whole = without_mlp + run.tokens * mlp.kept + copies * weights_of(mlp.linears)
    return Cost((whole, without_mlp, x), (0, mlp.work, mlp.work + mixer.work))


def step(
    model: Decoder, run: Run, card_bytes: int, family: Family = LLAMA, scratch_bytes: int | None = None
) -> Step:
    """The plan that repeats least, or else the smallest.

    `card_bytes` is what the allocator may have, and `scratch_bytes` is the head's.
    """
    if run.training not in TRAININGS:
        raise ValueError(f"step: training is {run.training!r}, but must be one of {TRAININGS}")
    mixers = [layer_bytes.mixer(model, family, i, run.length) for i in range(model.layers)]
    mlp = layer_bytes.mlp(model, family)

    mixer_bytes, trained_mixers = weight_bytes([shape for mixer in mixers for shape in mixer.linears], run)
    mlp_bytes, trained_mlp = weight_bytes(mlp.linears, run, family.experts)
    vectors = (2 - model.tied) * model.vocab + model.layers * (2 + family.experts) + 1  # routers too
    others = vectors * model.hidden * run.itemsize
    weights = mixer_bytes + model.layers * mlp_bytes + others
    trained_layers = trained_mixers + model.layers * trained_mlp
    trained = trained_layers + run.trains_all * others
    state = state_bytes(trained, 2 if run.training == "bf16" else 4, run.moment_bits)

    x = run.tokens * model.hidden * run.itemsize
    ends = budget.ends_bytes(run.tokens, x)
    head = _head_bytes(model, run, scratch_bytes) + 2 * x
    costs = [layer_cost(mixer, mlp, model.hidden, run) for mixer in mixers]
    scratch = run.tokens * max(block.scratch for block in [*mixers, mlp])
    if family.experts:  # their gradient is whole before it is added to an earlier one
        scratch += trained_mlp + DEQUANTISED_BYTES * (run.training == "qlora")
    room = usable(card_bytes - weights) - trained - state - ends

    def plan(least: int, tile_bytes: int) -> tuple[list[int], int, int]:
        """The levels, from `least` on; what they keep; and one layer's backward."""
        backward = budget.backward_bytes(max(cost.kept[least] for cost in costs), tile_bytes) + scratch
        choices = [cost.from_level(least) for cost in costs]
        for i in range(1, model.layers - 1) if run.offload else ():  # the first and the last input stay
            choices[i] = Cost(tuple(kept - x for kept in choices[i].kept), choices[i].work)
        levels = budget.plan(choices, room - max(head, backward))
        levels = [LAYER if run.checkpointing else max(level, least) for level in levels]
        return levels, sum(cost.kept[level] for cost, level in zip(choices, levels, strict=True)), backward

    levels, kept, backward = plan(KEEP, 0)
    can_tile = not family.experts and (run.offload or not run.checkpointing)
    if can_tile and budget.is_long(run.tokens, TILE) and KEEP not in levels:
        levels, kept, backward = plan(MLP, TILE * mlp.kept)

    # At worst the head does not fit in the pool, and accumulated gradients lie outside it.
    pool = ends + kept + backward + trained_layers
    has_room = 3 * pool <= card_bytes - weights - state
    replays = run.replay and has_room and run.tokens <= REPLAYED_TOKENS and not run.offload
    replay = pool + head - (ends + kept + max(head, backward)) if replays else 0
    return Step(weights, trained, state, ends + kept, head, backward, replay, levels)


def _head_bytes(model: Decoder, run: Run, scratch_bytes: int | None) -> int:
    """Its scratch memory, with dW before that is added to `.grad`, and autocast's copy of W."""
    if scratch_bytes is None:
        partial_sums = planner.PARTIAL_SUMS if run.trains_all else None
        problem = planner.Problem(run.tokens, model.hidden, model.vocab, 2, partial_sums)
        scratch_bytes = planner.plan(problem).scratch_bytes
    copies = run.trains_all + (run.training == "mixed")
    return scratch_bytes + copies * model.vocab * model.hidden * run.itemsize
