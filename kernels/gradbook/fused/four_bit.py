"""Expands a 4-bit weight in one launch, scales included. The twin of `gradbook_reference.four_bit`."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.elementary import upcast
from gradbook.fused.matrix import block
from gradbook.runtime.launch import INTERPRETER, card, launch
from gradbook_reference.four_bit import LEVELS, FourBit, FourBitStack
from gradbook_reference.pieces import ceil_div, has_values

WEIGHTS = 4096  # that one program writes


@triton.jit
def dequantise_kernel(
    PACKED, LEVELS, SCALES, SCALE_LEVELS, GROUP_SCALES, OFFSET, OUT, count,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    blocks = block(tl.program_id(0), BLOCKS)[:, None]
    exists = blocks * BLOCK < count
    scale = tl.load(SCALES + blocks, exists, other=0)
    if SCALE_LEVELS is not None:
        of_group = tl.load(GROUP_SCALES + blocks // GROUP, exists, other=0.0)
        scale = tl.load(SCALE_LEVELS + scale.to(tl.int32)) * of_group + tl.load(OFFSET)  # (eq: nested)
    pairs = blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    byte = tl.load(PACKED + pairs, pairs < (count + 1) // 2, other=0).to(tl.int32)
    first = tl.load(LEVELS + (byte >> 4)) * scale  # (eq: dequantise)
    second = tl.load(LEVELS + (byte & 15)) * scale  # (eq: dequantise)
    weights = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(OUT + weights, tl.interleave(first, second), weights < count)


def dequantise(w: FourBit, dtype: torch.dtype) -> Tensor:
    out = w.packed.new_empty(w.shape, dtype=dtype)
    *nested, group = w.nested or (None, None, None, 1)
    blocks = max((2**16 if card(out) is INTERPRETER else WEIGHTS) // w.block, 1)
    # With no fused multiply-add, the scales have the very bits that bitsandbytes gives them.
    launch(dequantise_kernel, (ceil_div(out.numel(), blocks * w.block),), out)(
        w.packed,
        w.levels,
        w.scales,
        *nested,
        out,
        out.numel(),
        group,
        w.block,
        blocks,
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["n_blocks", "first_expert"])
def dequantise_stack_kernel(
    PACKED, LEVELS, SCALES, OUT, STARTS, first_expert, n_blocks,
    MXFP4: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Each expert has `n_blocks`. It goes from the end, so that the start is in the cache for the matmul."""
    program, programs = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(n_blocks, BLOCKS)
    expert, blocks = program // programs, block(program % programs, BLOCKS)[:, None]
    if STARTS is not None:
        run = STARTS + first_expert + expert
        if tl.load(run) == tl.load(run + 1):
            return
    exists = blocks < n_blocks
    blocks += expert.to(tl.int64) * n_blocks
    scale = tl.load(SCALES + blocks, exists, 0)
    byte = tl.load(PACKED + blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], exists, 0).to(tl.int32)
    high, low = tl.load(LEVELS + (byte >> 4)), tl.load(LEVELS + (byte & 15))
    if MXFP4:  # its scale is a float32's exponent, and 2⁻¹²⁷ is the one power that is subnormal
        bits = tl.maximum(scale.to(tl.int32) << 23, 1 << 22)
        values = tl.interleave(low, high) * bits.to(tl.float32, bitcast=True)
    else:
        values = tl.interleave(high, low) * upcast(scale).to(tl.float32)
    tl.store(OUT + blocks * BLOCK + tl.arange(0, BLOCK)[None, :], values, exists)


@functools.cache
def _levels(kind: str, device: torch.device) -> Tensor:
    return torch.tensor(LEVELS[kind], dtype=torch.float32, device=device)


def dequantise_stack(w: FourBitStack, dtype: torch.dtype) -> Tensor:
    return dequantise_used(w, dtype, None, 0)


def dequantise_used(w: FourBitStack, dtype: torch.dtype, starts: Tensor | None, first_expert: int) -> Tensor:
    """Given the routes' `starts`, it leaves out each expert with no rows. `w` begins at `first_expert`."""
    out = w.packed.new_empty(w.shape, dtype=dtype)
    levels = _levels(w.kind, out.device) if has_values(out) else out.new_empty(16, dtype=torch.float32)
    experts, height, across = w.scales.shape
    size = max(out.shape[2] // max(across, 1), 2)
    blocks = (2**16 if card(out) is INTERPRETER else WEIGHTS) // size
    launch(dequantise_stack_kernel, (experts * ceil_div(height * across, blocks),), out)(
        w.packed.contiguous(), levels, w.scales.contiguous(), out, starts, first_expert, height * across,
        w.kind == "mxfp4", size, blocks, num_warps=4,
    )  # fmt: skip
    return out
