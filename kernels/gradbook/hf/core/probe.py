"""Runs a layer's own code on known values, and compares it with an op.

A probe runs on a hollow module, whose weights are small random CPU tensors.

Values alone would miss a clamp beyond the largest of them, or a dropout that happened to drop nothing. So a
probe also watches which operators run, and accepts only smooth ones. Two smooth functions that agree on many
random points, over many orders of magnitude, are the same function.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gradbook.backends import backend
from gradbook.hf.core.decline import Decline, crashed

_ARITHMETIC = (
    "add sub rsub mul div neg pow square sqrt rsqrt reciprocal exp tanh sigmoid erf silu gelu softplus "
    "mean sum"
)
_NORMS = "linalg_vector_norm rms_norm _fused_rms_norm"
_MOVEMENT = (
    "_to_copy clone copy alias detach view _unsafe_view reshape expand squeeze unsqueeze transpose permute "
    "slice select split split_with_sizes unbind cat stack repeat view_as_complex view_as_real "
    "empty empty_like zeros_like ones_like lift_fresh"
)
SMOOTH = frozenset(f"{_ARITHMETIC} {_NORMS} {_MOVEMENT}".split())


class _OnlySmooth(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__.rstrip("_")
        if name not in SMOOTH:  # before it runs, so no random number is drawn
            random = torch.Tag.nondeterministic_seeded in op.tags
            raise Decline("it draws random numbers (dropout)" if random else f"it also computes {name}")
        return op(*args, **(kwargs or {}))


@contextmanager
def _one_thread() -> Iterator[None]:
    """A probe is thousands of tiny ops. On a busy host, waking many threads for each can take a minute."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def isolated() -> Iterator[None]:
    """Plain CPU arithmetic with gradients, whatever the caller has switched on. The CPU's RNG is put back."""
    with (
        _one_thread(),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
        backend("reference"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def declining() -> Iterator[None]:
    """In the block, any error is a reason to decline. Code that we have never seen may fail in any way."""
    try:
        yield
    except Decline:
        raise
    except Exception as error:
        raise crashed(error) from error


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the layer's code. Any failure, and any operator that is not smooth, is a reason to decline."""
    with declining(), _OnlySmooth():
        return function(*args, **kwargs)


def sample(*shape: int, dtype: torch.dtype = torch.float32, decades: tuple[int, int] = (0, 0)) -> Tensor:
    """A normal sample that requires grad. Its rows are scaled by powers of ten that span `decades`."""
    x = torch.randn(shape, dtype=torch.float32)
    rows = x.view(-1, shape[-1])
    rows *= torch.logspace(*decades, len(rows), dtype=torch.float32)[:, None]
    return x.to(dtype).requires_grad_()


def check_dtype(dtype: torch.dtype, *results: Tensor) -> None:
    """Raise `Decline` unless every result has that dtype. A 16-bit run is not compared by value."""
    if any(result.dtype != dtype for result in results):
        raise Decline("it changes the dtype")


def agree(
    theirs: Sequence[Any], ours: Sequence[Tensor], inputs: Sequence[Tensor], by_row: bool = True
) -> bool:
    """Whether float32 outputs, and their gradients with respect to `inputs`, are equal up to rounding.

    Args:
        by_row: Whether each row is judged at its own scale. Code that mixes rows rounds at the largest's.
    """
    close = functools.partial(_close, by_row)
    if len(theirs) != len(ours) or not all(map(close, theirs, ours)):
        return False
    if not all(y.requires_grad for y in theirs):
        return False
    upstream = [torch.randn_like(y) for y in ours]
    their_grads = torch.autograd.grad(theirs, inputs, upstream, retain_graph=True, allow_unused=True)
    our_grads = torch.autograd.grad(ours, inputs, upstream, retain_graph=True, allow_unused=True)
    return all(map(close, their_grads, our_grads))


def _close(by_row: bool, theirs: object, ours: Tensor) -> bool:
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape or theirs.dtype != ours.dtype:
        return False
    tolerance = 1e-5 * ours.abs().amax(-1, keepdim=True) if by_row else 1e-4 * ours.abs().max()
    return bool(((theirs - ours).abs() <= tolerance).all())


def required_arguments(module: nn.Module) -> int:
    """How many arguments a call to `module` needs."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return sum(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
