"""Triton's interpreter, switched on for one launch.

`TRITON_INTERPRET=1` would do it for the whole process and stop all real compilation. This module instead
patches Triton for the length of a launch, which takes private APIs. They are all used here and nowhere else,
and a launch that fails names those that Triton has changed. Another thread must not compile a Triton kernel
meanwhile.
"""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton import JITFunction
from triton.language.extra.cuda import libdevice
from triton.runtime import interpreter as private

from gradbook.runtime.compatibility import check_interpreter

_lock = threading.RLock()


class Access(NamedTuple):
    """One `tl.load` or `tl.store` by one program, without its masked lanes."""

    kernel: str
    kind: str  # "load" or "store"
    program: tuple[int, int, int]
    addresses: np.ndarray
    itemsize: int


_watchers: list[Callable[[Access], None]] = []
_launch_hooks: list[Callable[..., None]] = []
_poisons: list[float] = []


def watch(watcher: Callable[[Access], None]) -> AbstractContextManager[None]:
    """Report every memory access of the kernels that are interpreted inside the block."""
    return _pushed(_watchers, watcher)


def before_each_launch(hook: Callable[..., None]) -> AbstractContextManager[None]:
    """Inside the block, call `hook` with the arguments of each `interpret`, before Triton is patched."""
    return _pushed(_launch_hooks, hook)


def poison(value: float) -> AbstractContextManager[None]:
    """Inside the block, a masked load without `other` gives `value`, or an extreme integer, and not 0."""
    return _pushed(_poisons, value)


@contextmanager
def _pushed(stack: list[Any], item: Any) -> Iterator[None]:
    # A GPU's backward would run on another thread, and wait there for the lock.
    with _lock, torch.autograd.set_multithreading_enabled(False):
        stack.append(item)
        try:
            yield
        finally:
            stack.pop()


def interpret(kernel: JITFunction, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Run `kernel[grid](*args, **kwargs)` on the CPU, one program after another."""
    with _lock, np.errstate(all="ignore"), warnings.catch_warnings():  # a GPU makes inf and NaN silently
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        for hook in _launch_hooks:
            hook(kernel, grid, *args, **kwargs)
        with _patches() as patches:
            _allow_helpers(patches)
            _skip_overflow_checks(patches)
            _mend_indexing(patches)
            _mend_comparisons(patches)
            _mend_bfloat16(patches)
            _mend_fp8(patches)
            _allow_picking_bytes(patches)
            if _poisons:
                _poison_masked_lanes(patches, _poisons[-1])
            if _watchers:
                _report_accesses(patches, kernel.fn.__name__)
            _interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **kwargs)


@contextmanager
def _patches() -> Iterator[Any]:
    """A scope whose patches are undone at the end of the block."""
    try:
        patches = private._LangPatchScope()
        try:
            yield patches
        finally:
            patches.restore()
    except Exception:
        check_interpreter(private)
        raise


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return private.InterpretedFunction(function)


def _allow_helpers(patches: Any) -> None:
    """Let a kernel call other `@triton.jit` functions: ours, and Triton's own, such as `tl.sum`."""

    def call(helper: JITFunction, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(helper.fn).rewrite()(*args, **kwargs)

    patches.set_attr(JITFunction, "__call__", call)
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):  # the method forms: x.sum()
            patches.set_attr(tl.tensor, name, functools.partialmethod(functools.partial(call, member)))
    private._patch_builtin(tl.core, private.interpreter_builder, patches)
    private._patch_lang_core(tl.core, patches)


def _skip_overflow_checks(patches: Any) -> None:
    """They take a fifth of the time, and outside debug mode their results are thrown away."""
    builder = private.interpreter_builder
    patches.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


def _mend_indexing(patches: Any) -> None:
    """`range(n)` on a kernel's scalar fails with Triton 3.6 and NumPy 2.4 or later."""
    original = private._patch_lang_tensor

    def patch_tensor(tensor: type, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    patches.set_attr(private, "_patch_lang_tensor", patch_tensor)


def _mend_comparisons(patches: Any) -> None:
    """Make a comparison's result a boolean. The interpreter labels it with the dtype of the operands.

    A scalar's comparison takes that dtype when it is spread over a tile, as in `(row < n) & (first < width)`.
    Triton 3.9 refuses such a mask of integers, and every version refuses one of floats.
    """
    binary_op = private.InterpreterBuilder.binary_op

    def labelled(builder: Any, *args: Any) -> Any:
        result = binary_op(builder, *args)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    patches.set_attr(private.InterpreterBuilder, "binary_op", labelled)


def _mend_bfloat16(patches: Any) -> None:
    """Round to nearest as a GPU does, where the interpreter truncates, and multiply bfloat16 matrices.

    Other arithmetic on bfloat16 stays wrong in the interpreter, so kernels upcast right after each load.
    """
    Builder = private.InterpreterBuilder
    cast, dot = Builder.cast_impl, Builder.create_dot

    def widen(value: Any) -> Any:
        if value.dtype.scalar != tl.bfloat16:
            return value
        return private.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(builder: Any, value: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return cast(builder, widen(value), dtype)
        wide = np.array(widen(value).data, dtype=np.float32)
        bits = wide.view(np.uint32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return private.TensorHandle(
            np.where(np.isnan(wide), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16
        )

    patches.set_attr(Builder, "cast_impl", rounding_cast)
    patches.set_attr(
        Builder, "create_dot", lambda builder, a, b, *rest: dot(builder, widen(a), widen(b), *rest)
    )


def _mend_fp8(patches: Any) -> None:
    """Convert to and from FP8 as a GPU does: to the nearest even, saturating, and keeping NaN."""
    formats = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
    Builder = private.InterpreterBuilder
    convert, cast, dot = Builder.create_fp_to_fp, Builder.cast_impl, Builder.create_dot

    def widen(value: Any) -> Any:
        if value.dtype.scalar.name not in formats:
            return value
        wide = torch.tensor(value.data).view(formats[value.dtype.scalar.name]).float()
        return private.TensorHandle(wide.numpy(), tl.float32)

    def rounding_convert(builder: Any, value: Any, dtype: Any, *rest: Any) -> Any:
        if dtype.scalar.name in formats:
            narrow = formats[dtype.scalar.name]
            largest = torch.finfo(narrow).max
            wide = torch.tensor(cast(builder, value, tl.float32).data).clamp(-largest, largest)
            return private.TensorHandle(wide.to(narrow).view(torch.uint8).numpy(), dtype.scalar)
        if value.dtype.scalar.name in formats:
            return cast(builder, widen(value), dtype)
        return convert(builder, value, dtype, *rest)

    patches.set_attr(Builder, "create_fp_to_fp", rounding_convert)
    patches.set_attr(
        Builder, "create_dot", lambda builder, a, b, *rest: dot(builder, widen(a), widen(b), *rest)
    )


def _allow_picking_bytes(patches: Any) -> None:
    """CUDA's `byte_perm`: four of the eight bytes of two words, by the lowest nibbles of a third."""

    def byte_perm(low: Any, high: Any, codes: Any) -> Any:
        choices = np.stack([low.handle.data, high.handle.data], -1).view(np.uint8)
        places = codes.handle.data[..., None] >> np.arange(0, 16, 4) & 7
        picked = np.ascontiguousarray(np.take_along_axis(choices, places, -1)).view(np.int32)[..., 0]
        return tl.tensor(private.TensorHandle(picked, tl.int32), codes.type)

    patches.set_attr(libdevice, "byte_perm", byte_perm)


def _poison_masked_lanes(patches: Any, value: float) -> None:
    load = private.InterpreterBuilder.create_masked_load

    def poisoned_load(builder: Any, pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        if other is None:
            dtype = pointers.get_element_ty()
            stored = private._get_np_dtype(dtype)
            fill: Any = value
            if dtype == tl.bfloat16:  # held as its bits
                fill = np.float32(value).view(np.uint32) >> 16
            elif np.issubdtype(stored, np.integer):
                fill = np.iinfo(stored).min if value < 0 else np.iinfo(stored).max
            other = private.TensorHandle(np.full(pointers.data.shape, fill, stored), dtype)
        return load(builder, pointers, mask, other, *args, **kwargs)

    patches.set_attr(private.InterpreterBuilder, "create_masked_load", poisoned_load)


def _report_accesses(patches: Any, kernel: str) -> None:
    Builder = private.InterpreterBuilder
    load, store = Builder.create_masked_load, Builder.create_masked_store

    def report(kind: str, builder: Any, pointers: Any, mask: Any) -> None:
        live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        itemsize = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        for watcher in _watchers:
            watcher(Access(kernel, kind, builder.grid_idx, pointers.data[live], itemsize))

    def watched_load(builder: Any, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        report("load", builder, pointers, mask)
        return load(builder, pointers, mask, *args, **kwargs)

    def watched_store(builder: Any, pointers: Any, value: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        report("store", builder, pointers, mask)
        return store(builder, pointers, value, mask, *args, **kwargs)

    patches.set_attr(Builder, "create_masked_load", watched_load)
    patches.set_attr(Builder, "create_masked_store", watched_store)
