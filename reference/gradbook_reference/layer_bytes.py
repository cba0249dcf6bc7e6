"""What each decoder layer holds and keeps, from its shapes: Llama's layer, and those of newer families."""

from typing import NamedTuple

from gradbook_reference.budget import Decoder
from gradbook_reference.delta_rule import CHUNK

Linears = list[tuple[int, int]]  # each one's inputs and outputs


class Family(NamedTuple):
    """How a model's layers differ from Llama's.

    Attributes:
        experts: Their number, or 0 for one MLP. Each is as wide as the decoder's `intermediate`.
        active: The experts that a token meets.
        head_norms: How many of q, k and v are normalised, in that order.
        output_norms: Whether attention's output and the MLP's are normalised too, as in Gemma.
        output_gate: Whether attention's output has a gate, as in Qwen3.5.
        period: One layer in so many attends to the whole sequence.
        delta: The key heads, the value heads and the head size of the other layers' delta rule, if any.
        wide: That one layer's KV heads and head size, if it has its own. Its k and v share a projection.
    """

    experts: int = 0
    active: int = 0
    head_norms: int = 0
    output_norms: bool = False
    output_gate: bool = False
    period: int = 1
    delta: tuple[int, int, int] | None = None
    wide: tuple[int, int] | None = None


class Block(NamedTuple):
    """Half a layer, in 16 bits. All but `linears` are for one token.

    Attributes:
        kept: The bytes that it saves for backward, beside the residual stream.
        scratch: The bytes that backward holds for a moment, beside those and their gradients.
        work: The multiply-adds that a recomputation repeats.
    """

    linears: Linears
    kept: int
    scratch: int
    work: int


def weights_of(linears: Linears) -> int:
    return sum(n_in * n_out for n_in, n_out in linears)


def mixer(model: Decoder, family: Family, index: int, length: int) -> Block:
    """The attention or the delta rule of that layer, with all the layer's norms."""
    is_global = (index + 1) % family.period == 0
    if family.delta is not None and not is_global:
        block = _delta_rule(model.hidden, *family.delta)
    elif family.wide is not None and is_global:
        kv_heads, head_dim = family.wide
        block = _attention(model._replace(kv_heads=kv_heads, head_dim=head_dim), family, length, 1)
    else:
        block = _attention(model, family, length, 2)
    norms = 2 * 4 + family.output_norms * 2 * (2 * model.hidden + 4)  # each rstd, and the extra inputs
    return block._replace(kept=block.kept + norms, work=block.work + weights_of(block.linears))


def _attention(model: Decoder, family: Family, length: int, kv_projections: int) -> Block:
    q, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
    linears = [(model.hidden, q * (1 + family.output_gate)), (q, model.hidden)]
    linears += [(model.hidden, kv)] * kv_projections
    values = 2 * q + 2 * kv + family.output_gate * 3 * q  # the gate, its sigmoid and the gated output
    values += sum([q, kv, kv][: min(family.head_norms, 1 + kv_projections)])  # the norms' inputs
    statistics = model.heads + sum([model.heads, model.kv_heads, model.kv_heads][: family.head_norms])
    return Block(linears, 2 * values + 4 * statistics, 0, length * q)


def _delta_rule(hidden: int, key_heads: int, heads: int, head_dim: int) -> Block:
    v = heads * head_dim
    qkv = 2 * key_heads * head_dim + v
    values = 2 * qkv + 3 * v  # before and after the convolution; the gate, and the norm's input and output
    states = 2 * v * head_dim // CHUNK  # each chunk's state, and its gradient
    scratch = states + 4 * v + 4 * heads * CHUNK
    return Block([(hidden, qkv), (hidden, v), (v, hidden)], 2 * values + 18 * heads, 2 * scratch, 0)


def mlp(model: Decoder, family: Family) -> Block:
    """The MLP, or one expert's `linears` with the figures of all that a token meets."""
    hidden, width = model.hidden, model.intermediate
    if not family.experts:
        return Block([(hidden, width), (hidden, width), (width, hidden)], 4 * width, 0, 2 * width * hidden)
    routing = 4 * family.experts + 32 * family.active
    kept = 4 * width * family.active + 2 * hidden + routing
    scratch = 2 * (hidden + width) * family.active
    return Block([(hidden, 2 * width), (width, hidden)], kept, scratch, 2 * width * hidden * family.active)
