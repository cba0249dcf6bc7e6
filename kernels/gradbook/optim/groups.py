"""The checks on a group of parameters, whether it is new or loaded."""

import math
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradbook.optim.state import VERSION

Group = dict[str, Any]

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Options of PyTorch's AdamW that change its result, and those that only choose its code.
_UNSUPPORTED = ("amsgrad", "maximize", "differentiable")
_IDLE = ("foreach", "fused", "capturable", "decoupled_weight_decay")


def _require(group: Group, name: str, holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"AdamW: {name} is {group[name]!r}, but must be {what}")


def check_options(group: Group) -> None:
    """Raises `ValueError` for an option that is out of its range."""
    require = partial(_require, group)

    def is_size(x: Any) -> bool:
        return isinstance(x, Real) and 0 <= float(x) < math.inf

    lr, betas = group["lr"], group["betas"]
    is_scalar = isinstance(lr, Tensor) and lr.numel() == 1 and lr.is_floating_point()
    require("lr", is_scalar or is_size(lr), "at least 0, or a tensor of one float")
    is_pair = isinstance(betas, tuple | list) and len(betas) == 2
    require("betas", is_pair and all(is_size(b) and b < 1 for b in betas), "two numbers from 0 to below 1")
    require("eps", is_size(group["eps"]), "at least 0")
    require("weight_decay", is_size(group["weight_decay"]), "at least 0")
    require("moment_bits", group["moment_bits"] in (8, 16), "16 or 8")
    check_switches(group)


def check_switches(group: Group) -> None:
    """The checks that each step repeats. Written into a group later, these values would go wrong unseen."""
    norm = group["max_grad_norm"]
    is_limit = norm is None or (isinstance(norm, Real) and float(norm) > 0)
    _require(group, "max_grad_norm", is_limit, "above 0, or None")
    for name in _UNSUPPORTED:
        if group.get(name):
            raise ValueError(f"AdamW: {name}=True is not supported")


def check_weights(weights: list[Tensor]) -> None:
    """Raises `ValueError` for weights that a step would get wrong."""
    if len(set(weights)) != len(weights):
        raise ValueError("AdamW: a group holds a parameter twice")
    for weight in weights:
        if weight.requires_grad and weight.dtype not in _DTYPES:
            raise ValueError(f"AdamW: a parameter is {weight.dtype}, but must be one of {_DTYPES}")


def loaded(saved: Group, own: Group) -> Group:
    """The saved options, as a group of ours. The form of the state stays the one that was asked for."""
    version = saved.get("state_version", VERSION)
    if not isinstance(version, int) or not 1 <= version <= VERSION:
        raise ValueError(
            f"AdamW: the saved state has version {version!r}, but this gradbook reads up to {VERSION}; "
            "upgrade it"
        )
    if missing := {"lr", "betas", "eps", "weight_decay"} - saved.keys():
        raise ValueError(
            f"AdamW: the saved groups have no {sorted(missing)}, so they are another optimizer's"
        )
    if saved.get("decoupled_weight_decay") is False and saved["weight_decay"]:
        raise ValueError("AdamW: the saved state is Adam's, whose weight decay is added to the gradient")
    group = {"max_grad_norm": own["max_grad_norm"], **saved}
    group |= {"moment_bits": own["moment_bits"], "state_version": VERSION}
    check_options(group)
    return {name: value for name, value in group.items() if name not in (*_UNSUPPORTED, *_IDLE)}
