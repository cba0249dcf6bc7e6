"""Joins a hand-written forward and backward to autograd and to torch.compile.

An `Op` is written once and bound twice. Eager calls go through a `torch.autograd.Function`, the cheaper way
in. Traced calls go through a pair of custom ops, `gradbook::NAME` and `gradbook::NAME_backward`, which the
compiler treats as opaque: the same kernels run, with the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from gradbook.ops.checks import is_pending

Tensors = Sequence[Any]  # each a Tensor, or None

_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str"}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}  # type: ignore[misc]


class Op:
    """Subclass this, make one instance, and call it as `op(settings, *inputs)` for the outputs.

    Attributes:
        name: The custom op's name.
        inputs: The names of the tensor inputs. An input may be None.
        settings: A NamedTuple of bools, ints, floats and strings, each of which may be optional, and of
            other such NamedTuples. Its field `fused` says which twin runs.
        differentiable: How many of the outputs, from the first, carry a gradient.
        saves_on_host: Whether forward hands backward a CPU tensor. The compiler then keeps the op out of the
            CUDA graphs that it records itself, which hold tensors of one device alone.
        reuses_buffers: Whether forward writes its matmuls into a workspace. Selective checkpointing would
            cache such a result and skip the write, so it is shown the custom op instead.
    """

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]
    settings: ClassVar[Any]
    differentiable: ClassVar[int] = 1
    saves_on_host: ClassVar[bool] = False
    reuses_buffers: ClassVar[bool] = False

    def forward(self, s: Any, *inputs: Any) -> Tensors:
        """The outputs, then anything else that backward needs: new tensors that share no memory, or None."""
        raise NotImplementedError

    def saved(self, s: Any, inputs: Tensors, outputs: Tensors) -> Tensors:
        """The inputs and outputs that backward needs."""
        raise NotImplementedError

    def backward(self, s: Any, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        """A gradient for each input, or None where `needs` is false. `grads` is None for an unused output."""
        raise NotImplementedError

    def fake_forward(self, s: Any, *inputs: Any) -> Tensors:
        """Forward's shapes, strides and dtypes, for the compiler. Twins agree on all three."""
        return self.forward(s._replace(fused=False), *inputs)

    def fake_backward(self, s: Any, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        """Backward's shapes, strides and dtypes."""
        return self.backward(s._replace(fused=False), needs, saved, grads)

    def __init__(self) -> None:
        self._function = self._bind_function()
        # `Function.apply`, less its preamble for torch.func's transforms.
        self._apply = super(torch.autograd.Function, self._function).apply  # type: ignore[misc]
        self.custom_op = self._bind_custom_op()

    def __call__(self, s: Any, *inputs: Any) -> Tensors:
        if is_tracing() or (self.reuses_buffers and _is_checkpointing_selectively()):
            return _from_list(self.custom_op(*inputs, *flatten(s)))
        inputs = _as_stored(inputs)
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return self._function.apply(s, *inputs)  # it refuses what `forward` would silently drop
        if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            for x in inputs:
                if x is not None and x.requires_grad:
                    return self._apply(s, *inputs)
        return self.forward(s, *inputs)

    def remember(self, ctx: Any, s: Any, inputs: Tensors, outputs: Tensors) -> None:
        """Keep on `ctx` what `differentiate` needs."""
        ctx.settings = s
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*self.saved(s, inputs, outputs))
        if len(outputs) > self.differentiable:
            ctx.mark_non_differentiable(*[x for x in outputs[self.differentiable :] if x is not None])

    def eager_backward(self, ctx: Any, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        """Backward outside the compiler. An op that writes over what it saved overrides this."""
        return self.backward(ctx.settings, needs, saved, grads)

    def traced_backward(self, ctx: Any, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        return _from_list(self._backward_op(list(needs), list(saved), list(grads), *flatten(ctx.settings)))

    def _differentiate(
        self, backward: Callable[..., Tensors], ctx: Any, needs: Any, grads: Tensors
    ) -> Tensors:
        grads = _as_stored(tuple(grads[: self.differentiable]))
        if grads[0] is None and all(grad is None for grad in grads):
            return [None] * len(needs)
        # A saved-tensor hook may return any strides. Kernels take a matrix's strides, but not a vector's.
        saved = _as_stored(
            tuple(x if x is None or x.ndim != 1 else x.contiguous() for x in ctx.saved_tensors)
        )
        if not torch.is_grad_enabled():
            return backward(ctx, needs, saved, grads)
        with torch.no_grad():  # create_graph=True
            results = backward(ctx, needs, saved, grads)
        return [x if x is None else _FirstDerivative.apply(self.name, [x], *saved, *grads) for x in results]

    def _bind_function(self) -> Any:
        def forward(ctx: Any, s: Any, *inputs: Any) -> Tensors:
            outputs = self.forward(s, *inputs)
            self.remember(ctx, s, inputs, outputs)
            return tuple(outputs)

        def backward(ctx: Any, *grads: Any) -> Tensors:
            return None, *self._differentiate(self.eager_backward, ctx, ctx.needs_input_grad[1:], grads)

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(type(self).__name__.lstrip("_"), (torch.autograd.Function,), members)

    def _bind_custom_op(self) -> Any:
        n = len(self.inputs)
        tensors = ", ".join(f"Tensor? {name}" for name in self.inputs)
        options = _schema(self.settings)

        def flat_forward(forward: Callable[..., Tensors]) -> Callable[..., list[Tensor]]:
            return lambda *args: _to_list(forward(_unflatten(self.settings, iter(args[n:])), *args[:n]))

        def flat_backward(backward: Callable[..., Tensors]) -> Callable[..., list[Tensor]]:
            return lambda *args: _to_list(
                backward(_unflatten(self.settings, iter(args[3:])), *args[:3]), args[2]
            )

        def define(name: str, arguments: str, real: Any, fake: Any) -> Any:
            schema = f"({arguments}, {options}) -> Tensor[]"
            tags = [torch.Tag.cudagraph_unsafe] if self.saves_on_host else []
            op = torch.library.custom_op(f"gradbook::{name}", real, mutates_args=(), schema=schema, tags=tags)
            op.register_fake(fake)
            return op

        def setup_context(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
            self.remember(ctx, _unflatten(self.settings, iter(inputs[n:])), inputs[:n], _from_list(output))

        def differentiate(ctx: Any, grads: Tensors) -> Tensors:
            results = self._differentiate(self.traced_backward, ctx, ctx.needs_input_grad[:n], grads)
            return *results, *[None] * len(flatten(ctx.settings))

        op = define(self.name, tensors, flat_forward(self.forward), flat_forward(self.fake_forward))
        op.register_autograd(differentiate, setup_context=setup_context)
        self._backward_op = define(
            f"{self.name}_backward",
            "bool[] needs, Tensor?[] saved, Tensor?[] grads",
            flat_backward(self.backward),
            flat_backward(self.fake_backward),
        )
        return getattr(torch.ops.gradbook, self.name).default


def is_tracing() -> bool:
    """Whether torch.compile, torch.export or make_fx is recording this call."""
    return torch.compiler.is_compiling() or (
        torch._C._len_torch_dispatch_stack() > 0 and get_proxy_mode() is not None
    )


def _is_checkpointing_selectively() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack()
    )


def graph_is_retained() -> bool:
    """Whether the backward pass that is running may be followed by another over the same graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def flatten(s: Any) -> list[Any]:
    """Settings as the flat arguments that follow a custom op's tensors."""
    return [leaf for field in s for leaf in (flatten(field) if isinstance(field, tuple) else [field])]


def _unflatten(kind: Any, leaves: Iterator[Any]) -> Any:
    fields = kind.__annotations__.values()
    return kind(*[next(leaves) if field in _SCHEMA_TYPES else _unflatten(field, leaves) for field in fields])


def _schema(kind: Any) -> str:
    return ", ".join(
        f"{_SCHEMA_TYPES[field]} {name}" if field in _SCHEMA_TYPES else _schema(field)
        for name, field in kind.__annotations__.items()
    )


def _as_stored(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same tensors, each with its values in its memory, which is all that a kernel sees."""
    for x in tensors:
        if x is not None and _is_lazy(x):
            return tuple(x.clone() if x is not None and _is_lazy(x) else x for x in tensors)
    return tensors


def _is_lazy(x: Tensor) -> bool:
    """`z.conj().imag` only notes its minus sign, and the gradient of `sgn` only that it is 0."""
    return x.is_neg() or x._is_zerotensor() or (type(x) is not Tensor and is_pending(x))


# A custom op cannot return None, so an empty uint8 tensor stands for it. No op has a uint8 output.
def _to_list(tensors: Tensors, neighbours: Tensors = ()) -> list[Tensor]:
    first = next(x for x in (*tensors, *neighbours) if x is not None)  # gives the device
    return [first.new_empty(0, dtype=torch.uint8) if x is None else x for x in tensors]


def _from_list(tensors: Sequence[Tensor]) -> Tensors:
    return [None if x.dtype == torch.uint8 else x for x in tensors]


class _FirstDerivative(torch.autograd.Function):
    """Ties a gradient to all that it was computed from, so that differentiating it again raises.

    `once_differentiable` looks at the upstream gradient alone, and so lets a gradient penalty pass as zero.
    """

    @staticmethod
    def forward(ctx: Any, name: str, gradient: list[Tensor], *sources: Any) -> Tensor:
        ctx.op_name = name
        return gradient[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(
            f"gradbook's {ctx.op_name} has no second derivative (double backward): its backward is "
            "written by hand. Differentiate the op's `definition` in gradbook_reference instead."
        )
