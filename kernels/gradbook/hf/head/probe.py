"""A dry run of what a model does after its head, with no weights and no body."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gradbook as gb
from gradbook.hf.core import hollow, probe
from gradbook.hf.core.decline import Decline, crashed
from gradbook.hf.core.facts import Path, follow
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.head.logits import DeferredLogits, Transform
from gradbook.hf.linear.describe import is_projection


class _Output:
    """What the body returns: hidden states, and None for everything else."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, index: int | slice) -> object:
        return (self.last_hidden_state, *[None] * 7)[index]

    def get(self, name: str, default: object = None) -> object:
        return vars(self).get(name, default)


class _Body:
    """A hollow child with weights. Given token ids it returns hidden states; given those, it changes them."""

    def __init__(self, module: object, hidden: Tensor) -> None:
        self._module = module
        self._hidden = hidden

    def __getattr__(self, name: str) -> object:
        value = getattr(self._module, name)
        return _Body(value, self._hidden) if callable(value) else value

    def __call__(self, *args: object, **kwargs: object) -> Tensor | _Output:
        if args and isinstance(args[0], DeferredLogits):
            args[0].tensor()
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            return args[0] + 1
        return _Output(self._hidden)


class _DryCall:
    """The probe's `HeadCall`. It returns the `known` logits: deferred if `defer`, and else as a tensor."""

    real = None
    had_grad = True

    def __init__(self, head: nn.Module, known: Tensor, defer: bool) -> None:
        self.head = head
        self.known = known
        self.defer = defer
        self.calls = 0
        self.transform: Transform | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)

    def __call__(self, hidden: Tensor) -> Tensor | DeferredLogits:
        self.hidden = hidden
        self.calls += 1
        if self.defer:
            return DeferredLogits(self, self.known.shape, self.known.dtype, Transform())
        return self.known.clone()

    def is_pending(self) -> bool:
        return self.transform is None

    def logits(self) -> Tensor:
        if self.transform is None:
            raise Decline("the logits are not just scaled or capped on their way to cross-entropy")
        raise Decline("the model uses the logits again after the loss")

    def loss(
        self, target: Tensor, logit_scale: float, softcap: float | None = None, **options: Any
    ) -> Tensor:
        if softcap is None:
            self.transform = Transform(logit_scale)
        else:
            self.transform = Transform(softcap, logit_scale / softcap)
        return gb.cross_entropy(
            self.known.flatten(0, 1), target, logit_scale=logit_scale, softcap=softcap, **options
        )


class Probed(NamedTuple):
    transform: Transform
    takes_last_hidden_state: bool  # the head's input is the body's output, unchanged


def find_head(module: Any) -> nn.Module | None:
    """The output projection that `module` declares, if it is one of its own submodules."""
    head = module.get_output_embeddings() if hasattr(type(module), "get_output_embeddings") else None
    return head if head is not module and any(head is child for child in module.modules()) else None


def path_of(head: nn.Module | None, model: nn.Module) -> Path:
    return next(tuple(name.split(".")) for name, child in model.named_modules() if child is head)


def probe_head(model: nn.Module, path: Path) -> Probed:
    """How `model` scales and caps the output of its head. Raises `Decline` if it does anything else."""
    head = follow(model, path)
    if not is_projection(head):
        raise Decline(f"{path[-1]} is not a linear layer")
    known = probe.sample(2, 3, head.out_features, decades=(0, 2)).detach()
    hidden = probe.sample(2, 3, head.in_features).detach()
    labels = torch.randint(head.out_features, (2, 3))
    parameters = inspect.signature(stock_class(model).forward).parameters
    extras = {name: False for name in parameters if name.startswith("output_")}

    def loss(call: _DryCall) -> Tensor:
        copy = _hollow(model, path, call, hidden)
        try:
            output = stock_class(model).forward(
                copy, input_ids=labels.clone(), labels=labels.clone(), **extras
            )
            if isinstance(output, Tensor):
                return output
            return output["loss"] if isinstance(output, dict) else output[0]
        except Decline:
            raise
        except Exception as error:
            raise crashed(error, "the model's forward does not run in the probe") from error

    call = _DryCall(head, known, defer=True)
    ours = loss(call)
    theirs = loss(_DryCall(head, known, defer=False))
    if call.calls != 1 or call.transform is None or not torch.allclose(ours, theirs, rtol=1e-4):
        raise Decline("the loss is not the cross-entropy of one call of the head")
    return Probed(call.transform, torch.equal(call.hidden, hidden))


def _hollow(module: nn.Module, path: Path, call: _DryCall, hidden: Tensor) -> nn.Module:
    """A hollow copy of `module`, with `call` at `path` and a `_Body` for each other child with weights."""

    def child(name: str, original: nn.Module) -> object:
        if path and name == path[0]:
            return _hollow(original, path[1:], call, hidden) if path[1:] else call
        has_weights = next(original.parameters(), None) is not None
        return _Body(original, hidden) if has_weights else _hollow(original, (), call, hidden)

    return hollow.of(module, child, weights=True)
