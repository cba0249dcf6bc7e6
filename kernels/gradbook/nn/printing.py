"""What a module shows of its options when it is printed."""

from typing import Any

from torch import Tensor


def changed_options(values: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """`name=value` for each value that is not its default."""
    return [
        f"{name}=tensor{list(value.shape)}" if isinstance(value, Tensor) else f"{name}={value!r}"
        for name, default in defaults.items()
        if isinstance(value := values[name], Tensor) or value != default
    ]
