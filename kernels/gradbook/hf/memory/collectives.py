"""Notices a layer that exchanges data with other ranks.

Recomputing a layer repeats its collectives. If one rank recomputed it and another did not, their collectives
would pair wrongly in backward, and nothing would raise. Ranks differ in free memory, in their batches and in
their shards, so such a layer must not follow a rank's own plan.
"""

import torch.distributed as dist
from torch import nn


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class Watch:
    """Compares the count of collectives before and after a layer runs. It never communicates itself."""

    def __init__(self) -> None:
        self._before = _collectives_so_far()

    def communicates(self, layer: nn.Module) -> bool:
        """Whether running the layer again may start a collective. True when in doubt."""
        if not has_other_ranks():
            return False
        return self._before is None or self._before != _collectives_so_far() or _has_shards(layer)


def _collectives_so_far() -> int | None:
    """The collectives that this rank has started with other ranks. None if a backend keeps no count."""
    if not has_other_ranks():
        return 0
    groups = [group for group in dist.distributed_c10d._world.pg_map if group.size() > 1]
    try:
        backends = [group._get_backend(device) for group in groups for device in group._device_types]
        return sum(backend._get_sequence_number_for_group() for backend in backends)  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None


def _has_shards(layer: nn.Module) -> bool:
    """FSDP and DeepSpeed may gather a sharded weight ahead of its layer, where the watch misses it."""
    return any(hasattr(weight, "placements") or hasattr(weight, "ds_id") for weight in layer.parameters())
