"""What a Gated DeltaNet layer does between its projections: the convolution, the rule and the gated norm.

The three run as one autograd node. They read q, k, v and z where the projections left them, and write
their gradients side by side in the same way. As separate nodes, their gradients would have to be joined.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradbook.backends import implementation, use_triton
from gradbook.ops.core.autocast import product_dtype
from gradbook.ops.core.binding import Flags, Op, Tensors
from gradbook.ops.core.checks import check_float
from gradbook.ops.mixers import delta_rule, kept_solve
from gradbook.ops.mixers.causal_conv1d import causal_conv1d
from gradbook.ops.mixers.checks import check_cu_seqlens
from gradbook.ops.mixers.delta_rule import GATED_DELTA_RULE, gated_delta_rule
from gradbook_reference.delta_rule import Inputs as RuleInputs
from gradbook_reference.precision import upcast

_NAME = "gated_delta_layer"


class Heads(NamedTuple):
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int

    def channels(self) -> list[int]:
        """Those of q, of k and of v, which is their order in the convolution's weight."""
        keys = self.key_heads * self.key_dim
        return [keys, keys, self.value_heads * self.value_dim]


class Filter(NamedTuple):
    """The convolution's arguments. Its boundaries count the tokens of all rows, one row after another."""

    weight: Tensor
    bias: Tensor | None
    activation: str | None
    cu_seqlens: Tensor | None


class Norm(NamedTuple):
    """The gated norm's arguments."""

    weight: Tensor
    eps: float
    activation: str


def unpack(projected: Sequence[Tensor], heads: Heads) -> Sequence[Tensor]:
    """Views of q, k, v and z, each [batch, seq, groups, channels in a group].

    Args:
        projected: The four, as in OLMo; or q | k | v and z, as in Qwen3.5; or, as in Qwen3-Next, one tensor
            that has q | k | v | z for each key head in turn.
    """
    sizes = heads.channels()
    if len(projected) == 1:
        group = [size // heads.key_heads for size in (*sizes, sizes[2])]
        return projected[0].unflatten(2, (heads.key_heads, -1)).split(group, 3)
    if len(projected) == 2:
        projected = (*projected[0].split(sizes, 2), projected[1])
    return [x[:, :, None] for x in projected]


def gates(
    projected: Sequence[Tensor], log_rate: Tensor, dt_bias: Tensor, heads: Heads, largest_step: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The rule's g and beta, from b and a; or from one tensor that has b | a for each key head in turn."""
    if len(projected) == 1:
        projected = [x.flatten(2) for x in projected[0].unflatten(2, (heads.key_heads, -1)).chunk(2, 3)]
    b, a = projected
    beta = b.sigmoid()
    g = -upcast(log_rate).exp() * F.softplus(upcast(a) + dt_bias)
    return g, beta if largest_step == 1 else beta * largest_step


def _by_head(q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
    keys = (*q.shape[:2], heads.key_heads, heads.key_dim)
    return q.reshape(keys), k.reshape(keys), v.reshape(*v.shape[:2], heads.value_heads, heads.value_dim)


def _filters(weight: Tensor, bias: Tensor | None, heads: Heads) -> list[tuple[Tensor, Tensor | None]]:
    """The weight and the bias for each of q, k and v."""
    biases = [None] * 3 if bias is None else bias.split(heads.channels())
    return list(zip(weight.split(heads.channels()), biases, strict=True))


def convolve_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, cu_seqlens: Tensor | None
) -> Tensor:
    """`causal_conv1d`, with the arguments of a `Filter`."""
    rows = x if cu_seqlens is None else x.flatten(0, 1)[None]
    return causal_conv1d(rows, weight, bias, cu_seqlens=cu_seqlens, activation=activation).view(x.shape)


def without_norm(
    projected: Sequence[Tensor],
    g: Tensor,
    beta: Tensor,
    heads: Heads,
    conv: Filter,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The rule's output and z, with a row for each head of each token, from the public ops."""
    *parts, z = unpack(projected, heads)
    convolved = [
        convolve_rows(x.flatten(2), weight, bias, conv.activation, conv.cu_seqlens)
        for x, (weight, bias) in zip(parts, _filters(conv.weight, conv.bias, heads), strict=True)
    ]
    q, k, v = _by_head(convolved[0], convolved[1], convolved[2], heads)
    o = gated_delta_rule(q, k, v, g, beta, cu_seqlens=cu_seqlens, normalize_qk=True)
    return o.reshape(-1, heads.value_dim), z.reshape(-1, heads.value_dim)


class Settings(NamedTuple):
    fused: bool
    heads: Heads
    conv_activation: str | None
    eps: float
    gate_activation: str
    keeps_solve: bool

    def of_rule(self) -> delta_rule.Settings:
        return delta_rule.Settings(self.fused, None, True)


class Projected(NamedTuple):
    """One, two or four tensors, as `unpack` takes them."""

    first: Tensor
    second: Tensor | None = None
    third: Tensor | None = None
    fourth: Tensor | None = None

    def given(self) -> list[Tensor]:
        return [x.contiguous() for x in self if x is not None]


class Inputs(NamedTuple):
    projected: Projected
    g: Tensor
    beta: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    norm_weight: Tensor
    conv_seqlens: Tensor | None
    cu_seqlens: Tensor | None


class Outputs(NamedTuple):
    y: Tensor
    position: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    rule: delta_rule.Outputs
    rstd: Tensor


class Saved(NamedTuple):
    projected: Projected
    conv_weight: Tensor
    conv_bias: Tensor | None
    position: Tensor
    rule_inputs: RuleInputs
    rule: delta_rule.Outputs
    norm_weight: Tensor
    rstd: Tensor


class _DeltaLayer(Op[Settings, Inputs, Outputs, Saved]):
    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        if not s.keeps_solve:
            return _forward(s, inputs, GATED_DELTA_RULE.forward)
        kept_solve.forget()
        solve: list[Any] = []
        outputs = _forward(s, inputs, partial(GATED_DELTA_RULE.forward, kept=solve))
        kept_solve.keep(outputs.rule.o, s.fused, solve)
        return outputs

    def fake_forward(self, s: Settings, inputs: Inputs) -> Outputs:
        return _forward(s._replace(fused=False), inputs, GATED_DELTA_RULE.fake_forward)

    def save(self, inputs: Inputs, outputs: Outputs) -> Saved:
        rule_inputs = RuleInputs(outputs.q, outputs.k, outputs.v, inputs.g, inputs.beta, inputs.cu_seqlens)
        return Saved(
            inputs.projected, inputs.conv_weight, inputs.conv_bias, outputs.position, rule_inputs,
            outputs.rule, inputs.norm_weight, outputs.rstd,
        )  # fmt: skip

    def backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        solve = kept_solve.take(saved.rule.o, s.fused)
        return _backward(s, needs, saved, grad.y, partial(GATED_DELTA_RULE.backward, kept=solve))

    def fake_backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        return _backward(s._replace(fused=False), needs, saved, grad.y, GATED_DELTA_RULE.fake_backward)


def _forward(s: Settings, inputs: Inputs, run_rule: Callable[..., delta_rule.Outputs]) -> Outputs:
    code = implementation(s.fused)
    *parts, z = unpack(inputs.projected.given(), s.heads)
    rows = z if inputs.conv_seqlens is None else z.flatten(0, 1)[None]
    position = code.causal_conv1d.positions(rows, inputs.conv_seqlens).view(z.shape[:2])
    convolved = [
        code.causal_conv1d.forward(x, weight, bias, position, s.conv_activation)
        for x, (weight, bias) in zip(
            parts, _filters(inputs.conv_weight, inputs.conv_bias, s.heads), strict=True
        )
    ]
    q, k, v = _by_head(convolved[0], convolved[1], convolved[2], s.heads)
    rule = run_rule(s.of_rule(), RuleInputs(q, k, v, inputs.g, inputs.beta, inputs.cu_seqlens))
    z = z.unflatten(3, (-1, s.heads.value_dim))
    y, rstd = code.gated_rms_norm.forward(
        rule.o.view(z.shape), z, inputs.norm_weight, s.eps, s.gate_activation
    )
    return Outputs(y, position, q, k, v, rule, rstd)


def _backward(
    s: Settings, needs: Flags, saved: Saved, dy: Tensor, run_rule: Callable[..., Tensors]
) -> Tensors:
    code = implementation(s.fused)
    projected = saved.projected.given()
    *parts, z = unpack(projected, s.heads)
    z = z.unflatten(3, (-1, s.heads.value_dim))
    dprojected: list[Any] = [None] * 4
    dparts: Sequence[Any] = [None] * 3
    dz = None
    if any(needs.projected):  # z lies in the last. The others can wait until the rule has freed its buffers.
        dlast = projected[-1].new_empty(projected[-1].shape)
        dz = unpack([*projected[:-1], dlast], s.heads)[3].view(z.shape)
    needs_conv = any(needs.projected) or needs.conv_weight or needs.conv_bias
    needs_rule = needs_conv or needs.g or needs.beta

    o = saved.rule.o
    do, dnorm_weight = code.gated_rms_norm.backward(
        dy, o.view(z.shape), z, saved.norm_weight, saved.rstd, s.gate_activation, dz,
        (needs_rule, needs.norm_weight),
    )  # fmt: skip
    dg = dbeta = dweight = dbias = None
    if do is not None:
        wanted = RuleInputs(needs_conv, needs_conv, needs_conv, needs.g, needs.beta, False)  # type: ignore[arg-type]
        kept = GATED_DELTA_RULE.save(saved.rule_inputs, saved.rule)
        *dconvolved, dg, dbeta = run_rule(
            s.of_rule(), wanted, kept, saved.rule._replace(o=do.reshape(o.shape))
        )[:5]
        del do
    if any(needs.projected):
        dprojected[: len(projected)] = [*(x.new_empty(x.shape) for x in projected[:-1]), dlast]
        dparts = unpack(dprojected[: len(projected)], s.heads)[:3]
    if needs_conv:
        filters = _filters(saved.conv_weight, saved.conv_bias, s.heads)
        dfilters = [
            code.causal_conv1d.backward(
                dconv, x, weight, bias, saved.position, s.conv_activation, dx,
                (needs.conv_weight, needs.conv_bias),
            )
            for dconv, x, (weight, bias), dx in zip(dconvolved, parts, filters, dparts, strict=True)
        ]  # fmt: skip
        dweight, dbias = (
            None if each[0] is None else torch.cat(each) for each in zip(*dfilters, strict=True)
        )
    dprojected = [dx if need else None for dx, need in zip(dprojected, needs.projected, strict=True)]
    return *dprojected, dg, dbeta, dweight, dbias, dnorm_weight


DELTA_LAYER = _DeltaLayer(_NAME, Settings, Inputs, Outputs, Saved)


def delta_layer(
    projected: Sequence[Tensor],
    g: Tensor,
    beta: Tensor,
    heads: Heads,
    conv: Filter,
    norm: Norm,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The input of the layer's last projection, [batch, seq, channels of v]. The caller checks the shapes."""
    first = projected[0]
    for x in (*projected, g, beta, conv.weight, conv.bias, norm.weight):
        if x is not None:
            check_float(_NAME, "an operand", x, first)
    dtype = product_dtype(first)
    settings = Settings(
        use_triton(first), heads, conv.activation, norm.eps, norm.activation, kept_solve.is_recomputing()
    )
    inputs = Inputs(
        Projected(*(x.to(dtype) for x in projected)), g, beta, conv.weight, conv.bias, norm.weight,
        conv.cu_seqlens, check_cu_seqlens(_NAME, cu_seqlens, "x", first),
    )  # fmt: skip
    return DELTA_LAYER(settings, inputs).y.flatten(2)
