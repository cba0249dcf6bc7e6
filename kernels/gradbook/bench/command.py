"""The command `gradbook bench`."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from gradbook.backends import HAS_TRITON
from gradbook.bench import report, runner, suites
from gradbook.bench.job import Settings
from gradbook.measure import real_rows, results
from gradbook.terminal import CommandError, new_console, progress


def main(arguments: argparse.Namespace) -> int:
    """Run or show the benchmark. The status is 1 if gradbook itself failed; a missed target is no error."""
    if arguments.show is not None:
        return _show(arguments)
    settings = _settings(arguments)
    _check_filters(settings)
    _check_folder(arguments.output)
    by_path: dict[Path, results.Results] = {}
    with progress(log=True) as report_progress:
        for so_far in runner.run(settings, arguments.commit or runner.find_commit(), report_progress):
            path = arguments.output / f"{short_name(so_far.run.card)}-{so_far.run.suite}.json"
            results.save(so_far, path)
            by_path[path] = so_far
    console = new_console()
    for suite in by_path.values():
        report.show(suite, console)
    console.print("\nWrote " + ", ".join(map(str, by_path)), soft_wrap=True)
    rows = [row for suite in by_path.values() for row in suite if row.candidate.startswith("gradbook")]
    return int(any(row.failure is not None for row in rows))


def short_name(card: str) -> str:
    """A GPU's name for a file: "h100" for "NVIDIA H100 80GB HBM3"."""
    words = re.findall(r"[a-z0-9]+", card.lower())
    return next((word for word in words if re.search(r"\d", word)), "".join(words))


def _show(arguments: argparse.Namespace) -> int:
    try:
        files = [file for path in arguments.show for file in results.files_at(path)]
        loaded = [results.load(file) for file in files] or list(results.recorded().by("suite").values())
    except results.ResultsError as error:
        raise CommandError(error) from error
    rows = [row for suite in loaded for row in suite]
    if not rows:
        raise CommandError("the results hold no rows")
    _check_names("the results", "suite", arguments.suite, [row.suite for row in rows])
    rows = [row for row in rows if not arguments.suite or row.suite in arguments.suite]
    asked = {"case": arguments.case, "shape": arguments.shape, "candidate": arguments.candidates}
    for kind, wanted in asked.items():
        _check_names("these suites", kind, wanted, [getattr(row, kind) for row in rows])
    filters = Settings(cases=arguments.case, shapes=arguments.shape, candidates=arguments.candidates)
    chosen = [
        replace(suite, rows=tuple(row for row in suite if filters.wants(row.case, row.shape, row.candidate)))
        for suite in loaded
        if not arguments.suite or suite.run.suite in arguments.suite
    ]
    if not any(chosen):
        raise CommandError("no rows match")
    for suite in chosen:
        report.show(suite, new_console())
    return 0


def _settings(arguments: argparse.Namespace) -> Settings:
    if unknown := [suite for suite in arguments.suite if suite not in suites.BY_NAME]:
        raise CommandError(f"there is no suite {unknown[0]!r}; the suites are {', '.join(suites.BY_NAME)}")
    only_quality = bool(arguments.suite) and set(arguments.suite) <= {"quality", "fp8_quality"}
    needs_no_gpu = only_quality and not torch.cuda.is_available()
    on_cpu = arguments.tiny or needs_no_gpu
    if not on_cpu and not (torch.cuda.is_available() and HAS_TRITON):
        raise CommandError(
            f"the benchmark needs {'Triton' if torch.cuda.is_available() else 'a GPU'}, and there is none "
            "here. `gradbook bench --show` prints the recorded H100 results, and `gradbook verify` checks "
            "every op on this machine."
        )
    if not on_cpu:
        from gradbook.runtime.compatibility import check_driver

        check_driver()
    if arguments.rows is not None:
        real_rows.load(arguments.rows)  # a bad file should stop the run now, not minutes into it
    return Settings(
        suites=tuple(arguments.suite),
        cases=tuple(arguments.case),
        shapes=tuple(arguments.shape),
        candidates=tuple(arguments.candidates),
        device="cpu" if on_cpu else "cuda",
        tiny=arguments.tiny,
        rounds=arguments.rounds or (3 if arguments.tiny else Settings.rounds),
        jobs=arguments.jobs or (1 if on_cpu else _default_jobs()),
        rows=arguments.rows,
        verbose=arguments.verbose,
    )


def _default_jobs() -> int:
    """A process for each core, if the GPU has about 5 GB for each."""
    memory = torch.cuda.get_device_properties(0).total_memory
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(cores, memory // (5 * 10**9), 16))


def _check_filters(settings: Settings) -> None:
    jobs = suites.plan(replace(settings, cases=(), shapes=(), candidates=()))
    for kind, wanted, known in (
        ("case", settings.cases, [case for job in jobs for case, _ in job.names]),
        ("shape", settings.shapes, [job.shape for job in jobs]),
        ("candidate", settings.candidates, [candidate for job in jobs for _, candidate in job.names]),
    ):
        _check_names("these suites", kind, wanted, known)
    if not suites.plan(settings):
        raise CommandError("no row of the benchmark passes all of those filters")


def _check_names(where: str, kind: str, wanted: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in wanted if name not in known]:
        choices = ", ".join(dict.fromkeys(known))
        raise CommandError(f"{where} have no {kind} {unknown[0]!r}; they have {choices}")


def _check_folder(folder: Path) -> None:
    if folder.suffix == ".json":
        raise CommandError(f"--output is {folder}, but must be a folder: it gets a file for each suite")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CommandError(f"cannot write in {folder}: {error.strerror}") from error
