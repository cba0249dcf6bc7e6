"""The suites `head` and `losses`: the fused head, against the bare matmuls."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import gradbook as gb
from gradbook.bench import peers
from gradbook.bench.comparison import SELDOM, Candidate, Case, Comparison, Floor, Inputs
from gradbook.bench.compiler import Compiled
from gradbook.bench.job import Settings
from gradbook.measure import eager
from gradbook.measure.catalogue import with_options


class Shape(NamedTuple):
    tokens: int
    hidden: int
    vocab: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


MAIN_SHAPES = (Shape(8192, 4096, 128256), Shape(8192, 896, 151936), Shape(8192, 2304, 256000))
SHORT, LONG, ODD = Shape(2048, 4096, 128256), Shape(32768, 4096, 128256), Shape(8192, 768, 50257)
LONGEST, FEW = Shape(131072, 896, 151936), Shape(16, 896, 151936)
TINY = Shape(48, 32, 320)

_HEAD = ("hidden", "weight", "target")


def make_inputs(shape: Shape, device: str) -> Inputs:
    """Logits with a standard deviation of 2, so that the softmax is a visible part of each gradient."""
    tokens, hidden, vocab = shape
    with torch.device(device):
        weight = torch.randn(vocab, hidden, dtype=torch.bfloat16).mul_(2 / hidden**0.5)
        target = torch.randint(1, vocab, (tokens,))  # class 0 is the excluded one
        return {
            "hidden": torch.randn(tokens, hidden, dtype=torch.bfloat16, requires_grad=True),
            "weight": weight.detach().requires_grad_(),
            "frozen_weight": weight,
            # cuBLAS is several times slower on an odd vocabulary, so the floor's matmuls use a padded one.
            "aligned_weight": F.pad(weight, (0, 0, 0, -vocab % 64)) if vocab % 64 else weight,
            "target": target,
            "half_ignored": target.index_fill(0, torch.randperm(tokens)[: tokens // 2], -100),
            "token_weights": torch.rand(tokens) + 0.5,
            "class_weights": torch.rand(vocab) + 0.5,
            "d_loss": torch.ones(()),
            "d_logprobs": torch.randn(tokens),
        }


def one_matmul(inputs: Inputs) -> Tensor:
    return inputs["hidden"].detach() @ inputs["aligned_weight"].T


def three_matmuls(inputs: Inputs) -> tuple[Tensor, Tensor]:
    logits = one_matmul(inputs)
    return logits @ inputs["aligned_weight"], logits.T @ inputs["hidden"].detach()


def _three_matmuls_in_chunks(inputs: Inputs) -> None:
    for hidden in inputs["hidden"].detach().chunk(16):
        three_matmuls({**inputs, "hidden": hidden})


def _loss(
    name: str,
    arguments: tuple[str, ...] = _HEAD,
    *,
    every: int = 1,
    compiled: bool = True,
    others: tuple[Candidate, ...] = (),
    ours: dict[str, Any] | None = None,
    **options: Any,
) -> Case:
    """A scalar loss. Arguments after the first three are options too, and `ours` go to gradbook alone."""
    formula = with_options(eager.linear_cross_entropy, arguments[3:], **options)
    fused = with_options(gb.linear_cross_entropy, arguments[3:], **options, **(ours or {}))
    candidates = [Candidate("gradbook", fused, every)]
    if compiled:
        candidates.append(Candidate("compile", Compiled(formula), every))
    if others:
        candidates += [Candidate("eager", formula, SELDOM), *others]
    return Case(name, arguments, ("d_loss",), formula, tuple(candidates), Floor(three_matmuls))


def _logprobs(name: str, upstream: tuple[str, ...], floor: Floor) -> Case:
    candidates = (
        Candidate("gradbook", gb.linear_logprobs),
        Candidate("compile", Compiled(eager.linear_logprobs), 2),
        Candidate("eager", eager.linear_logprobs, SELDOM),
    )
    return Case(name, _HEAD, upstream, eager.linear_logprobs, candidates, floor)


def _eager_in_chunks(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The mean loss over more tokens than eager could hold at once. None may be ignored."""
    wide = weight.float()  # so that the chunks' gradients add up in float32

    def chunk(x: Tensor, y: Tensor) -> Tensor:
        return eager.linear_cross_entropy(x, wide.to(x.dtype), y)

    chunks = zip(hidden.chunk(16), target.chunk(16), strict=True)
    return torch.stack([checkpoint(chunk, x, y, use_reentrant=False) for x, y in chunks]).mean()


def _comparison(suite: str, shape: Shape, cases: list[Case], settings: Settings, rounds: float) -> Comparison:
    inputs = partial(make_inputs, shape, settings.device)
    # Inductor decides whether to pad an odd vocabulary by timing the matmul both ways.
    return Comparison(suite, str(shape), inputs, tuple(cases), settings, rounds, compile_alone=shape == ODD)


def head(settings: Settings) -> Iterator[Comparison]:
    """The plain loss beside every peer, then its variations: ignored tokens, a frozen weight and so on."""
    others = tuple(Candidate(*peer, SELDOM) for peer in peers.BY_OP["linear_cross_entropy"].items())
    for shape in (TINY,) if settings.tiny else (*MAIN_SHAPES, SHORT, ODD, LONG):
        cases = [_loss("default", others=others)]
        if shape in (*MAIN_SHAPES, TINY):
            alone = partial(_loss, every=2, compiled=False)
            cases += [
                alone("workspace_128mib", ours={"workspace_bytes": 128 * 2**20}),
                alone("half_ignored", ("hidden", "weight", "half_ignored")),
                alone("frozen_weight", ("hidden", "frozen_weight", "target")),
                _loss("softcap", softcap=30.0),
            ]
        yield _comparison("head", shape, cases, settings, {LONG: 2 / 3, SHORT: 2, ODD: 2}.get(shape, 1))

    ours = (Candidate("gradbook", gb.linear_cross_entropy),)
    floor, few = Floor(_three_matmuls_in_chunks), TINY if settings.tiny else FEW
    longest = Case("long_sequence", _HEAD, ("d_loss",), _eager_in_chunks, ours, floor)
    yield _comparison("head", TINY if settings.tiny else LONGEST, [longest], settings, 1 / 3)
    tiny_call = replace(_loss("tiny_head", others=others[:1]), floor=None)
    yield replace(_comparison("head", few, [tiny_call], settings, 1 / 3), wall=True)


def losses(settings: Settings) -> Iterator[Comparison]:
    """The other losses beside torch.compile on the same formula, and the per-token outputs."""
    for shape in (TINY,) if settings.tiny else MAIN_SHAPES:
        cases = [
            _loss("plain", compiled=False),
            _loss("z_loss_token_weights", (*_HEAD, "token_weights"), z_loss=1e-2),
            _logprobs("logprobs", ("d_logprobs",), Floor(three_matmuls)),
            _logprobs("logprobs_no_grad", (), Floor(one_matmul)),
        ]
        yield _comparison("losses", shape, cases, settings, 2 / 3)
        cases = [
            _loss("label_smoothing", label_smoothing=0.1),
            _loss("class_weights", (*_HEAD, "class_weights")),
            _loss("excluded_class", excluded_class=0),
            _loss("l2warp", l2warp=1e-3),
        ]
        yield _comparison("losses", shape, cases, settings, 1 / 3)
