"""A deferred tensor: one that is not computed until it is used, since an op may not need it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

_NAMES = (
    "getitem setitem len iter bool float int neg abs lt le gt ge add radd iadd sub rsub isub mul rmul "
    "truediv rtruediv pow rpow matmul rmatmul array"
)
OPERATORS = [f"__{name}__" for name in _NAMES.split()]


class Deferred:
    """Any use computes the tensor first, except the uses that a subclass overrides."""

    switch: ClassVar[str]  # the argument of `patch` that turns it off
    had_grad: bool  # whether gradients were on when it was deferred
    value: Tensor | None

    def compute(self) -> Tensor:
        raise NotImplementedError

    def tensor(self) -> Tensor:
        """The real tensor. It is computed on first use."""
        if self.had_grad and not torch.is_grad_enabled() and is_inside_a_function():
            raise RuntimeError(
                f"gradbook.hf.patch: the model handed a {type(self).__name__} to a torch.autograd.Function, "
                f"which would lose its gradient; patch it with {self.switch}=False"
            )
        if self.value is None:
            with torch.set_grad_enabled(self.had_grad):
                self.value = self.compute()
        return self.value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*tree_map(real, args), **tree_map(real, kwargs or {}))


def is_inside_a_function() -> bool:
    """Whether an `autograd.Function`'s forward is running. Unlike `no_grad`, it turns off forward-mode AD."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def real(x: Any) -> Any:
    """`x`, computed if it was deferred."""
    return x.tensor() if isinstance(x, Deferred) else x


def _on_tensor(name: str) -> Callable[..., Any]:
    """A method that computes the tensor, and calls the tensor's method of that name."""

    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.tensor(), name)(*map(real, args), **kwargs)

    return method


for _name in (*OPERATORS, "__eq__", "__ne__"):
    setattr(Deferred, _name, _on_tensor(_name))
