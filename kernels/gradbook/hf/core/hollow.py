"""A hollow module: a copy with a module's class and settings, whose children and weights a probe supplies.

So it does not matter where the real weights are, in what dtype, or whether they are initialised, sharded or
quantised. Nothing that a probe does to the copy reaches the module.
"""

import copy
import enum
import logging
from collections import deque
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradbook.hf.core import library
from gradbook.hf.core.subclass import KEY, stock_class

CONTAINERS = (list, set, dict, deque)
_SHARED = (nn.Module, nn.Parameter, ModuleType, logging.Logger, enum.Enum, type, FunctionType, MethodType)


def blank(kind: type) -> Any:
    """A module of that class with nothing in it. Its own `__init__` does not run."""
    result: Any = object.__new__(kind)
    object.__getattribute__(result, "__dict__").update(vars(nn.Module()))
    return result


def of(module: nn.Module, child: Callable[[str, nn.Module], object], weights: bool = False) -> Any:
    """A copy of `module` without its hooks and its override.

    Args:
        child: Gives what takes the place of each child, from its name and itself.
        weights: Whether the copy keeps the module's own parameters and buffers.
    """
    kind = stock_class(module)
    result = blank(kind)
    left_out = {*vars(result), "forward", KEY} - ({"_parameters", "_buffers"} if weights else set())
    own = {name: x for name, x in vars(module).items() if name not in left_out}
    if library.custom_class(kind) is None:
        own = {name: copy.copy(x) if isinstance(x, CONTAINERS) else x for name, x in own.items()}
    else:  # a user's own layer may write into any object that it holds
        own = _private_copy(own, {})
    vars(result).update(own)
    if "gradient_checkpointing" in own:
        result.gradient_checkpointing = False
    for name, original in module._modules.items():
        result._modules[name] = None if original is None else child(name, original)
    return result


def _private_copy(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy, which shares modules, weights and code."""
    if id(value) in copies or isinstance(value, _SHARED):
        return copies.get(id(value), value)
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) is tuple:
        return tuple(_private_copy(x, copies) for x in value)
    if not isinstance(value, (*CONTAINERS, np.ndarray)) and not hasattr(value, "__dict__"):
        return value
    result = copy.copy(value)
    copies[id(value)] = result
    if isinstance(value, dict | list | deque):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            result[key] = _private_copy(value[key], copies)
    elif hasattr(value, "__dict__") and result is not value:
        vars(result).update({name: _private_copy(x, copies) for name, x in vars(value).items()})
    return result
