"""Every public op, listed once. A listed op is held to the whole contract in `tests/contract`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

import gradbook as gb


class Size(NamedTuple):
    hidden: int
    vocab: int
    heads: int


TINY, LLAMA = Size(16, 40, 2), Size(4096, 128_256, 32)


class Op(NamedTuple):
    """`call` takes a tensor for each of `inputs`, which are keys of `SHAPES`."""

    name: str
    call: Callable
    inputs: tuple[str, ...]
    is_loss: bool = False  # its results are float32, or float64 for float64
    has_products: bool = False  # which take the autocast dtype

    def make(self, device, dtype=torch.float32, tokens=5, size=TINY, batch=2):
        """Fresh inputs. Those that can have a gradient require one."""
        return [_make(kind, SHAPES[kind](batch, tokens, size), size, device, dtype) for kind in self.inputs]

    def __call__(self, *inputs):
        """The differentiable outputs, as a list."""
        outputs = self.call(*inputs)
        return [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y.is_floating_point()]


SHAPES = {
    "x": lambda b, n, s: (b, n, s.hidden),
    "gain": lambda b, n, s: (s.hidden,),
    "head_gain": lambda b, n, s: (s.hidden // s.heads,),
    "square": lambda b, n, s: (s.hidden, s.hidden),
    "q": lambda b, n, s: (b, s.heads, n, s.hidden // s.heads),
    "k": lambda b, n, s: (b, max(s.heads // 4, 1), n, s.hidden // s.heads),
    "table": lambda b, n, s: (n, s.hidden // s.heads),
    "logits": lambda b, n, s: (b, n, s.vocab),
    "weight": lambda b, n, s: (s.vocab, s.hidden),
    "bias": lambda b, n, s: (s.vocab,),
    "target": lambda b, n, s: (b, n),
    "class_weights": lambda b, n, s: (s.vocab,),
    "token_weights": lambda b, n, s: (b, n),
}


def _make(kind, shape, size, device, dtype):
    if kind == "target":
        target = torch.randint(1, size.vocab, shape, device=device)
        target[:1, 1::3] = -100
        return target
    if kind in ("table", "class_weights", "token_weights"):
        return torch.rand(shape, device=device, dtype=dtype)
    x = torch.randn(shape, device=device, dtype=dtype)
    return (x.mul_(size.hidden**-0.5) if kind in ("weight", "square") else x).requires_grad_()


EVERY_OPTION = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01, "excluded_class": 0, "l2warp": 0.01}


def _family(loss):
    def call(*inputs):
        *inputs, w, t = inputs
        return loss(*inputs, class_weights=w, token_weights=t, return_stats=True, **EVERY_OPTION)[0]

    return call


def _head(name, op=gb.linear_cross_entropy, **keywords):
    def call(x, weight, bias, target):
        return op(x, weight, target, bias=bias, **keywords)

    return Op(name, call, ("x", "weight", "bias", "target"), True, True)


WEIGHTS = ("class_weights", "token_weights")

OPS = [
    Op("rms_norm", gb.rms_norm, ("x", "gain")),
    Op("add_rms_norm", partial(gb.add_rms_norm, round_before_weight=True), ("x", "x", "gain")),
    Op("rope", gb.rope, ("q", "k", "table", "table")),
    Op("rms_norm_rope", gb.rms_norm_rope, ("q", "k", "head_gain", "head_gain", "table", "table")),
    Op("swiglu", gb.swiglu, ("x", "x")),
    Op("geglu", gb.geglu, ("x", "x")),
    Op("geglu_exact", partial(gb.geglu, approximate="none"), ("x", "x")),
    Op("situ_glu", gb.situ_glu, ("x",)),
    Op("glu_linear", gb.glu_linear, ("x", "x", "square", "gain"), has_products=True),
    Op("logsumexp", partial(gb.logsumexp, softcap=5.0), ("logits",), True),
    Op("cross_entropy", gb.cross_entropy, ("logits", "target"), True),
    Op("cross_entropy_family", _family(gb.cross_entropy), ("logits", "target", *WEIGHTS), True),
    Op("head", gb.linear_cross_entropy, ("x", "weight", "target"), True, True),
    Op("head_family", _family(gb.linear_cross_entropy), ("x", "weight", "target", *WEIGHTS), True, True),
    _head("head_capped", softcap=5.0, z_loss=0.01, skip_ignored=False),
    _head("head_recompute", reduction="none", softcap=5.0),
    _head("linear_logprobs", gb.linear_logprobs, temperature=0.7),
    _head("linear_token_stats", gb.linear_token_stats),
    _head("causal_lm_loss", gb.causal_lm_loss),
]

every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def leaves(inputs):
    return [x for x in inputs if x.requires_grad]


def upstream_for(outputs):
    """The same gradients for the same shapes, on any device."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(y.shape, generator=generator).to(y) for y in outputs]


def run(op, inputs, upstream=None):
    """The outputs, then the gradients."""
    outputs = op(*inputs)
    gradients = torch.autograd.grad(outputs, leaves(inputs), upstream or upstream_for(outputs))
    return [*(y.detach() for y in outputs), *gradients]


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
