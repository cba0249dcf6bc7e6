"""Weights that are DTensors, as under FSDP2. Each rank updates its own shard, and holds its state."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from gradbook_reference.narrow import BLOCK
from gradbook_reference.pieces import ceil_div


def is_sharded(x: Tensor) -> bool:
    """Whether `x` is a DTensor. Their module is slow to import, and none exists before someone has."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def local(x: Any) -> Tensor:
    """This rank's part of `x`, or all of a plain tensor."""
    return x.to_local() if is_sharded(x) else x


def placed_like(weight: Any, x: Any) -> Tensor:
    """This rank's part of `x`, cut as `weight` is. A plain `x` is taken to be the whole tensor."""
    if not is_sharded(weight):
        return x.full_tensor() if is_sharded(x) else x
    if not is_sharded(x):
        module = sys.modules["torch.distributed.tensor"]
        x = module.distribute_tensor(x, weight.device_mesh, weight.placements, src_data_rank=None)
    elif x.placements != weight.placements:
        x = x.redistribute(weight.device_mesh, weight.placements)
    return x.to_local()


def cutting_dimensions(weight: Any) -> tuple[int, ...]:
    """The dimensions of the mesh along which ranks hold different parts."""
    placements = weight.placements if is_sharded(weight) else ()
    return tuple(i for i, placement in enumerate(placements) if not placement.is_replicate())


def shard_number(weight: Any) -> int:
    """Which part this rank holds. Ranks that hold the same part have the same number."""
    number = 0
    for i in cutting_dimensions(weight):
        number = number * weight.device_mesh.size(i) + weight.device_mesh.get_local_rank(i)
    return number


def largest_shard(weight: Any) -> int:
    """The most elements that one rank holds."""
    shape = list(weight.shape)
    for i in cutting_dimensions(weight):
        axis = weight.placements[i].dim
        shape[axis] = ceil_div(shape[axis], weight.device_mesh.size(i))
    return math.prod(shape)


def block_layout(weight: Any) -> int:
    """0 if the ranks' blocks, one after another, are those of the whole weight. Else the size of a shard."""
    cuts = cutting_dimensions(weight)
    ranks = math.prod(weight.device_mesh.size(i) for i in cuts)
    size = largest_shard(weight)
    if ranks == 1:
        return 0
    by_rows = len(cuts) == 1 and weight.placements[cuts[0]].is_shard(0)
    return 0 if by_rows and size % BLOCK == 0 and size * ranks == weight.numel() else size


def like_weight(weight: Any, part: Tensor) -> Tensor:
    """The tensor of which each rank holds that part, with the weight's shape."""
    if not is_sharded(weight):
        return part
    strides = torch.empty(weight.shape, device="meta").stride()
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        part, weight.device_mesh, weight.placements, shape=weight.shape, stride=strides
    )


def stacked(weight: Any, part: Tensor) -> Tensor:
    """The tensor that has the rows of each shard's part in turn. The parts have one size."""
    if not is_sharded(weight):
        return part
    module = sys.modules["torch.distributed.tensor"]
    placements = [p if p.is_replicate() else module.Shard(0) for p in weight.placements]
    return module.DTensor.from_local(part, weight.device_mesh, placements)
