"""Compiler options that are set for every kernel, so that a change of Triton's defaults changes no result."""

from typing import Any

# a·b + c as one instruction, with one rounding. It is Triton's default up to 3.9, and not from 3.10 on.
_PINNED = {"enable_fp_fusion": True}


def pinned(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A launch's named arguments, with each pinned option that it does not set itself."""
    return _PINNED | kwargs
