"""The constants and launch settings of the delta rule's kernels. They follow from the heads and the card."""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl

from gradbook.runtime.launch import INTERPRETER, PIPELINED, Card, next_power_of_2
from gradbook_reference.delta_rule import CHUNK

WIDEST_KEY = 512  # a program holds whole keys


class Heads(NamedTuple):
    heads: int  # of v
    key_heads: int
    key_width: int
    value_width: int


class Form(NamedTuple):
    """The constants of every kernel."""

    heads: int
    group: int  # heads of v for each head of q and k
    key_width: int
    value_width: int
    keys: int  # the key's width, padded to a power of two
    chunk: int
    levels: int  # log₂ chunk
    normalize: bool
    narrow: Any  # the dtype of a matmul's operands
    wide: Any  # the dtype of its sum
    splits: bool  # whether `narrow` is so short that some operands go in two parts
    precision: str  # how float32 is multiplied: "halves", or an `input_precision` of Triton's
    least_g: float  # a g below this forgets everything


class Strip(NamedTuple):
    """How a kernel walks: the value columns that it holds at a time, and the turns that it has in flight."""

    COLS: int
    STAGES: int = 1
    num_warps: int = 4


class Plan(NamedTuple):
    form: Form
    options: dict[str, int]  # of the launch of `prepare_kernel`
    scan: Strip
    reverse_scan: Strip
    pairs: Strip
    dq: Strip
    dk: Strip


def _precision(gpu: Card, dtype: torch.dtype) -> str:
    """float16 has too small a range for a state. Two parts in bfloat16 have the range, and more digits."""
    if gpu.arch in ("sm70", "sm75"):
        return "ieee"
    if dtype == torch.float16:
        return "halves"
    return "tf32x3" if dtype == torch.float32 and gpu.arch.startswith("sm") else "ieee"


def _form(gpu: Card, dtype: torch.dtype, h: Heads, normalize: bool, chunk: int) -> Form:
    splits = dtype == torch.bfloat16
    wide = tl.float64 if dtype == torch.float64 else tl.float32
    return Form(
        heads=h.heads,
        group=h.heads // h.key_heads,
        key_width=h.key_width,
        value_width=h.value_width,
        keys=_padded(h.key_width),
        chunk=chunk,
        levels=chunk.bit_length() - 1,
        normalize=normalize,
        narrow=tl.bfloat16 if splits else wide,
        wide=wide,
        splits=splits,
        precision=_precision(gpu, dtype),
        least_g=-750.0 if dtype == torch.float64 else -100.0,
    )


def _padded(width: int) -> int:
    return max(next_power_of_2(width), 16)


@functools.cache
def plan_for(gpu: Card, dtype: torch.dtype, h: Heads, normalize: bool, is_one_sequence: bool = False) -> Plan:
    if h.key_width > WIDEST_KEY:
        raise ValueError(
            f"gated_delta_rule: q and k have heads of size {h.key_width}, but the Triton kernels take at "
            f"most {WIDEST_KEY}; use backend 'reference'"
        )
    keys, is_bf16 = _padded(h.key_width), dtype == torch.bfloat16
    # Chunks of 64 use Hopper's wide matmuls, which ptxas 12 miscompiles in some loops over narrow tiles.
    # So they serve only the usual widths.
    is_usual = gpu.arch == "sm90" and h.key_width in (64, 96, 128) and h.value_width % 64 == 0
    has_an_sm_each = is_one_sequence and h.heads * h.value_width // 32 <= gpu.processors  # of a narrow scan
    if is_usual and dtype == torch.float16 and keys == 128:  # it spills, but has half as many states
        form = _form(gpu, dtype, h, normalize, CHUNK)
        narrow = Strip(32, 2)
        reverse_scan = Strip(32, 2, 8) if has_an_sm_each else narrow
        return Plan(form, {"num_warps": 4}, narrow, reverse_scan, narrow, narrow, Strip(16, 2))
    if is_usual and is_bf16:
        form = _form(gpu, dtype, h, normalize, CHUNK)
        narrow = Strip(32, 3)
        # A narrow scan takes less time for a turn, but two of them take more than a wide one.
        scan = narrow if has_an_sm_each else Strip(64, 3)
        options = {"num_warps": 4, "maxnreg": 168}  # three programs fit in an SM, and hide each other's waits
        return Plan(form, options, scan, narrow, narrow, narrow, narrow)
    if gpu is INTERPRETER:  # a turn of a loop costs milliseconds there, whatever its size
        strip = Strip(min(_padded(h.value_width), 128))
        return Plan(_form(gpu, dtype, h, normalize, CHUNK), {}, strip, strip, strip, strip, strip)
    is_light = keys <= 256 if is_bf16 else keys <= 128 and _precision(gpu, dtype) == "halves"
    if is_bf16:
        chunk = 32 if is_light else 16
    else:  # 32 spills registers, which is worth it only where backward's states would be large
        chunk = 32 if keys == 128 and dtype != torch.float64 else 16
    warps = 4 if is_light and keys <= 128 else 8
    stages = 2 if is_light and gpu.arch in PIPELINED else 1
    strip = Strip(min(_padded(h.value_width), 32 if is_light else 16), stages, warps)
    by_key = strip if is_bf16 else Strip(16, stages, 8)
    form = _form(gpu, dtype, h, normalize, chunk)
    return Plan(form, {"num_warps": warps}, strip, strip, strip, by_key, by_key)
