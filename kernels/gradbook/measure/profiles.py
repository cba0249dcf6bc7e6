"""A trace from PyTorch's profiler, cut down to the host's ops, its launches, and the GPU's kernels."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

_CALL = "the call"
_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_DETAILS = ("correlation", "grid", "block", "registers per thread", "shared memory")


class Event(NamedTuple):
    """Times are in microseconds from the start of the call. A kernel and its launch share a `correlation`."""

    kind: str  # the trace's category: "cpu_op", "kernel", ...
    name: str
    start: float
    duration: float
    details: dict[str, Any]

    @property
    def end(self) -> float:
        return self.start + self.duration


class Timeline(NamedTuple):
    """The events of one call, in the order in which they began."""

    card: str
    events: list[Event]

    @property
    def kernels(self) -> list[Event]:
        """What the GPU ran."""
        return [event for event in self.events if event.kind in _ON_THE_GPU]

    @property
    def host(self) -> list[Event]:
        """The host's ops, without those that another one called."""
        outermost: list[Event] = []
        for event in self.events:
            if event.kind == "cpu_op" and (not outermost or event.start >= outermost[-1].end):
                outermost.append(event)
        return outermost

    def launch_of(self, kernel: Event) -> Event | None:
        """The host's call that queued a kernel, if the profiler saw it."""
        launches = (event for event in self.events if event.kind in _LAUNCHES)
        return next((e for e in launches if e.details["correlation"] == kernel.details["correlation"]), None)

    def save(self, path: Path, **notes: str) -> None:
        """Write Chrome's trace format, with a line for each event."""
        lines = [
            json.dumps(
                {"ph": "X", "cat": e.kind, "name": e.name, "pid": 0, "tid": int(e.kind in _ON_THE_GPU)}
                | {"ts": e.start, "dur": e.duration, "args": e.details}
            )
            for e in self.events
        ]
        about, events = json.dumps({"card": self.card, **notes}), ",\n".join(lines)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{"otherData": {about},\n"traceEvents": [\n{events}\n]}}\n', encoding="utf-8")


def load(path: Path) -> Timeline:
    """Read what `Timeline.save` wrote."""
    data = json.loads(path.read_bytes())
    return Timeline(data["otherData"]["card"], _events(data["traceEvents"], 0))


def profile(call: Callable[[], Any]) -> Timeline:
    """Trace `call()` on the GPU. It runs several times: the first ones compile, and warm up the profiler.

    Raises:
        RuntimeError: if there is no GPU, or the profiler saw no kernel.
    """
    if not torch.cuda.is_available():
        raise RuntimeError("profile: there is no GPU here")
    call()
    with torch.profiler.profile(acc_events=True) as profiler:
        for _ in range(10):
            torch.cuda.synchronize()
            with torch.profiler.record_function(_CALL):
                call()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        raw = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    timeline = Timeline(torch.cuda.get_device_name(), last_call(raw))
    if not timeline.kernels:
        raise RuntimeError("profile: the profiler saw no kernel. Are the tensors on the GPU?")
    return timeline


def last_call(raw: list[dict[str, Any]]) -> list[Event]:
    """The events that the last of the marked calls caused."""
    start = max(e["ts"] for e in raw if e.get("cat") == "user_annotation" and e["name"] == _CALL)
    # By correlation, since the GPU's clock and the host's may differ by some microseconds.
    launched = {e["args"]["correlation"] for e in raw if e.get("cat") in _LAUNCHES and e["ts"] >= start}
    launched &= {e["args"]["correlation"] for e in raw if e.get("cat") in _ON_THE_GPU}
    ops = [e for e in raw if e.get("cat") == "cpu_op" and e["ts"] >= start]
    rest = [
        e for e in raw if e.get("cat") in _ON_THE_GPU + _LAUNCHES and e["args"]["correlation"] in launched
    ]
    return _events(ops + rest, start)


def _events(raw: list[dict[str, Any]], origin: float) -> list[Event]:
    def event(e: dict[str, Any]) -> Event:
        details = {key: e["args"][key] for key in _DETAILS if key in e["args"]}
        return Event(e["cat"], e["name"], round(e["ts"] - origin, 2), round(e["dur"], 2), details)

    return sorted(map(event, raw), key=lambda e: (e.start, -e.duration))
