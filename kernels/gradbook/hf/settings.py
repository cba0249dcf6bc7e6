"""The arguments of `patch` and `patch_trainer`, and their checks."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradbook.hf.layers import table
from gradbook.ops.core.checks import check_choice, check_flag, check_integer

_HEAD_OPTIONS = ("workspace_bytes", "accumulate_fp32", "skip_ignored")


class Settings(NamedTuple):
    """The arguments of `patch`."""

    norm: bool = True
    rope: bool = True
    mlp: bool = True
    head: bool = True
    fuse_evaluation: bool = False
    fuse_compiled: bool = False
    head_options: Mapping[str, Any] | None = None
    strict: bool = False
    adapter: bool = True
    pack: bool = False
    replay: bool = False
    activation_bytes: float | str | None = None
    offload: bool = False
    trust_code: bool = False
    attention: bool = True
    linear_attention: bool = True
    fp8: bool = False

    def check(self, op: str) -> None:
        """Raise `TypeError` or `ValueError` for a bad argument. The message starts with `op`."""
        for name, default in self._field_defaults.items():
            if isinstance(default, bool):
                check_flag(op, name, getattr(self, name))
        if self.head_options is not None:
            _check_head_options(op, self.head_options)
        limit = self.activation_bytes
        problem = f'{op}: activation_bytes is {limit!r}, but must be a number of bytes, "auto" or None'
        if isinstance(limit, bool) or not isinstance(limit, numbers.Real | str | None):
            raise TypeError(problem)
        if limit not in (None, "auto") and (isinstance(limit, str) or not limit >= 0):  # type: ignore[operator]
            raise ValueError(problem)

    @property
    def has_budget(self) -> bool:
        return self.activation_bytes is not None or self.offload

    @property
    def step_options(self) -> list[str]:
        """Those of "pack" and "replay" that are on."""
        return [name for name in ("pack", "replay") if getattr(self, name)]

    @property
    def lines(self) -> dict[str, bool]:
        """The kinds that the report lists, in its order, and whether each is on."""
        lines = {kind.kind: kind.switch is None or getattr(self, kind.switch) for kind in table.LAYERS}
        lines |= {"attention": self.attention, "adapter": self.adapter, "head": self.head}
        if self.fp8:
            lines["fp8"] = True
        lines |= dict.fromkeys(self.step_options, True)
        if self.has_budget:
            lines["memory"] = True
        return lines


def _check_head_options(op: str, options: object) -> None:
    """Refuse bad options now, so that the head's ops do not refuse them in the first step."""
    if not isinstance(options, Mapping):
        raise TypeError(f"{op}: head_options is of type {type(options).__name__}, but must be a dict or None")
    for key, value in options.items():
        check_choice(op, "a key of head_options", key, _HEAD_OPTIONS)
        name = f"head_options[{key!r}]"
        if key != "workspace_bytes":
            check_flag(op, name, value)
        elif value is not None and check_integer(op, name, value) <= 0:
            raise ValueError(f"{op}: {name} is {value}, but must be a number of bytes above 0, or None")
