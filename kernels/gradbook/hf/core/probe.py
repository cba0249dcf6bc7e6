"""Runs a layer's own code on known values, without touching the layer.

A probe runs on a stand-in: a shallow copy whose weights are small random CPU tensors. So it does not matter
where the real weights are, in what dtype, or whether they are initialised, sharded or quantised.

Values alone would miss a clamp beyond the largest of them, or a dropout that happened to drop nothing. So a
probe also watches which operators run, and accepts only smooth ones. Two smooth functions that agree on many
random points, over many orders of magnitude, are the same function.
"""

import copy
import enum
import functools
import inspect
import logging
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gradbook.backends import backend
from gradbook.hf.core import library
from gradbook.hf.core.override import Decline, Facts, Path
from gradbook.hf.core.subclass import stock_class

_ARITHMETIC = (
    "add sub rsub mul div neg pow square sqrt rsqrt reciprocal exp tanh sigmoid erf silu gelu mean sum"
)
_NORMS = "linalg_vector_norm rms_norm _fused_rms_norm"
_MOVEMENT = (
    "_to_copy clone copy alias detach view _unsafe_view reshape expand squeeze unsqueeze transpose permute "
    "slice select split split_with_sizes unbind cat stack repeat "
    "empty empty_like zeros_like ones_like lift_fresh"
)
SMOOTH = frozenset(f"{_ARITHMETIC} {_NORMS} {_MOVEMENT}".split())
SCALARS = (bool, int, float, str, type(None))
CRASHED = "its code does not run in the probe"
_CONTAINERS = (list, set, dict, deque)
_SHARED = (nn.Module, nn.Parameter, ModuleType, logging.Logger, enum.Enum, type, FunctionType, MethodType)
_PARTS = {functools.partial: ("func", "args", "keywords"), MethodType: ("__func__",)}


class _OnlySmooth(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__.rstrip("_")
        if name not in SMOOTH:  # before it runs, so no random number is drawn
            random = torch.Tag.nondeterministic_seeded in op.tags
            raise Decline("it draws random numbers (dropout)" if random else f"it also computes {name}")
        return op(*args, **(kwargs or {}))


@contextmanager
def isolated() -> Iterator[None]:
    """Plain CPU arithmetic with gradients, whatever the caller has switched on. The CPU's RNG is put back."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
        backend("reference"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the layer's code. Any failure, and any operator that is not smooth, makes it unfusable."""
    try:
        with _OnlySmooth():
            return function(*args, **kwargs)
    except Decline:
        raise
    except Exception as error:
        raise Decline(crashed(error)) from error


def crashed(error: Exception, reason: str = CRASHED) -> str:
    """`reason`, for the report. The error was about a stand-in, so it goes to the debug log alone."""
    logging.getLogger("gradbook").debug(reason, exc_info=error)
    return reason


def sample(*shape: int, dtype: torch.dtype = torch.float32, decades: tuple[int, int] = (0, 0)) -> Tensor:
    """A normal sample that requires grad. Its rows are scaled by powers of ten that span `decades`."""
    x = torch.randn(shape, dtype=torch.float32)
    rows = x.view(-1, shape[-1])
    rows *= torch.logspace(*decades, len(rows), dtype=torch.float32)[:, None]
    return x.to(dtype).requires_grad_()


def check_dtype(dtype: torch.dtype, *results: Tensor) -> None:
    """A 16-bit run is not compared by value. It shows that nothing else runs and no result is widened."""
    if any(result.dtype != dtype for result in results):
        raise Decline("it changes the dtype")


def agree(theirs: Sequence[Any], ours: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether float32 outputs, and their gradients with respect to `inputs`, are equal up to rounding."""
    if len(theirs) != len(ours) or not all(map(_close, theirs, ours)):
        return False
    if not all(y.requires_grad for y in theirs):
        return False
    upstream = [torch.randn_like(y) for y in ours]
    grads = [torch.autograd.grad(ys, inputs, upstream, True, allow_unused=True) for ys in (theirs, ours)]
    return all(map(_close, *grads))


def _close(theirs: Any, ours: Tensor) -> bool:
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape or theirs.dtype != ours.dtype:
        return False
    return bool(((theirs - ours).abs() <= 1e-5 * ours.abs().amax(-1, keepdim=True)).all())


def shallow_copy(module: nn.Module) -> Any:
    """A module that shares the attributes of `module`, but not its hooks, overrides or containers."""
    result: Any = object.__new__(type(module))
    nn.Module.__init__(result)
    own = {name: x for name, x in vars(module).items() if name not in (*vars(result), "forward", "_gradbook")}
    own |= {name: vars(module)[name] for name in ("_parameters", "_buffers", "_modules")}
    if library.custom_class(stock_class(module)) is None:
        vars(result).update(
            {name: copy.copy(x) if isinstance(x, _CONTAINERS) else x for name, x in own.items()}
        )
    else:  # a user's own layer may write into any object that it holds
        vars(result).update(_private_copy(own, {}))
    return result


def _private_copy(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy, which shares modules, weights and code."""
    if id(value) in copies or isinstance(value, _SHARED):
        return copies.get(id(value), value)
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) is tuple:
        return tuple(_private_copy(x, copies) for x in value)
    if not isinstance(value, (*_CONTAINERS, np.ndarray)) and not hasattr(value, "__dict__"):
        return value
    result = copies[id(value)] = copy.copy(value)
    if isinstance(value, dict | list | deque):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            result[key] = _private_copy(value[key], copies)
    elif hasattr(value, "__dict__") and result is not value:
        vars(result).update({name: _private_copy(x, copies) for name, x in vars(value).items()})
    return result


def stand_in(module: nn.Module, facts: Facts, replace: dict[str, Any], path: Path = ()) -> Any:
    """A copy of `module` that has `replace` in place of those attributes, and notes in `facts` what it reads.

    Reading any other tensor makes it unfusable, since the op would know nothing of that tensor.
    """
    bookkeeping = vars(nn.Module()).keys()
    children, stock = {}, stock_class(module)
    original = weakref.ref(module)  # a class is a cycle, so `read` outlives the probe

    def read(self: Any, name: str) -> Any:
        module: Any = original()
        if name in replace:
            return replace[name]
        if name in module._modules and (child := module._modules[name]) is not None:
            if name not in children:
                children[name] = stand_in(child, facts, {}, (*path, name))
                facts.skipped.append(((*path, name), type(child)))
                facts.code.add_method(stock_class(child), "forward")
            return children[name].train(self.training)
        is_own = name != "forward" and name in (*vars(module), *module._parameters, *module._buffers)
        is_code = not is_own and not isinstance(getattr(type(module), name, None), SCALARS)
        if is_code and not hasattr(nn.Module, name) and inspect.isfunction(getattr(stock, name, None)):
            facts.add_helper(stock, (*path, name))
        if name in bookkeeping or name.startswith("__") or is_code:
            return object.__getattribute__(self, name)
        if not hasattr(module, name):
            _note(None, facts, (*path, name))  # the code asks whether it is there
        return _note(getattr(module, name), facts, (*path, name))

    def write(self: Any, name: str, value: Any) -> None:
        if name != "training":
            raise Decline(f"it also sets {'.'.join((*path, name))}")
        object.__setattr__(self, name, value)

    kind = type(type(module).__name__, (type(module),), {"__getattribute__": read, "__setattr__": write})
    result: Any = object.__new__(kind)
    vars(result).update(vars(nn.Module()))
    return result


def _note(value: Any, facts: Facts, path: Path) -> Any:
    if isinstance(value, Tensor):
        raise Decline(f"it also uses the tensor {'.'.join(path)}")
    is_of_an_object = isinstance(value, MethodType) and not isinstance(value.__self__, nn.Module)
    if is_of_an_object and library.custom_callable(value) is not None:  # it would run on the real object
        raise Decline(f"it also calls {'.'.join(path)}")
    if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, _CONTAINERS):
        return _Watched(value, facts, path)
    if parts := _PARTS.get(type(value)):  # equal in each layer, though the objects differ
        for name in parts:
            _note(getattr(value, name), facts, (*path, name))
    elif all(path != seen for seen, _ in facts.values):
        facts.values.append((path, copy.copy(value) if isinstance(value, _CONTAINERS) else value))
    return _read_only(value)


def _read_only(value: Any) -> Any:
    """Code that writes into a container has an effect that the op would skip. Here it raises."""
    if isinstance(value, dict):
        return MappingProxyType({key: _read_only(x) for key, x in value.items()})
    if isinstance(value, list | deque):
        return tuple(map(_read_only, value))
    return frozenset(value) if isinstance(value, set) else value


class _Watched:
    """A config, whose attributes are noted as they are read."""

    def __init__(self, *state: Any) -> None:
        vars(self)["_state"] = state

    def __setattr__(self, name: str, value: object) -> None:
        raise Decline(f"it also sets {'.'.join((*self._state[2], name))}")

    def __getattr__(self, name: str) -> Any:
        config, facts, path = self._state
        return _note(getattr(config, name), facts, (*path, name))


def required_arguments(module: nn.Module) -> int:
    """How many arguments a call to `module` needs."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return sum(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
