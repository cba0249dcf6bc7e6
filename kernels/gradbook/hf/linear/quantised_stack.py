"""A stack of experts' weights in 4 bits, as a parameter of a model.

PEFT and the model's own code expect a float parameter of the stack's shape. This tensor has that shape and
dtype, and holds only the packed weights. The patch gives those to the op. Any other code that reads it gets
the dequantised values, so the model is right without the patch too.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils._pytree import tree_any_only, tree_map_only

from gradbook.backends import implementation, use_triton
from gradbook_reference.four_bit import FourBitStack, dequantise_stack, quantise_stack
from gradbook_reference.pieces import spans

aten = torch.ops.aten
_PIECE = 2**24  # weights that are dequantised at once
_FROZEN = (
    "4-bit experts cannot be written to. To train them, use LoRA's target_parameters, not modules_to_save. "
    "To merge an adapter, load the base model in 16 bits, and merge it there."
)
_WHOLE = "4-bit experts cannot be sharded. Give them to fully_shard as ignored_params, or use DDP."


class QuantisedStack(Tensor):
    """[experts, out, in], or [experts, in, out] if `transposed`. One expert's matrix lacks the first size."""

    packed: Tensor
    scales: Tensor
    kind: str
    transposed: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stack: FourBitStack, dtype: torch.dtype, transposed: bool = False) -> "QuantisedStack":
        *experts, out, pairs = stack.packed.shape
        shape = (*experts, 2 * pairs, out) if transposed else (*experts, out, 2 * pairs)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=stack.packed.device)

    def __init__(self, stack: FourBitStack, dtype: torch.dtype, transposed: bool = False) -> None:
        self.packed = _as_weight(stack.packed)
        self.scales = _as_weight(stack.scales)
        self.kind = stack.kind
        self.transposed = transposed

    @property
    def stack(self) -> FourBitStack:
        """What it holds, as [experts, out, in]."""
        return FourBitStack(self.packed, self.scales, self.kind)

    def dequantise(self) -> Tensor:
        """Its values, as an ordinary tensor."""
        stack = (
            self.stack if self.ndim == 3 else FourBitStack(self.packed[None], self.scales[None], self.kind)
        )
        values = _dequantise(stack, self.dtype)
        values = values if self.ndim == 3 else values[0]
        return values.mT if self.transposed else values

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.packed.nbytes + self.scales.nbytes

    def element_size(self) -> float:  # type: ignore[override]
        """A fraction of a byte, so that a model's `get_memory_footprint` is right."""
        return self.nbytes / max(self.numel(), 1)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """PyTorch's own would take over the dtype and the device, but not the weights."""
        if not isinstance(other, QuantisedStack):
            raise RuntimeError(_FROZEN)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.packed, self.scales, self.kind = other.stack
        self.transposed = other.transposed

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantisedStack({self.kind}, {tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype, bool]]:
        return ["packed", "scales"], (self.kind, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], rest: tuple[str, torch.dtype, bool], size: object, stride: object
    ) -> "QuantisedStack":
        kind, dtype, transposed = rest
        return QuantisedStack(FourBitStack(inner["packed"], inner["scales"], kind), dtype, transposed)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if isinstance(args[0], QuantisedStack):
            with torch.inference_mode(args[0].is_inference()):  # a view must be of its base's kind
                result = _in_4_bits(op, *args, **kwargs)
            if result is not None:
                return result
        return _on_values(op, args, kwargs)


class _View(Tensor):
    """Any other view of a stack. It holds a copy of the values, so it refuses a write."""

    held: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, held: Tensor) -> "_View":
        return Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), dtype=held.dtype, device=held.device
        )

    def __init__(self, held: Tensor) -> None:
        self.held = held

    def tolist(self) -> Any:
        return self.held.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.held.clone().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(op, args, kwargs or {})


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operator's result on the dequantised values. It may not write to them."""
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
        return op.decompose(*args, **kwargs)  # inference mode leaves these whole
    parameters = op._schema.arguments
    given = {parameter.name: x for parameter, x in zip(parameters, args, strict=False)} | kwargs
    written = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
    if tree_any_only((QuantisedStack, _View), lambda x: True, written):
        raise RuntimeError(_FROZEN)
    if not op.is_view:
        args, kwargs = tree_map_only((QuantisedStack, _View), _values, (args, kwargs))
        return op(*args, **kwargs)
    base, *others = args
    with torch.inference_mode(base.is_inference()):
        values = base.held if isinstance(base, _View) else base.dequantise().contiguous()  # as it claims
        views = op(values, *others, **kwargs)
        return views if _is_traced(values) else tree_map_only(Tensor, _View, views)


def _values(x: QuantisedStack | _View) -> Tensor:
    return x.held if isinstance(x, _View) else x.dequantise()


def _is_traced(x: Tensor) -> bool:
    return type(x) not in (Tensor, nn.Parameter) or torch.compiler.is_compiling()


torch.serialization.add_safe_globals([QuantisedStack])  # a saved state dict names it


def _dequantise(stack: FourBitStack, dtype: torch.dtype) -> Tensor:
    if stack.packed.is_cuda and not _is_traced(stack.packed) and use_triton(stack.packed):
        return implementation(True).four_bit.dequantise_stack(stack, dtype)
    experts, out, width = stack.shape
    values = stack.packed.new_empty(stack.shape, dtype=dtype)
    for some in spans(experts, _PIECE // max(out * width, 1)):  # the reference works in float32
        values[some] = dequantise_stack(stack.select(some), dtype)
    return values


def _as_weight(x: Tensor) -> Tensor:
    """Of the tensors that backward keeps, the memory budget and offloaders leave only parameters alone."""
    return nn.Parameter(x, requires_grad=False) if type(x) is Tensor else x


def _in_4_bits(op: Any, w: QuantisedStack, *args: Any, **kwargs: Any) -> Tensor | None:
    """The result of an operator that need not dequantise all of `w`. None for any other."""

    def like(packed: Tensor, scales: Tensor, dtype: torch.dtype = w.dtype) -> QuantisedStack:
        return QuantisedStack(FourBitStack(packed, scales, w.kind), dtype, w.transposed)

    if op in (aten.detach.default, aten.alias.default):
        return like(w.packed, w.scales)
    if op is aten.clone.default:
        return like(w.packed.clone(), w.scales.clone())
    if op is aten._to_copy.default and (kwargs.get("dtype") or w.dtype).is_floating_point:
        device = kwargs.get("device") or w.device
        dtype = kwargs.get("dtype") or w.dtype
        copy = dtype == w.dtype  # a cast, as autocast's, shares the packed weights
        return like(w.packed.to(device, copy=copy), w.scales.to(device, copy=copy), dtype)
    swaps_last_two = op is aten.transpose.int and {dim % w.ndim for dim in args} == {w.ndim - 2, w.ndim - 1}
    if swaps_last_two or op is aten.t.default:
        return QuantisedStack(w.stack, w.dtype, not w.transposed)
    if op in (aten.select.int, aten.slice.Tensor) and w.ndim == 3 and args[:1] == (0,):
        return like(op(w.packed, *args), op(w.scales, *args))
    if op is aten.index.Tensor and w.ndim == 3 and len(args[0]) == 1 and args[0][0].ndim == 1:
        return like(op(w.packed, *args), op(w.scales, *args)).dequantise()
    if op is aten.copy_.default:
        return _copy(w, args[0])
    if op is aten.split.Tensor:
        raise RuntimeError(_WHOLE)
    return None


def _copy(w: QuantisedStack, source: Tensor) -> Tensor:
    """`load_state_dict` copies another such stack. DDP copies the first rank's values, which are the same."""
    if isinstance(source, QuantisedStack) and _form(source) == _form(w):
        w.packed.copy_(source.packed)
        w.scales.copy_(source.scales)
    elif not torch.equal(w.dequantise(), source.to(w.device, w.dtype)):
        raise RuntimeError(_FROZEN)
    return w


def _form(w: QuantisedStack) -> object:
    return w.kind, w.shape, w.transposed, w.scales.dtype


@functools.cache
def watch_for_merges() -> None:
    """From now on, PEFT refuses to merge into 4-bit experts before it has changed any other layer."""
    register_module_module_registration_hook(_guard_merges)


def _guard_merges(tuner: nn.Module, name: str, model: nn.Module | None) -> None:
    if name != "model" or model is None or not hasattr(type(tuner), "_check_merge_allowed"):
        return
    if any(isinstance(x, QuantisedStack) for x in model.parameters()):
        vars(tuner)["_check_merge_allowed"] = functools.partial(check_merge, tuner)


def check_merge(tuner: Any) -> None:
    """PEFT's own check, and that no adapter is on a 4-bit stack. A pickled model names this function."""
    type(tuner)._check_merge_allowed(tuner)
    for module in tuner.modules():
        if "parameter_name" in vars(module) and isinstance(module.get_param(), QuantisedStack):
            raise RuntimeError(_FROZEN)


def is_of_experts(module: nn.Module) -> bool:
    """Whether `module` has the gate of transformers' experts, or is named for experts."""
    return hasattr(type(module), "_apply_gate") or "expert" in type(module).__name__.lower()


def is_stack(module: nn.Module, weight: Tensor) -> bool:
    """Whether that parameter of `module` is a stack of experts' matrices, which can be quantised."""
    return is_of_experts(module) and weight.ndim == 3 and all(size % 2 == 0 for size in weight.shape[1:])


def quantised(module: nn.Module, weight: Tensor) -> nn.Parameter:
    """That stack of `module` in NF4. Its blocks lie along the input, if `module` tells where that is."""
    transposed = getattr(module, "is_transposed", False)
    stack = quantise_stack(weight.mT if transposed else weight)
    return nn.Parameter(QuantisedStack(stack, weight.dtype, transposed), requires_grad=False)
