"""A shorter way to launch a kernel that Triton has already compiled.

A small training step waits for the host, and `kernel[grid](...)` spends about a third of its time on settings
and hooks that rarely change. Here Triton still sorts the arguments into their kinds (dtype, alignment,
constants), so the same binary runs. The first launch of each kind, and any launch that a profiler hook or
debug mode is watching, goes the long way. This takes private APIs, so `launch` comes here only if
`compatibility.can_relaunch` finds them unchanged.
"""

from typing import Any

import torch
from triton import JITFunction, knobs

from gradbook.runtime.options import pinned

_compiled: dict[tuple[Any, ...], Any] = {}


def relaunch(kernel: JITFunction, grid: tuple[int, ...], device: int, /, *args: Any, **kwargs: Any) -> None:
    """`kernel[grid](*args, **kwargs)`, on the current stream of `device`, which is the current device."""
    runtime = knobs.runtime
    if runtime.debug or kernel.pre_run_hooks or getattr(runtime.launch_enter_hook, "calls", True):
        kernel[grid](*args, **pinned(kwargs))
        return
    bind = kernel.device_caches[device][4]  # one for each kernel and device
    values, kinds, options = bind(*args, **kwargs)
    key = (bind, *kinds, *options.items())
    binary = _compiled.get(key)
    if binary is None:
        _compiled[key] = kernel[grid](*args, **pinned(kwargs))
        return
    x, y, z = (*grid, 1, 1)[:3]
    stream = torch._C._cuda_getCurrentRawStream(device)
    binary.run(x, y, z, stream, binary.function, binary.packed_metadata, None, None, None, *values.values())
