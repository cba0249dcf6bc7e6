"""Random inputs for the ops of the catalogue, by kind and at any size."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

RANK = 16
EXPERTS, TOP = 3, 2


class Size(NamedTuple):
    """With no `batch`, activations are matrices with a row for each token."""

    tokens: int
    hidden: int
    intermediate: int
    vocab: int
    heads: int
    head_dim: int
    batch: int | None = None


def shapes(s: Size) -> dict[str, tuple[int, ...]]:
    """The shape of each kind of tensor."""
    rows, sequences = ((s.tokens,), 1) if s.batch is None else ((s.batch, s.tokens), s.batch)
    key_heads = max(s.heads // 4, 1)
    qkv = (2 * key_heads + s.heads) * s.head_dim
    return {
        **dict.fromkeys(["target", "token_weights", "per_token"], rows),
        **dict.fromkeys(["gate", "up"], (*rows, s.intermediate)),
        **dict.fromkeys(["bias", "class_weights"], (s.vocab,)),
        **dict.fromkeys(["ids", "probs"], (*rows, 4)),
        **dict.fromkeys(["expert_ids", "scores"], (*rows, TOP)),
        "gate_up_stack": (EXPERTS, 2 * s.intermediate, s.hidden),
        "down_stack": (EXPERTS, s.hidden, s.intermediate),
        "gate_up_codes": (EXPERTS, 2 * s.intermediate, s.hidden // 2),
        "gate_up_scales": (EXPERTS, 2 * s.intermediate, s.hidden // math.gcd(s.hidden, 64)),
        "down_codes": (EXPERTS, s.hidden, s.intermediate // 2),
        "down_exponents": (EXPERTS, s.hidden, s.intermediate // math.gcd(s.intermediate, 32)),
        "gate_up_biases": (EXPERTS, 2 * s.intermediate),
        "down_biases": (EXPERTS, s.hidden),
        "gate_up_a_stack": (EXPERTS, RANK, s.hidden),
        "lora_b_as_in_peft": (2 * s.intermediate, RANK, EXPERTS),
        "down_a_stack": (EXPERTS, RANK, s.intermediate),
        "down_b_stack": (EXPERTS, s.hidden, RANK),
        "x": (*rows, s.hidden),
        "teacher_x": (*rows, s.hidden + 8),
        "teacher_weight": (s.vocab, s.hidden + 8),
        "soft_target": (*rows, s.vocab),
        "packed": (*rows, 2 * s.intermediate),
        "logits": (*rows, s.vocab),
        "q": (sequences, s.heads, s.tokens, s.head_dim),
        "k": (sequences, key_heads, s.tokens, s.head_dim),
        "queries": (sequences, s.tokens, s.heads, s.head_dim),
        "keys": (sequences, s.tokens, key_heads, s.head_dim),
        **dict.fromkeys(["log_decays", "steps"], (sequences, s.tokens, s.heads)),
        "sinks": (s.heads,),
        "table": (s.tokens, s.head_dim),
        "gain": (s.hidden,),
        "channels": (sequences, s.tokens, s.hidden),
        "filter": (s.hidden, 4),
        "qkv": (sequences, s.tokens, qkv),
        "qkv_filter": (qkv, 4),
        "head_gain": (s.head_dim,),
        "down": (s.hidden, s.intermediate),
        "widening": (s.intermediate, s.hidden),
        "square": (s.hidden, s.hidden),
        "lora_a": (RANK, s.hidden),
        "lora_down": (RANK, s.intermediate),
        "lora_b": (s.hidden, RANK),
        "weight": (s.vocab, s.hidden),
    }


def draw(kind: str, size: Size, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
    """One tensor, on the default device. If ops have a gradient for it, it requires grad and is scaled."""
    shape = shapes(size)[kind]
    if kind in ("log_decays", "steps"):
        return torch.rand(shape, dtype=dtype).mul_(1 if kind == "steps" else -0.25).requires_grad_()
    if kind == "expert_ids":
        return torch.randint(EXPERTS, shape)
    if kind.endswith("_codes"):
        return torch.randint(256, shape, dtype=torch.uint8)
    if kind == "down_exponents":
        return torch.randint(120, 124, shape, dtype=torch.uint8)
    if kind == "gate_up_scales":
        return torch.rand(shape, dtype=dtype).mul_(3 * size.hidden**-0.5)
    if kind.endswith("_stack"):
        scale *= shape[2] ** -0.5
    if kind in ("target", "ids"):
        return torch.randint(1, size.vocab, shape)  # class 0 is the excluded class
    if kind in ("table", "class_weights", "token_weights", "probs"):
        return torch.rand(shape, dtype=dtype)
    if kind == "soft_target":
        return torch.rand(shape, dtype=dtype).mul_(2 / size.vocab)
    if kind in ("weight", "down", "widening", "teacher_weight", "square") or kind.startswith("lora"):
        scale *= shape[1] ** -0.5
    return torch.randn(shape, dtype=dtype).mul_(scale).requires_grad_(not kind.startswith("teacher"))
