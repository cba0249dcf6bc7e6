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

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state, *[None] * 7)[index]

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)


class _Body:
    """Stands in for a child with weights. It makes hidden states from token ids, or changes those given."""

    def __init__(self, module: Any, hidden: Tensor) -> None:
        self._module, self._hidden = module, hidden

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return _Body(value, self._hidden) if callable(value) else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], DeferredLogits):
            args[0].tensor()
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            return args[0] + 1
        return _Output(self._hidden)


class _DryCall:
    """Plays the part of `HeadCall` with known logits: deferred, or as the tensor that the model expects."""

    real, had_grad = None, True

    def __init__(self, head: Any, known: Tensor, defer: bool) -> None:
        self.head, self.known, self.defer = head, known, defer
        self.calls = 0
        self.transform: Transform | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)

    def __call__(self, hidden: Tensor) -> Any:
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

    def loss(self, target: Tensor, logit_scale: float, softcap: float | None = None, **options: Any) -> Any:
        self.transform = (
            Transform(logit_scale) if softcap is None else Transform(softcap, logit_scale / softcap)
        )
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
    """What `model` does to the output of the head at `path`, if it then only takes its cross-entropy."""
    head = follow(model, path)
    if not is_projection(head):
        raise Decline(f"{path[-1]} is not a linear layer")
    known = probe.sample(2, 3, head.out_features, decades=(0, 2)).detach()
    hidden = probe.sample(2, 3, head.in_features).detach()
    labels = torch.randint(head.out_features, (2, 3))
    parameters = inspect.signature(stock_class(model).forward).parameters
    extras = {name: False for name in parameters if name.startswith("output_")}

    def loss(call: _DryCall) -> Any:
        copy = _hollow(model, path, call, hidden)
        try:
            output = stock_class(model).forward(
                copy, input_ids=labels.clone(), labels=labels.clone(), **extras
            )
            return output if isinstance(output, Tensor) else output["loss" if isinstance(output, dict) else 0]
        except Decline:
            raise
        except Exception as error:
            raise crashed(error, "the model's forward does not run in the probe") from error

    ours = loss(call := _DryCall(head, known, defer=True))
    theirs = loss(_DryCall(head, known, defer=False))
    if call.calls != 1 or call.transform is None or not torch.allclose(ours, theirs, rtol=1e-4):
        raise Decline("the loss is not the cross-entropy of one call of the head")
    return Probed(call.transform, torch.equal(call.hidden, hidden))


def _hollow(module: nn.Module, path: Path, call: _DryCall, hidden: Tensor) -> Any:
    """A copy of `module` with `call` at `path`, and nothing else that has weights."""

    def child(name: str, original: nn.Module) -> object:
        if path and name == path[0]:
            return _hollow(original, path[1:], call, hidden) if path[1:] else call
        has_weights = next(original.parameters(), None) is not None
        return _Body(original, hidden) if has_weights else _hollow(original, (), call, hidden)

    return hollow.of(module, child, weights=True)
