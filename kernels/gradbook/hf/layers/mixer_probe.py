"""Runs the code of a layer that has a causal convolution, on known values."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.facts import Facts
from gradbook.hf.core.library import custom_callable
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers import mixer_functions
from gradbook.hf.layers.mixer_functions import BOUNDARIES, CONV, Call
from gradbook.hf.linear.describe import projections_of

ROWS = 2
TOKENS = 7


class Keywords(NamedTuple):
    """What the stock layer does with the keywords of a call.

    Attributes:
        honoured: Those that keep sequences apart. It ignores the other boundaries.
        unknown: Those that would reach its convolution or its rule, and that the ops do not have.
    """

    honoured: frozenset[str]
    unknown: frozenset[str]


class Trial(NamedTuple):
    """One run of the layer's code.

    Attributes:
        projected: What each projection of the input answered.
        mixed: The input of the last projection, which is called `out`.
        parameters: Those of the layer itself, by name. `weight` and `bias` are the convolution's.
    """

    projected: dict[str, Tensor]
    out: str
    mixed: Tensor
    parameters: dict[str, Tensor]
    weight: Tensor
    bias: Tensor | None
    calls: list[Call]

    def leaves(self) -> list[Tensor]:
        biases = [] if self.bias is None else [self.bias]
        return [*self.projected.values(), *self.parameters.values(), self.weight, *biases]

    def call_of(self, role: str) -> Call:
        found = [call for call in self.calls if call.role == role]
        if len(found) != 1:
            raise Decline(f"it does not call one {role}")
        return found[0]

    def activation(self) -> str | None:
        """The convolution's."""
        name = self.call_of(CONV).arguments.get("activation")
        if name not in (None, "silu", "swish"):
            raise Decline(f"its convolution's activation is {name}")
        return None if name is None else "silu"

    def sources(self, y: Tensor) -> list[str]:
        """The projections that y depends on."""
        gradients = torch.autograd.grad(
            y.sum(), [*self.projected.values()], retain_graph=True, allow_unused=True
        )
        pairs = zip(self.projected, gradients, strict=True)
        return [name for name, gradient in pairs if gradient is not None and gradient.any()]

    def keywords(self) -> Keywords:
        honoured = {
            BOUNDARIES[call.role][1] for call in self.calls if not mixer_functions.ignores_boundaries(call)
        }
        known = {name for call in self.calls for name in mixer_functions.parameters_of(call)}
        return Keywords(frozenset(honoured), frozenset(known - {"seq_idx", "hidden_states", "kwargs"}))


class _LayerNumber:
    """Takes the place of `layer_idx`, which only a cache needs. One probe then serves all the layers."""

    def _is_used(self, *args: object) -> NoReturn:
        raise Decline("it depends on its layer_idx")

    __eq__ = __ne__ = __hash__ = __bool__ = _is_used


def convolution_of(module: nn.Module) -> str | None:
    """The name of its one child that is a convolution, or that PEFT has wrapped around one."""
    names = [
        name
        for name, child in module._modules.items()
        if child is not None and any(isinstance(each, nn.Conv1d) for each in child.modules())
    ]
    is_direct = len(names) == 1 and getattr(module._modules[names[0]], "weight", None) is not None
    return names[0] if is_direct else None


class Layer:
    """The layer's own code, with projections that answer with random values.

    Args:
        others: What takes the place of its other children.
    """

    def __init__(self, module: Any, facts: Facts, others: dict[str, Callable[..., Tensor]]) -> None:
        forward = stock_class(module).forward
        self._code = inspect.unwrap(forward)  # transformers' decorators rename arguments and choose kernels
        if self._code is not forward and custom_callable(forward) is not None:
            raise Decline("its forward has a decorator that is not transformers' own")
        if list(inspect.signature(self._code).parameters)[1:2] != ["hidden_states"]:
            raise Decline("its input is not called hidden_states")
        name = convolution_of(module)
        assert name is not None
        conv = module._modules[name]
        self._widths = {name: child.out_features for name, child in projections_of(module).items()}
        self._shapes = {name: x.shape for name, x in module._parameters.items() if x is not None}
        self._filter = conv.weight.shape
        self._has_bias = conv.bias is not None
        self._of_conv: dict[str, object] = {}
        self._answers: dict[str, object] = {name: facts.spy(conv, self._of_conv, (name,)), **others}
        if type(getattr(module, "layer_idx", None)) is int:
            self._answers["layer_idx"] = _LayerNumber()
        self.spy = facts.spy(module, self._answers)

    def run(self, dtype: torch.dtype = torch.float32, is_masked: bool = False) -> Trial:
        """Without a mask, the layer is given boundaries, to see where they go."""
        inputs: dict[str, Tensor] = {}
        projected = {name: probe.sample(ROWS, TOKENS, n, dtype=dtype) for name, n in self._widths.items()}

        def project(name: str, x: Tensor) -> Tensor:
            if name in inputs:
                raise Decline(f"it calls {name} twice")
            inputs[name] = x
            return projected[name].clone()

        parameters = {name: probe.sample(*shape, dtype=dtype) for name, shape in self._shapes.items()}
        weight = probe.sample(*self._filter, dtype=dtype)
        bias = probe.sample(len(weight), dtype=dtype) if self._has_bias else None
        self._of_conv.update(weight=weight, bias=bias)
        self._answers.update(parameters)
        self._answers.update({name: functools.partial(project, name) for name in projected})

        x = probe.sample(ROWS, TOKENS, 8, dtype=dtype, decades=(-3, 3))
        mask = (torch.arange(ROWS * TOKENS).view(ROWS, TOKENS) % 5 != 0).long()
        calls: list[Call] = []
        keywords = {"attention_mask": mask} if is_masked else self._boundaries()
        y = probe.run(mixer_functions.recording(self._code, calls), self.spy, x.clone(), **keywords)

        if inputs.keys() != projected.keys():
            raise Decline("it does not call each projection")
        out, mixed = inputs.popitem()
        expected = x * mask[..., None] if is_masked else x
        if not all(each.dtype == dtype and torch.equal(each, expected) for each in inputs.values()):
            raise Decline("it changes its input before the projections, and not only by the mask")
        if not isinstance(y, Tensor) or not torch.equal(y, projected.pop(out)):
            raise Decline(f"it changes the output of {out}")
        probe.check_dtype(dtype, mixed, y)
        return Trial(projected, out, mixed, parameters, weight, bias, calls)

    def _boundaries(self) -> dict[str, Tensor]:
        parameters = inspect.signature(self._code).parameters.values()
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        names = [name for _, name in BOUNDARIES.values()]
        return {
            name: torch.zeros(1)
            for name in names
            if takes_any or any(each.name == name for each in parameters)
        }

    def check(self, ours: Callable[[Trial], Tensor], first: Trial, other: str) -> None:
        """Raise `Decline(other)` unless `ours` gives the last projection's input, in every mode."""
        self.spy.training = False
        for trial in first, self.run(is_masked=True):
            if not probe.agree([trial.mixed], [ours(trial)], trial.leaves(), by_row=False):
                raise Decline(other)
        self.spy.training = True
        self.run(torch.bfloat16, is_masked=True)  # code may branch on the dtype
