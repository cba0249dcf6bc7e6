"""The launch of a user's own Triton kernel."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def launch(kernel: Any, grid: tuple[int, ...], /, *args: object, **kwargs: object) -> None:
    """Run your own Triton kernel, as `kernel[grid](*args, **kwargs)` does, on a GPU or on the CPU.

    On a GPU the kernel is compiled, and runs on the device that holds its tensors. On the CPU it runs in
    Triton's interpreter, slowly, and the address of each `tl.load` and `tl.store` is checked first. Nothing
    runs for an empty grid, or for meta and fake tensors.

    Args:
        kernel: A function decorated with `@triton.jit`, and not with `@triton.autotune`.
        grid: The number of programs along one, two or three axes.
        args: The kernel's arguments. Its tensors must all be on one device.
        kwargs: Its named arguments, and Triton's options, such as `num_warps`.

    Raises:
        TypeError: if `kernel` or `grid` is something else.
        ValueError: if there is no tensor, or the tensors are not all on the CPU or all on one GPU.
        AssertionError: on the CPU, if a program is about to load or store outside the tensors' storage.

    Examples:
        >>> import triton
        >>> import triton.language as tl
        >>> @triton.jit
        ... def double(X, Y, n, BLOCK: tl.constexpr):
        ...     i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        ...     tl.store(Y + i, 2 * tl.load(X + i, i < n), i < n)
        >>> x, y = torch.arange(5.0), torch.empty(5)
        >>> gb.launch(double, (2,), x, y, 5, BLOCK=4)
        >>> y
        tensor([0., 2., 4., 6., 8.])
    """
    if torch.compiler.is_compiling():  # the compiler must not trace the interpreter
        return torch.compiler.disable(_launch)(kernel, grid, args, kwargs)
    return _launch(kernel, grid, args, kwargs)


def _launch(kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    from gradbook.runtime.launch import launch

    if not inspect.isfunction(getattr(kernel, "fn", None)):
        raise TypeError(
            f"launch: the kernel is a {type(kernel).__name__}, but must be decorated with @triton.jit alone"
        )
    if not (isinstance(grid, tuple) and 1 <= len(grid) <= 3 and all(type(n) is int and n >= 0 for n in grid)):
        raise TypeError(f"launch: grid is {grid!r}, but must be a tuple of one to three counts, such as (8,)")
    tensors = _tensors(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
    if not tensors:
        raise ValueError("launch: no argument is a tensor, so there is no device to run on")
    like = next((x for _, x in tensors if x.dtype is torch.float64), tensors[0][1])
    if any(x.device != like.device for _, x in tensors) or not (like.is_cuda or like.is_cpu or like.is_meta):
        places = ", ".join(f"{name} is on {x.device}" for name, x in tensors)
        raise ValueError(f"launch: {places}, but all must be on the CPU or all on one GPU")
    if like.is_cuda:
        launch(kernel, grid, like)(*args, **kwargs)
    elif like.is_cpu:
        from gradbook.runtime.bounds import confined_to

        with confined_to(tensors, grid):
            launch(kernel, grid, like)(*args, **kwargs)


def _tensors(arguments: dict[str, object]) -> list[tuple[str, Tensor]]:
    """Each tensor under its parameter's name. It may be in a tuple, or be the `base` of a descriptor."""
    found = []
    for name, value in arguments.items():
        for leaf in tree_leaves(value) if isinstance(value, tuple) else (value,):
            x = getattr(leaf, "base", leaf)
            if isinstance(x, Tensor):
                found.append((name, x))
    return found
