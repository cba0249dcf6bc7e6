"""What the layers with a causal convolution share: reading a call, and running the projections."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.core import unasked
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock, is_training
from gradbook.hf.core.record import note_compiled, tell_compiled
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers import mixer_probe
from gradbook.hf.layers.mixer_functions import boundaries_of
from gradbook.hf.layers.steering import rows_of
from gradbook.hf.linear import adapter, run
from gradbook.hf.linear.describe import describe_all, is_projection
from gradbook.ops.linear.description import Projection
from gradbook.plain import is_plain

_FILLS_CACHE = Decline("it has a cache to fill; train with use_cache=False")


class Projections(NamedTuple):
    """Some children that share an input, with their descriptions if each has one."""

    modules: list[Any]
    layers: list[Projection] | None

    def outputs(self, x: Tensor) -> Sequence[Tensor]:
        ys = None if self.layers is None else run.shared(self.modules, self.layers, x)
        return [module(x) for module in self.modules] if ys is None else ys


class Plan(NamedTuple):
    inputs: Projections
    out: Projections


class Boundaries(NamedTuple):
    """`cu_seqlens` for the convolution, counted over all rows, and for the rule."""

    conv: Tensor | None
    rule: Tensor | None


class FusedMixer(Override):
    """Runs the whole layer, for any call that has no cache to read or fill. A subclass probes it.

    Attributes:
        needs: The keywords with which a caller marks the boundaries for all that mixes tokens in this kind.
        inputs: The names of the projections of the input, in the order in which `mix` takes their outputs.
        out: The name of the last projection.
    """

    switch = "linear_attention"
    needs: ClassVar[tuple[str, ...]]
    inputs: tuple[str, ...]
    out: str
    keywords: mixer_probe.Keywords

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        forward = stock_class(module).forward
        self.facts.code.add_method(stock_class(module), "forward")
        watched = self.facts.code.globals  # the compiler traces their check, and cannot compare loggers
        watched[:] = [entry for entry in watched if not isinstance(entry[2], logging.Logger)]
        self.names = tuple(inspect.signature(forward).parameters)[1:]
        self.conv = mixer_probe.convolution_of(module) or ""
        conv: Any = module._modules[self.conv]
        self.filter = conv.weight.shape, conv.bias is None

    def mix(self, module: Any, projected: Sequence[Tensor], boundaries: Boundaries) -> Tensor:
        """The input of the last projection."""
        raise NotImplementedError

    @property
    def splits_by(self) -> tuple[str, ...] | None:
        """The keywords that make the stock layer keep a row's sequences apart. None if none do."""
        return self.needs if self.keywords.honoured.issuperset(self.needs) else None

    def forgets_padding(self, module: Any) -> bool:
        """Whether left padding leaves no trace once the mask has zeroed it. A bias would leave one."""
        plan = self.plan(module)
        if isinstance(plan, Decline) or plan.inputs.layers is None:
            return False
        biases = [module._modules[self.conv].bias, *(layer.total_bias() for layer in plan.inputs.layers)]
        return all(bias is None for bias in biases)

    def obstacle(self, module: Any) -> Decline | None:
        conv = module._modules.get(self.conv)
        weight = getattr(conv, "weight", None)
        if weight is None or (weight.shape, conv.bias is None) != self.filter:
            return Decline(f"its {self.conv} has been replaced, or is sharded", passing=True)
        if hasattr(conv, "_hf_hook"):
            return Decline(f"accelerate moves its {self.conv}")
        if not all(is_projection(module._modules.get(name)) for name in (*self.inputs, self.out)):
            return Decline("one of its projections has been replaced")
        return self.facts.broken(module)

    def make_plan(self, module: Any) -> Plan | Decline:
        obstacle = self.obstacle(module)
        if obstacle is not None:
            return obstacle
        adapter.adopt(module._modules.values(), self.record)
        inputs = [module._modules[name] for name in self.inputs]
        out = [module._modules[self.out]]
        return Plan(Projections(inputs, describe_all(inputs)), Projections(out, describe_all(out)))

    def enter(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        """The compiler is never left this layer: it would unroll a loop over the sequence."""
        if torch.compiler.is_compiling():
            note_compiled(self.record.key, self.kind)
        else:
            self.visits += 1
        return self.call(module, stock, args, kwargs)

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        given = {
            name: x for name, x in (*zip(self.names, args, strict=False), *kwargs.items()) if x is not None
        }
        rows = rows_of(kwargs)
        if rows is None and self._has_cache(module, given):
            if not is_training(module):  # generation: nothing is lost
                return (self._hub_kernel(module) or stock)(module, *args, **kwargs)
            if torch.compiler.is_compiling():
                tell_compiled(self.record.key, self.kind, _FILLS_CACHE.text)
            return self.decline(_FILLS_CACHE, module, stock, args, kwargs)
        plan = self.plan(module)
        reason = plan if isinstance(plan, Decline) else self._refusal(module, given, rows is not None)
        if reason is not None:
            if rows is not None:  # the model's own code would let one sequence see another
                raise RuntimeError(f"gradbook.hf.patch: {self.kind} cannot run on packed rows: {reason}")
            return self.decline(reason, module, stock, args, kwargs)
        self.count(module)
        x = given["hidden_states"]
        if rows is None:
            boundaries = self._boundaries(module, given)
            if "attention_mask" in given:
                x = (x * given["attention_mask"][:, :, None]).to(x.dtype)
        else:
            boundaries = Boundaries(rows.starts, rows.starts)
        (y,) = plan.out.outputs(self.mix(module, plan.inputs.outputs(x), boundaries))
        return y

    def _has_cache(self, module: nn.Module, given: Keywords) -> bool:
        """Whether the call has a cache that must be read or filled."""
        for name in unasked.CACHES:
            if name in given:
                return torch.compiler.is_compiling() or not unasked.may_skip(given[name], module)
        return False

    def _refusal(self, module: Any, given: Keywords, is_packed: bool) -> Decline | None:
        x = given.get("hidden_states")
        if not is_plain(x) or x.ndim != 3:
            return Decline("its input is no ordinary tensor of three dimensions")
        weights = [module._modules[self.conv].weight, *module._parameters.values()]
        if not all(weight is None or is_plain(weight) for weight in weights):
            return Decline("its weights are sharded or quantised")
        for name in given:
            if name in self.keywords.unknown:
                return Decline(f"the call has {name}")
        for name in () if is_packed else ("attention_mask", "seq_idx"):
            if name in given and not (isinstance(given[name], Tensor) and given[name].shape == x.shape[:2]):
                return Decline(f"its {name} does not have the shape of the batch")
        return None

    def _boundaries(self, module: nn.Module, given: Keywords) -> Boundaries:
        """Those of the caller's that the stock layer does not ignore. A kernel from the Hub ignores none."""
        functions = module.__dict__.get("_kernel_funcs", {}).values()
        has_hub_kernel = self.displaced is not None or any("forward" in each.__dict__ for each in functions)
        honoured = self.needs if has_hub_kernel else self.keywords.honoured
        seq_idx = given.get("seq_idx") if "seq_idx" in honoured else None
        cu_seqlens = given.get("cu_seq_lens_q") if "cu_seq_lens_q" in honoured else None
        return Boundaries(
            None if seq_idx is None else boundaries_of(seq_idx),
            None if cu_seqlens is None else cu_seqlens.int(),
        )

    def state(self, module: Any) -> tuple[bool, str]:
        if self.is_compiled() and self.obstacle(module) is None:
            return True, f"{self.describe(module)}; compiled"
        return super().state(module)
