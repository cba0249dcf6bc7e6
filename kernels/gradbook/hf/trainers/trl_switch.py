"""Sends one thread's calls of a private TRL function to our code, for the length of a block."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradbook.hf.core.context import context
from gradbook.hf.core.override import Arguments, Keywords


class _Switch:
    """Replaces the function in TRL's module while any thread is inside `served_by`."""

    def __init__(self, name: str, stock: Any) -> None:
        self.name = name
        self.stock = stock
        self.users = 0

    @torch.compiler.disable
    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """The call of an autograd function."""
        return self._run(self.stock.apply, args, kwargs)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The call of a plain function."""
        return self._run(self.stock, args, kwargs)

    def _run(self, stock: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        serve = context.servers.get(self.name)
        results = None if serve is None else serve(*args, **kwargs)
        return stock(*args, **kwargs) if results is None else results


_lock = threading.Lock()


@contextlib.contextmanager
def served_by(serve: Callable[..., Any], module: str, name: str) -> Iterator[None]:
    """In the block, this thread's calls of `module.name` go to `serve`. If that returns None, TRL's runs."""
    namespace = vars(sys.modules[module])
    with _lock:
        if not isinstance(namespace[name], _Switch):
            namespace[name] = _Switch(name, namespace[name])
        switch = namespace[name]
        switch.users += 1
    try:
        with context.having("servers", {name: serve, **context.servers}):  # the outermost block serves
            yield
    finally:
        with _lock:
            switch.users -= 1
            if switch.users == 0:
                namespace[name] = switch.stock


def trl_function(module: str, name: str) -> Any:
    """TRL's own function, even while it is switched. None if this release has no such function."""
    found = getattr(sys.modules.get(module), name, None)
    return found.stock if isinstance(found, _Switch) else found
