"""The suites `layers` and `rows`: the ops that are bound by memory, against the card's copy rate."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import gradbook as gb
from gradbook.bench import eager, peers
from gradbook.bench.compiler import Compiled
from gradbook.bench.contest import SELDOM, Case, Contest, Entry, Floor, Function, Inputs
from gradbook.bench.settings import Settings

_HEADS, _KEY_HEADS, _SEQUENCE = 32, 8, 2048


class Op(NamedTuple):
    """An op on `tokens` rows of `width` features.

    Attributes:
        make: The arguments, then the upstream gradients, whose names start with "d_".
        passes: How many times an array of `tokens` by `width` must cross the memory bus, both ways together.
    """

    make: Callable[[int, int], Inputs]
    passes: int
    ours: Function
    eager: Function
    others: dict[str, Function]


def _random(*shape: int, grad: bool = True) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=grad)


def _norm(tokens: int, width: int) -> Inputs:
    return {"x": _random(tokens, width), "weight": _random(width), "d_y": _random(tokens, width, grad=False)}


def _add_norm(tokens: int, width: int) -> Inputs:
    d_total = _random(tokens, width, grad=False)
    return {"residual": _random(tokens, width), **_norm(tokens, width), "d_total": d_total}


def _rope(tokens: int, width: int) -> Inputs:
    """Heads are transposed views of the projections, as attention has them."""
    length, dim = min(tokens, _SEQUENCE), width // (_HEADS + _KEY_HEADS)

    def heads(count: int) -> Tensor:
        return _random(tokens // length, length, count, dim, grad=False).transpose(1, 2)

    angles = (torch.rand(1, length, dim // 2) * 2 * torch.pi).repeat(1, 1, 2)
    return {
        "q": heads(_HEADS).requires_grad_(),
        "k": heads(_KEY_HEADS).requires_grad_(),
        "cos": angles.cos().bfloat16(),
        "sin": angles.sin().bfloat16(),
        "d_q": heads(_HEADS),
        "d_k": heads(_KEY_HEADS),
    }


def _norm_rope(tokens: int, width: int) -> Inputs:
    q, k, *others = _rope(tokens, width).items()
    weights = [(name, _random(q[1].shape[-1])) for name in ("q_weight", "k_weight")]
    return dict([q, k, *weights, *others])


def _glu(tokens: int, width: int) -> Inputs:
    d_y = _random(tokens, width, grad=False)
    return {"gate": _random(tokens, width), "up": _random(tokens, width), "d_y": d_y}


def _packed_glu(tokens: int, width: int) -> Inputs:
    return {"packed": _random(tokens, 2 * width), "d_y": _random(tokens, width, grad=False)}


def _logsumexp(tokens: int, width: int) -> Inputs:
    return {"x": _random(tokens, width), "d_lse": torch.randn(tokens)}


def _cross_entropy(tokens: int, width: int) -> Inputs:
    logits = _random(tokens, width, grad=False).mul_(3).requires_grad_()
    return {"logits": logits, "target": torch.randint(width, (tokens,)), "d_loss": torch.ones(())}


def ops() -> dict[str, Op]:
    """Every op that is bound by memory, by name."""
    norms = {"liger": peers.liger_rms_norm, "torch_native": peers.torch_rms_norm}
    losses: dict[str, Function] = {
        "gradbook_inplace": partial(gb.cross_entropy, inplace_backward=True),
        "liger": peers.liger_cross_entropy,
        "fla": peers.fla_cross_entropy,
    }
    return {
        # Forward moves x and y, and backward x, dy and dx.
        "rms_norm": Op(_norm, 5, gb.rms_norm, eager.rms_norm, norms),
        # Two in and two out; then the sum, two upstream gradients, and the one that both inputs share.
        "add_rms_norm": Op(
            _add_norm, 8, gb.add_rms_norm, eager.add_rms_norm, {"liger": peers.liger_add_rms_norm}
        ),
        "rope": Op(_rope, 4, gb.rope, eager.rope, {"liger": peers.liger_rope}),
        "rms_norm_rope": Op(
            _norm_rope, 5, gb.rms_norm_rope, eager.rms_norm_rope, {"liger": peers.liger_rms_norm_rope}
        ),
        # Two in and one out; then three in and two out.
        "swiglu": Op(_glu, 8, gb.swiglu, eager.swiglu, {"liger": peers.liger_swiglu}),
        "geglu": Op(_glu, 8, gb.geglu, eager.geglu, {"liger": peers.liger_geglu}),
        "situ_glu": Op(_packed_glu, 8, gb.situ_glu, eager.situ_glu, {}),
        # The logits are read twice, and their gradient is written.
        "cross_entropy": Op(_cross_entropy, 3, gb.cross_entropy, eager.cross_entropy, losses),
        "logsumexp": Op(_logsumexp, 3, gb.logsumexp, eager.logsumexp, {}),
    }


SIZES = {
    "rms_norm": [(16384, 4096), (65536, 896), (524288, 128), (8192, 16384)],
    "add_rms_norm": [(16384, 4096)],
    "rope": [(16384, (_HEADS + _KEY_HEADS) * 128)],
    "rms_norm_rope": [(16384, (_HEADS + _KEY_HEADS) * 128)],
    "swiglu": [(16384, 14336)],
    "geglu": [(16384, 14336)],
    "situ_glu": [(16384, 14336)],
}
ROW_SIZES = {"cross_entropy": [(8192, 128256)], "logsumexp": [(8192, 128256)]}
_TINY_SIZE = (8, 640)  # heads of 16 features: a norm over fewer cancels too much to compare
TINY_CALL_TOKENS = 16


def shape_name(op: str, tokens: int, width: int) -> str:
    features = f"{_HEADS}+{_KEY_HEADS}x{width // (_HEADS + _KEY_HEADS)}" if op.endswith("rope") else width
    return f"{tokens}x{features}"


def copy(inputs: Inputs) -> Tensor:
    return inputs["copy_to"].copy_(inputs["copy_from"])


def _contest(
    suite: str, name: str, tokens: int, width: int, settings: Settings, wall: bool = False
) -> Contest:
    op = ops()[name]
    copied = 2**12 if settings.tiny else 2**29  # elements: a gibibyte, far more than any cache

    def make_inputs() -> Inputs:
        with torch.device(settings.device):
            return op.make(tokens, width)

    def make_buffers() -> Inputs:
        with torch.device(settings.device):
            return {name: _random(0 if wall else copied, grad=False) for name in ("copy_from", "copy_to")}

    names = list(op.make(*_TINY_SIZE))
    entries = (
        Entry("gradbook", op.ours),
        Entry("compile", Compiled(op.eager)),
        Entry("eager", op.eager, 1 if wall else SELDOM),
        *(Entry(candidate, function) for candidate, function in op.others.items()),
    )
    moved = op.passes * tokens * width
    case = Case(
        f"tiny_{name}" if wall else name,
        tuple(name for name in names if not name.startswith("d_")),
        tuple(name for name in names if name.startswith("d_")),
        op.eager,
        entries,
        floor=None if wall else Floor(copy, moved / (2 * copied)),
        metrics={} if wall else {"moved_mib": moved * torch.bfloat16.itemsize / 2**20},
    )
    shape, rounds = shape_name(name, tokens, width), 2 if wall else 4 / 3  # the host's time varies most
    return Contest(suite, shape, make_inputs, (case,), settings, rounds, wall, make_floor_inputs=make_buffers)


def layers(settings: Settings) -> Iterator[Contest]:
    """Each layer's device time at a training size, and then its wall time on a few tokens."""
    sizes = {name: [_TINY_SIZE] for name in SIZES} if settings.tiny else SIZES
    for name, shapes in sizes.items():
        for tokens, width in shapes:
            yield _contest("layers", name, tokens, width, settings)
    for name, shapes in sizes.items():
        yield _contest("layers", name, TINY_CALL_TOKENS, shapes[0][1], settings, wall=True)


def rows(settings: Settings) -> Iterator[Contest]:
    """The ops on logits that already exist."""
    for name, (shape,) in ROW_SIZES.items():
        yield _contest("rows", name, *(_TINY_SIZE if settings.tiny else shape), settings)
