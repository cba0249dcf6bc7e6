"""The convolution and the delta rule as a model's source file has them: globals that the layer calls.

transformers wraps each in a choice between a Hub kernel, fla or causal-conv1d, and its own PyTorch code,
which all promise one result. A probe runs the PyTorch code, so it does not matter what is installed.
"""

import inspect
import logging
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from gradbook.hf.core import code, library
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Keywords

CONV = "convolution"
RULE = "delta rule"
# For each function: its parameter for the boundaries, and the layer's keyword that is passed on to it.
BOUNDARIES = {CONV: ("seq_idx", "seq_idx"), RULE: ("cu_seqlens", "cu_seq_lens_q")}


class Call(NamedTuple):
    """One call of such a function, in a probe."""

    role: str
    installed: Any  # the global
    arguments: Keywords  # by name, without the boundaries
    is_bounded: bool  # whether it was given boundaries


def _callable_of(value: Any) -> Any:
    """With `kernels` installed, such a global is a module whose forward calls the function."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        return library.closure_of(type(value).forward).get("func", value)  # type: ignore[arg-type]
    return value


def _pytorch_code(value: Any) -> FunctionType | None:
    function = _callable_of(value)
    inner = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    return inner if isinstance(inner, FunctionType) else None


def _role(function: FunctionType) -> str | None:
    names = set(inspect.signature(function).parameters)
    if names >= {"g", "beta", "use_qk_l2norm_in_kernel"}:
        return RULE
    return CONV if names >= {"weight", "bias", "activation"} else None


def _helpers(function: FunctionType) -> dict[str, FunctionType]:
    """The PyTorch code of those globals of `function` that have a role, or are a model's helpers."""
    found = {}
    for name, value in code.globals_read(function).items():
        inner = _pytorch_code(value)
        if inner is None or inner is function:
            continue
        is_a_models = inner.__globals__ is function.__globals__ or ".modeling_" in inner.__module__
        if is_a_models or _role(inner) is not None:
            found[name] = inner
    return found


def calls_rule(forward: Any) -> bool:
    """Whether `forward` names a function with the arguments of a delta rule."""
    return any(_role(inner) == RULE for inner in _helpers(inspect.unwrap(forward)).values())


def recording(function: FunctionType, calls: list[Call]) -> Callable[..., Any]:
    """A copy of `function` in which those functions run their PyTorch code, and are noted in `calls`."""
    replacements = {}
    for name, inner in _helpers(function).items():
        role = _role(inner)
        installed = function.__globals__[name]
        if role is None:
            is_wrapped_by_a_user = library.custom_callable(_callable_of(installed)) is not None
            replacements[name] = installed if is_wrapped_by_a_user else recording(inner, calls)
        else:
            replacements[name] = _recorded(role, installed, inner, calls)
    return code.with_globals(function, replacements) or function


def _recorded(role: str, installed: Any, inner: FunctionType, calls: list[Call]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if library.custom_callable(_callable_of(installed)) is not None:
            raise Decline(f"its {role} is not transformers' own")
        is_bounded = kwargs.pop(BOUNDARIES[role][0], None) is not None
        arguments = inspect.signature(inner).bind(*args, **kwargs).arguments
        calls.append(Call(role, installed, dict(arguments), is_bounded))
        with _disable_current_modes():  # it masks and solves, which the layer's own code may not
            return inner(*args, **kwargs)

    return call


def parameters_of(call: Call) -> set[str]:
    """The arguments that the function takes, in any of its installed forms."""
    forms = [part for part in library.parts_of(_callable_of(call.installed)) if inspect.isfunction(part)]
    chosen = [form for form in forms if _role(form) == call.role]
    return {name for form in chosen for name in inspect.signature(form).parameters} | _chosen(call)


def _chosen(call: Call) -> set[str]:
    """The arguments of the form that transformers has chosen."""
    names: Any = library.closure_of(_callable_of(call.installed)).get("applicable_params", ())
    return set(names)


def ignores_boundaries(call: Call) -> bool:
    """Whether the installed function would run, and let one sequence see another.

    The PyTorch code takes no boundaries. Older versions of transformers drop them, and newer ones raise.
    """
    parameter, _ = BOUNDARIES[call.role]
    if not call.is_bounded:
        return True
    if parameter in parameters_of(call):
        return False
    function = _callable_of(call.installed)
    arguments = {name: x for name, x in call.arguments.items() if name != "kwargs"}
    logger = logging.getLogger(function.__globals__["__name__"])  # it would advise installing a package
    was_disabled, logger.disabled = logger.disabled, True
    try:
        function(**arguments, **{parameter: torch.zeros(1, dtype=torch.int32)})
    except ValueError:
        return False
    finally:
        logger.disabled = was_disabled
    return True


def boundaries_of(seq_idx: Tensor) -> Tensor:
    """`seq_idx`, a sequence's number for each token, as `cu_seqlens` over all rows. Most are empty."""
    starts = torch.ones_like(seq_idx, dtype=torch.bool)
    starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    begun = starts.flatten().cumsum(0)
    counts = torch.arange(1, len(begun) + 2, device=begun.device)
    return torch.searchsorted(begun, counts, out_int32=True)
