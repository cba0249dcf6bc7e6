"""A view of a module: a second object with the same `__dict__`, in which a few attributes differ.

A layer's own code is given a view as `self`, to steer what it does with its children. The layer itself is
unchanged, so hooks, other threads and copies never meet what the view holds.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from gradbook.hf.core.subclass import subclass_named_like


def view(module: Any, attributes: Mapping[str, object]) -> nn.Module:
    """A view of `module` with those attributes. It is an instance of its class, and writes reach `module`."""
    kind: type = type(module)
    slots = vars(kind).get("__slots__", ())
    if "_viewed" in slots:  # a view of a view
        earlier = {name: getattr(module, name) for name in slots[1:]}
        return view(module._viewed, {**earlier, **attributes})
    result = object.__new__(_view_class(kind, *attributes))
    _set(result, "__dict__", module.__dict__)
    _set(result, "_viewed", module)
    for name, value in attributes.items():
        _set(result, name, value)
    return result


_set = object.__setattr__  # nn.Module's own would register a child in the shared `__dict__`


@functools.cache
def _view_class(base: type, *names: str) -> type[nn.Module]:
    members = {
        "__slots__": ("_viewed", *names),  # a slot hides an entry of `__dict__`, or a method
        "__eq__": lambda self, other: self._viewed == other,
        "__hash__": lambda self: hash(self._viewed),
    }
    return subclass_named_like(base, members)
