"""torch.compile as a peer: built ahead of time, tuned on an idle GPU, and never falling back to eager."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import torch


class _Built(Exception):
    """Stops a call once its graph is compiled."""


_building: list[bool] = []


def _backend(
    graph: Any, inputs: list[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode is not None:  # Inductor then raises with its reason, where it would run without CUDA graphs
        options = torch._inductor.list_mode_options(mode) | {"triton.cudagraph_or_error": True}
    # Inductor on a CPU needs a C++ compiler and many seconds, and CPU runs only test the harness.
    on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs)
    if on_gpu:
        run = torch._dynamo.lookup_backend("inductor")(graph, inputs, config_patches=options)  # type: ignore[call-arg]
    else:
        run = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def call(*args: Any) -> Any:
        if _building:
            raise _Built
        return run(*args)

    return call


OPTIONS: dict[str, Any] = {"backend": _backend, "dynamic": False}


class Compiled:
    """`torch.compile(function)` as one graph, with static shapes unless `dynamic`.

    `inductor` holds the settings that differ from Inductor's defaults, and `mode` names a set of them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        dynamic: bool = False,
        inductor: dict[str, Any] | None = None,
        mode: str | None = None,
    ) -> None:
        self._function = function
        self._options: dict[str, Any] = OPTIONS | {"dynamic": dynamic, "options": inductor, "mode": mode}
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        if self._compiled is None:
            self._compiled = torch.compile(self._function, fullgraph=True, **self._options)
        return self._compiled(*args)


@contextmanager
def strictly() -> Iterator[None]:
    """Make torch.compile raise at its recompile limit, where it would fall back to eager.

    It may also compile a checkpoint that has side effects, as the wrappers of Hugging Face's `kernels` do.
    """
    import torch._dynamo

    with torch._dynamo.config.patch(
        recompile_limit=64,
        fail_on_recompile_limit_hit=True,
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    ):
        yield


@contextmanager
def counting_graphs() -> Iterator[Counter[str]]:
    """How often the block calls a CUDA graph's `capture_begin`, and its `replay`."""
    calls: Counter[str] = Counter()

    def counted(name: str) -> Any:
        method = getattr(torch.cuda.CUDAGraph, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            calls[name] += 1
            return method(*args, **kwargs)

        return mock.patch.object(torch.cuda.CUDAGraph, name, call)

    with counted("capture_begin"), counted("replay"):
        yield calls


def require_replayed(calls: Counter[str], least: int) -> None:
    """Inductor can leave its graphs, or capture them again and again, and still give the right result."""
    if captures := calls["capture_begin"]:
        raise RuntimeError(f"Inductor was still capturing CUDA graphs: {captures} in the timed steps")
    if calls["replay"] < least:
        raise RuntimeError(f"Inductor skipped CUDA graphs: it replayed {calls['replay']} of {least}")


@contextmanager
def build_only() -> Iterator[None]:
    """Compile the first graph that the block calls, backward included, and leave without running it.

    Inductor autotunes a kernel on its first run. Skipping that run lets many processes compile at once,
    and each autotunes later, alone on the GPU.
    """
    import torch._functorch.config as config

    _building.append(True)
    try:
        with config.patch(force_non_lazy_backward_lowering=True), suppress(_Built):
            yield
    finally:
        _building.pop()
