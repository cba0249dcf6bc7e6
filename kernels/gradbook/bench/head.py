"""The suites `head` and `losses`: the fused head, against the bare matrix products."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import gradbook as gb
from gradbook.bench import eager, peers
from gradbook.bench.compiler import Compiled
from gradbook.bench.contest import SELDOM, Case, Contest, Entry, Floor, Function, Inputs
from gradbook.bench.settings import Settings


class Shape(NamedTuple):
    tokens: int
    hidden: int
    vocab: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


MAIN_SHAPES = (Shape(8192, 4096, 128256), Shape(8192, 896, 151936), Shape(8192, 2304, 256000))
SHORT, LONG, ODD = Shape(2048, 4096, 128256), Shape(32768, 4096, 128256), Shape(8192, 768, 50257)
ENDLESS, FEW = Shape(131072, 896, 151936), Shape(16, 896, 151936)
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
            # cuBLAS is several times slower on an odd vocabulary, which would make the floor no floor.
            "aligned_weight": F.pad(weight, (0, 0, 0, -vocab % 64)) if vocab % 64 else weight,
            "target": target,
            "half_ignored": target.index_fill(0, torch.randperm(tokens)[: tokens // 2], -100),
            "token_weights": torch.rand(tokens) + 0.5,
            "class_weights": torch.rand(vocab) + 0.5,
            "d_loss": torch.ones(()),
            "d_logprobs": torch.randn(tokens),
        }


def one_product(inputs: Inputs) -> Tensor:
    return inputs["hidden"].detach() @ inputs["aligned_weight"].T


def three_products(inputs: Inputs) -> tuple[Tensor, Tensor]:
    logits = one_product(inputs)
    return logits @ inputs["aligned_weight"], logits.T @ inputs["hidden"].detach()


def _three_products_in_pieces(inputs: Inputs) -> None:
    for hidden in inputs["hidden"].detach().chunk(16):
        three_products({**inputs, "hidden": hidden})


def _loss(
    name: str,
    arguments: tuple[str, ...] = _HEAD,
    *,
    every: int = 1,
    compiled: bool = True,
    others: tuple[Entry, ...] = (),
    ours: dict[str, Any] | None = None,
    **options: Any,
) -> Case:
    """A scalar loss. Arguments after the first three are options too, and `ours` go to gradbook alone."""

    def bind(function: Function, **fixed: Any) -> Function:
        def call(hidden: Tensor, weight: Tensor, target: Tensor, *rest: Tensor) -> Tensor:
            return function(hidden, weight, target, **dict(zip(arguments[3:], rest, strict=True)), **fixed)

        return call

    formula = bind(eager.linear_cross_entropy, **options)
    entries = [Entry("gradbook", bind(gb.linear_cross_entropy, **options, **(ours or {})), every)]
    if compiled:
        entries.append(Entry("compile", Compiled(formula), every))
    if others:
        entries += [Entry("eager", formula, SELDOM), *others]
    return Case(name, arguments, ("d_loss",), formula, tuple(entries), Floor(three_products))


def _logprobs(name: str, upstream: tuple[str, ...], floor: Floor) -> Case:
    entries = (
        Entry("gradbook", gb.linear_logprobs),
        Entry("compile", Compiled(eager.linear_logprobs), 2),
        Entry("eager", eager.linear_logprobs, SELDOM),
    )
    return Case(name, _HEAD, upstream, eager.linear_logprobs, entries, floor)


def _eager_in_pieces(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The mean loss over more tokens than eager could hold at once. None may be ignored."""
    wide = weight.float()  # so that the pieces' gradients add up in float32

    def piece(x: Tensor, y: Tensor) -> Tensor:
        return eager.linear_cross_entropy(x, wide.to(x.dtype), y)

    pieces = zip(hidden.chunk(16), target.chunk(16), strict=True)
    return torch.stack([checkpoint(piece, x, y, use_reentrant=False) for x, y in pieces]).mean()


def _contest(suite: str, shape: Shape, cases: list[Case], settings: Settings, rounds: float) -> Contest:
    inputs = partial(make_inputs, shape, settings.device)
    # Inductor decides whether to pad an odd vocabulary by timing the product both ways.
    return Contest(suite, str(shape), inputs, tuple(cases), settings, rounds, compile_alone=shape == ODD)


def head(settings: Settings) -> Iterator[Contest]:
    """The plain loss beside every peer, and the ways in which training departs from it."""
    rivals = (
        Entry("liger", peers.liger_head, SELDOM),
        Entry("liger_tuned", peers.liger_head_tuned, SELDOM),
        Entry("torch_chunked", peers.torch_chunked_head, SELDOM),
        Entry("fla", peers.fla_head, SELDOM),
        Entry("cce", peers.cce_head, SELDOM),
    )
    for shape in (TINY,) if settings.tiny else (*MAIN_SHAPES, SHORT, ODD, LONG):
        cases = [_loss("default", others=rivals)]
        if shape in (*MAIN_SHAPES, TINY):
            alone = partial(_loss, every=2, compiled=False)
            cases += [
                alone("workspace_128mib", ours={"workspace_bytes": 128 * 2**20}),
                alone("half_ignored", ("hidden", "weight", "half_ignored")),
                alone("frozen_weight", ("hidden", "frozen_weight", "target")),
                _loss("softcap", softcap=30.0),
            ]
        yield _contest("head", shape, cases, settings, {LONG: 2 / 3, SHORT: 2, ODD: 2}.get(shape, 1))

    ours = (Entry("gradbook", gb.linear_cross_entropy),)
    endless = Case(
        "long_sequence", _HEAD, ("d_loss",), _eager_in_pieces, ours, Floor(_three_products_in_pieces)
    )
    yield _contest("head", TINY if settings.tiny else ENDLESS, [endless], settings, 1 / 3)
    tiny_call = replace(_loss("tiny_head", others=rivals[:1]), floor=None)
    yield replace(_contest("head", TINY if settings.tiny else FEW, [tiny_call], settings, 1 / 3), wall=True)


def losses(settings: Settings) -> Iterator[Contest]:
    """The other losses beside torch.compile on the same formula, and the per-token outputs."""
    for shape in (TINY,) if settings.tiny else MAIN_SHAPES:
        cases = [
            _loss("plain", compiled=False),
            _loss("z_loss_token_weights", (*_HEAD, "token_weights"), z_loss=1e-2),
            _logprobs("logprobs", ("d_logprobs",), Floor(three_products)),
            _logprobs("logprobs_no_grad", (), Floor(one_product)),
        ]
        yield _contest("losses", shape, cases, settings, 2 / 3)
        cases = [
            _loss("label_smoothing", label_smoothing=0.1),
            _loss("class_weights", (*_HEAD, "class_weights")),
            _loss("excluded_class", excluded_class=0),
            _loss("l2warp", l2warp=1e-3),
        ]
        yield _contest("losses", shape, cases, settings, 1 / 3)
