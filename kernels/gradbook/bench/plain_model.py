"""The model of `examples/pretrain.py` in plain PyTorch, on that model's own parameters.

A batch is `[rows, length]`, with each token's document. That is kinder to these layers than one long row:
attention's mask is smaller, and the delta rule's loop is shorter.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from gradbook_reference.sequences import sequence_ids

CHUNK = 64


class Documents(NamedTuple):
    """For each token: its document and its position there. `mask` is attention's."""

    ids: Tensor
    positions: Tensor
    mask: Tensor | BlockMask


def documents(cu_seqlens: Tensor, rows: int, length: int, flex: bool) -> Documents:
    """With `flex`, attention is FlexAttention, which skips the blocks that the mask leaves empty."""
    ids = sequence_ids(cu_seqlens, rows * length)
    positions = torch.arange(len(ids), device=ids.device) - cu_seqlens[ids]
    ids, positions = ids.view(rows, length), positions.view(rows, length)
    if not flex:
        return Documents(ids, positions, (ids[:, None, :, None] == ids[:, None, None]).tril())

    def sees(row: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (ids[row, q] == ids[row, k]) & (k <= q)

    return Documents(ids, positions, create_block_mask(sees, rows, None, length, length, ids.device))


def norm(layer: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, layer.weight.shape, layer.weight, layer.eps)


def attention(layer: Any, x: Tensor, docs: Documents) -> Tensor:
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    q, k, v = (project(x).unflatten(2, (layer.heads, -1)).transpose(1, 2) for project in projections)
    cos, sin = layer.rotary(docs.positions[:, None])

    def turn(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return (x * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)

    if isinstance(docs.mask, BlockMask):
        out: Any = flex_attention(turn(q), turn(k), v, block_mask=docs.mask)
    else:
        out = F.scaled_dot_product_attention(turn(q), turn(k), v, docs.mask)
    return layer.o_proj(out.transpose(1, 2).flatten(2))


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, ids: Tensor) -> Tensor:
    """By chunks. The gates, the triangular solve and the state are float32, and the matmuls are not."""

    def chunks(x: Tensor) -> Tensor:  # [chunks, rows, heads, CHUNK, dim]
        return x.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4).contiguous()

    def narrow(x: Tensor) -> Tensor:
        return x.to(v.dtype)

    before = chunks(F.pad(ids, (1, -1), value=-1)[..., None, None])[..., :1, :]
    q, k, v, g, beta, ids = map(chunks, (q, k, v, g[..., None], beta[..., None], ids[..., None, None]))
    sums = g.cumsum(-2)
    decay = torch.where((ids == ids.mT).tril(), sums - sums.mT, -torch.inf).exp()
    from_start, to_end = sums.exp() * (ids == before), decay[..., -1:, :].mT
    lower = (k @ k.mT) * beta * decay
    eye = torch.eye(CHUNK, device=k.device)
    inverse = narrow(torch.linalg.solve_triangular(lower, eye, upper=False, unitriangular=True))
    us, ws = inverse @ narrow(beta * v), inverse @ narrow(beta * from_start * k)
    state = k.new_zeros(*k.shape[1:3], k.shape[-1], v.shape[-1], dtype=torch.float32)
    states, writes = [], []
    for u, w, key, kept in zip(*(x.unbind() for x in (us, ws, narrow(k * to_end), from_start)), strict=True):
        states.append(narrow(state))
        writes.append(u - w @ states[-1])
        state = state * kept[..., -1:, :] + key.mT @ writes[-1]
    out = narrow(q * from_start) @ torch.stack(states) + narrow((q @ k.mT) * decay) @ torch.stack(writes)
    return out.permute(1, 0, 3, 2, 4).flatten(1, 2)


def gated_delta_net(layer: Any, x: Tensor, docs: Documents) -> Tensor:
    def unit(x: Tensor, scale: float = 1.0) -> Tensor:
        return (x * scale * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

    qkv, taps = layer.in_proj_qkv(x), layer.conv1d.weight[:, 0]
    mixed = qkv * taps[:, -1]
    for back in range(1, taps.shape[1]):
        mixed = (
            mixed + F.pad(qkv, (0, 0, back, -back)) * (docs.positions >= back)[..., None] * taps[:, -1 - back]
        )
    q, k, v = F.silu(mixed).unflatten(2, (3, layer.key_heads, -1)).unbind(2)
    g = -layer.A_log.float().exp() * F.softplus(layer.in_proj_a(x).float() + layer.dt_bias)
    beta = layer.in_proj_b(x).float().sigmoid()
    out = delta_rule(unit(q, layer.key_dim**-0.5), unit(k), v, g, beta, docs.ids)
    return layer.out_proj(norm(layer.norm, out).flatten(2) * F.silu(layer.in_proj_z(x)))


def experts(layer: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """Sorted by expert, through PyTorch's grouped matmul."""
    top = ids.shape[-1]
    chosen, order = ids.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(layer.experts, device=x.device), right=True).int()
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    grouped = partial(torch._grouped_mm, offs=ends)
    gate, up = grouped(x.flatten(0, 1)[order // top], layer.gate_up_proj.mT).chunk(2, -1)
    out = grouped(F.silu(gate) * up, layer.down_proj.mT)[places]
    return (out.view(*ids.shape, -1) * scores[..., None]).sum(-2).to(x.dtype)


def block(layer: Any, x: Tensor, docs: Documents) -> tuple[Tensor, Tensor]:
    mix = attention if hasattr(layer.mixer, "q_proj") else gated_delta_net
    x = x + mix(layer.mixer, norm(layer.mixer_norm, x), docs)
    y = norm(layer.experts_norm, x)
    chances = layer.router(y).softmax(-1, dtype=torch.float32)
    scores, ids = chances.topk(layer.top)
    shares = torch.zeros_like(chances).scatter(-1, ids, 1 / layer.top).mean((0, 1))
    imbalance = len(shares) * (shares * chances.mean((0, 1))).sum()
    return x + experts(layer.experts, y, ids, scores), imbalance


def loss(model: Any, x: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model.head(norm(model.norm, x)).float().flatten(0, 1), targets.flatten())
