"""What runs in place of one module's method, and the facts that must still hold for it to be used."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from gradbook.hf.core import hub
from gradbook.hf.core.code import Code
from gradbook.hf.core.record import Tally, note_compiled
from gradbook.hf.core.subclass import attach, detach, is_ours, stock_class
from gradbook.plain import has_hooks

Path = tuple[str, ...]
Stock = Callable[..., Any]  # the model's own method, unbound
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

REPLACED = "another library has replaced its forward"
MORE_INPUTS = "it is given more than one input"


class Decline(Exception):
    """The model's own code must run. The message is the reason.

    Attributes:
        lasting: Whether the reason will hold for every step, so that the user should be told.
    """

    def __init__(self, reason: str = "", lasting: bool = True) -> None:
        super().__init__(reason)
        self.lasting = lasting


def follow(start: Any, path: Path) -> Any:
    """`start.a.b` for the path `("a", "b")`, or None if there is no such thing."""
    for name in path:
        start = getattr(start, name, None)
    return start


def sole_input(args: Arguments, kwargs: Keywords) -> Any:
    """The argument of a call that has exactly one, by position or by name. Otherwise None."""
    if len(args) + len(kwargs) != 1:
        return None
    return args[0] if args else next(iter(kwargs.values()))


class Facts:
    """What a layer's own code relied on while it was probed.

    Attributes:
        values: The attributes that it read, such as its epsilon.
        skipped: The children that the op does not call, such as its activation, with their types.
        helpers: The methods that it called, which neither an instance nor a subclass may come to hide.
        code: The methods and helpers that ran.
    """

    def __init__(self) -> None:
        self.values: list[tuple[Path, Any]] = []
        self.skipped: list[tuple[Path, type[nn.Module]]] = []
        self.helpers: list[tuple[Path, type]] = []
        self.code = Code()

    def add_helper(self, kind: type, path: Path) -> None:
        """The code called the method at `path`, of that class."""
        if (path, kind) not in self.helpers:
            self.helpers.append((path, kind))
            self.code.add_method(kind, path[-1])

    def broken(self, module: nn.Module) -> str | None:
        """What no longer holds, if anything."""
        if (name := self.code.replaced()) is not None:
            return f"{name} has been replaced"
        for path, kind in self.skipped:
            child = follow(module, path)
            if type(child) is not kind or hub.has_foreign_forward(child):
                return f"its {'.'.join(path)} has been replaced"
            if has_hooks(child):
                return f"its {'.'.join(path)} has a hook"
        for path, kind in self.helpers:
            method = follow(module, path)
            if getattr(method, "__func__", method) is not getattr(kind, path[-1]):
                return f"its {'.'.join(path)} has been replaced"
        for path, value in self.values:
            now = follow(module, path)
            if now is not value and (isinstance(now, Tensor) or now != value):
                return f"its {'.'.join(path)} has changed"
        return None


class Override:
    """Runs an op in place of one module's method, and that method whenever it is unsure.

    Making one probes the module, and may raise `Decline`. It keeps no reference to the module.

    Attributes:
        visits: How often the method was entered, fused or not.
        calls: How often the op ran.
        lost: Why the latest call was not fused, if it was not.
    """

    kind: ClassVar[str]
    method: ClassVar[str] = "forward"
    # Reasons that lie in the model's own code. No fusion has been lost, so they are reported with no warning.
    inherent: ClassVar[tuple[str, ...]] = (MORE_INPUTS,)

    # Until the instance has its own
    visits = calls = 0
    lost: str | None = None
    _known: str | None = None  # the obstacle at patching, which the report has shown from the start
    _latest = 0  # the tally's count after this layer's latest call
    _displaced: tuple[Any, Any] | None = None  # a Hub kernel's function, and its repository

    def __init__(self, module: nn.Module) -> None:
        self.facts = Facts()

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        """The op, after `count`; or `decline`."""
        raise NotImplementedError

    def describe(self, module: Any) -> str:
        """What runs in place of the model's own code."""
        raise NotImplementedError

    def obstacle(self, module: Any) -> str | None:
        """Why the op cannot be used just now, if it cannot. Every call asks."""
        return self.facts.broken(module)

    def install(self, module: nn.Module, tally: Tally, fuse_compiled: bool) -> None:
        self.tally, self.fuse_compiled = tally, fuse_compiled
        self._known = self.obstacle(module)
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del vars(module)["forward"]  # the class's own, as some versions of `kernels` store it
        attach(module, self)
        self.displace_hub_kernel(module)

    def remove(self, module: nn.Module) -> None:
        if is_ours(getattr(vars(module).get("forward"), "__func__", None)):
            del vars(module)["forward"]  # another library unwrapped the method, and stored it there
        detach(module)
        if (kernel := self._hub_kernel(module)) is not None:
            vars(module).setdefault("forward", MethodType(kernel, module))

    def for_sibling(self, module: nn.Module, probed: nn.Module) -> Self | None:
        """A copy of this uninstalled override of `probed`, if `module` has all that its probe relied on."""
        same = _outline(module) == _outline(probed) and self.facts.broken(module) is None
        return copy.copy(self) if same else None

    # One call

    def enter(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        if not torch.compiler.is_compiling():
            self.visits += 1
        elif note_compiled(self.tally.key, self.kind) and not self.fuse_compiled:
            return stock(module, *args, **kwargs)
        return self.call(module, stock, args, kwargs)

    def count(self, module: nn.Module) -> None:
        """Note that the op runs."""
        if not torch.compiler.is_compiling():
            tally = self.tally
            self._latest = tally.calls[self.kind] = tally.calls[self.kind] + 1
            self.calls, self.lost = self.calls + 1, None
            tally.trained = tally.trained or (module.training and torch.is_grad_enabled())

    def lose(self, reason: str) -> None:
        """Note that it does not, and tell the user."""
        if not torch.compiler.is_compiling():
            self.lost = reason
            if reason not in (self._known, *self.inherent):
                self.tally.report_loss(self.kind, reason)

    def decline(self, reason: str, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        """Run what the unpatched layer would."""
        self.lose(reason)
        return (self._hub_kernel(module) or stock)(module, *args, **kwargs)

    def bypassed(self, module: Any) -> None:
        """The module was called, and the method was not entered."""
        if not self._is_compiled():
            self.lose(self.obstacle(module) or REPLACED)

    def before_training(self, module: Any) -> None:
        """The module is being put in training mode."""

    def displace_hub_kernel(self, module: nn.Module) -> None:
        """Take a Hub kernel out of the instance's `forward`, where it would hide the op."""
        if self.method == "forward" and hub.has_hub_kernel(module):
            self._displaced = vars(module).pop("forward").__func__, vars(module).get(hub.REPOSITORY)

    def _hub_kernel(self, module: nn.Module) -> Any:
        """The displaced kernel, unless transformers has since withdrawn it."""
        kernel, repository = self._displaced or (None, None)
        return kernel if vars(module).get(hub.REPOSITORY) is repository else None

    # The report

    def state(self, module: Any) -> tuple[bool, str]:
        """Whether the layer runs the op, and the op or the reason why not."""
        if (obstacle := self.obstacle(module)) is not None:
            return False, obstacle
        if self._is_compiled():
            if not self.fuse_compiled:
                return False, "it is compiled, and left to the compiler; see fuse_compiled"
            return True, f"{self.describe(module)}; compiled"
        if self.lost is not None:
            return False, self.lost
        if self.calls == 0 and self.tally.trained:
            return False, "it has not run, though other layers have"
        return True, self.describe(module)

    def finding(self, kind: str, module: Any) -> tuple[bool, str]:
        """`state`, for one line of the report. Only a decoder has two."""
        return self.state(module)

    def _is_compiled(self) -> bool:
        """Whether its kind has been traced since it last ran. Layers share a graph, so most never are."""
        return self._latest <= self.tally.compiled.get(self.kind, -1)

    # Pickles of the first form kept the override in the instance's `forward`, with a reference to the module.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "module" in state:
            vars(self).setdefault("tally", Tally())
            attach(state["module"], self)  # so that `loaded` is called, once the module is whole

    def loaded(self, module: nn.Module) -> None:
        """The module has been unpickled or copied."""
        if vars(self).pop("module", None) is not None:
            from gradbook.hf.stored import migrate

            migrate(self, module)

    def __call__(self) -> None:
        """Those pickles look this name up."""


def _outline(module: nn.Module) -> Any:
    weights = {name: getattr(x, "shape", None) for name, x in (module._parameters | module._buffers).items()}
    children = {name: getattr(child, "out_features", type(child)) for name, child in module._modules.items()}
    return stock_class(module), vars(module).keys() - {"forward", "_gradbook"}, weights, children
