"""Argument checks that every op shares. A message names the argument, what it got and what it needs."""

import math

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
PLAIN = (Tensor, torch.nn.Parameter)
_NUMBERS = (int, float, torch.SymFloat)


def check_tensor(op: str, name: str, x: Tensor, like: Tensor | None = None) -> None:
    """`x` is a dense, local tensor, on the device of `like`."""
    if type(x) not in PLAIN:
        _check_subclass(op, name, x)
    if x.layout is not torch.strided or x.is_nested:
        got = "a nested tensor" if x.is_nested else f"of layout {x.layout}"
        raise TypeError(f"{op}: {name} is {got}, but must be a dense tensor")
    if like is not None and x.device != like.device:
        raise ValueError(f"{op}: {name} is on device {x.device}, but must be on {like.device} like the input")


def check_float(op: str, name: str, x: Tensor, like: Tensor | None = None) -> None:
    """`check_tensor`, and `x` has one of the four float dtypes."""
    is_usual = type(x) in PLAIN and x.layout is torch.strided and not x.is_nested
    if not is_usual or (like is not None and x.device != like.device):
        check_tensor(op, name, x, like)
    if x.dtype not in FLOATS:
        raise TypeError(
            f"{op}: {name} has dtype {x.dtype}, but must be float64, float32, bfloat16 or float16"
        )


def check_features(op: str, name: str, x: Tensor) -> None:
    """`check_float`, and `x` has a last dimension."""
    check_float(op, name, x)
    if x.ndim == 0:
        raise ValueError(f"{op}: {name} has shape (), but must have shape [..., features]")


def check_same_shape(op: str, name: str, x: Tensor, like_name: str, like: Tensor) -> None:
    """`check_float`, and `x` has the device and the very shape of `like`: nothing is broadcast."""
    check_float(op, name, x, like)
    if x.shape != like.shape:
        raise ValueError(
            f"{op}: {name} has shape {tuple(x.shape)}, but must have the shape of {like_name}, "
            f"{tuple(like.shape)}"
        )


def is_pending(x: Tensor) -> bool:
    """Whether `x` stands for a collective's result, as tensor parallelism's outputs and gradients do."""
    return type(x).__name__ == "AsyncCollectiveTensor"


def _check_subclass(op: str, name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: {name} is of type {type(x).__name__}, but must be a torch.Tensor")
    # A wrapper subclass (sharded, quantised) has no memory of its own that a kernel could read.
    if hasattr(x, "__tensor_flatten__") and not is_pending(x):
        hint = "; pass `.to_local()`, or see gradbook.parallel" if hasattr(x, "placements") else ""
        raise TypeError(f"{op}: {name} is a {type(x).__name__}, but must be a plain torch.Tensor{hint}")


def check_constant(op: str, name: str, x: Tensor, hint: str = "") -> None:
    """`x` gets no gradient from this op, so it must not ask for one."""
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{op}: {name} requires grad, but gets no gradient from this op; detach it{hint}")


def check_number(
    op: str,
    name: str,
    value: float,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    positive: bool = False,
) -> float:
    """`value` as a float: a finite Python number within [low, high], and above 0 if `positive`."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, _NUMBERS)):
        if isinstance(value, bool | Tensor) or not hasattr(value, "__float__"):
            raise TypeError(f"{op}: {name} is of type {type(value).__name__}, but must be a Python number")
        value = float(value)  # a NumPy scalar
    if not (-math.inf < value < math.inf and low <= value <= high and (value > 0 or not positive)):
        needs = "a finite number"
        if positive:
            needs += " above 0"
        elif low > -math.inf:
            needs += f" from {low} to {high}" if high < math.inf else f", at least {low}"
        raise ValueError(f"{op}: {name} is {value}, but must be {needs}")
    return float(value)


def check_integer(op: str, name: str, value: int) -> int:
    """`value` as an int."""
    if type(value) is int:
        return value
    if isinstance(value, bool | Tensor) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{op}: {name} is of type {type(value).__name__}, but must be an int")
    return value if isinstance(value, int | torch.SymInt) else int(value)  # type: ignore[return-value]


def check_flag(op: str, name: str, value: object) -> bool:
    """`value` is True or False: a string such as "false" would count as true."""
    if not isinstance(value, bool):
        raise TypeError(f"{op}: {name} is {value!r}, but must be True or False")
    return value


def check_choice(op: str, name: str, value: object, choices: tuple[object, ...]) -> None:
    """`value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{op}: {name} is {value!r}, but must be one of {choices}")
