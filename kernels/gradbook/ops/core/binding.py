"""Joins a hand-written forward and backward to autograd and to torch.compile.

An `Op` is written once and bound twice. Eager calls go through a `torch.autograd.Function`, the cheaper way
in. Traced calls go through a pair of custom ops, `gradbook::NAME` and `gradbook::NAME_backward`, which the
compiler treats as opaque: the same kernels run, with the same bits.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from gradbook.ops.core.checks import PLAIN, is_pending
from gradbook.ops.core.layout import Layout
from gradbook.ops.core.transforms import hand_written, refusal, transforms_are_active

Tensors = Sequence[Any]  # each a Tensor, or None
Flags = Any  # an op's `Inputs`, holding a bool in place of each tensor

_is_not_none = functools.partial(operator.is_not, None)

Settings = TypeVar("Settings", bound=tuple[Any, ...])
Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Outputs = TypeVar("Outputs", bound=tuple[Any, ...])
Saved = TypeVar("Saved", bound=tuple[Any, ...])


class Op(Generic[Settings, Inputs, Outputs, Saved]):
    """Subclass this, make one instance, and call it as `op(settings, inputs)` for the outputs.

    Args:
        name: The custom op's name.
        settings: A NamedTuple of bools, ints, floats and strings. Its field `fused` says whether twins run.
        inputs: A NamedTuple of tensors, each of which may be None.
        outputs: Likewise: the results, then whatever else backward needs. They share no memory.
        saved: Likewise: the inputs and outputs that backward needs.

    Attributes:
        differentiable: How many of the outputs, from the first, carry a gradient.
        attached: How many of the outputs, from the last, stay in the graph although backward ignores their
            gradients. An op that saves none of its inputs needs this, so that a second derivative raises.
        saves_on_host: Whether forward hands backward a CPU tensor. The compiler then keeps the op out of the
            CUDA graphs that it records itself, which hold tensors of one device alone.
        reuses_buffers: Whether forward writes its matmuls into a workspace. Selective checkpointing would
            cache such a result and skip the write, so it is shown the custom op instead.
    """

    differentiable: ClassVar[int] = 1
    attached: ClassVar[int] = 0
    saves_on_host: ClassVar[bool] = False
    reuses_buffers: ClassVar[bool] = False

    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        raise NotImplementedError

    def save(self, inputs: Inputs, outputs: Outputs) -> Saved:
        raise NotImplementedError

    def backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        """The gradients of the leading inputs, None where not needed. An unused output's `grad` is None."""
        raise NotImplementedError

    def fake_forward(self, s: Any, inputs: Inputs) -> Outputs:
        """Forward's shapes, strides and dtypes, for the compiler. A twin has those of its reference."""
        return self.forward(s._replace(fused=False), inputs)

    def fake_backward(self, s: Any, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        """Backward's shapes, strides and dtypes."""
        return self.backward(s._replace(fused=False), needs, saved, grad)

    def eager_backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        """Backward outside the compiler. An op that writes over what it saved overrides this."""
        return self.backward(s, needs, saved, grad)

    def traced_backward(self, s: Settings, needs: Flags, saved: Saved, grad: Outputs) -> Tensors:
        """Backward under the compiler: a call of the second custom op."""
        lists = self._inputs.flatten(needs), self._saved.flatten(saved), self._outputs.flatten(grad)
        return from_list(self._backward_op(*map(list, lists), *self._settings.flatten(s)))

    def __init__(
        self, name: str, settings: type[Settings], inputs: type[Inputs], outputs: type[Outputs],
        saved: type[Saved],
    ) -> None:  # fmt: skip
        self.name = name
        self._settings = Layout(settings)
        self._inputs = Layout(inputs)
        self._outputs = Layout(outputs)
        self._saved = Layout(saved)
        self._constants = slice(self.differentiable, len(self._outputs.leaves) - self.attached)
        self._nothing = (None,) * len(self._inputs.leaves)
        self._function = self._bind_function()
        # `Function.apply`, less its preamble for torch.func's transforms.
        self._apply = super(torch.autograd.Function, self._function).apply  # type: ignore[misc]
        self.custom_op = self._bind_custom_op()

    def __call__(self, s: Settings, inputs: Inputs) -> Outputs:
        if transforms_are_active():
            raise refusal(self.name)
        tensors = self._inputs.flatten(inputs)
        if is_recorded() if self.reuses_buffers else is_tracing():
            return self._outputs.build(from_list(self.custom_op(*tensors, *self._settings.flatten(s))))
        stored = as_stored(tensors)
        if stored is not tensors:
            inputs = self._inputs.unflatten(stored)
            tensors = tuple(stored)
        if forward_ad._current_level >= 0:  # `jvp` refuses, if an input has a tangent
            return self._outputs.unflatten(self._apply((s, inputs), *tensors))
        if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            for x in tensors:
                if x is not None and x.requires_grad:
                    return self._outputs.unflatten(self._apply((s, inputs), *tensors))
        return self.forward(s, inputs)

    def _remember(self, ctx: Any, s: Settings, inputs: Inputs, outputs: Outputs) -> Tensors:
        """Keep on `ctx` what `_differentiate` needs. Returns the outputs' tensors."""
        ctx.settings = s
        tensors = self._outputs.flatten(outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*self._saved.flatten(self.save(inputs, outputs)))
        constants = list(filter(_is_not_none, tensors[self._constants]))
        if constants:
            ctx.mark_non_differentiable(*constants)
        return tensors

    def _differentiate(
        self, backward: Callable[..., Tensors], ctx: Any, needs: Sequence[bool], grads: Tensors
    ) -> Tensors:
        """A gradient for each input."""
        if grads[0] is None and all(grad is None for grad in grads):
            return self._nothing
        saved = ctx.saved_tensors
        grads = as_stored(grads)
        for x in saved:  # a saved-tensor hook may return any strides, and kernels read vectors as contiguous
            if x is not None and (type(x) not in PLAIN or (x.ndim == 1 and not x.is_contiguous())):
                saved = as_stored([x if x is None or x.ndim != 1 else x.contiguous() for x in saved])
                break
        named = self._inputs.unflatten(needs), self._saved.unflatten(saved), self._outputs.unflatten(grads)
        if not torch.is_grad_enabled():
            results = backward(ctx.settings, *named)
        else:  # create_graph=True
            with torch.no_grad():
                results = backward(ctx.settings, *named)
            results = first_derivatives(self.name, results, (*saved, *grads))
        return *results, *self._nothing[len(results) :]

    def _bind_function(self) -> type[torch.autograd.Function]:
        def forward(ctx: Any, call: tuple[Settings, Inputs], *tensors: Tensor | None) -> Tensors:
            s, inputs = call  # autograd sees the same inputs in `tensors`
            return self._remember(ctx, s, inputs, self.forward(s, inputs))

        is_overridden = type(self).eager_backward is not Op.eager_backward
        eager_backward = self.eager_backward if is_overridden else self.backward  # one call fewer

        def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            return None, *self._differentiate(eager_backward, ctx, ctx.needs_input_grad[1:], grads)

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function = type(type(self).__name__.lstrip("_"), (torch.autograd.Function,), members)
        return hand_written(self.name)(function)

    def _bind_custom_op(self) -> Callable[..., list[Tensor]]:
        n = len(self._inputs.leaves)
        settings = self._settings.unflatten
        inputs = self._inputs.unflatten

        def run_forward(forward: Callable[..., Outputs], *args: Any) -> list[Tensor]:
            return to_list(self._outputs.flatten(forward(settings(args[n:]), inputs(args[:n]))))

        def run_backward(backward: Callable[..., Tensors], *args: Any) -> list[Tensor]:
            needs, saved, grads, *options = args
            named = inputs(needs), self._saved.unflatten(saved), self._outputs.unflatten(grads)
            return to_list(backward(settings(options), *named), grads)

        def define(
            name: str,
            arguments: str,
            run: Callable[..., list[Tensor]],
            real: Callable[..., object],
            fake: Callable[..., object],
        ) -> CustomOpDef:
            op = torch.library.custom_op(
                f"gradbook::{name}",
                lambda *args: run(real, *args),
                mutates_args=(),
                schema=f"({arguments}, {self._settings.schema()}) -> Tensor[]",
                tags=[torch.Tag.cudagraph_unsafe] if self.saves_on_host else [],
            )
            op.register_fake(lambda *args: run(fake, *args))
            return op

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
            outputs = self._outputs.unflatten(from_list(output))
            self._remember(ctx, settings(inputs[n:]), self._inputs.unflatten(inputs[:n]), outputs)

        def differentiate(ctx: Any, grads: Tensors) -> Tensors:
            results = self._differentiate(self.traced_backward, ctx, ctx.needs_input_grad[:n], grads)
            return *results, *[None] * len(self._settings.leaves)

        op = define(self.name, self._inputs.schema(), run_forward, self.forward, self.fake_forward)
        op.register_autograd(differentiate, setup_context=setup_context)
        lists = "bool[] needs, Tensor?[] saved, Tensor?[] grads"
        self._backward_op = define(
            f"{self.name}_backward", lists, run_backward, self.backward, self.fake_backward
        )
        return getattr(torch.ops.gradbook, self.name).default


def is_tracing() -> bool:
    """Whether torch.compile, torch.export or make_fx is recording this call."""
    return torch.compiler.is_compiling() or (
        torch._C._len_torch_dispatch_stack() > 0 and get_proxy_mode() is not None
    )


def is_recorded() -> bool:
    """Whether a tracer or a selective checkpoint is watching this call's ops."""
    if torch.compiler.is_compiling():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and (is_tracing() or is_checkpointing_selectively())


def is_checkpointing_selectively() -> bool:
    """Whether this is an eager call inside a checkpoint that has a policy for each op."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() == 0:
        return False
    return any(
        type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack()
    )


# The pack and unpack hooks that a tensor saved now would get, or None.
top_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


def is_checkpointing() -> bool:
    """Whether this is the forward pass or the recomputation of a non-reentrant `torch.utils.checkpoint`."""
    hooks = top_hooks()
    return hooks is not None and getattr(hooks[1], "__module__", None) == "torch.utils.checkpoint"


def graph_is_retained() -> bool:
    """Whether the backward pass that is running may be followed by another over the same graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def as_stored(tensors: Tensors) -> Tensors:
    """The same tensors, each with its values in its memory, which is all that a kernel sees.

    A lazy negation, a lazy zero and a collective's pending result do not have them there.
    """
    for x in tensors:
        if x is not None and (x.is_neg() or x._is_zerotensor() or (type(x) not in PLAIN and is_pending(x))):
            stored = x.clone()
            tensors = [stored if y is x else y for y in tensors]
    return tensors


# A custom op cannot return None. An empty uint8 tensor of this shape stands for it.
_NONE_SHAPE = (0, 0, 0, 0, 0, 0)


def to_list(tensors: Tensors, neighbours: Tensors = ()) -> list[Tensor]:
    """`tensors` as a custom op's results. If all are None, `neighbours` give the device."""
    first = next(x for x in (*tensors, *neighbours) if x is not None)
    return [first.new_empty(_NONE_SHAPE, dtype=torch.uint8) if x is None else x for x in tensors]


def from_list(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """The inverse of `to_list`."""
    return [None if x.dtype == torch.uint8 and x.shape == _NONE_SHAPE else x for x in tensors]


def first_derivatives(op: str, gradients: Tensors, sources: Tensors) -> list[Tensor | None]:
    """The gradients for `create_graph=True`. Differentiating one of them by any of `sources` raises."""
    return [None if x is None else _FirstDerivative.apply(op, [x], *sources) for x in gradients]


class _FirstDerivative(torch.autograd.Function):
    """Ties a gradient to all that it was computed from, so that differentiating it again raises.

    `once_differentiable` looks at the upstream gradient alone, and so lets a gradient penalty pass as zero.
    """

    @staticmethod
    def forward(ctx: Any, name: str, gradient: list[Tensor], *sources: Tensor | None) -> Tensor:
        ctx.op_name = name
        return gradient[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> NoReturn:
        raise RuntimeError(
            f"gradbook's {ctx.op_name} has no second derivative (double backward): its backward is "
            "written by hand. Differentiate the op's `definition` in gradbook_reference instead."
        )
