"""Compile the kernels that a call would launch, for a card that need not be present."""

import re
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from gradbook.runtime.launch import Card, Grid, launch, redirect
from gradbook.runtime.options import pinned


class Target(NamedTuple):
    card: Card
    triton: GPUTarget
    shared_bytes: int  # the most shared memory that one program may use


TARGETS = {
    "sm75": Target(Card("sm75", 40, 32), GPUTarget("cuda", 75, 32), 64 * 1024),
    "sm80": Target(Card("sm80", 108, 32), GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm86": Target(Card("sm86", 82, 32), GPUTarget("cuda", 86, 32), 99 * 1024),
    "sm89": Target(Card("sm89", 128, 32), GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm90": Target(Card("sm90", 132, 32), GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm100": Target(Card("sm100", 148, 32), GPUTarget("cuda", 100, 32), 227 * 1024),
    "sm120": Target(Card("sm120", 170, 32), GPUTarget("cuda", 120, 32), 99 * 1024),
    "gfx942": Target(Card("gfx942", 304, 64), GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


class Compiled(NamedTuple):
    """One launch, compiled."""

    name: str
    grid: Grid
    kernel: Any  # Triton's CompiledKernel: `.asm["ptx"]`, `.metadata.shared`, `.hash`

    def cuobjdump(self, flag: str) -> str:
        """NVIDIA's report on the binary: `-sass` for the machine code, `-res-usage` for the resources."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(self.kernel.asm["cubin"])
            binary.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, flag, binary.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def resources(self) -> dict[str, int]:
        """`REG` is the registers of a thread, and `STACK` its spilled bytes. NVIDIA only."""
        return {name: int(n) for name, n in re.findall(r"\b(REG|STACK):(\d+)", self.cuobjdump("-res-usage"))}


@contextmanager
def compile_for(arch: str) -> Iterator[list[Compiled]]:
    """Inside the block, kernels are compiled for `arch` with the settings they would have there, not run.

    Outputs are left unwritten, so call the ops on fake tensors, which also makes real sizes free.
    """
    target = TARGETS[arch]
    launches: list[Compiled] = []

    def build(kernel: JITFunction, grid: Grid, source: ASTSource, options: Any) -> None:
        compiled = triton.compile(source, target=target.triton, options=options.__dict__)
        launches.append(Compiled(kernel.fn.__name__, grid, compiled))

    with _specialising(target, build):
        yield launches


def compile_launch(arch: str, kernel: JITFunction, grid: Grid, /, *args: Any, **kwargs: Any) -> None:
    """Compile `kernel[grid](*args, **kwargs)` for `arch`, to see that it compiles."""
    with compile_for(arch):
        launch(kernel, grid, torch.empty(0))(*args, **kwargs)


@contextmanager
def binaries_for(arch: str) -> Iterator[dict[str, set[str]]]:
    """As `compile_for`, but only collects a key for each binary that each kernel would need."""
    binaries: dict[str, set[str]] = {}

    def note(kernel: JITFunction, grid: Grid, source: ASTSource, options: Any) -> None:
        binaries.setdefault(f"{kernel.module}.{kernel.fn.__name__}", set()).add(
            source.hash() + options.hash()
        )

    with _specialising(TARGETS[arch], note):
        yield binaries


@contextmanager
def _specialising(target: Target, use: Callable[[JITFunction, Grid, ASTSource, Any], None]) -> Iterator[None]:
    backend = make_backend(target.triton)

    def specialise(kernel: JITFunction, grid: Grid, *args: Any, **kwargs: Any) -> None:
        # The steps of JITFunction.run, so that alignment and constants are specialised as in a real launch.
        kwargs = pinned(kwargs)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, signature, constants, attributes = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        use(kernel, grid, ASTSource(kernel, signature, constants, attributes), options)

    with redirect(target.card, specialise), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")  # it counts as aligned
        yield
