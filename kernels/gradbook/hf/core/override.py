"""What runs in place of one module's method."""

import contextlib
from collections.abc import Callable
from copy import deepcopy
from types import MethodType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradbook.hf.core import code, hub
from gradbook.hf.core.decline import REPLACED, Decline
from gradbook.hf.core.facts import Facts, follow
from gradbook.hf.core.guard import Guard
from gradbook.hf.core.record import History, Record, note_compiled
from gradbook.hf.core.subclass import KEY, attach, detach, is_ours, override_of, stock_class

Stock = Callable[..., Any]  # the model's own method, unbound
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_UNGUARDED = 16  # calls of a layer that keeps changing, for each new guard: making one costs about ten calls


def sole_input(args: Arguments, kwargs: Keywords) -> Any:
    """The argument of a call that has exactly one, by position or by name. Otherwise None."""
    if len(args) + len(kwargs) != 1:
        return None
    return args[0] if args else next(iter(kwargs.values()))


def is_named(module: nn.Module, *words: str) -> bool:
    """Whether the name of its class, or of a base of that, has one of those lower-case words."""
    return any(word in kind.__name__.lower() for kind in type(module).__mro__ for word in words)


def is_training(module: nn.Module) -> bool:
    """Whether a call of `module` is part of a training step."""
    return module.training and torch.is_grad_enabled()


def on_backward(output: object, action: Callable[[], None]) -> None:
    """Run `action` if a gradient ever reaches the first tensor in `output`."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    x = next((x for x in tree_leaves(output) if isinstance(x, Tensor)), None)
    if x is not None and x.requires_grad:
        x.register_hook(lambda _: action())


class Override:
    """Runs an op in place of one module's method, and that method whenever it is unsure.

    Making one probes the module, and may raise `Decline`. It keeps no reference to the module.

    Attributes:
        kind: Its name in the report, and in pickles.
        switch: The argument of `patch` that turns it on. None if it is always on.
        may_be_wrapped: Whether the op is reached even if another library has wrapped that method.
        visits: How often the method was entered, fused or not.
    """

    kind: ClassVar[str]
    switch: ClassVar[str | None] = None
    method: ClassVar[str] = "forward"
    may_be_wrapped: ClassVar[bool] = False
    record: Record

    def __init__(self, module: nn.Module) -> None:
        self.facts = Facts()
        self._outline = _outline(module)
        self._reset()

    def _reset(self) -> None:
        self.history = History()
        self.visits = 0
        self.reported: str | None = None  # the obstacle at patching, which the report has always shown
        self.displaced: tuple[Any, Any] | None = None  # a Hub kernel's function, and its repository
        self._latest = 0  # the record's count after this layer's latest call
        self._kept: tuple[Guard, Any] | None = None  # a guard and its plan, which another thread may drop
        self._misses = 0

    # What a kind of layer defines

    @staticmethod
    def is_candidate(module: nn.Module) -> bool:
        """Whether `module` is worth a probe."""
        raise NotImplementedError

    @staticmethod
    def is_expected(module: nn.Module) -> bool:
        """Whether the report should say so if that candidate is not fused."""
        return True

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        """The op, after `count`; or `decline`."""
        raise NotImplementedError

    def describe(self, module: Any) -> str:
        """What runs in place of the model's own code."""
        raise NotImplementedError

    def obstacle(self, module: Any) -> Decline | None:
        """Why the op cannot be used, as the module is now."""
        return self.facts.broken(module)

    def make_plan(self, module: Any) -> Any:
        """What a call needs to know of the module as it is now. It must not hold the module itself."""
        return self.obstacle(module)

    def options(self) -> Keywords:
        """What a pickle keeps of it, by the names of its attributes. All else is probed again."""
        return {}

    # Installing

    def install(self, module: nn.Module, record: Record) -> None:
        self.record = record
        obstacle = self.obstacle(module)
        self.reported = None if obstacle is None else obstacle.text
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del vars(module)["forward"]  # the class's own, as some versions of `kernels` store it
        attach(module, self)
        self.displace_hub_kernel(module)

    def remove(self, module: nn.Module) -> None:
        self.forget()
        if is_ours(getattr(vars(module).get("forward"), "__func__", None)):
            del vars(module)["forward"]  # another library unwrapped the method, and stored it there
        detach(module)
        kernel = self._hub_kernel(module)
        if kernel is not None:
            vars(module).setdefault("forward", MethodType(kernel, module))

    def for_sibling(self, module: nn.Module) -> Self | None:
        """A copy of this override, if `module` has all that the probe relied on."""
        if _outline(module) != self._outline or self.facts.broken(module) is not None:
            return None
        return self.copy()

    def copy(self) -> Self:
        """Another override with the same verdict of the probe, which has not run."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._reset()
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of the module runs the same code, so it needs no probe of its own."""
        other = memo[id(self)] = self.copy()
        for name in (*self.options(), "record", "history", "reported", "displaced"):
            setattr(other, name, deepcopy(getattr(self, name), memo))
        return other

    def displace_hub_kernel(self, module: nn.Module) -> None:
        """Take a Hub kernel out of the instance's `forward`, where it would hide the op."""
        if self.method == "forward" and hub.has_hub_kernel(module):
            self.displaced = vars(module).pop("forward").__func__, vars(module).get(hub.REPOSITORY)

    def _hub_kernel(self, module: nn.Module) -> Stock | None:
        """The displaced kernel, unless transformers has since withdrawn it."""
        kernel, repository = self.displaced or (None, None)
        return kernel if vars(module).get(hub.REPOSITORY) is repository else None

    # One call

    def around(self, module: nn.Module, call: Stock, args: Arguments, kwargs: Keywords) -> Any:
        """The module's whole `__call__`, which runs even if its method is replaced or compiled."""
        return call(module, *args, **kwargs)

    def enter(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        if not torch.compiler.is_compiling():
            self.visits += 1
        elif note_compiled(self.record.key, self.kind) and not self.record.fuse_compiled:
            return stock(module, *args, **kwargs)
        return self.call(module, stock, args, kwargs)

    def plan(self, module: nn.Module) -> Any:
        """`make_plan`. In training it runs again only if the module has changed.

        The guard is asked at each call, and not once for the whole model. FSDP and hooks change a layer's
        weights and adapters in the middle of a step. Nothing is kept in evaluation, where a plan would hold
        weights that have been offloaded.
        """
        if torch.compiler.is_compiling() or not module.training:
            return self.make_plan(module)
        kept = self._kept
        if kept is not None and kept[0].holds(module):
            return kept[1]
        self.forget()
        plan = self.make_plan(module)
        if self._misses % _UNGUARDED == 0:
            with contextlib.suppress(RuntimeError, ValueError):  # it cannot read a lazy or a nested tensor
                self._kept = _guard_of(module), plan
        self._misses += 1
        return plan

    def forget(self) -> None:
        """Drop all that holds the module's weights."""
        self._kept = None

    def count(self, module: nn.Module) -> None:
        """Note that the op runs."""
        if not torch.compiler.is_compiling():
            record = self.record
            record.calls[self.kind] += 1
            record.trained = record.trained or is_training(module)
            self._latest = record.calls[self.kind]
            self.history.used += 1
            self.history.latest = None

    def lose(self, reason: Decline) -> None:
        """Note that it does not, and tell the user."""
        if not torch.compiler.is_compiling():
            self.history.note(reason)
            if reason.text != self.reported:
                self.record.tell(self.kind, reason)

    def decline(
        self, reason: Decline, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords
    ) -> Any:
        """Run what the unpatched layer would."""
        self.lose(reason)
        return (self._hub_kernel(module) or stock)(module, *args, **kwargs)

    # What the subclass tells of

    def bypassed(self, module: Any) -> None:
        """The module was called, and the method was not entered."""
        if not self.is_compiled():
            self.lose(self.obstacle(module) or REPLACED)

    def before_training(self, module: Any) -> None:
        """The module is being put in training mode."""

    def loaded(self, module: nn.Module) -> None:
        """The module has been unpickled or copied."""

    # The report

    def state(self, module: Any) -> tuple[bool, str]:
        """Whether the layer runs the op, and the op or the reason why not."""
        obstacle = self.obstacle(module)
        if obstacle is not None:
            return False, obstacle.text
        if self.is_compiled():
            if not self.record.fuse_compiled:
                return False, "it is compiled, and left to the compiler; see fuse_compiled"
            return True, f"{self.describe(module)}; compiled"
        if self.history.latest is not None:
            return False, self.history.latest
        if self.history.used == 0 and self.record.trained:
            return False, "it has not run, though other layers have"
        return True, self.describe(module)

    def finding(self, kind: str, module: Any) -> tuple[bool, str]:
        """`state`, for one line of the report. Only a decoder has two."""
        return self.state(module)

    def is_compiled(self) -> bool:
        """Whether its kind has been traced since it last ran. Layers share a graph, so most never are."""
        return self._latest <= self.record.compiled.get(self.kind, -1)


def _guard_of(module: nn.Module) -> Guard:
    """It watches the module and all below it, with the code that any of their overrides relies on."""
    forwards = code.Code()
    forwards.add_global(vars(nn.functional), "linear")
    watched = [forwards]
    for each in module.modules():
        forwards.add_attribute(type(each), "forward")
        override = override_of(each)
        if override is not None:
            watched.append(override.facts.code)
            for path, _ in override.facts.values:
                owner = follow(each, path[:-1])
                is_computed = path[-1] not in getattr(owner, "__dict__", ())  # a property, say
                if owner is not each and is_computed and hasattr(owner, path[-1]):
                    forwards.attributes.append((owner, path[-1], follow(each, path)))
    below = {name: each for name, each in module.named_modules() if name}
    return Guard(module, below, watched)


def _outline(module: nn.Module) -> object:
    """What two modules must share for one probe to serve both."""
    tensors = module._parameters | module._buffers
    shapes = {name: getattr(x, "shape", None) for name, x in tensors.items()}
    children = {name: getattr(child, "out_features", type(child)) for name, child in module._modules.items()}
    return stock_class(module), vars(module).keys() - {"forward", KEY}, shapes, children
