"""Gated MLPs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.core import probe
from gradbook.hf.core.context import context
from gradbook.hf.core.decline import MORE_INPUTS, Decline
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock, is_named, sole_input
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers.mlp_probe import probe_mlp
from gradbook.hf.linear import adapter, run
from gradbook.hf.linear.describe import describe_all, projections_of
from gradbook.ops.linear.description import Projection
from gradbook.plain import describe_plain, glu_then, is_plain, project_each
from gradbook_reference.glu import definition

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Plan(NamedTuple):
    obstacle: Decline | None
    modules: list[Any]  # gate, up and down; or a packed projection and down
    layers: list[Projection] | None  # their descriptions, if each has one


class FusedMLP(Override):
    """Fuses what follows the projections of x. A projection that cannot be described is called as it is."""

    kind = switch = "mlp"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.facts.code.add_method(stock_class(module), "forward")
        self.wiring = probe_mlp(module, self.facts)

    @staticmethod
    def is_candidate(module: nn.Module) -> bool:
        """Whether `module` takes one input and has two or three projections."""
        has_projections = len(projections_of(module)) in (2, 3) and not isinstance(module, _CONTAINERS)
        return has_projections and probe.required_arguments(module) == 1

    @staticmethod
    def is_expected(module: nn.Module) -> bool:
        return is_named(module, "mlp", "ffn", "feedforward")

    def make_plan(self, module: nn.Module) -> Plan:
        obstacle = self.obstacle(module)
        if obstacle is not None:
            return Plan(obstacle, [], None)
        adapter.adopt(module._modules.values(), self.record)
        modules = self._children(module)
        return Plan(None, modules, describe_all(modules))

    def call(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        x = sole_input(args, kwargs)
        if x is None:
            return self.decline(MORE_INPUTS, module, stock, args, kwargs)
        obstacle, modules, layers = self.plan(module)
        if obstacle is not None:
            return self.decline(obstacle, module, stock, args, kwargs)
        in_tiles = not torch.compiler.is_compiling() and context.tiled_mlp is module
        y = None if layers is None else run.gated_mlp(modules, layers, x, self.wiring.unit, in_tiles)
        if y is None:
            return self._in_steps(module, x)
        self.count(module)
        return y

    def _children(self, module: nn.Module) -> list[Any]:
        inputs, up_first, down, _ = self.wiring
        names = (*reversed(inputs), down) if up_first else (*inputs, down)
        return [module._modules[name] for name in names]

    def _in_steps(self, module: Any, x: Tensor) -> Tensor:
        """The MLP, if some of its projections have to be called. They run in the model's own order."""
        inputs, up_first, down, unit = self.wiring
        children = module._modules
        halves = project_each([children[name] for name in inputs], x)
        gate, *rest = halves[::-1] if up_first else halves
        up = rest[0] if rest else None
        if is_plain(gate) and (up is None or (is_plain(up) and up.dtype == gate.dtype)):
            self.count(module)
            return glu_then(children[down], gate, up, unit)
        self.lose(Decline("its projections give sharded tensors, or two dtypes"))
        return children[down](definition(gate, up, *unit))  # the projections must not run twice

    def tiled_width(self, module: nn.Module) -> int:
        """The features of gate and up together, if `tiled` would work. Otherwise 0."""
        plan = self.plan(module)
        return 0 if plan.layers is None else 2 * plan.modules[-1].in_features

    def describe(self, module: nn.Module) -> str:
        inputs, _, down, unit = self.wiring
        name = str(unit) if len(inputs) == 2 else f"packed {unit}"
        modules = self._children(module)
        if describe_plain(modules[-1]) is not None or describe_all(modules) is not None:
            return f"{name} and {down}"
        return f"{name} alone: {down} is wrapped, hooked, sharded or quantised, and runs as it is"


def tiled(mlp: nn.Module, x: Tensor) -> Any:
    """`mlp(x)`, a tile of tokens at a time. Backward then computes gate and up again."""
    with context.having("tiled_mlp", mlp):
        return mlp(x)
