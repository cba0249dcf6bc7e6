"""How one module is changed: it is given a subclass, as `parametrize` and FSDP2 do it.

The subclass has the name of the class, and hands one method to the `Override` stored on the module. Neither
refers back to the module, so copies are independent and `del` frees it. The instance's `forward` stays free
for accelerate, TRL and Hub kernels, which all write there.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

KEY = "_gradbook"  # in a module's `__dict__`: its override


def refuse_data_parallel() -> None:
    """What a patched model has as its `_replicate_for_data_parallel`. Replicas would share the overrides."""
    raise RuntimeError(
        "gradbook.hf.patch does not support nn.DataParallel. Use DistributedDataParallel (torchrun, "
        "accelerate launch), or show the process one GPU."
    )


def override_of(module: Any) -> Any:
    """The override on `module`, or None."""
    return module.__dict__.get(KEY)


def attach(module: nn.Module, override: Any) -> None:
    """Make `module` hand its method to `override`."""
    kind: type = type(module)
    if not is_ours(inspect.unwrap(getattr(kind, override.method))):
        module.__class__ = _subclass(kind, override.method)
    module.__dict__[KEY] = override


def detach(module: nn.Module) -> None:
    """If another library has since added a subclass of its own, ours stays, and passes every call on."""
    del module.__dict__[KEY]
    module.__class__ = vars(type(module)).get("_gradbook_base", type(module))


def is_ours(function: Any) -> bool:
    """Whether `function` is the method of one of these subclasses."""
    return getattr(function, "__globals__", None) is globals()


def stock_class(module: Any, method: str = "forward") -> Any:
    """The class that has the model's own code for `method`."""
    kind = type(module)
    is_patched = "_gradbook_base" in vars(kind) or is_ours(getattr(kind, method, None))
    return kind._gradbook_base if is_patched else kind


def subclass_named_like(base: type, members: dict[str, Any]) -> Any:
    """transformers saves a model's class name, and looks classes up by name and module."""
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (base,), names | members)  # type: ignore[misc]


@functools.cache
def _subclass(base: Any, name: str) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        override = self.__dict__.get(KEY)
        stock = getattr(base, name)
        return stock(self, *args, **kwargs) if override is None else override.enter(self, stock, args, kwargs)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Notices a call that never reaches `method`."""
        override = self.__dict__.get(KEY)
        if override is None or torch.compiler.is_compiling():
            return base.__call__(self, *args, **kwargs)
        if "forward" in self.__dict__:
            override.displace_hub_kernel(self)
        visits = override.visits
        output = override.around(self, base.__call__, args, kwargs)
        if override.visits == visits:
            override.bypassed(self)
        return output

    def train(self: Any, mode: bool = True) -> Any:
        if not mode:
            _forget(self)
        elif KEY in self.__dict__:
            self.__dict__[KEY].before_training(self)
        return base.train(self, mode)

    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        _forget(self)
        return base._apply(self, *args, **kwargs)

    def load(self: Any, *args: Any, **kwargs: Any) -> None:
        _forget(self)
        base._load_from_state_dict(self, *args, **kwargs)

    def set_attribute(self: Any, name: str, value: object) -> None:
        if name in self.__dict__.get("_modules", ()):
            _forget(self)
        base.__setattr__(self, name, value)

    def reduce(self: Any, protocol: int) -> Any:
        """pickle would look the subclass up by name, and find its base."""
        if type(self) is not subclass:
            return base.__reduce_ex__(self, protocol)
        return empty_module, (base, name), self.__getstate__()

    def setstate(self: Any, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        if KEY in self.__dict__:
            self.__dict__[KEY].loaded(self)

    members: dict[str, Any] = {
        "__call__": call,
        "train": train,
        "_apply": apply,
        "_load_from_state_dict": load,
        "__setattr__": set_attribute,
        "__reduce_ex__": reduce,
        "__setstate__": setstate,
    }
    if any(kind.__name__ == "GradientCheckpointingLayer" for kind in base.__mro__):
        members["gradient_checkpointing"] = property(_checkpoints_itself, _set_checkpointing)
    subclass = subclass_named_like(base, {**members, "_gradbook_base": base, "_gradbook_method": method})
    setattr(subclass, name, _described_as(getattr(base, name), method))  # `__init_subclass__` would wrap it
    return subclass


def _forget(module: nn.Module) -> None:
    """Weights or children are about to be replaced, and the override must not keep the old ones alive."""
    if KEY in module.__dict__:
        module.__dict__[KEY].forget()


def _checkpoints_itself(layer: Any) -> bool:
    """An override that `recomputes` hides the layer's own setting, which stays in `__dict__` for `undo`."""
    own = layer.__dict__
    is_taken_over = getattr(own.get(KEY), "recomputes", False) and "forward" not in own
    return own.get("gradient_checkpointing", False) and not is_taken_over


def _set_checkpointing(layer: Any, value: bool) -> None:
    layer.__dict__["gradient_checkpointing"] = value


def empty_module(base: type, name: str) -> Any:
    """A patched module whose state is yet to be set."""
    return object.__new__(_subclass(base, name))


def _described_as(stock: Any, method: Any) -> Callable[..., Any]:
    """Trainer and `generate` read the signature. accelerate would follow `__wrapped__`, and skip `method`."""
    functools.update_wrapper(method, stock)
    del method.__wrapped__
    method.__signature__ = inspect.signature(stock)
    return method
