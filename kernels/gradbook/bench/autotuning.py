"""The peers' autotuned Triton kernels: compiled while the GPU is shared, and tuned once it is not."""

import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

# For each setting, in milliseconds. Triton's 25 and 100 take minutes over the hundreds that a peer has.
WARM_UP, REPEAT = 5, 20


@contextmanager
def only_compiling() -> Iterator[None]:
    """In the block, an autotuner compiles all its settings at once, and keeps no choice among them."""
    import triton
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs

    def compile_all(tuner: Any, options: dict[str, Any]) -> list[Any]:
        configs = prune(tuner, options)
        with ThreadPoolExecutor(4) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                tuner.fn.run(*tuner.nargs.values(), **options | config.all_kwargs() | {"warmup": True})
        return configs

    def launch_once(launch: Any, quantiles: Any) -> list[float]:
        launch()  # raises if the setting does not fit the card
        return [0.0]

    def without_the_disk(tuner: Any, key: Any, configs: Any, tune: Any) -> None:
        tune()

    with mock.patch.multiple(
        Autotuner,
        prune_configs=compile_all,
        do_bench=staticmethod(launch_once),
        check_disk_cache=without_the_disk,
    ):
        yield
    for thing in gc.get_objects():
        if issubclass(type(thing), Autotuner):
            thing.cache.clear()


@contextmanager
def briefly() -> Iterator[None]:
    """In the block, an autotuner times each setting for `REPEAT` ms."""
    import triton.testing
    from triton.runtime.autotuner import Autotuner

    bench = partial(triton.testing.do_bench, warmup=WARM_UP, rep=REPEAT)
    with mock.patch.object(Autotuner, "do_bench", staticmethod(bench)):
        yield
