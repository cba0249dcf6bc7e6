"""Where a kernel runs, and the facts about that card from which launch settings follow."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import JITFunction, knobs

from gradbook.runtime.compatibility import can_relaunch
from gradbook.runtime.options import pinned
from gradbook.runtime.relaunch import relaunch
from gradbook_reference.pieces import has_values

Grid = tuple[int, ...]


class Card(NamedTuple):
    """What launch settings may depend on."""

    arch: str  # "sm90", "gfx942", ... or "interpreter"
    processors: int  # SMs: how many programs a persistent kernel starts
    warp: int  # threads in a warp


class Tile(NamedTuple):
    """The part of a matrix that one program holds at a time, and the warps that share it."""

    rows: int
    cols: int
    warps: int


PIPELINED = ("sm80", "sm90", "sm100")  # with the shared memory to fetch several turns of a loop ahead
# Few processors, so that persistent kernels go round their loops even on small inputs.
INTERPRETER = Card("interpreter", processors=3, warp=32)
# TRITON_INTERPRET=1. Our interpreter then serves GPU tensors too: Triton's own gets bfloat16 wrong.
_INTERPRET_ALL = knobs.runtime.interpret


class _Redirect(NamedTuple):
    card: Card
    run: Callable[..., None]


_redirects: list[_Redirect] = []


def card(x: Tensor) -> Card:
    """The card on which a kernel over `x` runs."""
    if _redirects:
        return _redirects[-1].card
    return _gpu(x.get_device()) if x.is_cuda and not _INTERPRET_ALL else INTERPRETER


@functools.cache
def _gpu(index: int) -> Card:
    gpu = torch.cuda.get_device_properties(index)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    return Card(arch, gpu.multi_processor_count, gpu.warp_size)


def dot_precision(gpu: Card, dtype: torch.dtype) -> str:
    """How tiles are multiplied. Three products in TF32 give float32's accuracy on the tensor cores."""
    has_tf32 = gpu.arch.startswith("sm") and int(gpu.arch[2:]) >= 80
    return "tf32x3" if dtype == torch.float32 and has_tf32 else "ieee"


@contextmanager
def redirect(card: Card, run: Callable[..., None]) -> Iterator[None]:
    """Choose settings as if on `card`, and pass each launch to `run(kernel, grid, *args, **kwargs)`.

    This is how kernels are compiled for cards that are not here. It acts on the whole process.
    """
    _redirects.append(_Redirect(card, run))
    try:
        yield
    finally:
        _redirects.pop()


def launch(kernel: JITFunction, grid: Grid, like: Tensor) -> Callable[..., Any]:
    """`kernel[grid]`, on the device that holds `like`: compiled on a GPU, interpreted on the CPU.

    Nothing runs for an empty grid, or for a tensor that has no memory (the memory meter's fake tensors).
    `like` also has the dtype that decides the precision of the kernel's float arguments.
    """
    run: Callable[..., Any]
    if 0 in grid:
        return _skip
    if _redirects:
        run = functools.partial(_redirects[-1].run, kernel, grid)
    elif type(like) is not Tensor and not has_values(like):
        return _skip
    elif _INTERPRET_ALL or not like.is_cuda:
        from gradbook.runtime.interpreter import interpret

        return functools.partial(interpret, kernel, grid)
    elif can_relaunch() and (device := like.get_device()) == torch._C._cuda_getDevice():
        run = functools.partial(relaunch, kernel, grid, device)
    else:
        run = functools.partial(_on_device, like.device, kernel[grid])
    return functools.partial(_with_exact_floats, run) if like.dtype is torch.float64 else run


def _skip(*args: Any, **kwargs: Any) -> None:
    pass


def _on_device(device: torch.device, run: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    with torch.cuda.device(device):
        run(*args, **pinned(kwargs))


def _with_exact_floats(run: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Triton passes a float as float32. For float64, floats become constants, which are exact."""

    def exact(value: Any) -> Any:
        if isinstance(value, tuple):
            items = [exact(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        return tl.constexpr(value) if isinstance(value, float) else value

    run(*map(exact, args), **{name: exact(value) for name, value in kwargs.items()})


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`, and at least 1."""
    return 1 << max(n - 1, 0).bit_length()
