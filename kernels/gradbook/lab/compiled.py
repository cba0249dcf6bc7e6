"""What the compiler makes of a kernel, read without a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gradbook.backends import backend
from gradbook.lab.strictness import cause_of


class Binary(NamedTuple):
    """One launch, compiled for an NVIDIA card.

    Attributes:
        registers: The registers of each thread.
        spilled: The bytes of each thread that did not fit in its registers.
        shared: The bytes of shared memory of each program.
        ptx: The assembly that Triton hands to NVIDIA's compiler.
    """

    name: str
    grid: tuple[int, ...]
    warps: int
    registers: int
    spilled: int
    shared: int
    ptx: str


def compile_kernels(call: Callable[[], Any], arch: str = "sm90") -> list[Binary]:
    """Compile each kernel that `call()` launches for `arch`, such as "sm80" (A100) or "sm90" (H100).

    No kernel runs, so call this inside `shapes_only()`, with tensors of the real size.

    Raises:
        AssertionError: if a kernel does not compile, or needs more shared memory than the card has.
    """
    from triton.compiler import CompilationError

    from gradbook.runtime.offline import TARGETS, compile_for

    if arch not in (known := [name for name in TARGETS if name.startswith("sm")]):
        raise ValueError(f"compile_kernels: arch is {arch!r}, but must be one of {known}")
    try:
        with backend("interpret"), compile_for(arch) as launches:  # so that our ops use their kernels
            call()
    except CompilationError as error:
        raise AssertionError(f"A kernel does not compile for a GPU: {cause_of(error)}") from error
    binaries = []
    for launch in launches:
        used, built, limit = launch.resources(), launch.kernel.metadata, TARGETS[arch].shared_bytes
        if built.shared > limit:
            raise AssertionError(
                f"`{launch.name}` needs {built.shared:,} bytes of shared memory, but {arch} allows {limit:,}."
            )
        resources = built.num_warps, used["REG"], used["STACK"], built.shared
        binaries.append(Binary(launch.name, launch.grid, *resources, launch.kernel.asm["ptx"]))
    return binaries
