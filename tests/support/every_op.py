"""The catalogue's ops as `tests/contract` calls them. A new entry of the catalogue needs no change here."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

import gradbook as gb
from gradbook.measure import catalogue
from gradbook.measure import inputs as kinds


class Size(NamedTuple):
    hidden: int
    vocab: int
    heads: int


TINY, LLAMA = Size(16, 40, 2), Size(4096, 128_256, 32)


class Op(NamedTuple):
    """`call` takes a tensor for each of `inputs`, which are kinds from `gradbook.measure.inputs`."""

    name: str
    call: Callable
    inputs: tuple[str, ...]
    is_loss: bool = False  # its results are float32, or float64 for float64
    has_products: bool = False  # which take the autocast dtype

    def make(self, device, dtype=torch.float32, tokens=5, size=TINY, batch=2):
        """Fresh inputs. Those that can have a gradient require one."""
        hidden, vocab, heads = size
        sizes = kinds.Size(tokens, hidden, hidden, vocab, heads, hidden // heads, batch)
        with torch.device(device):
            tensors = [kinds.draw(kind, sizes, dtype) for kind in self.inputs]
        if "target" in self.inputs:
            tensors[self.inputs.index("target")][:1, 1::3] = -100
        if "ids" in self.inputs:  # empty tokens, an empty slot, and an id that repeats
            ids = tensors[self.inputs.index("ids")]
            ids[..., 3], ids[1:, :, 0], ids[:1, 1::3] = ids[..., 2].clone(), -100, -100
        return tensors

    def __call__(self, *inputs):
        """The differentiable outputs, as a list."""
        outputs = self.call(*inputs)
        return [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y.is_floating_point()]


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


def _divergence(name, **keywords):
    def call(x, weight, bias, teacher_x, teacher_weight, target):
        options = {"mask": target != -100, "bias": bias, "teacher_softcap": 5.0} | keywords
        return gb.linear_divergence(x, weight, teacher_x, teacher_weight, **options)

    return Op(name, call, ("x", "weight", "bias", "teacher_x", "teacher_weight", "target"), True, True)


def _probabilities(logits, target, w, t):
    options = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01}
    return gb.cross_entropy(logits, target, class_weights=w, token_weights=t, **options)


WEIGHTS = ("class_weights", "token_weights")

# These ops are tested with more options than their entries in the catalogue have.
WITH_MORE_OPTIONS = {
    "add_rms_norm": [
        Op("add_rms_norm", partial(gb.add_rms_norm, round_before_weight=True), ("x", "x", "gain"))
    ],
    "glu_linear": [Op("glu_linear", gb.glu_linear, ("gate", "up", "down", "gain"), has_products=True)],
    "logsumexp": [Op("logsumexp", partial(gb.logsumexp, softcap=5.0), ("logits",), True)],
    "cross_entropy": [
        Op("cross_entropy", gb.cross_entropy, ("logits", "target"), True),
        Op("cross_entropy_family", _family(gb.cross_entropy), ("logits", "target", *WEIGHTS), True),
        Op("cross_entropy_probabilities", _probabilities, ("logits", "soft_target", *WEIGHTS), True),
    ],
    "linear_cross_entropy": [
        Op("head", gb.linear_cross_entropy, ("x", "weight", "target"), True, True),
        Op("head_family", _family(gb.linear_cross_entropy), ("x", "weight", "target", *WEIGHTS), True, True),
        _head("head_capped", softcap=5.0, z_loss=0.01, skip_ignored=False),
        _head("head_recompute", reduction="none", softcap=5.0),
    ],
    "linear_logprobs": [
        _head("linear_logprobs", gb.linear_logprobs, temperature=0.7),
        Op("logprobs_at_k_ids", partial(gb.linear_logprobs, softcap=5.0), ("x", "weight", "ids"), True, True),
    ],
    "linear_divergence": [
        _divergence("divergence", beta=1.0),
        _divergence("jsd", beta=0.3, reduction="none"),
    ],
    "linear_token_stats": [_head("linear_token_stats", gb.linear_token_stats)],
    "causal_lm_loss": [_head("causal_lm_loss", gb.causal_lm_loss)],
}


def contract_ops(entries):
    found = {}
    for entry in entries:
        plain = Op(
            re.sub(r"\W+", "_", entry.name), entry.ours, entry.inputs, entry.is_loss, entry.has_matmuls
        )
        found |= {op.name: op for op in WITH_MORE_OPTIONS.get(entry.function_name, [plain])}
    return list(found.values())


OPS = contract_ops(catalogue.ops())

# Sizes at which an op launches other kernels on three tokens: rows that are ragged, wide, short or long.
OTHER_PATHS = [
    (op._replace(name=f"{op.name}_{max(size)}"), size)
    for op, sizes in (
        (*WITH_MORE_OPTIONS["add_rms_norm"], [Size(769, 1, 1), Size(4100, 1, 1)]),
        (OPS[0], [Size(20480, 1, 1)]),
        (*WITH_MORE_OPTIONS["logsumexp"], [Size(1, 2**16 + 1, 1)]),
        (WITH_MORE_OPTIONS["cross_entropy"][0], [Size(1, 1000, 1), Size(1, 9001, 1)]),
        (WITH_MORE_OPTIONS["cross_entropy"][1], [Size(1, 2**16 + 16, 1)]),
    )
    for size in sizes
]

every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
# For what the ops' shared binding provides: one op in four, and the others in the full suite.
sampled_ops = pytest.mark.parametrize(
    "op", [pytest.param(op, id=op.name, marks=[pytest.mark.slow] * (i % 4 != 1)) for i, op in enumerate(OPS)]
)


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
