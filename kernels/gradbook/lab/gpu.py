"""The reader's own GPU, if there is one.

The lessons' tensors stay on the CPU, so that their code is the same everywhere. A launch takes its tensors'
storages to the GPU and brings them back, which keeps strides, offsets and aliasing as they are.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from gradbook.backends import HAS_TRITON
from gradbook.measure import traffic
from gradbook.measure.tensors import storage_key, tensors_in
from gradbook.ops.core.launch import launch
from gradbook.runtime.options import pinned
from gradbook_reference.pieces import has_values

DEVICE = "cuda"

_allowed = ContextVar("allowed", default=True)
_ran: list[str] = []  # the name of each kernel that the lab has run on the GPU


def present() -> bool:
    """Whether the lab may run kernels on a GPU."""
    return HAS_TRITON and _allowed.get() and torch.cuda.is_available()


@contextmanager
def unused() -> Iterator[None]:
    """Inside the block, the lab behaves as if there were no GPU."""
    token = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(token)


def name() -> str:
    return torch.cuda.get_device_name()


def supports(dtype: torch.dtype) -> bool:
    """False for bfloat16 on a card older than Ampere, such as Colab's T4."""
    return dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)


def half() -> torch.dtype:
    """The 16-bit type in which this card is timed."""
    return torch.bfloat16 if supports(torch.bfloat16) else torch.float16


def remark(ran: list[str]) -> str:
    """What to add to a verdict, given the kernels that ran on the GPU."""
    return f"It passed on your {name()} too." if ran else ""


def run_kernel(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> traffic.Step:
    """`kernel[grid](*args, **kwargs)` on CPU tensors, traced, with every address checked before it is used.

    A missing mask then gives a message, where a bare launch would corrupt the notebook's memory. Where there
    is a GPU the kernel then runs on that, from the same inputs, and the tensors get the GPU's results. The
    step that is returned can go to `plot_programs`, and joins any `trace` that is open.

    Raises:
        AssertionError: if a program loads or stores outside the storage of the kernel's tensors.
    """
    on_the_gpu = _prepare(kernel, grid, args, kwargs) if present() else None
    step = traffic.run_kernel(kernel, grid, *args, **kwargs)
    if on_the_gpu:
        on_the_gpu()
    return step


@contextmanager
def in_place_of_the_interpreter() -> Iterator[list[str]]:
    """Run the block's launches on the GPU. Once it has ended, the list names the kernels that ran there."""
    from gradbook.runtime.launch import redirect

    def run(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        if on_the_gpu := _prepare(kernel, grid, args, kwargs):
            on_the_gpu()
        elif all(map(has_values, tensor_arguments((args, kwargs)))):
            traffic.run_kernel(kernel, grid, *args, **kwargs)

    ran: list[str] = []
    _ran.clear()
    with redirect(_card(), run):
        yield ran
    ran += _ran


def _card() -> Any:
    from gradbook.runtime.launch import card

    with _disable_current_modes():
        return card(torch.empty(0, device=DEVICE))


def tensor_arguments(tree: Any) -> list[Tensor]:
    return tensors_in([getattr(leaf, "base", leaf) for leaf in tree_leaves(tree)])  # a descriptor has a base


def _prepare(kernel: Any, grid: tuple[int, ...], args: Any, kwargs: Any) -> Callable[[], None] | None:
    """Copy the tensors over now, and return the launch. None if they are fake, or the card lacks a dtype."""
    import triton

    from gradbook.runtime.launch import redirect

    tensors = tensor_arguments((args, kwargs))
    if not all(has_values(x) and supports(x.dtype) for x in tensors):
        return None
    homes = {storage_key(x): x.untyped_storage() for x in tensors}

    def move(leaf: Any) -> Any:
        if isinstance(getattr(leaf, "base", None), Tensor):
            leaf = copy.copy(leaf)
            leaf.base = move(leaf.base)
        if not isinstance(leaf, Tensor):
            return leaf
        view = torch.empty(0, dtype=leaf.dtype, device=DEVICE)
        return view.set_(copies[storage_key(leaf)], leaf.storage_offset(), leaf.shape, leaf.stride())

    with _disable_current_modes():  # these copies are not the kernel's memory or traffic
        copies = {
            key: torch.UntypedStorage(home.nbytes(), device=DEVICE).copy_(home) for key, home in homes.items()
        }
        moved, named = tree_map(move, (args, kwargs))

    def run() -> None:
        with _disable_current_modes(), redirect(_card(), _compiled), triton.knobs.language.scope():
            triton.knobs.language.fp32_default = "ieee"  # `tl.dot` would round float32 to tf32
            launch(kernel, grid, *moved, **named)
            for key, home in homes.items():
                home.copy_(copies[key])
        _ran.append(kernel.fn.__name__)

    return run


def _compiled(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    kernel[grid](*args, **pinned(kwargs))
