"""The wrappers that other libraries put in a model's own `forward`: accelerate's autocast, and TRL's head."""

import inspect
from types import MethodType
from typing import Any

from torch import nn

from gradbook.hf.core.subclass import is_ours, override_of

TRL_MODULE = "trl.trainer.utils"


def _is_trls(function: Any) -> bool:
    function = getattr(function, "__func__", function)
    module = getattr(function, "__globals__", {}).get("__name__")
    return module == TRL_MODULE or getattr(function, "is_trl", False)


def has_trl_forward(model: nn.Module) -> bool:
    """Whether the instance's `forward` is TRL's, or a wrapper around it."""
    forward = vars(model).get("forward")
    return forward is not None and _is_trls(inspect.unwrap(forward, stop=_is_trls))


def leads_to_the_override(forward: Any) -> bool:
    """Whether `forward` wraps the subclass's method, or is TRL's, which takes no loss from the logits."""
    inner = inspect.unwrap(forward, stop=_is_trls)
    return _is_trls(inner) or is_ours(inner)


def _is_wrapped(forward: object) -> bool:
    return getattr(forward, "__globals__", None) is globals()


def wrap(model: nn.Module) -> None:
    """Put the override around the instance's `forward`, which would never reach it."""
    forward = vars(model)["forward"]
    if _is_wrapped(forward):  # the model is a copy
        return
    is_method = isinstance(forward, MethodType) and forward.__self__ is model

    def unbound(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    inner = forward.__func__ if is_method else unbound

    def outer(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        override = override_of(self)
        if override is None:
            return inner(self, *args, **kwargs)
        return override.enter_wrapper(self, inner, args, kwargs, opaque=not is_method)

    vars(unbound)["__wrapped__"] = forward  # to show whose code it is
    vars(outer).update(
        __wrapped__=type(
            model
        ).forward,  # accelerate unwraps a model by following this, and must keep the head
        unpatched=inner if is_method else forward,
        is_method=is_method,
        is_trl=has_trl_forward(model),
    )
    vars(model)["forward"] = MethodType(outer, model)


def unwrap(model: nn.Module) -> None:
    """Undo `wrap`, unless another library has since put its own wrapper around that."""
    outer: Any = vars(model).get("forward")
    if _is_wrapped(outer):
        vars(model)["forward"] = MethodType(outer.unpatched, model) if outer.is_method else outer.unpatched
