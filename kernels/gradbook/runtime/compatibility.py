"""Whether the installed Triton works here, and still has the private APIs that this package uses.

gradbook sets no upper bound on Triton or torch, so it must cope with versions that it was never tested on.
"""

import functools
import inspect
import operator
import warnings
from typing import Any

import torch
import triton

from gradbook.runtime import TritonUnusable

TESTED = "3.6, 3.8 and 3.9"

# The statements of `JITFunction.run` that `relaunch` repeats. A launcher takes its arguments by position,
# so a change of order would raise nothing.
_LAUNCH = (
    'kwargs.get("debug", self.debug) or knobs.runtime.debug',
    "for hook in self.pre_run_hooks:",
    "kernel_cache, kernel_key_cache, target, backend, binder = self.device_caches[device]",
    "bound_args, specialization, options = binder(*args, **kwargs)",
    "kernel.run(grid_0, grid_1, grid_2, stream, kernel.function, kernel.packed_metadata, launch_metadata, "
    "knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook, *bound_args.values()) return kernel",
)
_FROM_TORCH = ("_cuda_getDevice", "_cuda_getCurrentRawStream")

# What `interpreter` takes from Triton's interpreter, with the leading parameters that it relies on.
_INTERPRETER = {
    "_LangPatchScope.set_attr": ["self", "obj", "name", "value"],
    "_LangPatchScope.restore": ["self"],
    "_get_np_dtype": ["tt_dtype"],
    "_patch_builtin": ["pkg", "builder", "scope"],
    "_patch_lang_core": ["lang", "scope"],
    "_patch_lang_tensor": ["tensor", "scope"],
    "InterpretedFunction": ["fn"],
    "InterpretedFunction.run": ["self", "args", "grid", "warmup"],
    "InterpretedFunction.rewrite": ["self"],
    "InterpreterBuilder.binary_op": ["self", "lhs", "rhs", "op"],
    "InterpreterBuilder.cast_impl": ["self", "src", "dst_type"],
    "InterpreterBuilder.create_dot": ["self", "a", "b"],
    "InterpreterBuilder.create_masked_load": ["self", "ptrs", "mask", "other"],
    "InterpreterBuilder.create_masked_store": ["self", "ptrs", "value", "mask"],
    "TensorHandle": ["data", "dtype"],
    "TensorHandle.get_element_ty": ["self"],
    "interpreter_builder.options.sanitize_overflow": [],
}


def check_driver() -> None:
    """Start Triton's GPU driver, which compiles a C module the first time. Raises `TritonUnusable`."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # no compiler, no Python.h and no libcuda each raise another kind
        raise TritonUnusable(
            "gradbook cannot start Triton on this GPU. Triton needs a C compiler and Python's headers: on "
            "Debian or Ubuntu, `apt-get install gcc python3-dev`, or set CC. Inside `with "
            f'gradbook.backend("reference"):` the ops run without it. Triton said: {error}'
        ) from error


@functools.cache
def can_relaunch() -> bool:
    """Whether `relaunch` is safe with these versions. If not, it warns once. Called for each GPU launch."""
    check_driver()
    try:
        source = " ".join(inspect.getsource(triton.JITFunction.run).split())
    except (AttributeError, OSError, TypeError):
        source = ""
    if all(line in source for line in _LAUNCH) and all(hasattr(torch._C, name) for name in _FROM_TORCH):
        return True
    warnings.warn(
        f"gradbook does not know the launcher of Triton {triton.__version__} with torch {torch.__version__}, "
        "so it uses Triton's public one. Results are the same, and each launch takes a little longer.",
        stacklevel=2,
    )
    return False


def check_interpreter(module: Any) -> None:
    """Raises `TritonUnusable` if Triton's interpreter, `module`, is not as this package uses it."""

    def has(name: str, parameters: list[str]) -> bool:
        try:
            member = operator.attrgetter(name)(module)
        except AttributeError:
            return False
        return not parameters or list(inspect.signature(member).parameters)[: len(parameters)] == parameters

    if changed := [name for name, parameters in _INTERPRETER.items() if not has(name, parameters)]:
        raise TritonUnusable(
            f"gradbook cannot interpret kernels with Triton {triton.__version__}, whose interpreter has "
            f"changed: {', '.join(changed)}. Compiled kernels and the reference backend do not need it. "
            f"The interpreter was tested with Triton {TESTED}."
        )
