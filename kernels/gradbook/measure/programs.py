"""Runs a kernel in the interpreter, and notes which program touches which element of which tensor."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradbook.measure.tensors import named_tensors


class Touch(NamedTuple):
    """One `tl.load` or `tl.store`, without its masked lanes."""

    kind: str  # "load" or "store"
    program: int  # counted along the grid's first axis, then its second, then its third
    tensor: str
    shape: tuple[int, ...]
    elements: np.ndarray  # indices into the flattened tensor
    nbytes: int


class _Argument:
    def __init__(self, name: str, x: Tensor) -> None:
        storage = x.untyped_storage()
        if storage.device.type != "cpu":
            raise ValueError(f"{name} is fake or on a GPU, but a kernel is traced on small, real CPU tensors")
        self.name, self.x = name.removesuffix("_ptr"), x
        self.start, self.end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """For each slot of the storage, its index in the flattened tensor, or -1."""
        x, slots = self.x, torch.arange((self.end - self.start) // self.x.element_size())
        positions = np.full(len(slots), -1)
        own = slots.as_strided(x.shape, x.stride(), x.storage_offset()).flatten().numpy()
        positions[own] = np.arange(x.numel())
        return positions

    def slots(self, addresses: np.ndarray) -> np.ndarray:
        return (addresses - self.start) // self.x.element_size()


def observe(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> list[Touch]:
    """Interpret `kernel[grid](*args, **kwargs)`, and find which tensor each access falls in.

    Raises:
        OutOfBounds: if a program loads or stores outside the storage of the kernel's tensors.
    """
    from gradbook.runtime.bounds import confined_to, number
    from gradbook.runtime.interpreter import Access, interpret, watch

    if not hasattr(kernel, "arg_names"):
        raise TypeError(f"the kernel is a {type(kernel).__name__}, but must be decorated with @triton.jit")
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    # A tensor descriptor keeps its tensor in `base`.
    bases = {name: getattr(value, "base", value) for name, value in given.items()}
    arguments = [_Argument(name, x) for name, x in named_tensors(bases)]
    touches = []

    def watcher(access: Access) -> None:
        if access.addresses.size:
            program, addresses = number(access.program, grid), access.addresses.astype(np.int64)
            place = _locate(arguments, access.kind, addresses)
            touches.append(Touch(access.kind, program, *place, addresses.size * access.itemsize))

    with confined_to([(argument.name, argument.x) for argument in arguments], grid), watch(watcher):
        interpret(kernel, grid, *args, **kwargs)
    return touches


def _locate(
    arguments: list[_Argument], kind: str, addresses: np.ndarray
) -> tuple[str, tuple[int, ...], np.ndarray]:
    low, high = int(addresses.min()), int(addresses.max())
    owners = [argument for argument in arguments if argument.start <= low and high < argument.end]
    # A tensor that is updated in place comes twice: first as the input, then as the output.
    for owner in owners if kind == "load" else reversed(owners):
        elements = owner.positions[owner.slots(addresses)]
        if elements.min() >= 0:
            return owner.name, tuple(owner.x.shape), elements
    return f"{owners[0].name}'s storage", owners[0].positions.shape, owners[0].slots(addresses)
