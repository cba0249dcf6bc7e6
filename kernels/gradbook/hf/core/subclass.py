"""How one module is changed: it is given a subclass, as `parametrize` and FSDP2 do it.

The subclass has the name of the class, and hands one method to the `Override` stored on the module. Neither
refers back to the module, so copies are independent and `del` frees it. The instance's `forward` stays free
for accelerate, TRL and Hub kernels, which all write there.
"""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from gradbook.hf.core.override import Override

_KEY = "_gradbook"  # in a module's `__dict__`: its override


def override_of(module: Any) -> Any:
    """The override on `module`, or None."""
    return module.__dict__.get(_KEY)


def attach(module: nn.Module, override: "Override") -> None:
    """Make `module` hand its method to `override`."""
    kind: type = type(module)
    if not is_ours(inspect.unwrap(getattr(kind, override.method))):
        module.__class__ = _subclass(kind, override.method)
    module.__dict__[_KEY] = override


def detach(module: nn.Module) -> None:
    """If another library has since added a subclass of its own, ours stays, and passes every call on."""
    del module.__dict__[_KEY]
    module.__class__ = vars(type(module)).get("_gradbook_base", type(module))


def is_ours(function: Any) -> bool:
    """Whether `function` is the method of one of these subclasses."""
    return getattr(function, "__globals__", None) is globals()


def stock_class(module: Any, method: str = "forward") -> Any:
    """The class that has the model's own code for `method`."""
    kind = type(module)
    return kind._gradbook_base if is_ours(getattr(kind, method, None)) else kind


def subclass_named_like(base: type, members: dict[str, Any]) -> Any:
    """transformers saves a model's class name, and looks classes up by name and module."""
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (base,), names | members)  # type: ignore[misc]


@functools.cache
def _subclass(base: Any, name: str) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        override, stock = self.__dict__.get(_KEY), getattr(base, name)
        return stock(self, *args, **kwargs) if override is None else override.enter(self, stock, args, kwargs)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Notices a call that never reaches `method`."""
        if torch.compiler.is_compiling() or (override := self.__dict__.get(_KEY)) is None:
            return base.__call__(self, *args, **kwargs)
        if "forward" in self.__dict__:
            override.displace_hub_kernel(self)
        visits = override.visits
        output = base.__call__(self, *args, **kwargs)
        if override.visits == visits:
            override.bypassed(self)
        return output

    def train(self: Any, mode: bool = True) -> Any:
        if mode and (override := self.__dict__.get(_KEY)) is not None:
            override.before_training(self)
        return base.train(self, mode)

    def reduce(self: Any, protocol: int) -> Any:
        """pickle would look the subclass up by name, and find its base."""
        if type(self) is not subclass:
            return base.__reduce_ex__(self, protocol)
        return _empty, (base, name), self.__getstate__()

    def setstate(self: Any, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        if (override := self.__dict__.get(_KEY)) is not None:
            override.loaded(self)

    members: dict[str, Any] = {
        "__call__": call,
        "train": train,
        "__reduce_ex__": reduce,
        "__setstate__": setstate,
    }
    if any(kind.__name__ == "GradientCheckpointingLayer" for kind in base.__mro__):
        members["gradient_checkpointing"] = property(_checkpoints_itself, _set_checkpointing)
    subclass = subclass_named_like(base, {**members, "_gradbook_base": base, "_gradbook_method": method})
    setattr(subclass, name, _described_as(getattr(base, name), method))  # `__init_subclass__` would wrap it
    return subclass


def _checkpoints_itself(layer: Any) -> bool:
    """A budget takes the place of a layer's own setting, which stays in its `__dict__` for `undo`."""
    own = layer.__dict__
    has_budget = getattr(own.get(_KEY), "kind", None) == "memory" and "forward" not in own
    return own.get("gradient_checkpointing", False) and not has_budget


def _set_checkpointing(layer: Any, value: bool) -> None:
    layer.__dict__["gradient_checkpointing"] = value


def _empty(base: type, name: str) -> Any:
    """Pickles name this function."""
    return object.__new__(_subclass(base, name))


def _described_as(stock: Any, method: Any) -> Callable[..., Any]:
    """Trainer and `generate` read the signature. accelerate would follow `__wrapped__`, and skip `method`."""
    functools.update_wrapper(method, stock)
    del method.__wrapped__
    method.__signature__ = inspect.signature(stock)
    return method
