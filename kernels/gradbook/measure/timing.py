"""Timers, and the order in which candidates are timed."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch

K = TypeVar("K")

_SLEEP_CYCLES = 8_000_000  # about 4 ms: long enough for a slow host to queue a whole call behind it
_CALLS_IN_A_BURST = 25


class Summary(NamedTuple):
    """The fields of a `Row` that describe its times."""

    ms: float
    spread: float
    rounds: int


def summarise(times: Sequence[float]) -> Summary:
    """The median, and the interquartile range divided by it."""
    median = statistics.median(times)
    low, _, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else [median] * 3
    return Summary(median, (high - low) / median, len(times))


def interleave(every: Mapping[K, int], rounds: int) -> Iterator[K]:
    """Each key once in `every[key]` rounds, and at least once.

    A GPU throttles after a power-hungry call, which slows the next one. So each round is shuffled: a rotation
    would always give a key the same predecessor.
    """
    shuffler = random.Random(0)
    for number in range(rounds):
        keys = [key for i, (key, n) in enumerate(every.items()) if (number + i) % min(n, rounds) == 0]
        shuffler.shuffle(keys)
        yield from keys


def synchronize(device: str) -> None:
    """Wait for all queued work."""
    if device == "cuda":
        torch.cuda.synchronize()


def device_ms(call: Callable[[], Any], device: str) -> float:
    """The GPU time of one call. A sleep kernel is queued first, so that launch overhead is not counted."""
    if device == "cuda":
        torch.cuda._sleep(_SLEEP_CYCLES)
    return back_to_back_ms(call, device, 1)[0]


def back_to_back_ms(call: Callable[[], Any], device: str, count: int) -> list[float]:
    """The time of each of several calls, with no wait between them, as in a training loop."""

    def now() -> Any:
        if device != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    marks = [now()]
    for _ in range(count):
        call()
        marks.append(now())
    synchronize(device)
    return [a.elapsed_time(b) if device == "cuda" else (b - a) * 1e3 for a, b in pairwise(marks)]


def wall_ms(call: Callable[[], Any], device: str) -> float:
    """The wall time of one call, launches included, as the mean of a burst."""
    call()
    synchronize(device)
    start = time.perf_counter()
    for _ in range(_CALLS_IN_A_BURST):
        call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3 / _CALLS_IN_A_BURST


def beside_a_copy(
    calls: Mapping[K, Callable[[], Any]], device: str, rounds: int = 9
) -> tuple[dict[K, Summary], float]:
    """The GPU time of each call, and the milliseconds in which a large copy moves one byte, in or out."""
    source, target = torch.randn(2, 2**27 if device == "cuda" else 2**12, device=device)
    timed: dict[Any, Callable[[], Any]] = {**calls, None: lambda: target.copy_(source)}
    times = interleaved(timed, device, rounds)
    return times, times.pop(None).ms / (2 * source.nbytes)


def interleaved(
    calls: Mapping[K, Callable[[], Any]],
    device: str,
    rounds: int,
    clock: Callable[[Callable[[], Any], str], float] = device_ms,
) -> dict[K, Summary]:
    """The time of each call, after one run that compiles it."""
    times: dict[K, list[float]] = {key: [] for key in calls}
    for call in calls.values():
        call()
    for key in interleave(dict.fromkeys(calls, 1), rounds):
        times[key].append(clock(calls[key], device))
    return {key: summarise(measured) for key, measured in times.items()}
