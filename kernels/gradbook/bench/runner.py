"""A run of the benchmark: compile all jobs in parallel, then time them one at a time."""

import datetime
import functools
import importlib.metadata
import itertools
import os
import platform
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

import gradbook
from gradbook.bench import autotuning, head, peers, suites
from gradbook.bench.job import Job, Settings
from gradbook.bench.worker import RemoteWorker, Worker, failed_rows
from gradbook.measure import real_rows
from gradbook.measure.results import CHECKOUT, Results, Row, Run
from gradbook.terminal import Report

AnyWorker = Worker | RemoteWorker
_WHOLE_MODELS = ("train", "adapters", "memory", "host", "models", "sft", "optimizer", "fp8", "pretrain")


def run(settings: Settings, commit: str, progress: Report) -> Iterator[Results]:
    """After each job, its suite's results so far."""
    jobs = dict(enumerate(suites.plan(settings)))
    rows: dict[int, list[Row]] = {}
    steps, total = itertools.count(), sum(job.turns for job in jobs.values())
    for phase in _phases(jobs):
        workers = _assign(phase, settings)
        try:
            if settings.jobs > 1:
                progress(f"compiling in {len(set(workers.values()))} processes", 0, total)
                _prepare(workers, settings.jobs)
            order = _order(phase)
            for position, index in enumerate(order):
                job, worker = jobs[index], workers[index]
                progress(_title(job), next(steps), total)
                failures = {(r.case, r.candidate): r.failure for r in rows.get(index, []) if r.failure}
                try:
                    rows[index] = worker.measure(index, failures)
                except ChildProcessError as error:
                    rows[index] = failed_rows(job, failures, str(error))
                if all(workers[later] is not worker for later in order[position + 1 :]):
                    worker.close()
                so_far = [row for i in sorted(rows) if jobs[i].suite == job.suite for row in rows[i]]
                finished = suites.BY_NAME[job.suite].finish(so_far)
                yield Results((_describe_run(job.suite, settings, commit),), tuple(finished))
        finally:
            for worker in workers.values():
                worker.close()


def _phases(jobs: dict[int, Job]) -> list[dict[int, Job]]:
    """The ops' suites together, then each suite of whole models: those need what idle workers hold."""
    phases: dict[str, dict[int, Job]] = {}
    for index, job in sorted(jobs.items(), key=lambda item: item[1].suite in _WHOLE_MODELS):
        phases.setdefault(job.suite if job.suite in _WHOLE_MODELS else "ops", {})[index] = job
    return list(phases.values())


def _assign(jobs: dict[int, Job], settings: Settings) -> dict[int, AnyWorker]:
    """Longest job first, to the least loaded worker. GPU jobs run in subprocesses, to survive a fault."""
    workers: dict[int, AnyWorker] = {i: RemoteWorker(settings) for i in jobs if jobs[i].needs_own_process}
    kind = Worker if settings.jobs == 1 and settings.device == "cpu" else RemoteWorker
    load = {kind(settings): 0.0 for _ in range(max(1, settings.jobs - len(workers)))}
    for index in sorted(jobs.keys() - workers.keys(), key=lambda i: (-jobs[i].compile_seconds, i)):
        workers[index] = min(load, key=load.__getitem__)
        load[workers[index]] += jobs[index].compile_seconds
    return workers


def _prepare(workers: dict[int, AnyWorker], at_once: int) -> None:
    def prepare(worker: AnyWorker) -> None:
        worker.prepare([index for index in workers if workers[index] is worker])

    pool = ThreadPoolExecutor(at_once)
    try:
        list(pool.map(prepare, dict.fromkeys(workers.values())))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _order(jobs: dict[int, Job]) -> list[int]:
    """Jobs with several turns run in the order ABC, CBA and so on, so that a drift in GPU speed cancels."""
    indices = sorted(jobs, key=lambda index: _fills_the_card(jobs[index]))
    order = []
    for _, group in itertools.groupby(indices, lambda index: (jobs[index].shape, jobs[index].names[0][0])):
        together = list(group)
        for turn in range(jobs[together[0]].turns):
            order += together[::-1] if turn % 2 else together
    return order


def _fills_the_card(job: Job) -> bool:
    """Such a job runs last, when the other workers have ended and given back their memory."""
    return job.shape == str(head.LONG) or job.names[0] in (("full", "eager"), ("moe-fits", "gradbook"))


def _title(job: Job) -> str:
    case, candidate = job.names[0]
    return f"{job.suite}: {case} at {job.shape}" + (f", {candidate}" if len(job.names) == 1 else "")


@functools.cache
def _describe_run(suite: str, settings: Settings, commit: str) -> Run:
    method = suites.BY_NAME[suite].method
    if suite in ("accuracy", "distil") and settings.rows is not None:
        method += f" The real rows are the head and hidden states of {real_rows.load(settings.rows).model}."
    if suite in ("delta", "experts", "models"):
        method += f" A peer's Triton autotuner times each setting for {autotuning.REPEAT} ms, on an idle GPU."
    if suite in _WHOLE_MODELS and hasattr(torch.cpu, "get_capabilities"):  # PyTorch 2.11 and later
        method += f" The host's CPU is {torch.cpu.get_capabilities()['cpu_name']}."
    if settings.tiny:
        method = "A trial of the harness on tiny shapes: the figures mean nothing."
    date = datetime.datetime.now(datetime.UTC).date().isoformat()
    card = torch.cuda.get_device_name() if settings.device == "cuda" else "CPU"
    return Run(suite, card, _versions(), commit, date, method)


def _versions() -> dict[str, str]:
    versions = {"gradbook": gradbook.__version__, "python": platform.python_version()}
    versions["torch"] = str(torch.__version__)
    for name in ("triton", "transformers", *peers.DISTRIBUTIONS):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def find_commit() -> str:
    """`GRADBOOK_COMMIT`, or else the commit of the checkout that is running, or else "unknown"."""
    if commit := os.environ.get("GRADBOOK_COMMIT"):
        return commit
    if CHECKOUT and (CHECKOUT / ".git").exists():  # or git would describe an enclosing repository
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
            return subprocess.check_output(command, cwd=CHECKOUT, stderr=subprocess.PIPE, text=True).strip()
    return "unknown"
