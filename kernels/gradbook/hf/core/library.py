"""Tells the libraries' code from a user's own.

transformers' layers keep no state in Python, and its losses read only the positions that have labels. Of a
user's own layer or loss, nothing is known.
"""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType

MODEL_LIBRARIES = frozenset({"transformers", "peft", "bitsandbytes"})
# What those call, or are wrapped by. The patch does not look inside these.
SUPPORT_LIBRARIES = sys.stdlib_module_names | {
    "accelerate",
    "causal_conv1d",
    "fla",
    "gradbook",
    "huggingface_hub",
    "kernels",
    "mamba_ssm",
    "numpy",
    "packaging",
    "torch",
    "trl",
    "typing_extensions",
}


def package_of(code: FunctionType | type) -> str:
    """The package that defines `code`. A function's `__module__` would not do, since wrappers copy it."""
    module = code.__module__ if isinstance(code, type) else code.__globals__.get("__name__", "")
    return module.partition(".")[0]


def is_library(code: FunctionType | type) -> bool:
    package = package_of(code)
    return package in MODEL_LIBRARIES or package in SUPPORT_LIBRARIES


@functools.cache
def custom_class(kind: type) -> str | None:
    """The name of `kind` or of a base of it that no library defines, if there is one."""
    return next((base.__name__ for base in kind.__mro__ if not is_library(base)), None)


def custom_callable(function: object) -> str | None:
    """The name of code that no library defines, if `function` is or wraps any."""
    for part in parts_of(function):
        if isinstance(part, FunctionType):
            name = None if is_library(part) else part.__code__.co_qualname
        else:
            name = custom_class(part if isinstance(part, type) else type(part))
        if name is not None:
            return name
    return None


def parts_of(function: object) -> Iterator[object]:
    """`function`, and the callables inside it: those of a method, a partial or a decorator."""
    parts, seen = [function], set()
    for part in parts:  # it grows meanwhile
        if callable(part) and id(part) not in seen:
            seen.add(id(part))
            yield part
            parts += _inside(part)


def _inside(function: object) -> list[object]:
    if isinstance(function, functools.partial):
        return [function.func]
    if isinstance(function, MethodType):
        return [function.__func__]
    inside = [getattr(function, "__dict__", {}).get("__wrapped__")]
    if isinstance(function, FunctionType):
        inside += [
            x for x in _closure(function) if isinstance(x, FunctionType | MethodType | functools.partial)
        ]
    return inside


def _closure(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that was never set
            continue
