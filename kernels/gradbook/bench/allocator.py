"""The GPU's allocator: a cap on it, and its peak."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradbook.bench.job import release_memory

GIB = 2**30


@contextmanager
def capped(limit: int | None, device: str) -> Iterator[None]:
    """In the block, the GPU's allocator may reserve at most that many bytes."""
    if limit is None or device != "cuda":
        yield
        return
    release_memory(device)
    if torch.cuda.memory_reserved() > limit:
        raise torch.OutOfMemoryError(f"the model alone reserves {torch.cuda.memory_reserved() / GIB:.1f} GiB")
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def peak_bytes() -> int:
    """The most that was allocated, and what graphs use when they run, which the allocator counts as free."""
    pools = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    idle = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    return torch.cuda.max_memory_allocated() + idle
