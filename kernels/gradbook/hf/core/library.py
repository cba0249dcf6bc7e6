"""Tells the libraries' code from a user's own.

transformers' layers keep no state in Python, and its losses read only the positions that have labels. Of a
user's own layer or loss, nothing is known.
"""

import functools
import sys
from collections.abc import Iterator
from types import BuiltinMethodType, FunctionType, MethodType

from torch import nn

MODEL_LIBRARIES = frozenset({"transformers", "peft", "bitsandbytes"})
# What those call, or are wrapped by. The patch does not look inside these.
SUPPORT_LIBRARIES = sys.stdlib_module_names | {
    "accelerate",
    "causal_conv1d",
    "fla",
    "gradbook",
    "huggingface_hub",
    "mamba_ssm",
    "numpy",
    "packaging",
    "torch",
    "trl",
    "typing_extensions",
}
# Hugging Face's `kernels`. Many users have a module of that name too.
_HUB_KERNELS = ("kernels._", "kernels.layer.")


def _module_of(code: FunctionType | type) -> str:
    """A function's `__module__` would not do, since wrappers copy it."""
    return code.__module__ if isinstance(code, type) else code.__globals__.get("__name__", "")


def is_support(code: FunctionType | type) -> bool:
    module = _module_of(code)
    return module.partition(".")[0] in SUPPORT_LIBRARIES or module.startswith(_HUB_KERNELS)


def is_library(code: FunctionType | type) -> bool:
    return is_support(code) or _module_of(code).partition(".")[0] in MODEL_LIBRARIES


@functools.cache
def custom_class(kind: type) -> str | None:
    """The name of `kind` or of a base of it that no library defines, if there is one."""
    for base in kind.__mro__:
        if not is_library(base):
            return base.__name__
    return None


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
    parts = [function]
    seen = set()
    for part in parts:  # it grows meanwhile
        if callable(part) and id(part) not in seen:
            seen.add(id(part))
            yield part
            parts += _inside(part)


def _inside(function: object) -> list[object]:
    if isinstance(function, functools.partial):
        return [function.func]
    if isinstance(function, MethodType | BuiltinMethodType):
        owner = function.__self__  # in `MyFunction.apply`, only this is the user's
        return [getattr(function, "__func__", None), None if isinstance(owner, nn.Module) else owner]
    inside = [getattr(function, "__dict__", {}).get("__wrapped__")]
    if isinstance(function, FunctionType):
        functions = FunctionType | MethodType | functools.partial
        inside += [x for x in closure_of(function).values() if isinstance(x, functions)]
    return inside


def closure_of(function: FunctionType) -> dict[str, object]:
    """The variables that `function` takes from the function around it."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # it was never set
            continue
    return found
