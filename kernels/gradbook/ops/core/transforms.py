"""Refuses what a hand-written backward cannot do, in gradbook's name.

PyTorch's own messages give advice about `setup_context` and batching rules, which a user cannot act on.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=type[torch.autograd.Function])

transforms_are_active = torch._C._are_functorch_transforms_active


def refusal(op: str, what: str = "torch.func transforms (grad, vmap, jacrev, ...)") -> NotImplementedError:
    """The error to raise."""
    return NotImplementedError(
        f"gradbook's {op} does not support {what}: its backward is written by hand. "
        "Use the op's `definition` in gradbook_reference instead."
    )


def hand_written(op: str) -> Callable[[Function], Function]:
    """Makes a `torch.autograd.Function` refuse transforms, forward mode and batched gradients as `op`."""

    def decorate(function: Any) -> Any:
        plain_apply = function.apply
        plain_backward = function.backward

        def apply(*inputs: object) -> object:
            if transforms_are_active():
                raise refusal(op)
            return plain_apply(*inputs)

        def backward(ctx: Any, *grads: torch.Tensor | None) -> object:
            try:
                return plain_backward(ctx, *grads)
            except Exception as error:  # a kernel cannot read a batched tensor; some of the reference can
                is_batched = torch._C._functorch.is_legacy_batchedtensor
                if transforms_are_active() or any(x is not None and is_batched(x) for x in grads):
                    raise refusal(op, "batched gradients (is_grads_batched, vectorize=True)") from error
                raise

        def jvp(ctx: Any, *tangents: torch.Tensor | None) -> None:
            raise refusal(op, "forward-mode derivatives (jvp)")

        function.apply = staticmethod(apply)
        function.backward = staticmethod(backward)
        function.jvp = staticmethod(jvp)
        return function

    return decorate
