"""Runs jobs, in this process or in a subprocess that is restarted if it crashes."""

import gc
import logging
import multiprocessing
import os
from contextlib import nullcontext, suppress
from typing import Any

from gradbook.bench import autotuning, suites
from gradbook.bench.job import DeviceLost, Failures, Job, Settings, guarded, release_memory
from gradbook.measure.results import Row
from gradbook.terminal import describe


def failed_rows(job: Job, failures: Failures, reason: str) -> list[Row]:
    """Rows for a job that could not be measured at all."""
    return [Row(job.suite, n[0], job.shape, n[1], failure=failures.get(n, reason)) for n in job.names]


class Worker:
    """Runs the jobs of a plan in this process."""

    def __init__(self, settings: Settings) -> None:
        self.jobs, self.device = suites.plan(settings), settings.device
        if settings.verbose:
            log = logging.getLogger("gradbook.bench")
            log.setLevel(logging.INFO)
            log.addHandler(logging.StreamHandler())

    def prepare(self, indices: list[int]) -> None:
        with autotuning.only_compiling() if self.device == "cuda" else nullcontext():
            for index in indices:
                with guarded(("preparing", self.jobs[index].shape), {}, self.device):
                    self.jobs[index].prepare()
                release_memory(self.device)
        gc.freeze()  # the compiler leaves so many objects that a collection would show in the timings

    def measure(self, index: int, failures: Failures) -> list[Row]:
        try:
            with autotuning.briefly() if self.device == "cuda" else nullcontext():
                rows = self.jobs[index].measure(failures)
        except DeviceLost:
            raise
        except Exception as error:  # the whole job failed, for example because its inputs do not fit
            rows = failed_rows(self.jobs[index], failures, describe(error))
        release_memory(self.device)
        return rows

    def close(self) -> None:
        """There is nothing to end in this process."""


class RemoteWorker:
    """A `Worker` in a subprocess that starts when it is first needed, and again after a crash."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._process: Any = None

    def prepare(self, indices: list[int]) -> None:
        with suppress(DeviceLost, ChildProcessError):  # it will happen again, and be recorded, in `measure`
            self._call("prepare", indices)

    def measure(self, index: int, failures: Failures) -> list[Row]:
        while True:
            try:
                return self._call("measure", index, failures)
            except DeviceLost as error:  # start again without the candidate that broke it
                if error.args[0].keys() <= failures.keys():
                    raise ChildProcessError("the device keeps failing") from None
                failures = error.args[0]

    def close(self) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join(0.05)  # time to release its locks; unloading CUDA and torch would take seconds
            self._process.kill()
            self._process = None

    def _call(self, method: str, *args: Any) -> Any:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(far_end, self.settings), daemon=True)
            self._process.start()
            far_end.close()
        try:
            self._pipe.send((method, args))
            reply = self._pipe.recv()
        except (EOFError, OSError):
            reply = ChildProcessError("the process that measured it died")
        if isinstance(reply, Exception):
            self.close()
            raise reply
        return reply


def _serve(pipe: Any, settings: Settings) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the processes already fill the cores
    os.environ["TRITON_CACHE_AUTOTUNING"] = "1"  # a peer that several processes run is tuned once
    worker = Worker(settings)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            method, args = pipe.recv()
            try:
                pipe.send(getattr(worker, method)(*args))
            except DeviceLost as error:
                pipe.send(error)
